"""Fits the model of the buyers' response: one set of coefficients for the market, and a strength for each segment."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from bidreplay.engine.auction.response import PRICE_TERM_SCALES, SALE_TERM_SCALES, MeasuredResponse
from bidreplay.engine.core.arrays import Array, Floats, count_true, select_rows
from bidreplay.engine.core.money import Micros
from bidreplay.engine.floor_loop.bid_distributions import MIN_BIDS, BidDistributions
from bidreplay.engine.floor_loop.observations import Observations, ResponseObserver
from bidreplay.engine.floor_loop.pooling import pool_estimates
from bidreplay.engine.floor_loop.segments import Segments
from bidreplay.engine.floor_tests.arm_log import ArmLog

LEARNING_DAYS = 14

_HALF_LIFE_DAYS = 7
_MIN_CHANGE_SCORE = 3.5
"""The number of standard errors by which the response must differ before and after a day for a change point."""
_MIN_RELATIVE_CHANGE = 0.5
_MAX_STRENGTH = 4
_ALTERNATION_COUNT = 3
_PRIOR_SCALES = (0.2, 0.6, 1.8)
_PRIOR_PRECISION = np.diag(np.concatenate([SALE_TERM_SCALES, PRICE_TERM_SCALES]) ** -2)


@dataclass(frozen=True)
class ResponseFit:
    """A Gaussian posterior. Without observations it is the prior, whose mean is no response."""

    coefficients: Floats
    covariance: Floats
    strengths: Floats
    """Each segment's response as a multiple of the market's."""
    request_count: int
    change_day: int | None
    """The day on which the response last changed abruptly. Earlier days are not used."""

    @classmethod
    def from_observations(cls, observations: Observations, segments: Segments) -> Self:
        change_day = None
        while True:
            ages = observations.days.max(initial=0) - observations.days
            discounted = observations._replace(precisions=observations.precisions * 0.5 ** (ages / _HALF_LIFE_DAYS))
            coefficients, covariance, strengths = _fit_with_strengths(discounted, segments)
            day = _find_change_day(_scale_terms(observations, strengths), coefficients)
            if day is None:
                return cls(coefficients, covariance, strengths, round(observations.request_counts.sum()), change_day)
            change_day = day
            observations = select_rows(observations, observations.days >= day)


def fit_response(log: ArmLog, segments: Segments, fixed_floors: Micros) -> tuple[BidDistributions, ResponseFit]:
    """Estimate the unfloored bids and the buyers' response. The grid of floors includes `fixed_floors`."""
    distributions = BidDistributions.estimate(log, segments, fixed_floors)
    observations = ResponseObserver(log, segments, distributions).collect_observations()
    return distributions, ResponseFit.from_observations(observations, segments)


def measure_response(log: ArmLog) -> MeasuredResponse | None:
    """Return the whole market's recent response, or None if the log has too little of a test to measure it."""
    log = log.select_recent_days(LEARNING_DAYS)
    if count_true(log.top_bids > 0) < MIN_BIDS:
        return None
    distributions, fit = fit_response(log, Segments.from_log(log, list(log.prebid_fields)), np.empty(0, np.int64))
    if distributions.is_censored or fit.request_count < MIN_BIDS:
        return None
    segment_revenues = distributions.traffic_shares * (distributions.probabilities @ distributions.bids)
    strength = np.average(fit.strengths, weights=segment_revenues)
    return MeasuredResponse(
        coefficients=(strength * fit.coefficients).tolist(),
        covariance=(strength**2 * fit.covariance).tolist(),
        requests=fit.request_count,
    )


def _fit_with_strengths(observations: Observations, segments: Segments) -> tuple[Floats, Floats, Floats]:
    """Fit the coefficients and the strengths in turn.

    The best rules raise floors most where buyers respond most, so coefficients alone would overstate the response.
    """
    coefficients, covariance = _fit_coefficients(observations)
    strengths = np.ones(len(segments))
    for _ in range(_ALTERNATION_COUNT):
        scores, precisions = _sum_strength_evidence(
            observations, coefficients, observations.segment_indices, len(segments)
        )
        excess_strengths = (scores - precisions) / np.maximum(precisions, 1e-12)
        strengths = np.clip(
            1 + pool_estimates(excess_strengths, precisions, segments.value_indicators), 0, _MAX_STRENGTH
        )
        coefficients, covariance = _fit_coefficients(_scale_terms(observations, strengths))
    return coefficients, covariance, strengths


def _scale_terms(observations: Observations, strengths: Floats) -> Observations:
    return observations._replace(terms=observations.terms * strengths[observations.segment_indices, None])


def _fit_coefficients(observations: Observations) -> tuple[Floats, Floats]:
    """Return the posterior mean and covariance under an equal mixture of priors for weak to strong responses."""
    weighted_terms = observations.terms.T * observations.precisions
    information, projections = weighted_terms @ observations.terms, weighted_terms @ observations.responses
    prior_precisions = np.array([_PRIOR_PRECISION / scale**2 for scale in _PRIOR_SCALES])
    covariances = np.linalg.inv(information + prior_precisions)
    means = covariances @ projections
    log_determinants = np.linalg.slogdet(covariances @ prior_precisions).logabsdet
    weights = softmax((log_determinants + means @ projections) / 2)
    mean = weights @ means
    deviations = means - mean
    return mean, np.tensordot(weights, covariances, 1) + deviations.T * weights @ deviations


def _sum_strength_evidence(
    observations: Observations, coefficients: Floats, group_indices: Array, group_count: int
) -> tuple[Floats, Floats]:
    """Regress the responses on the fitted ones in each group. Return the slopes times their precisions, and those."""
    fitted = observations.terms @ coefficients
    weighted = fitted * observations.precisions
    scores, precisions = (
        np.bincount(group_indices, weighted * values, group_count).astype(np.float64)
        for values in (observations.responses, fitted)
    )
    return scores, precisions


def _find_change_day(observations: Observations, coefficients: Floats) -> int | None:
    """Return the day that best divides the observations into two different strengths of response, if any does."""
    days, day_indices = np.unique(observations.days, return_inverse=True)
    if len(days) < 2:
        return None
    scores, precisions = _sum_strength_evidence(observations, coefficients, day_indices, len(days))
    earlier_precisions = np.maximum(precisions.cumsum()[:-1], 1e-12)
    later_precisions = np.maximum(precisions[::-1].cumsum()[::-1][1:], 1e-12)
    earlier_strengths = scores.cumsum()[:-1] / earlier_precisions
    later_strengths = scores[::-1].cumsum()[::-1][1:] / later_precisions
    changes = np.abs(later_strengths - earlier_strengths)
    standard_scores = changes / np.sqrt(1 / earlier_precisions + 1 / later_precisions)
    standard_scores[changes < _MIN_RELATIVE_CHANGE] = 0
    return int(days[standard_scores.argmax() + 1]) if standard_scores.max() >= _MIN_CHANGE_SCORE else None
