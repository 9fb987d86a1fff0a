"""Time windows near clock changes, and the order in which interleaved windows open."""

import itertools
from bisect import bisect_right
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.windows import CountWindowAssigner, TimeWindowAssigner, Window

MICROSECONDS_PER_MINUTE = 60 * 10**6


def list_boundaries(timezone, first_day, duration_minutes):
    """Enumerate every window start of six days, in microseconds."""
    midnight = datetime.fromisoformat(first_day).replace(tzinfo=ZoneInfo(timezone))
    boundaries = set()
    for minutes in range(0, 6 * 1440, duration_minutes):
        wall_time = midnight + timedelta(minutes=minutes)
        boundaries.add(wall_time.timestamp())
        if duration_minutes <= 60:
            boundaries.add(max(wall_time.timestamp(), wall_time.replace(fold=1).timestamp()))
    return sorted(int(boundary) * 10**6 for boundary in boundaries)


@pytest.mark.parametrize("duration_minutes", [9, 45, 60, 90, 480, 1440])
@pytest.mark.parametrize(
    ("timezone", "first_day"),
    [
        ("Europe/Paris", "2026-03-27"),
        ("America/New_York", "2026-10-30"),
        ("Australia/Lord_Howe", "2026-04-03"),
        ("America/Santiago", "2026-09-04"),
        ("Asia/Kathmandu", "2026-01-01"),
    ],
)
def test_get_window_matches_an_enumeration_across_a_clock_change(timezone, first_day, duration_minutes):
    assigner = TimeWindowAssigner(duration_minutes * MICROSECONDS_PER_MINUTE, timezone)
    boundaries = list_boundaries(timezone, first_day, duration_minutes)
    first_time = boundaries[0] + 1440 * MICROSECONDS_PER_MINUTE
    for step, offset in itertools.product(range(2 * 24 * 4), [-1, 0]):
        time_us = first_time + step * 15 * MICROSECONDS_PER_MINUTE + offset
        index = bisect_right(boundaries, time_us)
        assert assigner.get_window(time_us) == Window(boundaries[index - 1], boundaries[index])


def test_split_by_window_opens_each_window_after_the_rows_before_it():
    minutes = [1, 0, 1, 9, 0, 2, 1, 2]
    times = [minute * MICROSECONDS_PER_MINUTE for minute in minutes]
    rows = pa.record_batch({"time": times, "late": [minute == 9 for minute in minutes]})
    parts = TimeWindowAssigner(MICROSECONDS_PER_MINUTE, "UTC").split_by_window(EventBatch(0, rows))
    actual = [(window.start // MICROSECONDS_PER_MINUTE, indices.tolist()) for window, indices in parts]
    assert actual == [(1, [0]), (0, [1, 4]), (1, [2]), (2, [5, 7]), (1, [6])]


@pytest.mark.parametrize("windows", [CountWindowAssigner(5), TimeWindowAssigner(5 * 10**6, "UTC")])
def test_limit_window_count_splits_a_batch_at_window_boundaries(windows):
    batch = EventBatch(3, pa.record_batch({"time": [second * 10**6 for second in range(3, 27)]}))
    assert [(part.start, part.stop) for part in windows.limit_window_count(batch, 2)] == [(3, 10), (10, 20), (20, 27)]


def test_pacing_clock_stays_within_the_grace_of_the_fetch_and_within_the_window():
    windows = TimeWindowAssigner(60 * MICROSECONDS_PER_MINUTE, "UTC", grace_us=MICROSECONDS_PER_MINUTE)
    times = [minute * MICROSECONDS_PER_MINUTE for minute in (9, 59, 130)]
    batch = EventBatch(0, pa.record_batch({"time": times, "source_fetch_time": [10 * 60_000] * 3}))
    assert (windows.get_pacing_clock_values(batch) / MICROSECONDS_PER_MINUTE).tolist() == [9, 11, 120]
