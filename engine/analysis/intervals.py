"""Confidence intervals for a sum of differences over blocks of events, which may be strongly autocorrelated.

The residuals are modeled as white noise plus a first-order autoregression. A short series cannot identify that
autoregression, so the interval averages over every correlation time and variance ratio that the series leaves
plausible. It therefore widens by as much as persistence cannot be ruled out.
"""

import math
from functools import lru_cache

import numpy as np
from scipy.fft import dct
from scipy.special import softmax, stdtr

from bidreplay.engine.core.arrays import Floats
from bidreplay.engine.metrics.blocks import MAX_BLOCK_COUNT

CONFIDENCE_LEVEL = 0.95
MIN_BLOCK_COUNT = 10
"""The minimum number of blocks with a nonzero difference. Fewer would all have the same sign too often by chance."""

_RELATIVE_CORRELATION_TIMES = np.geomspace(0.01, 4, 14)
"""As fractions of the length of the series."""
_VARIANCE_RATIOS = np.geomspace(0.01, 1000, 11)
"""The variance of the autoregression over that of the white noise."""
_BISECTION_STEPS = 24


def compute_margin_of_error(differences: Floats, block_sizes: Floats, comparison_count: int) -> float:
    """Compute the half-width of a confidence interval for the sum of `differences`.

    Args:
        differences: The policy's measure minus its baseline's, shape (block_count,). At least one must be nonzero.
        block_sizes: The volume of each block, shape (block_count,). Variation in `differences` that is proportional
            to it, such as daily seasonality, is not counted as noise.
        comparison_count: The number of intervals that must hold simultaneously (Bonferroni correction).
    """
    residuals = _compute_residuals(differences, block_sizes)
    block_count = min(len(residuals), MAX_BLOCK_COUNT)
    residuals = np.add.reduceat(residuals, np.arange(block_count) * len(residuals) // block_count)

    # The cosine transform nearly diagonalizes every candidate covariance. Its first coefficient is the scaled sum.
    variances, log_priors = _get_candidate_models(block_count)
    degrees_of_freedom = block_count - 1
    squared_coefficients = dct(residuals, norm="ortho")[1:] ** 2
    scales = (squared_coefficients / variances[:, 1:]).mean(axis=1) + np.finfo(float).tiny
    log_likelihoods = -(np.log(variances[:, 1:]).sum(axis=1) + degrees_of_freedom * np.log(scales)) / 2
    weights = softmax(log_priors + log_likelihoods)
    # Add the variance of one typical block, because even after constant differences the next could change sign.
    added_variance = float(np.abs(differences[differences != 0]).mean()) ** 2
    standard_errors = np.sqrt(block_count * variances[:, 0] * scales + added_variance)

    tail_probability = (1 - CONFIDENCE_LEVEL) / 2 / comparison_count
    low, high = float(standard_errors.min()), 100 * float(standard_errors.max())
    for _ in range(_BISECTION_STEPS):
        margin = math.sqrt(low) * math.sqrt(high)
        is_too_narrow = weights @ stdtr(degrees_of_freedom, -margin / standard_errors) > tail_probability
        low, high = (margin, high) if is_too_narrow else (low, margin)
    return high


def _compute_residuals(differences: Floats, block_sizes: Floats) -> Floats:
    """Subtract a mean that is either proportional to `block_sizes` or constant, whichever fits better."""
    proportional_shares = block_sizes / block_sizes.sum()
    equal_shares = np.full(len(block_sizes), 1 / len(block_sizes))
    candidates = [differences - differences.sum() * shares for shares in (proportional_shares, equal_shares)]
    return min(candidates, key=lambda residuals: residuals @ residuals)


@lru_cache(maxsize=MAX_BLOCK_COUNT)
def _get_candidate_models(block_count: int) -> tuple[Floats, Floats]:
    """Return the variance of each cosine coefficient, shape (model_count, block_count), and each model's log prior."""
    basis = dct(np.eye(block_count), norm="ortho", axis=0)
    lags = np.abs(np.subtract.outer(np.arange(block_count), np.arange(block_count)))
    variances, log_priors = [], []
    for relative_time in _RELATIVE_CORRELATION_TIMES:
        spectrum = ((basis @ np.exp(-lags / (relative_time * block_count))) * basis).sum(axis=1)
        for ratio in _VARIANCE_RATIOS:
            variances.append(1 + ratio * spectrum)
            log_priors.append(_compute_log_prior(relative_time, ratio))
    return np.array(variances), np.array(log_priors)


def _compute_log_prior(relative_time: float, variance_ratio: float) -> float:
    """Favor long correlation times where the autoregression dominates, and short ones where white noise does.

    The first keeps the error rate on short, smooth series. The second keeps the power on independent blocks, which can
    never rule out a weak and slow component. benchmarks/verdicts.py measures both.
    """
    dominance = variance_ratio / (variance_ratio + 400)
    return 0.7 * math.log(variance_ratio) + (1.2 * dominance - 0.5) * math.log(10 * relative_time)
