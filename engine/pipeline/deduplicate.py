"""Drops live source records that were already processed, and assigns positions to the remaining events."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Mask, to_numpy
from bidreplay.engine.core.columns import OFFSET_COLUMN, PARTITION_COLUMN, STATUS_COLUMN, SUBINDEX_COLUMN
from bidreplay.engine.core.events import EventBatch, RowCounts
from bidreplay.engine.core.messages import SourceGap
from bidreplay.engine.core.stored import stored_as

_NO_OFFSET = (-1, 0)
_MAX_SUBINDEX = 2**31


class RecordStatus(IntEnum):
    REPLAYED = 0
    FILTERED = 1
    REJECTED = 2


@dataclass
class OffsetDeduplicator:
    last_offsets: Annotated[dict[int, tuple[int, int]], stored_as("marks")] = field(default_factory=dict)
    """For each source partition, the offset and subindex of the last record that was accepted."""
    replayed_count: Annotated[int, stored_as("replayed")] = 0
    filtered_count: Annotated[int, stored_as("filtered")] = 0
    rejected_count: Annotated[int, stored_as("rejected")] = 0
    expired_count: int = 0
    """The number of offsets that expired unread. They are not part of `counts`."""

    @property
    def counts(self) -> RowCounts:
        counts = self.replayed_count, self.filtered_count, self.rejected_count
        return RowCounts(sum(counts), *counts)

    def accept_new_records(self, rows: pa.RecordBatch) -> Mask:
        """Return a mask of the records among `rows` that have not been accepted before."""
        partitions = to_numpy(rows, PARTITION_COLUMN)
        offsets = to_numpy(rows, OFFSET_COLUMN)
        subindices = to_numpy(rows, SUBINDEX_COLUMN)
        is_new = np.zeros(len(rows), bool)
        for partition in np.flatnonzero(np.bincount(partitions)).tolist():
            partition_mask = partitions == partition
            last_offset, last_subindex = previous = self.last_offsets.get(partition, _NO_OFFSET)
            is_new |= partition_mask & (
                (offsets > last_offset) | (offsets == last_offset) & (subindices > last_subindex)
            )
            last_row = np.flatnonzero(partition_mask)[-1]
            self.last_offsets[partition] = max(previous, (int(offsets[last_row]), int(subindices[last_row])))
        return is_new

    def deduplicate(self, rows: pa.RecordBatch) -> EventBatch:
        """Count the new records among `rows`, and return those that are events, at the next positions."""
        is_new = self.accept_new_records(rows)
        statuses = to_numpy(rows, STATUS_COLUMN)
        start_position = self.replayed_count
        status_counts = np.bincount(statuses[is_new], minlength=len(RecordStatus)).tolist()
        self.replayed_count += status_counts[RecordStatus.REPLAYED]
        self.filtered_count += status_counts[RecordStatus.FILTERED]
        self.rejected_count += status_counts[RecordStatus.REJECTED]
        if status_counts[RecordStatus.REPLAYED] < len(rows):
            rows = rows.filter(is_new & (statuses == RecordStatus.REPLAYED))
        return EventBatch(start_position, rows.drop_columns([STATUS_COLUMN, SUBINDEX_COLUMN]))

    def reject_events(self, event_count: int) -> None:
        """Count `event_count` of the events that `deduplicate` returned as rejected, which frees their positions."""
        self.replayed_count -= event_count
        self.rejected_count += event_count

    def skip_gap(self, gap: SourceGap) -> None:
        """Count the offsets of `gap` that were neither accepted nor counted before."""
        last_offset, _ = self.last_offsets.get(gap.partition, _NO_OFFSET)
        first_offset = max(gap.start_offset, last_offset + 1)
        if first_offset < gap.end_offset:
            self.expired_count += gap.end_offset - first_offset
            self.last_offsets[gap.partition] = gap.end_offset - 1, _MAX_SUBINDEX
