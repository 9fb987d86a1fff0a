"""Shaded bids against the closed form for uniform prices."""

import numpy as np
import pytest

from bidreplay.engine.bidders.shading import SHADING_PREDICTOR, create_stages
from bidreplay.engine.core.events import Requests


@pytest.mark.parametrize(("exponent", "expected_bid"), [(1, 3_000_000), (2, 4_000_000), (3, 4_500_000)])
def test_shaded_bid_is_the_optimum_for_a_power_of_the_win_rate(exponent, expected_bid):
    # With prices uniform from 0 to 10, (6 - b) (b / 10)^k is highest at b = 6 k / (k + 1).
    bids = np.arange(1, 101) * 100_000
    requests = Requests(np.zeros(1, np.int64), predictions={SHADING_PREDICTOR.key: np.linspace(1, 0, 101)[None]})
    generator, compute_bids = create_stages(lambda _: np.array([6.0]), bids.tolist(), np.array([0.0, 1.0]), exponent)
    assert compute_bids(generator.generate(requests), 0.0, requests.floor).tolist() == [expected_bid]
