"""Finds the rows that cannot be replayed, and the reason for each rejection."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.bidders.base import MAX_CLICK_VALUE
from bidreplay.engine.core.arrays import Mask
from bidreplay.engine.core.columns import CLUSTER_COLUMN, CONVERSION_KEY_COLUMN, ColumnGroup
from bidreplay.engine.core.money import MAX_CPM
from bidreplay.replay.ingest.expressions import FLAG_ROLES, EvaluatedRows
from bidreplay.replay.ingest.notation import is_rate
from bidreplay.replay.ingest.number_notation import NumberNotation
from bidreplay.replay.ingest.parsers import cast_to_string
from bidreplay.replay.ingest.rounded_numbers import explain_rounded_number, find_rounded_numbers
from bidreplay.replay.ingest.spool import GROUP_COLUMN

type Violation = tuple[Mask, str]
"""The rows that fail one check, and their rejection reason."""

_KEY_NAMES = {
    GROUP_COLUMN: "a log.group_by column",
    CLUSTER_COLUMN: "cluster",
    CONVERSION_KEY_COLUMN: "log.conversion_key",
}
"""The columns whose equal values link rows, so that rounding them changes the results."""
_CURRENCY_PATTERN = "^[A-Z]{3}$"
_CONFLICTING_AUCTION_PATTERNS = {
    "first-price": r"^(2(\.0+)?|(2nd|second).*|other)$",
    "second-price": r"^(1(\.0+)?|(1st|first).*|other)$",
}
"""For each auction type, the values of `auction_type` that contradict it. OpenRTB's codes are 1 and 2."""


class RowValidator:
    """Checks the evaluated rows of one file or topic."""

    def __init__(
        self,
        auction: AuctionType,
        currency: str | None,
        notation: NumberNotation,
        *,
        check_auction_type: bool,
        is_time_an_operand: bool,
        is_id_joined: bool,
    ) -> None:
        self.currency = currency
        """The currency that rows must have. If it is None, the first valid code in a selected row sets it."""
        self._auction = auction
        self._notation = notation
        self._check_auction_type = check_auction_type
        self._is_time_an_operand = is_time_an_operand
        self._key_names = _KEY_NAMES | ({"id": "id"} if is_id_joined else {})

    def iter_violations(self, rows: EvaluatedRows) -> Iterator[Violation]:
        """Yield the result of each check. A row that fails several is rejected for the first.

        A row that `log.where` does not select is checked only for errors that make that condition unreliable.
        """
        for reason, has_error in rows.operand_errors.items():
            yield has_error, reason
        if GROUP_COLUMN in rows.columns:
            has_no_group = np.asarray(rows.columns[GROUP_COLUMN].is_null())
            yield rows.is_selected & has_no_group, "a log.group_by column is missing"
        for key, name in self._key_names.items():
            if key in rows.columns and (is_rounded := find_rounded_numbers(rows.columns[key])) is not None:
                yield rows.is_selected & is_rounded, explain_rounded_number(name)
        # Amounts in different currencies, or from different auction types, must never be added.
        if _has_values(rows, "currency"):
            yield from self._validate_currencies(rows)
        if self.currency is not None and _has_values(rows, "floor_currency"):
            is_different = _find_other_codes(
                pc.utf8_upper(cast_to_string(rows.columns["floor_currency"])), self.currency
            )
            reason = f"floor_currency is not {self.currency}; set log.currency, and give its rate in log.exchange_rates"
            yield rows.is_selected & is_different & (rows.numbers.get("floor", 0) > 0), reason
        if self._check_auction_type and _has_values(rows, "auction_type"):
            yield self._validate_auction_types(rows)
        for reason, has_error in rows.time_errors.items():
            yield has_error & (rows.is_selected | self._is_time_an_operand), reason
        yield from _validate_flags(rows)
        yield from self._validate_amounts(rows)

    def _validate_currencies(self, rows: EvaluatedRows) -> Iterator[Violation]:
        codes = pc.utf8_upper(cast_to_string(rows.columns["currency"]))
        is_valid_code = _match_pattern(codes, _CURRENCY_PATTERN)
        if self.currency is None:
            valid_codes = codes.filter(rows.is_selected & is_valid_code)
            self.currency = valid_codes[0].as_py() if len(valid_codes) else None
        is_malformed = np.asarray(codes.is_valid()) & ~is_valid_code
        yield rows.is_selected & is_malformed, "currency is not a single code such as USD"
        reason = (
            f"currency is not {self.currency}; set log.currency, and convert other currencies with log.exchange_rates "
            "or exclude them with log.where"
        )
        yield rows.is_selected & _find_other_codes(codes, self.currency or ""), reason

    def _validate_auction_types(self, rows: EvaluatedRows) -> Violation:
        auction_types = cast_to_string(rows.columns["auction_type"])
        is_conflicting = _match_pattern(auction_types, _CONFLICTING_AUCTION_PATTERNS[self._auction], ignore_case=True)
        reason = f"the row is not a {self._auction} auction; set auction.type, and exclude other types with log.where"
        return rows.is_selected & is_conflicting, reason

    def _validate_amounts(self, rows: EvaluatedRows) -> Iterator[Violation]:
        numbers = rows.numbers
        is_checked = {key: _find_selected_values(rows, key) for key in numbers if key not in FLAG_ROLES}
        if "price" in numbers and "sold" in numbers:
            yield rows.is_selected & (numbers["sold"] == 1) & ~is_checked["price"], "the row is sold but has no price"
        for key, has_value in is_checked.items():
            name = ColumnGroup.RATE.parse_key(ColumnGroup.AMOUNT.parse_key(key))
            non_cpm_limit = 1 if is_rate(key) else MAX_CLICK_VALUE if key == "value" else None
            limit = non_cpm_limit or MAX_CPM
            yield has_value & np.isnan(numbers[key]), self._notation.explain_invalid_number(name)
            yield has_value & (numbers[key] < 0), f"{name} is negative"
            advice = "" if non_cpm_limit else " (if it is in micros, divide it by 1e6 in log.columns)"
            yield has_value & (numbers[key] > limit), f"{name} is above {limit:,}{advice}"
        if self._auction == "second-price" and "price" in numbers and "second" in numbers:
            is_inverted = is_checked["price"] & (numbers["second"] > numbers["price"])
            if "sold" in numbers:  # In an unsold row, a price of 0 is a placeholder.
                is_inverted &= (numbers["sold"] != 0) | (numbers["price"] != 0)
            yield is_inverted, "the second bid is above the price"


def _validate_flags(rows: EvaluatedRows) -> Iterator[Violation]:
    for role in FLAG_ROLES:
        if role not in rows.numbers:
            continue
        values = rows.numbers[role]
        is_valid = (values == 0) | (values == 1)
        if role in {"click", "conversion"}:  # A count of several is accepted as one.
            is_valid |= (values > 1) & (values == np.floor(values))
        yield _find_selected_values(rows, role) & ~is_valid, f"{role} is neither 1 nor 0, true nor false"


def _find_other_codes(codes: pa.Array, currency: str) -> Mask:
    return np.asarray(pc.not_equal(codes, currency).fill_null(False))


def _has_values(rows: EvaluatedRows, key: str) -> bool:
    return key in rows.columns and rows.columns[key].null_count < len(rows.is_selected)


def _find_selected_values(rows: EvaluatedRows, key: str) -> Mask:
    """Return the mask of the selected rows in which the column `key` is not null."""
    column = rows.columns[key]
    return rows.is_selected & np.asarray(column.is_valid()) if column.null_count else rows.is_selected


def _match_pattern(strings: pa.Array, pattern: str, *, ignore_case: bool = False) -> Mask:
    return np.asarray(pc.match_substring_regex(strings, pattern, ignore_case=ignore_case).fill_null(False))
