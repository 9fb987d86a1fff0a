"""Integer sums, against Python's integers."""

from collections import Counter

import numpy as np
import pytest

from bidreplay.engine.metrics.accumulators import Histogram


@pytest.mark.parametrize("key_limit", [3000, 2**62], ids=["dense", "sparse"])
def test_histogram_sums_weights_by_key(key_limit):
    rng = np.random.default_rng(0)
    keys, weights = rng.choice(rng.integers(-key_limit, key_limit, 900), 4000), rng.integers(-(2**55), 2**55, 4000)
    expected_sums = Counter()
    for key, weight in zip(keys.tolist(), weights.tolist(), strict=True):
        expected_sums[key] += weight
    histogram = Histogram.from_weights(keys[:100], weights[:100]) + Histogram.from_weights(keys[100:], weights[100:])
    assert list(map(tuple, histogram.to_array().T.tolist())) == sorted(expected_sums.items())
