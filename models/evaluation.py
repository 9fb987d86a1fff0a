"""Validation metrics for floors and click predictions."""

import numpy as np

from bidreplay.engine.core.arrays import Array
from bidreplay.models.base import FitReport

_COVERAGE_TOLERANCE = 0.01
_SHORTFALL_PENALTY = 10


def compute_coverage(floors: Array, prices: Array) -> tuple[float, float]:
    """Return PICP, the share of events with floor <= price, and the mean floor with uncovered events counted as 0."""
    is_covered = floors <= prices
    return float(is_covered.mean()), float((floors * is_covered).mean())


def build_coverage_report(floors: Array, prices: Array) -> FitReport:
    """Return the `picp` and `captured` metrics of `floors`. Both arrays hold CPMs."""
    picp, captured = compute_coverage(floors, prices)
    return {"picp": picp, "captured": captured}


def score_floors(floors: Array, prices: Array, risk: float) -> float:
    """Return the score by which floor weights are selected: `captured`, penalized if PICP is below `1 - risk`.

    Both arrays must be divided by the mean price, because the penalty is in that unit.
    """
    picp, captured = compute_coverage(floors, prices)
    shortfall = max(0, 1 - risk - _COVERAGE_TOLERANCE - picp)
    return captured - _SHORTFALL_PENALTY * shortfall


def compute_log_losses(logits: Array, clicks: Array) -> Array:
    """Return the binary cross-entropy of each event, in nats."""
    return np.asarray(np.logaddexp(0, logits) - clicks * logits)


def compute_auc(scores: Array, clicks: Array) -> float | None:
    """Return the area under the ROC curve, with ties counted as half, or None if `clicks` has only one class."""
    positives = scores[clicks == 1]
    negatives = np.sort(scores[clicks == 0])
    pair_count = len(positives) * len(negatives)
    if not pair_count:
        return None
    doubled_wins = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return int(doubled_wins.sum()) / (2 * pair_count)
