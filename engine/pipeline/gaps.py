"""Finds the source records that were lost when scored batches expired before the settle step had read them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bidreplay.engine.core.arrays import to_numpy
from bidreplay.engine.core.columns import OFFSET_COLUMN, PARTITION_COLUMN
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import SourceGap, SourceHeartbeat


@dataclass
class GapDetector:
    """Compares the offset of each source partition before the expired batches with its first offset after them."""

    reported_offsets: dict[int, int] = field(default_factory=dict)
    """For each source partition, the offset that its last heartbeat reported."""
    gap_start_offsets: dict[int, int] = field(default_factory=dict)
    """The start of the gap of each partition that has had no message since the batches expired."""

    def open_gaps(self, last_offsets: Mapping[int, tuple[int, int]]) -> None:
        """Start a gap in every known partition. `last_offsets` is that of `OffsetDeduplicator`."""
        next_offsets = {partition: offset + 1 for partition, (offset, _) in last_offsets.items()}
        self.gap_start_offsets = next_offsets | self.reported_offsets

    def find_gaps(self, message: EventBatch | SourceHeartbeat | SourceGap) -> list[SourceGap]:
        """Return the gaps that `message` ends. They may include accepted offsets, which `skip_gap` does not count."""
        if isinstance(message, SourceHeartbeat):
            self.reported_offsets |= message.offsets
        if not self.gap_start_offsets:
            return []
        return [
            SourceGap("", partition, self.gap_start_offsets.pop(partition), offset)
            for partition, offset in _get_first_offsets(message).items()
            if partition in self.gap_start_offsets
        ]


def _get_first_offsets(message: EventBatch | SourceHeartbeat | SourceGap) -> Mapping[int, int]:
    if isinstance(message, SourceHeartbeat):
        return message.offsets
    if isinstance(message, SourceGap):
        return {message.partition: message.start_offset}
    partitions, first_rows = np.unique(to_numpy(message.rows, PARTITION_COLUMN), return_index=True)
    return dict(zip(partitions.tolist(), to_numpy(message.rows, OFFSET_COLUMN)[first_rows].tolist(), strict=True))
