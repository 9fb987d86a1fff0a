"""Estimates the relative lift of one arm over the control, with a standard error over clusters."""

from typing import NamedTuple

import numpy as np

from bidreplay.engine.core.arrays import Array, Floats, Mask, count_true

_MIN_EARNING_REQUESTS = 100
"""Revenue is skewed, so the normal approximation needs this many requests with revenue in each of the two arms."""
_MIN_CONCURRENT_SHARE = 0.01
"""An arm that ended before the control began still has a few requests in the control's first hour."""


class Lift(NamedTuple):
    estimate: float
    """0.02 is 2% more than the control."""
    standard_error: float | None
    """None if there is too little traffic to estimate it."""
    request_count: int
    """The requests of both arms in the strata that have both."""


class Comparison(NamedTuple):
    """The requests of one arm and of the control."""

    is_tested: Mask
    """False for the control."""
    outcomes: Floats
    covariates: Floats
    strata: Array
    clusters: Array


def estimate_lift(comparison: Comparison) -> Lift | None:
    """Regress the outcome on the arm within strata. The result is None if the arms hardly ran together.

    This weights each stratum's difference by its precision, so a change of weights or traffic causes no bias.
    """
    is_tested, outcomes, covariates, strata, clusters = comparison
    counts = np.maximum(np.bincount(strata), 1)

    def compute_stratum_means(values: Array) -> Floats:
        return np.asarray((np.bincount(strata, values) / counts)[strata])

    tested_shares = compute_stratum_means(is_tested)
    contrasts = is_tested - tested_shares
    # Summed over a stratum, the control's weights equal the precision of that stratum's difference.
    control_weights = tested_shares * ~is_tested
    total_weight = control_weights.sum()
    if not total_weight or (control_mean := _sum_products(control_weights, outcomes) / total_weight) <= 0:
        return None
    is_compared = contrasts != 0
    is_earning = is_compared & (outcomes != 0)
    deviations = outcomes - compute_stratum_means(outcomes)
    if min(count_true(is_earning & is_tested), count_true(is_earning & ~is_tested)) < _MIN_EARNING_REQUESTS:
        if count_true(is_compared & is_tested) < _MIN_CONCURRENT_SHARE * count_true(is_tested):
            return None
        return Lift(
            float(_sum_products(contrasts, deviations) / total_weight / control_mean), None, count_true(is_compared)
        )

    covariate_deviations = covariates - compute_stratum_means(covariates)
    covariate_variance = _sum_products(covariate_deviations, covariate_deviations)
    slope = _sum_products(covariate_deviations, deviations) / covariate_variance if covariate_variance else 0
    adjusted_deviations = deviations - slope * covariate_deviations
    difference = _sum_products(contrasts, adjusted_deviations) / total_weight
    lift = float(difference / control_mean)

    # The delta method: each request's influence on the ratio, summed within clusters.
    difference_influences = contrasts * (adjusted_deviations - difference * contrasts)
    mean_influences = control_weights * (deviations - difference * contrasts)
    cluster_influences = np.bincount(clusters, difference_influences - lift * mean_influences)
    standard_error = np.sqrt(_sum_products(cluster_influences, cluster_influences)) / total_weight / control_mean
    return Lift(lift, float(standard_error), count_true(is_compared))


def _sum_products(first: Floats, second: Floats) -> float:
    """Return the dot product. BLAS would start threads, which take longer than the sum and change its rounding."""
    return float(np.einsum("i,i", first, second))
