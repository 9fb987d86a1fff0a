"""Segment values that exceed the stored length."""

import numpy as np
import pyarrow as pa

from bidreplay.engine.metrics.segments import SegmentAccumulator


def test_long_values_with_a_common_prefix_stay_separate_segments():
    first, second = "é" * 100 + "a", "é" * 100 + "b"
    accumulator = SegmentAccumulator()
    accumulator.add_batch(pa.array([first, second, None]), {"sold": np.array([1, 10, 100])})
    accumulator.add_batch(pa.array(["é" * 100, first]), {"sold": np.array([1000, 1])})
    rows = list(accumulator.iter_largest({"sold": ("sold", 1)}))
    assert [row["sold"] for row in rows] == [2, 10, 100, 1000]
    assert [len(row["value"]) for row in rows] == [100, 100, 0, 100]
