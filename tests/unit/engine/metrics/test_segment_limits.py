"""Tests that segment sums use bounded memory."""

import numpy as np
import pyarrow as pa

from bidreplay.engine.metrics.segments import MAX_SEGMENT_VALUES, SegmentAccumulator


def test_segment_accumulator_bounds_a_million_values_at_any_batch_size():
    positions = np.arange(2_000_000)
    values = np.where(positions % 2, positions, 0)
    column = pa.array(values).cast(pa.string())
    results = []
    for batch_size in (777, 500_000):
        accumulator = SegmentAccumulator()
        for start in range(0, len(values), batch_size):
            stop = start + batch_size
            accumulator.add_batch(column[start:stop], {"sum": values[start:stop]})
        assert len(accumulator.sums["sum"]) == MAX_SEGMENT_VALUES + 1
        results.append(list(accumulator.iter_largest({"sum": ("sum", 1)})))
    small_batch_rows, large_batch_rows = results
    assert small_batch_rows == large_batch_rows
    assert small_batch_rows[0] == {"value": "0", "events": 1_000_000, "sum": 0}
    assert sum(row["sum"] for row in small_batch_rows) == 10**12
