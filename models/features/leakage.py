"""Detects target leakage: columns that reveal an auction's outcome, and so must not be selected as features."""

import re

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Array, Mask, subsample_evenly
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.money import UNBOUNDED
from bidreplay.engine.core.text_numbers import parse_text_numbers

_OUTCOME_NAME_PATTERN = re.compile(
    r"(^|[^a-z])(winn\w+|won|buyer|bidder|advertiser|creative|dsp|revenue|earnings|e?cpm|price|paid|cost|spend"
    r"|bids?|clicks?|clicked|conversions?|filled|sold|unsold)($|[^a-z])"
)
_MAX_SAMPLE_SIZE = 100_000
_MIN_SAMPLE_SIZE = 20
"""The number of events that a test needs: in each class for a label, and in total for a correlation."""
_MAX_ERROR_RATIO = 0.03
"""A column predicts a label if its errors are at most this share of the minority class."""
_MIN_RANK_CORRELATION = 0.97


def detect_leakage(name: str, column: pa.Array, outcomes: Outcomes) -> str | None:
    """Return the reason for which the string column `name` leaks `outcomes`, as a clause, or None if it does not."""
    if _OUTCOME_NAME_PATTERN.search(name):
        return "its name indicates a value that is known only after the auction"
    row_indices = subsample_evenly(np.arange(len(column)), _MAX_SAMPLE_SIZE)
    column = column.take(row_indices)
    outcomes = outcomes[row_indices]
    categories = np.asarray(column.dictionary_encode(null_encoding="encode").indices)
    if _is_predictive(categories, outcomes.unsold):
        return "it reveals which events were unsold"
    if _is_predictive(categories, outcomes.high == UNBOUNDED):
        return "it reveals which auctions were lost"
    if _is_predictive(categories, (outcomes.high == UNBOUNDED) & (outcomes.low <= 0)):
        return "it reveals which requests were bid on"
    if _is_predictive(categories[outcomes.is_shown], outcomes.click[outcomes.is_shown] == 1):
        return "it reveals which ads were clicked"
    if _is_rank_correlated(column.filter(outcomes.is_exact), outcomes.low[outcomes.is_exact]):
        return "it is almost perfectly correlated with the price"
    return None


def _is_predictive(categories: Array, labels: Mask) -> bool:
    """Return whether each category's majority label on the even rows predicts the odd rows almost perfectly."""
    if _count_minority_class(labels) < _MIN_SAMPLE_SIZE:
        return False
    category_count = categories.max() + 1
    positive_counts = np.bincount(categories[::2], weights=labels[::2], minlength=category_count)
    total_counts = np.bincount(categories[::2], minlength=category_count)
    # Pool the categories that occur at most once, so that they also predict the label of unseen categories.
    is_rare = total_counts <= 1
    positive_counts[is_rare] = positive_counts[is_rare].sum()
    total_counts[is_rare] = total_counts[is_rare].sum()
    majority_labels = 2 * positive_counts > total_counts
    error_count = np.count_nonzero(majority_labels[categories[1::2]] != labels[1::2])
    return bool(error_count <= _MAX_ERROR_RATIO * _count_minority_class(labels[1::2]))


def _count_minority_class(labels: Mask) -> int:
    return int(min(labels.sum(), (~labels).sum()))


def _is_rank_correlated(column: pa.Array, prices: Array) -> bool:
    """Return whether `column` is mostly numeric and has a Spearman correlation near 1 or -1 with `prices`."""
    numbers = parse_text_numbers(column)
    is_number = ~np.isnan(numbers)
    if is_number.sum() < max(_MIN_SAMPLE_SIZE, len(column) // 2):
        return False
    numbers = numbers[is_number]
    prices = prices[is_number]
    if np.ptp(numbers) == 0 or np.ptp(prices) == 0:
        return False  # The correlation with a constant is undefined.

    from scipy.stats import spearmanr  # The import is slow, and a replay with a trained model does not need it.

    return abs(float(spearmanr(numbers, prices).statistic)) > _MIN_RANK_CORRELATION
