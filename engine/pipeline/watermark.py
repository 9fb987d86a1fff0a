"""Per-partition watermarks for a live run. They decide when windows close and which events are late.

Nothing here reads the system clock. Wall-clock times arrive in batches and heartbeats, so the results follow from the
order of the `scored` topic and are reproducible. All times are microseconds since the Unix epoch.
"""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Integers, count_true, to_numpy
from bidreplay.engine.core.columns import FETCH_TIME_COLUMN, LATE_COLUMN, PARTITION_COLUMN, TIME_COLUMN
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import SourceHeartbeat
from bidreplay.engine.core.windows import (
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_MILLISECOND,
    MICROSECONDS_PER_SECOND,
    TimeWindowAssigner,
)

NO_TIME = -1

_MAX_FUTURE_US = MICROSECONDS_PER_DAY
"""An event that is further ahead of its fetch time opens no window. This bounds the number of open windows."""
_MIN_SAMPLE_SIZE = 101
_MAX_CHECK_INTERVAL_US = 3 * MICROSECONDS_PER_SECOND
"""A longer interval between two checks is an outage of a worker or broker, which does not count as idle time."""


@dataclass
class PartitionClock:
    """The progress of one source partition in event time."""

    time: int = NO_TIME
    """The partition's watermark plus the grace period. It never decreases, and never exceeds the wall-clock time."""
    last_event_time: int = NO_TIME
    idle_us: int = 0
    """The wall-clock time for which the partition has been read to its end since `last_event_time`."""
    observed_at: int = NO_TIME
    """The wall-clock time up to which `idle_us` is counted."""
    sampled_times: list[int] = field(default_factory=list)
    """The event times since `time` was last updated."""
    last_heartbeat: tuple[str, int] | None = None
    """The sender and sequence number of the last heartbeat that listed the partition."""
    previous_topic_time: int = NO_TIME
    """The topic's time when that heartbeat arrived."""

    @property
    def extrapolated_time(self) -> int:
        return NO_TIME if self.last_event_time == NO_TIME else self.last_event_time + self.idle_us

    def add_events(self, times: Integers, fetch_time: int) -> None:
        """Advance to the median of each sample of event times, which a minority of wrong clocks cannot move."""
        self.last_event_time = min(int(times[-1]), fetch_time)
        self.idle_us = 0
        self.observed_at = fetch_time
        sample = np.append(np.array(self.sampled_times, np.int64), times)
        if len(sample) < _MIN_SAMPLE_SIZE:
            self.sampled_times = sample.tolist()
        else:
            self.advance_time(int(np.median(sample)), fetch_time)

    def add_check(self, check_time: int) -> None:
        """Advance, given that every record that the partition had at the wall-clock time `check_time` has been read."""
        if self.observed_at != NO_TIME:
            self.idle_us += min(max(check_time - self.observed_at, 0), _MAX_CHECK_INTERVAL_US)
        self.observed_at = max(self.observed_at, check_time)
        self.advance_time(self.extrapolated_time, check_time)

    def advance_time(self, time: int, wall_time: int) -> None:
        self.time = max(self.time, min(time, wall_time))
        self.sampled_times = []


@dataclass
class WatermarkTracker:
    """Tracks the watermark of a topic: the lowest time of its partitions, minus the grace period.

    The watermark advances only at a heartbeat, because only a heartbeat shows that no partition has been added.
    """

    partitions: dict[int, PartitionClock] = field(default_factory=dict)
    watermark: int = NO_TIME
    closed_before: int = NO_TIME
    """The start of the window that contains the watermark."""
    late_count: int = 0
    has_future_events: bool = False
    """Whether any event was more than the grace period ahead of its fetch time, and still opened a window."""

    @property
    def max_event_time(self) -> int:
        """The latest time that any partition has reached."""
        return max((max(clock.time, clock.last_event_time) for clock in self.partitions.values()), default=NO_TIME)

    def mark_late_events(self, batch: EventBatch, windows: TimeWindowAssigner) -> EventBatch:
        """Advance the partitions of `batch`, and return it with a column that marks the events that have no window."""
        times = to_numpy(batch.rows, TIME_COLUMN)
        partitions = to_numpy(batch.rows, PARTITION_COLUMN)
        fetch_times = to_numpy(batch.rows, FETCH_TIME_COLUMN) * MICROSECONDS_PER_MILLISECOND
        is_late = (times < self.closed_before) | (times > fetch_times + _MAX_FUTURE_US)
        self.late_count += count_true(is_late)
        # An event cannot be fetched before it occurs. Such a time is wrong, so it says nothing about its partition.
        is_future = ~is_late & (times > fetch_times + windows.grace_us)
        self.has_future_events |= bool(is_future.any())
        is_plausible = ~is_late & ~is_future
        for partition in np.unique(partitions[is_plausible]).tolist():
            rows = np.flatnonzero(is_plausible & (partitions == partition))
            self._get_clock(partition).add_events(times[rows], int(fetch_times[rows[-1]]))
        return EventBatch(batch.start, batch.rows.append_column(LATE_COLUMN, pa.array(is_late)))

    def process_heartbeat(self, heartbeat: SourceHeartbeat, windows: TimeWindowAssigner) -> None:
        """Advance the partitions that `heartbeat` lists, and then the watermark."""
        for partition in range(heartbeat.partition_count):
            self._get_clock(partition)
        checked_clocks = []
        for partition, check_time_ms in heartbeat.check_times_ms.items():
            clock, check_time = self._get_clock(partition), check_time_ms * MICROSECONDS_PER_MILLISECOND
            sender, sequence_number = clock.last_heartbeat or (None, 0)
            if sender == heartbeat.sender and heartbeat.sequence_number <= sequence_number:
                continue
            clock.last_heartbeat = heartbeat.sender, heartbeat.sequence_number
            clock.add_check(check_time)
            # The sender made this check after its previous heartbeat was acknowledged. Any unread record of the
            # partition was therefore appended after all the records from which `previous_topic_time` was derived.
            if sender == heartbeat.sender and clock.idle_us >= windows.idle_timeout_us:
                clock.advance_time(clock.previous_topic_time, check_time)
            checked_clocks.append(clock)

        count_time = heartbeat.count_time_ms * MICROSECONDS_PER_MILLISECOND
        topic_time = self._compute_topic_time(windows.idle_timeout_us, count_time)
        for clock in checked_clocks:
            clock.previous_topic_time = topic_time
        watermark = min(count_time, *(clock.time for clock in self.partitions.values())) - windows.grace_us
        if watermark > max(self.watermark, 0):
            self.watermark = watermark
            self.closed_before = max(self.closed_before, windows.get_window(watermark).start)

    def _get_clock(self, partition: int) -> PartitionClock:
        if partition not in self.partitions:
            self.partitions[partition] = PartitionClock()
        return self.partitions[partition]

    def _compute_topic_time(self, idle_timeout_us: int, wall_time: int) -> int:
        """Return the time that idle partitions follow: that of the slowest active one, or else of the fastest."""
        clocks = self.partitions.values()
        if active_times := [clock.time for clock in clocks if clock.idle_us < idle_timeout_us]:
            return min(active_times)
        topic_time = max(clock.extrapolated_time for clock in clocks)
        # If every producer's clock is ahead, only the wall clock can close windows.
        return wall_time if topic_time == NO_TIME and self.has_future_events else topic_time
