"""The inputs from which policies are tuned and created."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import cast
from zoneinfo import ZoneInfo

from bidreplay.engine.auction.outcomes import AuctionType, LogSchema
from bidreplay.engine.core.windows import (
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_SECOND,
    CountWindowAssigner,
    TimeWindowAssigner,
    Window,
)
from bidreplay.engine.errors import InputError, MissingModelError
from bidreplay.engine.policy.base import CandidateGenerator
from bidreplay.engine.policy.traffic import HourlyRates, TrafficClock, forecast_remaining_events
from bidreplay.engine.policy.tuning_data import TuningData


@dataclass(frozen=True)
class PolicyContext:
    """The auction rules and the windows under which policies run."""

    auction: AuctionType
    shading: float
    windows: CountWindowAssigner | TimeWindowAssigner
    hourly_rates: HourlyRates | None = None
    """The traffic forecast, which only time windows and flights need."""
    timezone: str = "UTC"
    """The time zone of `hourly_rates`, and the default for a flight's dates."""

    @property
    def events_per_window(self) -> float:
        """The expected number of events in an average window."""
        if isinstance(self.windows, CountWindowAssigner):
            return self.windows.event_count
        return sum(self._get_hourly_rates()) / 24 * self.windows.duration_us / MICROSECONDS_PER_HOUR

    def forecast_remaining_events(self, window: Window, clock_value: int) -> float:
        """Forecast the number of events from `clock_value` to the end of `window`."""
        if isinstance(self.windows, CountWindowAssigner):
            return window.end - clock_value
        return forecast_remaining_events(self._get_hourly_rates(), self.windows.timezone, window, clock_value)

    def create_traffic_clock(self, event_time: int) -> TrafficClock:
        """Create a clock for the UTC offset that is in effect just before `event_time`."""
        local_time = datetime.fromtimestamp(event_time // MICROSECONDS_PER_SECOND - 1, ZoneInfo(self.timezone))
        return TrafficClock(
            self._get_hourly_rates(), (local_time.utcoffset() or timedelta()) // timedelta(microseconds=1)
        )

    def _get_hourly_rates(self) -> HourlyRates:
        if self.hourly_rates is None:
            raise InputError(
                "window.duration needs a model that was trained on a log with times, and so does a flight."
            )
        return self.hourly_rates


@dataclass(frozen=True)
class TuningContext:
    """Everything that a policy may read while it is tuned."""

    policy_context: PolicyContext
    schema: LogSchema
    data_or_none: TuningData | None
    """None if there is no model."""
    initial_floors: dict[str, CandidateGenerator] = field(default_factory=dict)
    """The floors of each floor policy in its initial state, against which a bidder may be tuned."""
    _cache: dict[str, object] = field(default_factory=dict)

    @property
    def data(self) -> TuningData:
        if self.data_or_none is None:
            raise MissingModelError("it")
        return self.data_or_none

    def get_or_compute[T](self, key: str, compute: Callable[[], T]) -> T:
        """Return the cached result for `key`, so that the policies of a sweep share their common tuning."""
        if key not in self._cache:
            self._cache[key] = compute()
        return cast(T, self._cache[key])
