"""Tests the confidence intervals of verdicts."""

import numpy as np
import pytest
from time_series import generate_ar1_series

from bidreplay.engine.analysis.intervals import compute_margin_of_error

TRIAL_COUNT = 200


def is_significant(differences, comparison_count=1):
    return abs(differences.sum()) > compute_margin_of_error(differences, np.ones(len(differences)), comparison_count)


@pytest.mark.parametrize(("block_count", "autocorrelation"), [(10, 0), (10, 0.9), (24, 0.9), (60, 0.8), (400, 0.9)])
@pytest.mark.parametrize("comparison_count", [1, 3])
def test_margin_limits_false_positives_to_five_percent(block_count, autocorrelation, comparison_count):
    rng = np.random.default_rng(block_count)
    false_positive_count = sum(
        any(
            is_significant(generate_ar1_series(rng, block_count, autocorrelation), comparison_count)
            for _ in range(comparison_count)
        )
        for _ in range(TRIAL_COUNT)
    )
    assert false_positive_count <= 14  # A true rate of 5% exceeds this limit with a probability of 1 in 12.


def test_gain_of_six_standard_errors_is_found_in_independent_blocks():
    rng = np.random.default_rng(0)
    detection_count = sum(is_significant(rng.standard_normal(64) + 6 / 8) for _ in range(TRIAL_COUNT))
    assert detection_count >= 0.75 * TRIAL_COUNT
