"""Assigns events to tumbling windows. Each window has its own budget and its own row of metrics."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import batched
from zoneinfo import ZoneInfo

import numpy as np

from bidreplay.engine.core.arrays import Integers, Mask, get_optional_column, to_numpy
from bidreplay.engine.core.columns import FETCH_TIME_COLUMN, LATE_COLUMN, TIME_COLUMN
from bidreplay.engine.core.events import EventBatch

MICROSECONDS_PER_MILLISECOND = 1000
MICROSECONDS_PER_SECOND = 10**6
MICROSECONDS_PER_HOUR = 3600 * MICROSECONDS_PER_SECOND
HOURS_PER_DAY = 24
MICROSECONDS_PER_DAY = HOURS_PER_DAY * MICROSECONDS_PER_HOUR

_UNIX_EPOCH = datetime.fromtimestamp(0, UTC)
_WINDOW_ORIGIN = datetime(1, 1, 1, tzinfo=UTC)
"""The wall-clock time to which windows are aligned. It is a Monday, so weeks start on Mondays."""
_MIN_FULL_COVERAGE = 0.95
"""The share of a time window that a log must span. Its first and last events never fall exactly on the boundaries."""

ClockValues = Integers
"""Events' coordinates on the window clock: positions for count windows, and event times for time windows."""
RowSelector = slice | Integers


@dataclass(frozen=True)
class Window:
    """The half-open interval from `start` to `end` on the window clock."""

    start: int
    end: int


class WindowAssigner(ABC):
    @abstractmethod
    def get_clock_values(self, batch: EventBatch) -> ClockValues:
        """Return each event's coordinate on the window clock."""

    def get_pacing_clock_values(self, batch: EventBatch) -> ClockValues:
        """Return the coordinate within its window at which a pacing controller sees each event."""
        return self.get_clock_values(batch)

    @abstractmethod
    def get_window(self, clock_value: int) -> Window:
        """Return the window that contains `clock_value`."""

    @abstractmethod
    def is_full(self, window: Window, first_clock_value: int, last_clock_value: int) -> bool:
        """Return whether a run that spans these clock values covers `window`."""

    def split_by_window(self, batch: EventBatch) -> Iterator[tuple[Window, RowSelector]]:
        """Yield the windows of the batch's events, each with some of its rows. Late events are omitted.

        In a live batch, the rows of different windows interleave, so a window can be yielded several times. The batch
        is split at the first row of each window, and all rows before a split are yielded before any row after it. A
        window that inherits state from an earlier window therefore gets the same state for any batch boundaries.
        """
        clock_values = self.get_clock_values(batch)
        is_late = get_optional_column(batch.rows, LATE_COLUMN)
        if is_late is None:
            yield from self._split_sorted(clock_values)
            return
        groups = list(self.group_by_window(clock_values, ~is_late))
        opening_rows = np.sort([rows[0] for _, rows in groups])
        parts = [
            (window, part)
            for window, rows in groups
            for part in np.split(rows, np.flatnonzero(np.diff(opening_rows.searchsorted(rows, "right"))) + 1)
        ]
        yield from sorted(parts, key=lambda part: int(part[1][0]))

    def limit_window_count(self, batch: EventBatch, max_window_count: int) -> Iterator[EventBatch]:
        """Split a batch of sorted events into consecutive batches that each span at most `max_window_count` windows."""
        for parts in batched(self._split_sorted(self.get_clock_values(batch)), max_window_count, strict=False):
            (_, first_rows), (_, last_rows) = parts[0], parts[-1]
            yield batch.slice_rows(first_rows.start, last_rows.stop)

    def group_by_window(self, clock_values: ClockValues, row_mask: Mask) -> Iterator[tuple[Window, Integers]]:
        """Yield each window with its sorted row indices, for the rows in `row_mask`. The input may be unsorted."""
        order = np.flatnonzero(row_mask)[clock_values[row_mask].argsort()]
        return ((window, np.sort(order[rows])) for window, rows in self._split_sorted(clock_values[order]))

    def _split_sorted(self, clock_values: ClockValues) -> Iterator[tuple[Window, slice]]:
        start = 0
        while start < len(clock_values):
            window = self.get_window(int(clock_values[start]))
            stop = int(clock_values.searchsorted(window.end))
            yield window, slice(start, stop)
            start = stop


@dataclass(frozen=True)
class CountWindowAssigner(WindowAssigner):
    """Windows with a fixed number of events."""

    event_count: int

    def get_clock_values(self, batch: EventBatch) -> ClockValues:
        return np.arange(batch.start, batch.stop)

    def get_window(self, clock_value: int) -> Window:
        start = clock_value - clock_value % self.event_count
        return Window(start, start + self.event_count)

    def is_full(self, window: Window, first_clock_value: int, last_clock_value: int) -> bool:
        return last_clock_value >= window.end - 1


@dataclass(frozen=True)
class TimeWindowAssigner(WindowAssigner):
    """Windows aligned to the wall clock of `timezone`, so that a day can have 23 or 25 hours."""

    duration_us: int
    timezone: str
    grace_us: int = 0
    """The time after its end for which a window still accepts live events."""
    idle_timeout_us: int = 10 * MICROSECONDS_PER_SECOND
    """The time without an event after which a live partition no longer holds the watermark back."""

    def get_clock_values(self, batch: EventBatch) -> ClockValues:
        return to_numpy(batch.rows, TIME_COLUMN)

    def get_pacing_clock_values(self, batch: EventBatch) -> ClockValues:
        """Limit live times to the grace period after the fetch, so that a wrong clock cannot hurry a window's spend."""
        times = self.get_clock_values(batch)
        fetch_times_ms = get_optional_column(batch.rows, FETCH_TIME_COLUMN)
        if fetch_times_ms is None:
            return times
        capped_times: ClockValues = np.minimum(times, fetch_times_ms * MICROSECONDS_PER_MILLISECOND + self.grace_us)
        for window, rows in self.group_by_window(times, capped_times < times):
            capped_times[rows] = np.maximum(capped_times[rows], window.start)
        return capped_times

    def get_window(self, clock_value: int) -> Window:
        boundaries = self._compute_nearby_boundaries(clock_value)
        end_index = bisect_right(boundaries, clock_value)
        return Window(boundaries[end_index - 1], boundaries[end_index])

    def is_full(self, window: Window, first_clock_value: int, last_clock_value: int) -> bool:
        covered_us = min(last_clock_value, window.end) - max(first_clock_value, window.start)
        return covered_us >= _MIN_FULL_COVERAGE * (window.end - window.start)

    def _compute_nearby_boundaries(self, time_us: int) -> list[int]:
        """Return the sorted start times of a few windows on each side of `time_us`."""
        zone, duration = ZoneInfo(self.timezone), timedelta(microseconds=self.duration_us)
        instant = _UNIX_EPOCH + timedelta(microseconds=time_us)
        # Near a clock change, the enclosing boundaries may be under the UTC offset of either side.
        margin = duration + timedelta(days=1)
        offsets = {(instant + shift).astimezone(zone).utcoffset() for shift in (-margin, timedelta(), margin)}
        boundaries = set()
        for offset in offsets:
            window_index = (instant + (offset or timedelta()) - _WINDOW_ORIGIN) // duration
            for index in range(window_index - 2, window_index + 3):
                wall_time = (_WINDOW_ORIGIN + index * duration).replace(tzinfo=zone)
                timestamp, repeated_timestamp = wall_time.timestamp(), wall_time.replace(fold=1).timestamp()
                boundaries.add(timestamp)
                # When daylight saving time ends, one hour of wall-clock times occurs twice.
                if repeated_timestamp > timestamp and self.duration_us <= MICROSECONDS_PER_HOUR:
                    boundaries.add(repeated_timestamp)
        return sorted(round(boundary) * MICROSECONDS_PER_SECOND for boundary in boundaries)


def format_iso_time(time_us: int) -> str:
    """Format microseconds since the Unix epoch as an ISO 8601 time in UTC."""
    return (_UNIX_EPOCH + timedelta(microseconds=time_us)).isoformat()


def format_day(day: int) -> str:
    """Format a number of days since the Unix epoch as an ISO 8601 date."""
    return (_UNIX_EPOCH + timedelta(days=day)).date().isoformat()
