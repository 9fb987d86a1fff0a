"""`OffsetDeduplicator`: each source record counts once, however often it is delivered."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from bidreplay.engine.core.columns import OFFSET_COLUMN, PARTITION_COLUMN, STATUS_COLUMN, SUBINDEX_COLUMN
from bidreplay.engine.core.events import RowCounts
from bidreplay.engine.core.messages import SourceGap
from bidreplay.engine.pipeline.deduplicate import OffsetDeduplicator

PARTITIONS = (0, 1)
OFFSETS = np.arange(0, 90, 3)
"""The offsets of each partition have gaps, as they do after compaction."""


def create_records(partition, offsets):
    """Return records whose statuses cycle through replayed, filtered and rejected."""
    return pa.record_batch(
        {
            PARTITION_COLUMN: np.full(len(offsets), partition),
            OFFSET_COLUMN: offsets,
            SUBINDEX_COLUMN: np.zeros_like(offsets),
            STATUS_COLUMN: offsets // 3 % 3,
        }
    )


@given(st.data())
def test_deduplicator_counts_each_record_once_with_overlapping_and_repeated_batches(data):
    deduplicator = OffsetDeduplicator()
    delivered_counts = dict.fromkeys(PARTITIONS, 0)
    replayed_records = []
    while pending_partitions := [partition for partition, count in delivered_counts.items() if count < len(OFFSETS)]:
        partition = data.draw(st.sampled_from(pending_partitions))
        start = data.draw(st.integers(0, delivered_counts[partition]))
        stop = data.draw(st.integers(delivered_counts[partition] + 1, len(OFFSETS)))
        delivered_counts[partition] = stop
        for _ in range(data.draw(st.integers(1, 2))):
            batch = deduplicator.deduplicate(create_records(partition, OFFSETS[start:stop]))
            assert batch.start == len(replayed_records)
            replayed_records += [(partition, offset) for offset in batch.rows[OFFSET_COLUMN].to_pylist()]

    assert sorted(replayed_records) == [(partition, offset) for partition in PARTITIONS for offset in range(0, 90, 9)]
    assert deduplicator.counts == RowCounts(read=60, replayed=20, filtered=20, rejected=20)


def test_gap_counts_only_the_offsets_that_were_not_read_and_counts_them_once():
    deduplicator = OffsetDeduplicator()
    deduplicator.deduplicate(create_records(0, np.arange(10)))
    for gap in [SourceGap("topic", 0, 4, 8), SourceGap("topic", 0, 4, 15), SourceGap("topic", 0, 4, 15)]:
        deduplicator.skip_gap(gap)
    deduplicator.skip_gap(SourceGap("topic", 1, 100, 102))
    deduplicator.deduplicate(create_records(0, np.arange(10, 20)))
    assert (deduplicator.expired_count, deduplicator.counts.read) == (5 + 2, 10 + 5)
