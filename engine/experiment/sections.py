"""The sections of an experiment file other than its policies. docs/experiments.md describes each key."""

from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import Field, PositiveFloat, field_validator, model_validator

from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.core.config import BaseConfig
from bidreplay.engine.core.time_settings import Duration, Timezone, parse_duration_us
from bidreplay.engine.core.windows import (
    MICROSECONDS_PER_DAY,
    CountWindowAssigner,
    TimeWindowAssigner,
)

_NamedRole = Literal[
    "time", "id", "price", "floor", "sold", "bid", "won", "second", "click", "pctr", "value", "currency", "auction_type"
]
_ExplicitRole = Literal["conversion", "pcvr", "arm", "cluster", "fallback", "floor_currency"]
Role = Literal[_NamedRole, _ExplicitRole]
"""The meaning that `log.columns` can assign to a column."""
FeatureGroup = Literal["user", "placement", "page", "context"]
ROLES: tuple[str, ...] = get_args(_NamedRole)
"""The roles that a column takes by its name alone."""
EXPLICIT_ROLES: tuple[str, ...] = get_args(_ExplicitRole)
"""The roles that apply only if `log.columns` or the log's format maps them."""
FEATURE_GROUPS: tuple[str, ...] = get_args(FeatureGroup)

_DEFAULT_WINDOW_EVENTS = 10_000
_MAX_WINDOW_DAYS = 366
_MAX_GRACE_WINDOWS = 1000

CurrencyCode = Annotated[str, Field(pattern="^[A-Z]{3}$")]


class LogConfig(BaseConfig):
    where: str | None = None
    delimiter: str | None = Field(None, pattern=r"^[\t !#-~]$")
    names: list[str] | None = Field(None, min_length=1)
    decimal: Literal[".", ","] | None = None
    time_format: str | None = None
    timezone: Timezone = "UTC"
    columns: dict[Role, str] = {}
    features: dict[FeatureGroup, list[str]] | None = None
    numeric: list[str] = []
    lists: list[str] = []
    group_by: list[str] | None = None
    wins: str | None = None
    losses: str | None = None
    clicks: str | None = None
    conversions: str | None = None
    conversion_key: str | None = None
    """The column by which a conversion notice finds its click. None means the auction's id."""
    conversion_window: Duration = "1d"
    currency: CurrencyCode | None = None
    exchange_rates: dict[CurrencyCode, PositiveFloat] = {}
    """The value of one unit of each currency, in `currency`."""
    encoding: str = "utf-8"

    reads_outcomes: ClassVar[bool] = True
    """False in the configuration with which `predict` and `Decider` read requests."""

    @field_validator("columns", mode="before")
    @classmethod
    def _format_constant_fallback(cls, columns: object) -> object:
        if isinstance(columns, dict) and type(columns.get("fallback")) in {int, float}:
            return {**columns, "fallback": repr(columns["fallback"])}
        return columns

    @model_validator(mode="after")
    def _validate_conversion_source(self) -> Self:
        if "conversion" in self.columns and (self.conversions or self.conversion_key):
            key = "conversions" if self.conversions else "conversion_key"
            raise ValueError(f"columns.conversion reads conversions from the log, and {key} from notices. Remove one")
        return self

    @property
    def conversion_window_us(self) -> int:
        return parse_duration_us(self.conversion_window)


class AuctionConfig(BaseConfig):
    type: AuctionType | None = None
    shading: float | None = Field(None, ge=0, lt=1)
    """The assumed bid shading. None states no assumption; bids then stay as logged, as they do at 0."""


class WindowConfig(BaseConfig):
    events: int | None = Field(None, ge=1, le=10**12)
    duration: str | None = None
    timezone: Timezone = "UTC"
    grace: str = "30s"
    idle_timeout: str = "10s"

    @model_validator(mode="after")
    def _validate_length(self) -> Self:
        if self.events is not None and self.duration is not None:
            raise ValueError("set either events or duration, not both")
        self.create_assigner()
        return self

    def create_assigner(self) -> CountWindowAssigner | TimeWindowAssigner:
        if self.duration is None:
            return CountWindowAssigner(self.events or _DEFAULT_WINDOW_EVENTS)
        duration_us, grace_us = parse_duration_us(self.duration), parse_duration_us(self.grace)
        is_in_range = 0 < duration_us <= _MAX_WINDOW_DAYS * MICROSECONDS_PER_DAY
        if not is_in_range or (MICROSECONDS_PER_DAY % duration_us and duration_us % MICROSECONDS_PER_DAY):
            raise ValueError(
                f'duration must be a length that divides a day, such as "30s", "15m" or "1h", or up to '
                f'{_MAX_WINDOW_DAYS} whole days, such as "7d", got "{self.duration}"'
            )
        if not 0 < grace_us <= _MAX_GRACE_WINDOWS * duration_us:
            raise ValueError(
                f'grace must be a duration such as "30s" or "5m" of at most {_MAX_GRACE_WINDOWS:,} windows, '
                f'got "{self.grace}"'
            )
        if not (idle_timeout_us := parse_duration_us(self.idle_timeout)):
            raise ValueError(f'idle_timeout must be a duration such as "10s" or "5m", got "{self.idle_timeout}"')
        return TimeWindowAssigner(duration_us, self.timezone, grace_us, idle_timeout_us)


class TrainConfig(BaseConfig):
    seed: int = Field(0, ge=0, lt=2**31)
    max_events: int = Field(1_000_000, ge=100)
    """A longer training log is subsampled evenly to this many events."""


class ReportConfig(BaseConfig):
    by: list[str] = Field([], max_length=8)
    """The columns or expressions by which results are broken down, in addition to the hour."""
