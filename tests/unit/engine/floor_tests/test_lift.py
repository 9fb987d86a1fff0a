"""The lift estimator and its confidence sequence, against hand calculations and simulations."""

import numpy as np
import pytest

from bidreplay.engine.floor_tests.confidence_sequence import compute_margin, estimate_traffic_factor
from bidreplay.engine.floor_tests.lift import Comparison, estimate_lift


def compare(is_tested, outcomes, covariates=None, strata=None, clusters=None):
    count = len(outcomes)
    return estimate_lift(
        Comparison(
            np.asarray(is_tested, bool),
            np.asarray(outcomes, float),
            np.zeros(count) if covariates is None else covariates,
            np.zeros(count, int) if strata is None else np.asarray(strata),
            np.arange(count) if clusters is None else clusters,
        )
    )


def test_lift_in_one_stratum_is_the_ratio_of_means():
    assert compare([0, 0, 0, 1, 1], [1, 2, 3, 2, 4]).estimate == pytest.approx(3 / 2 - 1)


def test_lift_is_unaffected_when_an_arm_grows_on_a_day_with_higher_prices():
    is_tested = [1, 0, 0, 0, 1, 1, 1, 0]
    outcomes = [1.1, 1, 1, 1, 11, 11, 11, 10]
    assert compare(is_tested, outcomes, strata=[0] * 4 + [1] * 4).estimate == pytest.approx(0.1)


def test_lift_is_none_when_the_arms_never_ran_together():
    assert compare([0, 0, 1, 1], [1, 2, 3, 4], strata=[0, 0, 1, 1]) is None


def test_lift_is_none_when_only_a_stray_request_ran_beside_the_control():
    assert compare([1] * 501 + [0] * 50, [1] * 500 + [3] + [1] * 50, strata=[0] * 500 + [1] * 51) is None


def test_lift_has_no_standard_error_when_an_arm_has_few_sales():
    assert compare([0] * 500 + [1] * 99, [1.0] * 599).standard_error is None


@pytest.mark.parametrize("has_covariate", [False, True])
def test_standard_error_matches_the_spread_of_clustered_simulations(has_covariate):
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(500), 4)
    lifts = []
    for _ in range(300):
        is_tested = (rng.random(500) < 0.3)[clusters]
        known_factors = rng.lognormal(0, 0.6, 500)[clusters]
        outcomes = known_factors * rng.lognormal(0, 0.4, 500)[clusters] * rng.uniform(0.5, 1.5, 2000)
        covariates = known_factors if has_covariate else None
        lifts.append(compare(is_tested, outcomes * (1 + 0.2 * is_tested), covariates, clusters // 100, clusters))
    estimates, standard_errors, _ = np.array(lifts).T
    assert estimates.mean() == pytest.approx(0.2, abs=0.015)
    assert standard_errors.mean() == pytest.approx(estimates.std(), rel=0.12)
    assert (estimates.std() < 0.065) == has_covariate


def test_confidence_sequence_excludes_the_truth_in_under_five_percent_of_paths():
    look_numbers = np.arange(1, 501)
    estimates = np.random.default_rng(0).normal(0, 0.05, (2000, 500)).cumsum(axis=1) / look_numbers
    standard_errors = 0.05 / np.sqrt(look_numbers)
    margins = [compute_margin(error, 1) for error in standard_errors]
    assert 0.01 < (np.abs(estimates) > margins).any(axis=1).mean() <= 0.05
    assert (np.abs(estimates) > 1.96 * standard_errors).any(axis=1).mean() > 0.3


def test_traffic_factor_makes_the_margin_equal_to_the_lift():
    factor = estimate_traffic_factor(-0.01, 0.02, 2)
    assert compute_margin(0.02 / factor**0.5, 2) == pytest.approx(0.01)
    assert estimate_traffic_factor(0, 0.02, 2) is None
