"""The order in which a spool returns its events, wherever they are stored and however they are sorted."""

import numpy as np
import pyarrow as pa
import pytest

from bidreplay.replay.ingest import time_merge
from bidreplay.replay.ingest.spool import Spool
from bidreplay.replay.ingest.time_merge import BatchTimes, can_merge_in_memory

RNG = np.random.default_rng(1)
TIMES_BY_ORDER = {
    "sorted": np.arange(1000) // 3,
    "nearly sorted": np.arange(1000) // 3 + RNG.integers(0, 40, 1000),
    "shuffled": RNG.integers(0, 100, 1000),
    "shuffled over centuries": RNG.integers(0, 8, 1000) * 2**55,
}


@pytest.mark.parametrize(("max_memory_bytes", "max_merged_bytes"), [(10**6, 10**6), (5000, 10**6), (0, 0)])
@pytest.mark.parametrize("order", TIMES_BY_ORDER)
def test_spool_sorts_by_time_with_ties_in_file_order(tmp_path, monkeypatch, order, max_memory_bytes, max_merged_bytes):
    monkeypatch.setattr(time_merge, "_MAX_BUFFERED_BYTES", max_merged_bytes)
    times = TIMES_BY_ORDER[order]
    events = pa.table({"time": times, "paid": np.arange(len(times))})
    spool = Spool.write(tmp_path / "events", events.to_batches(70), max_memory_bytes)

    assert pa.Table.from_batches(spool.iter_unsorted()) == events
    expected_indices = sorted(range(len(times)), key=times.__getitem__)
    assert pa.Table.from_batches(spool.iter_sorted())["paid"].to_pylist() == expected_indices
    assert spool.time_range == (times.min(), times.max())


@pytest.mark.parametrize(("overlapped_batch_count", "expected"), [(2, True), (500, False)])
def test_large_log_is_merged_in_memory_only_if_few_batches_overlap(overlapped_batch_count, expected):
    batch_times = [BatchTimes(index, index + overlapped_batch_count, False, 2**22) for index in range(1000)]
    assert can_merge_in_memory(batch_times) == expected
