"""Gives each source record an arrival time, from which the join timeouts are measured, and tracks their watermark.

The arrival time is the record's Kafka timestamp, corrected so that it never decreases within a partition. No record can
therefore arrive behind the watermark. Nothing here reads the system clock.
"""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Integers, to_numpy
from bidreplay.engine.core.columns import FETCH_TIME_COLUMN, PARTITION_COLUMN, RECORD_TIMESTAMP_COLUMN
from bidreplay.engine.core.messages import SourceHeartbeat
from bidreplay.engine.pipeline.deduplicate import OffsetDeduplicator

_MEDIAN_RADIUS = 16
"""Up to this many consecutive records with a wrong timestamp have no effect on arrival times."""


@dataclass
class ArrivalClock:
    """The read progress of one source topic."""

    watermark_ms: int = -1
    """Every record that is still to come has an arrival time at or after this."""
    deduplicator: OffsetDeduplicator = field(default_factory=OffsetDeduplicator)
    partition_times_ms: dict[int, int] = field(default_factory=dict)
    partition_count: int = 0
    count_time_ms: int = -1
    """Any partition beyond `partition_count` was created after this time."""

    def add_records(self, rows: pa.RecordBatch) -> tuple[pa.RecordBatch, Integers]:
        """Return the records among `rows` that have not been added before, and their arrival times."""
        is_new = self.deduplicator.accept_new_records(rows)
        if not is_new.all():
            rows = rows.filter(is_new)
        partitions = to_numpy(rows, PARTITION_COLUMN)
        times_ms = np.minimum(to_numpy(rows, RECORD_TIMESTAMP_COLUMN), to_numpy(rows, FETCH_TIME_COLUMN))
        for partition in np.unique(partitions).tolist():
            partition_mask = partitions == partition
            previous_time_ms = max(self.partition_times_ms.get(partition, -1), self.watermark_ms)
            partition_times_ms = _make_monotonic(times_ms[partition_mask], previous_time_ms)
            times_ms[partition_mask] = partition_times_ms
            self.partition_times_ms[partition] = int(partition_times_ms[-1])
        self._advance_watermark()
        return rows, times_ms

    def add_heartbeat(self, heartbeat: SourceHeartbeat) -> None:
        for partition, time_ms in heartbeat.check_times_ms.items():
            self.partition_times_ms[partition] = max(self.partition_times_ms.get(partition, -1), time_ms)
        self.partition_count = max(self.partition_count, heartbeat.partition_count)
        self.count_time_ms = max(self.count_time_ms, heartbeat.count_time_ms)
        self._advance_watermark()

    def _advance_watermark(self) -> None:
        times_ms = [self.partition_times_ms.get(partition, -1) for partition in range(self.partition_count)]
        self.watermark_ms = max(self.watermark_ms, min([self.count_time_ms, *times_ms]))


def _make_monotonic(times_ms: Integers, min_time_ms: int) -> Integers:
    """Return non-decreasing times of at least `min_time_ms`. Times that already satisfy this are unchanged."""
    times_ms = np.maximum(times_ms, min_time_ms)
    if (times_ms[1:] >= times_ms[:-1]).all():
        return times_ms
    # A running maximum alone would pass a timestamp from the future on to every later record of a backlog.
    padded_times_ms = np.pad(times_ms, _MEDIAN_RADIUS, constant_values=(min_time_ms, times_ms[-1]))
    neighborhoods = np.lib.stride_tricks.sliding_window_view(padded_times_ms, 2 * _MEDIAN_RADIUS + 1)
    return np.maximum.accumulate(np.partition(neighborhoods, _MEDIAN_RADIUS)[:, _MEDIAN_RADIUS])
