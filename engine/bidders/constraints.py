"""The flight, frequency cap and cost goal of a campaign, and the tables that configure them."""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Literal, Self
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator, model_validator

from bidreplay.engine.core.config import BaseConfig
from bidreplay.engine.core.money import to_nanos
from bidreplay.engine.core.time_settings import Duration, Timezone, parse_duration_us
from bidreplay.engine.core.windows import MICROSECONDS_PER_SECOND

MAX_CAPPED_IMPRESSIONS = 1000
_MAX_FLIGHT_BUDGET = 10**9
"""In currency. Larger amounts do not fit in 64 bits as nanos."""
_FLIGHT_YEARS = range(1970, 3000)

GoalKey = Literal["max_cpa", "max_cpc", "min_roas"]


@dataclass(frozen=True)
class Flight:
    """The half-open interval of event time in which a campaign bids, in microseconds since the Unix epoch."""

    start: int
    end: int
    budget: int | None
    """The lifetime budget in nanos, or None for no limit."""


@dataclass(frozen=True)
class FrequencyCap:
    key: str
    """The column or expression whose values are capped."""
    impressions: int
    period_us: int | None
    """The length of the sliding period, or None for the whole run."""


@dataclass(frozen=True)
class CostGoal:
    key: GoalKey
    limit: float
    """In currency for `max_cpa` and `max_cpc`, and a ratio for `min_roas`."""

    @property
    def allowance_per_unit(self) -> float:
        """The nanos that may be spent for one expected conversion, one expected click or one nano of expected value."""
        return 1 / self.limit if self.key == "min_roas" else float(to_nanos(self.limit))


class FlightConfig(BaseConfig):
    start: date
    end: date
    """The flight's last day."""
    budget: float | None = Field(None, ge=1e-9, le=_MAX_FLIGHT_BUDGET)
    timezone: Timezone | None = None
    """The advertiser's time zone. None selects `window.timezone`."""

    @field_validator("start", "end", mode="before")
    @classmethod
    def _parse_date(cls, day: object) -> date:
        # A model stores its experiment as JSON, in which a date is text.
        try:
            parsed_day = date.fromisoformat(day) if isinstance(day, str) else day
        except ValueError:
            parsed_day = None
        if type(parsed_day) is not date or parsed_day.year not in _FLIGHT_YEARS:
            raise ValueError("it must be a date without a time, such as 2027-03-04, in the years 1970 to 2999")
        return parsed_day

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.end < self.start:
            raise ValueError(f"end ({self.end}) is before start ({self.start}). Correct one of them")
        return self

    def create_flight(self, default_timezone: str) -> Flight:
        zone = ZoneInfo(self.timezone or default_timezone)
        start, end = (
            round(datetime.combine(day, time(), zone).timestamp()) * MICROSECONDS_PER_SECOND
            for day in (self.start, self.end + timedelta(days=1))
        )
        return Flight(start, end, None if self.budget is None else to_nanos(self.budget))


class FrequencyCapConfig(BaseConfig):
    key: str = Field(min_length=1)
    impressions: int = Field(ge=1, le=MAX_CAPPED_IMPRESSIONS)
    period: Duration | None = None

    def create_cap(self) -> FrequencyCap:
        return FrequencyCap(self.key, self.impressions, None if self.period is None else parse_duration_us(self.period))
