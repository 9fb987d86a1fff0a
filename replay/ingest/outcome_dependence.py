"""Statistical tests of whether a column's presence depends on the outcome, and of whether it varies between bids."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array, Mask, get_optional_column, to_numpy
from bidreplay.engine.core.columns import PAID_COLUMN
from bidreplay.engine.core.events import Outcomes

_MIN_EXPECTED_EXCEPTIONS = 10
"""A condition implies a label only if an independent condition would hold in this many rows without the label."""
_MAX_EXCEPTION_RATIO = 0.005
"""The ratio of observed to expected exceptions that an implication tolerates, as logs have a few inconsistent rows."""
_MAJORITY_COVERAGE = 0.5
_FULL_COVERAGE = 0.98
_MAX_VARYING_SHARE = 0.005
"""A column is per bid if it varies within more than this share of the auctions that have several rows."""
_PLACEHOLDER_PATTERN = r"^(0(\.0+)?|-1|false|f|no|n|na|n/a|null|none|\\n|-)$"


@dataclass(frozen=True)
class AuctionLabels:
    """What happened in each auction of a sample. Each mask has shape (event_count,)."""

    FILLED_ON_BIDS: ClassVar = "it is filled only where there was a bid"

    is_won: Mask
    is_clicked: Mask
    has_bid: Mask
    """True where the buyer bid. In a publisher's log it is true everywhere."""

    @classmethod
    def from_events(cls, events: pa.RecordBatch) -> Self:
        bids = get_optional_column(events, "bid")
        outcomes = Outcomes.from_batch(events)
        is_won = (to_numpy(events, PAID_COLUMN) > 0) | ((outcomes.high == 0) & ~outcomes.unsold)
        return cls(is_won, outcomes.click == 1, np.ones(len(events), bool) if bids is None else bids > 0)

    def explain_presence(self, column: pa.Array) -> str | None:
        """Return, as a clause, the outcome on which the presence of a value in the string `column` depends, if any."""
        is_present = np.asarray(column.is_valid())
        is_placeholder = pc.match_substring_regex(column, _PLACEHOLDER_PATTERN, ignore_case=True).fill_null(True)
        is_set = ~np.asarray(is_placeholder)
        # A rare attribute of a request can imply a bid or a loss, so it must also cover most rows that have the label.
        tests = [
            (self.is_won, 0, "it is filled only where the auction was won or sold"),
            (self.has_bid, _MAJORITY_COVERAGE, self.FILLED_ON_BIDS),
            (self.has_bid & ~self.is_won, _MAJORITY_COVERAGE, "it is filled only where the auction was lost or unsold"),
            (~self.has_bid, _MAJORITY_COVERAGE, "it is filled only where there was no bid"),
        ]
        if self.implies_click(is_set):
            return "it is set only where there was a click"
        for label, min_coverage, reason in tests:
            if _implies(is_present, label, min_coverage) or _implies(is_set, label, _FULL_COVERAGE):
                return reason
        return None

    def implies_click(self, condition: Mask) -> bool:
        """Return whether `condition` holds only in clicked auctions, and in too many of them to be chance."""
        return _implies(condition, self.is_clicked, min_coverage=0)


def is_per_bid(column: pa.Array, auction_keys: pa.Array) -> bool:
    """Return whether `column` differs between rows that have the same auction key. Null counts as a value."""
    auctions = _encode_categories(auction_keys)
    values = _encode_categories(column)
    _, first_rows, row_counts = np.unique(auctions, return_index=True, return_counts=True)
    varying_auctions = np.unique(auctions[values != values[first_rows][auctions]])
    return bool(len(varying_auctions) > _MAX_VARYING_SHARE * np.count_nonzero(row_counts > 1))


def _encode_categories(column: pa.Array) -> Array:
    return np.asarray(column.dictionary_encode(null_encoding="encode").indices)


def _implies(condition: Mask, label: Mask, min_coverage: float) -> bool:
    """Return whether `condition` holds only with `label`, and in at least `min_coverage` of the rows that have it."""
    if not condition.any() or np.count_nonzero(condition & label) < min_coverage * np.count_nonzero(label):
        return False
    expected_count = np.count_nonzero(condition) * np.count_nonzero(~label) / len(label)
    exception_count = np.count_nonzero(condition & ~label)
    return bool(expected_count >= _MIN_EXPECTED_EXCEPTIONS and exception_count <= _MAX_EXCEPTION_RATIO * expected_count)
