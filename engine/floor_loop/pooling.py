"""Shrinks noisy estimates for segments toward a model that is additive over the fields."""

import itertools

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array, diags_array

from bidreplay.engine.core.arrays import Floats

_PRIOR_SCALES = (0.03, 0.1, 0.3, 1.0)
"""The candidates for the standard deviation of a field value's effect, and for that of a segment's own effect."""


def pool_estimates(estimates: Floats, precisions: Floats, value_indicators: csr_array) -> Floats:
    """Return the posterior mean of each segment's value under a Gaussian random-effects model with prior mean 0.

    The two prior standard deviations maximize the marginal likelihood.

    Args:
        estimates: Each segment's own estimate.
        precisions: The reciprocal of its variance, or 0 for a segment without data.
        value_indicators: The field values of each segment, shape (segment_count, value_count).
    """
    value_count = value_indicators.shape[1]
    best_deviance, best_means = np.inf, estimates
    for value_scale, segment_scale in itertools.product(_PRIOR_SCALES, repeat=2):
        variance_ratios = precisions * segment_scale**2
        weights = precisions / (1 + variance_ratios)
        gram_matrix = (value_indicators.T @ diags_array(weights) @ value_indicators).toarray()
        factor = cho_factor(gram_matrix * value_scale**2 + np.eye(value_count))
        projections = value_indicators.T @ (weights * estimates)
        value_effects = cho_solve(factor, projections) * value_scale**2
        log_determinant = np.log1p(variance_ratios).sum() + 2 * np.log(np.diag(factor[0])).sum()
        deviance = log_determinant + weights @ estimates**2 - projections @ value_effects
        if deviance < best_deviance:
            additive_means = value_indicators @ value_effects
            best_deviance = deviance
            best_means = (additive_means + variance_ratios * estimates) / (1 + variance_ratios)
    return best_means
