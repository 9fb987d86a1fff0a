"""Tests the helpers for arrays and record batches."""

from itertools import accumulate, batched, pairwise

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from bidreplay.engine.core.arrays import resize_batches


@given(st.lists(st.integers(0, 12)), st.integers(1, 9))
def test_resize_batches_keeps_the_rows_and_fills_every_batch_but_the_last(lengths, size):
    rows = pa.record_batch({"index": np.arange(sum(lengths))})
    batches = [rows[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]
    resized = [tuple(batch["index"].to_pylist()) for batch in resize_batches(batches, size)]
    assert resized == list(batched(range(len(rows)), size, strict=False))
