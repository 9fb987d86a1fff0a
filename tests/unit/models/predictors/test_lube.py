"""The coverage-width criterion of lower-upper bound estimation."""

import numpy as np
import pytest

from bidreplay.models.predictors import lube

PRICES = np.arange(1.0, 11)


def test_criterion_is_mean_width_when_coverage_meets_target():
    assert lube.compute_criterion(np.full(10, 3.0), PRICES, risk=0.3) == 7


def test_criterion_has_exponential_penalty_when_coverage_is_below_target():
    # A floor of 5 covers 60% of the prices, which is 0.1 below the target.
    assert lube.compute_criterion(np.full(10, 5.0), PRICES, risk=0.3) == pytest.approx(5 * (1 + np.exp(50 * 0.1)))
