"""Forecasts the traffic in a time window from the daily seasonality of the training log."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Floats, Integers
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.core.windows import MICROSECONDS_PER_DAY, MICROSECONDS_PER_HOUR, Window

MICROSECONDS_PER_QUARTER_HOUR = MICROSECONDS_PER_HOUR // 4
"""Traffic is counted by quarter hour, because every UTC offset is a multiple of 15 minutes."""
_QUARTERS_PER_DAY = MICROSECONDS_PER_DAY // MICROSECONDS_PER_QUARTER_HOUR
_MIN_OBSERVED_HOURS = 0.1

HourlyRates = tuple[float, ...]
"""The expected events per hour, for each of the 24 hours of the local day."""


@dataclass(frozen=True)
class TrafficProfile:
    first_event_time: Annotated[int, stored_as("first")]
    last_event_time: Annotated[int, stored_as("last")]
    counts: dict[int, int]
    """The number of events in each non-empty quarter hour, by its index since the Unix epoch."""

    def compute_hourly_rates(self, timezone: str) -> HourlyRates:
        """Compute the event rate at each local hour. An hour that the log does not cover gets the mean rate."""
        quarters, counts = np.array(sorted(self.counts.items())).T
        # A gap of over a day is treated as unlogged time, and separates two periods. A period with under 1% of the
        # events of the largest one is dropped, because its timestamps are probably wrong.
        period_indices = np.append(0, np.diff(quarters) > _QUARTERS_PER_DAY).cumsum()
        period_sizes = np.bincount(period_indices, counts)
        is_valid = (period_sizes >= period_sizes.max() / 100)[period_indices]
        periods = np.split(quarters[is_valid], np.flatnonzero(np.diff(period_indices[is_valid])) + 1)

        observed_quarters = np.concatenate([np.arange(period[0], period[-1] + 1) for period in periods])
        start_times = np.maximum(observed_quarters * MICROSECONDS_PER_QUARTER_HOUR, self.first_event_time)
        end_times = np.minimum((observed_quarters + 1) * MICROSECONDS_PER_QUARTER_HOUR, self.last_event_time + 1)
        durations = (end_times - start_times) / MICROSECONDS_PER_HOUR
        observed_hours = np.bincount(_get_local_hours(observed_quarters, timezone), durations, 24)
        event_counts = np.bincount(_get_local_hours(quarters[is_valid], timezone), counts[is_valid], 24)
        rates = np.full(24, event_counts.sum() / observed_hours.sum())
        np.divide(event_counts, observed_hours, out=rates, where=observed_hours > _MIN_OBSERVED_HOURS)
        return tuple(rates.tolist())


@dataclass(frozen=True)
class TrafficClock:
    """Measures any length of event time in forecast events. It ignores changes of the UTC offset."""

    rates: HourlyRates
    utc_offset_us: int

    def count_events_before(self, event_time: int) -> float:
        """Forecast the number of events from the Unix epoch to `event_time`."""
        day_count, time_of_day = divmod(event_time + self.utc_offset_us, MICROSECONDS_PER_DAY)
        hour, time_in_hour = divmod(time_of_day, MICROSECONDS_PER_HOUR)
        hour_events = self.rates[hour] * time_in_hour / MICROSECONDS_PER_HOUR
        return day_count * sum(self.rates) + sum(self.rates[:hour]) + hour_events


def forecast_remaining_events(rates: HourlyRates, timezone: str, window: Window, event_time: int) -> float:
    """Forecast the number of events from `event_time` to the end of `window`."""
    return float(np.interp(event_time, *_compute_remaining_events_curve(rates, timezone, window)))


@lru_cache(maxsize=4)
def _compute_remaining_events_curve(rates: HourlyRates, timezone: str, window: Window) -> tuple[Floats, Floats]:
    """Return the quarter-hour boundaries within `window`, and the expected events that remain after each."""
    first_quarter = window.start // MICROSECONDS_PER_QUARTER_HOUR
    last_quarter = (window.end - 1) // MICROSECONDS_PER_QUARTER_HOUR
    quarters = np.arange(first_quarter, last_quarter + 2)
    boundaries = np.clip(quarters * MICROSECONDS_PER_QUARTER_HOUR, window.start, window.end)
    quarter_rates = np.array(rates)[_get_local_hours(quarters[:-1], timezone)]
    event_counts = np.diff(boundaries) / MICROSECONDS_PER_HOUR * quarter_rates
    return boundaries.astype(np.float64), np.append(event_counts[::-1].cumsum()[::-1], 0)


def _get_local_hours(quarters: Integers, timezone: str) -> Integers:
    return np.asarray(pc.hour(pa.array(quarters * MICROSECONDS_PER_QUARTER_HOUR, pa.timestamp("us", timezone))))
