"""Compares two floor policies under the buyers' response that a test measured."""

import math

import numpy as np
from scipy.special import ndtri

from bidreplay.engine.analysis.evidence import Endpoint, Evidence, SamplingError
from bidreplay.engine.analysis.intervals import CONFIDENCE_LEVEL, MIN_BLOCK_COUNT, compute_margin_of_error
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.auction.response import MeasuredResponse
from bidreplay.engine.core.arrays import count_true
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.metrics.floor_response import RESPONSE_TERMS, UNFLOORED_EVENTS, UNFLOORED_REVENUE

_TRANSFER_ERROR = 0.2
"""The share of the response's effect that is added to the margin, because the policy's floors were not those tested."""


def compare_under_response(
    run_metrics: RunMetrics, policy: PolicyId, baseline: PolicyId, response: MeasuredResponse, comparison_count: int
) -> Evidence | None:
    """Compare the policies on the unfloored requests, and scale to all. The result is None if there are too few."""
    blocks, baseline_blocks = run_metrics.get_paired_blocks(policy, baseline)
    if UNFLOORED_EVENTS not in blocks or count_true(has_events := blocks[UNFLOORED_EVENTS] > 0) < MIN_BLOCK_COUNT:
        return None
    scale = blocks["events"].sum() / blocks[UNFLOORED_EVENTS].sum()
    terms, baseline_terms = (
        scale * np.array([sums[name][has_events] for name in RESPONSE_TERMS]) for sums in (blocks, baseline_blocks)
    )
    coefficients = np.array(response["coefficients"])
    revenues = scale * blocks[UNFLOORED_REVENUE][has_events] + coefficients @ terms
    baseline_revenues = scale * baseline_blocks[UNFLOORED_REVENUE][has_events] + coefficients @ baseline_terms
    if baseline_revenues.sum() <= 0:
        return None

    term_differences = (terms - baseline_terms).sum(axis=1)
    standard_score = ndtri(1 - (1 - CONFIDENCE_LEVEL) / 2 / comparison_count)
    model_margin = math.hypot(
        standard_score * math.sqrt(term_differences @ np.array(response["covariance"]) @ term_differences),
        _TRANSFER_ERROR * coefficients @ term_differences,
    )
    differences = revenues - baseline_revenues
    sampling_margin = (
        compute_margin_of_error(differences, baseline_revenues, comparison_count) if differences.any() else 0
    )
    sampling_error = SamplingError(sampling_margin, len(differences))
    endpoint = Endpoint(float(differences.sum()), float(baseline_revenues.sum()), sampling_error, model_margin)
    return Evidence("response", endpoint, endpoint)
