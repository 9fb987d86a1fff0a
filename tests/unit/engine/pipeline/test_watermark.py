"""`WatermarkTracker`: when the time windows of live traffic close, and which events are late."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from live_schedules import GRACE_MS, Fetch, generate_schedule
from pydantic import TypeAdapter

from bidreplay.engine.core.columns import FETCH_TIME_COLUMN, LATE_COLUMN, PARTITION_COLUMN, TIME_COLUMN
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import SourceHeartbeat
from bidreplay.engine.core.windows import MICROSECONDS_PER_SECOND, TimeWindowAssigner
from bidreplay.engine.pipeline.watermark import WatermarkTracker

START_SECONDS = 1_700_000_040
"""A window boundary. The times in these tests are seconds after it."""
YEAR_SECONDS = 365 * 86_400
TRACKER_ADAPTER = TypeAdapter(WatermarkTracker)


def mark_late_events(tracker, windows, partitions, times_ms, fetch_time_ms):
    columns = {
        TIME_COLUMN: np.array(times_ms) * 1000,
        PARTITION_COLUMN: np.array(partitions),
        FETCH_TIME_COLUMN: np.full(len(partitions), fetch_time_ms),
    }
    return tracker.mark_late_events(EventBatch(0, pa.record_batch(columns)), windows).rows[LATE_COLUMN].to_pylist()


class Topic:
    """Drives a tracker with windows of one minute, a grace period of 10 s and an idle timeout of 10 s."""

    windows = TimeWindowAssigner(60 * MICROSECONDS_PER_SECOND, "UTC", 10 * MICROSECONDS_PER_SECOND, 10 * 10**6)

    def __init__(self, partition_count, wall_seconds):
        self.partition_count = partition_count
        self.wall_seconds = wall_seconds
        self.tracker = WatermarkTracker()
        self._sequence_numbers = itertools.count(1)

    def push_events(self, seconds, partition=0):
        """Process one batch, and return whether each of its events is late."""
        times_ms = (START_SECONDS + np.array(seconds)) * 1000
        return mark_late_events(self.tracker, self.windows, [partition] * len(times_ms), times_ms, self._wall_time_ms)

    def push_heartbeats(self, count=1, partitions=None):
        """Report `partitions` as read to their end `count` times, and advance the wall clock by 1 s after each."""
        for _ in range(count):
            indices = range(self.partition_count) if partitions is None else partitions
            check_times_ms = dict.fromkeys(indices, self._wall_time_ms)
            heartbeat = SourceHeartbeat(
                "topic",
                "worker",
                next(self._sequence_numbers),
                check_times_ms,
                self.partition_count,
                self._wall_time_ms,
            )
            self.tracker.process_heartbeat(heartbeat, self.windows)
            self.wall_seconds += 1

    @property
    def watermark_seconds(self):
        return None if self.tracker.watermark < 0 else self.tracker.watermark / MICROSECONDS_PER_SECOND - START_SECONDS

    @property
    def _wall_time_ms(self):
        return (START_SECONDS + self.wall_seconds) * 1000


def test_window_accepts_events_until_the_grace_period_ends():
    topic = Topic(1, YEAR_SECONDS)
    topic.push_events(range(70))
    topic.push_heartbeats()
    assert topic.push_events([5, 70]) == [False, False]
    topic.push_heartbeats()
    assert topic.push_events([59, 60]) == [True, False]
    assert topic.tracker.late_count == 1


def test_watermark_follows_the_slowest_partition():
    topic = Topic(2, YEAR_SECONDS)
    topic.push_events(range(200), partition=0)
    topic.push_events(range(20), partition=1)
    topic.push_heartbeats()
    assert topic.watermark_seconds == 19 - 10


def test_watermark_advances_to_the_median_time_during_a_backlog():
    topic = Topic(1, 10_000)
    topic.push_events([*range(85), *[7200] * 16])
    topic.push_heartbeats(partitions=[])
    assert topic.watermark_seconds == 50 - 10


def test_watermark_does_not_pass_the_time_at_which_an_event_was_fetched():
    topic = Topic(1, 100)
    topic.push_events([108] * 200)
    topic.push_heartbeats()
    assert topic.watermark_seconds == 100 - 10


@pytest.mark.parametrize("wall_seconds", [30, YEAR_SECONDS], ids=["current", "delayed"])
def test_events_ahead_of_their_fetch_time_do_not_advance_the_watermark(wall_seconds):
    topic = Topic(1, wall_seconds)
    topic.push_events(range(30))
    assert not any(topic.push_events([wall_seconds + 7200] * 500))
    assert all(topic.push_events([wall_seconds + 86_401] * 500))
    topic.push_heartbeats()
    assert topic.watermark_seconds == 29 - 10


def test_wall_clock_closes_windows_if_every_event_is_ahead_of_it():
    topic = Topic(1, 0)
    for second in range(20):
        assert topic.push_events([7200 + second]) == [False]
        topic.push_heartbeats()
    assert topic.watermark_seconds == 18 - 10


def test_empty_topic_has_no_watermark():
    topic = Topic(2, YEAR_SECONDS)
    topic.push_heartbeats(100)
    assert topic.watermark_seconds is None


def test_idle_time_counts_as_event_time():
    topic = Topic(1, YEAR_SECONDS)
    topic.push_events([20])
    topic.push_heartbeats(51)
    assert topic.watermark_seconds == 20 + 50 - 10


def test_outage_does_not_count_as_idle_time():
    topic = Topic(1, 20)
    topic.push_events([20])
    topic.push_heartbeats()
    topic.wall_seconds += 3600
    topic.push_heartbeats()
    assert not any(topic.push_events(range(21, 3600)))


def test_idle_partition_follows_the_others_only_after_the_idle_timeout():
    topic = Topic(2, YEAR_SECONDS)
    topic.push_events([20], partition=1)
    watermarks = []
    for second in range(600, 612):
        topic.push_events([second], partition=0)
        topic.push_heartbeats()
        watermarks.append(topic.watermark_seconds)
    assert watermarks == [*range(10, 21), 600]


def test_idle_partition_holds_the_watermark_when_its_heartbeats_stop():
    topic = Topic(2, 0)
    for second in range(600):
        topic.push_events([second], partition=0)
        topic.push_heartbeats(partitions=[0, 1] if second < 30 else [0])
    assert topic.watermark_seconds == 28 - 10


def test_added_partition_holds_the_watermark_before_any_worker_reads_it():
    topic = Topic(1, 0)
    for second in range(600):
        topic.partition_count = 1 if second < 30 else 2
        topic.push_events([second])
        topic.push_heartbeats(partitions=[0])
    assert topic.watermark_seconds == 29 - 10


def check_schedule(seed):
    """Assert that only wrong clocks make events late, and that the watermark passes every event but not the clock."""
    windows = TimeWindowAssigner(MICROSECONDS_PER_SECOND, "UTC", GRACE_MS * 1000)
    schedule = generate_schedule(seed)
    tracker = WatermarkTracker()
    seen_records = set()
    wall_time_ms = 0
    for index, message in enumerate(schedule.messages):
        if index % 50 == 0:
            tracker = TRACKER_ADAPTER.validate_json(TRACKER_ADAPTER.dump_json(tracker))
        if not isinstance(message, Fetch):
            wall_time_ms = max(wall_time_ms, message.count_time_ms)
            tracker.process_heartbeat(message, windows)
            assert tracker.watermark <= (wall_time_ms - GRACE_MS) * 1000
            continue
        events = [record for record in message.records if record not in seen_records and not record.is_filtered]
        seen_records.update(message.records)
        if events:
            partitions, times_ms = [event.partition for event in events], [event.event_time_ms for event in events]
            is_late = mark_late_events(tracker, windows, partitions, times_ms, message.fetch_time_ms)
            assert [event for event in itertools.compress(events, is_late) if not event.has_wrong_clock] == []
    assert seen_records == set(schedule.records)
    # Idle time is added to the time of a partition's last event, so a wrong one delays closing until the next event.
    last_events = {record.partition: record for record in schedule.records if not record.is_filtered}
    times_ms = [event.event_time_ms for event in last_events.values() if not event.has_wrong_clock]
    assert tracker.closed_before > max(times_ms, default=-1) * 1000


@pytest.mark.parametrize("seed", range(60))
def test_ordered_partitions_have_no_late_event_and_all_their_windows_close(seed):
    check_schedule(seed)
