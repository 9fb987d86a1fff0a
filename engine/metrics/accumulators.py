"""The building blocks of accumulators. They hold only integers, so sums do not depend on how events are batched."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic_core import core_schema

from bidreplay.engine.core.arrays import Array, Integers, count_true

_POWERS_OF_TEN = 10 ** np.arange(19)
_SIGNIFICANT_DIGITS = 4
_MAX_UNMERGED_KEYS = 50_000
_MAX_UNMERGED_PARTS = 200
_MIN_DENSE_KEY_COUNT = 1000
_MAX_SPAN_PER_KEY = 64


@dataclass(frozen=True)
class Accumulator:
    """A dataclass whose instances are merged by adding them field by field."""

    def __add__(self, other: Self) -> Self:
        return self._combine_fields(other, operator.add)

    def __sub__(self, other: Self) -> Self:
        return self._combine_fields(other, operator.sub)

    def _combine_fields(self, other: Self, operation: Callable[[Any, Any], Any]) -> Self:
        # The constructor of a frozen dataclass takes longer than the arithmetic.
        result = object.__new__(type(self))
        fields = vars(self)
        vars(result).update(
            zip(fields, map(operation, fields.values(), vars(other).values(), strict=True), strict=True)
        )
        return result


class Histogram:
    """Integer weights summed by integer key. Merging is deferred until the parts grow large or are read."""

    def __init__(self, parts: Sequence[Integers] = (), merged_key_count: int = 0, key_count: int = 0) -> None:
        self._parts = list(parts)
        self._merged_key_count = merged_key_count
        self._key_count = key_count

    @classmethod
    def from_weights(cls, keys: Integers, *weights: Integers) -> Self:
        """Create a histogram with one or more weights for each of `keys`. Without weights, keys are counted."""
        part = np.array([keys, *(weights or [np.ones_like(keys)])])
        return cls([part], key_count=len(keys)) if len(keys) else cls()

    @classmethod
    def from_merged(cls, entries: Integers) -> Self:
        """Create a histogram from an array in the form that `to_array` returns."""
        return cls([entries], entries.shape[1], entries.shape[1])

    def __add__(self, other: Histogram) -> Histogram:
        if not other._key_count:
            return self
        total = Histogram(self._parts + other._parts, self._merged_key_count, self._key_count + other._key_count)
        has_many_keys = total._key_count > 2 * total._merged_key_count + _MAX_UNMERGED_KEYS
        if has_many_keys or len(total._parts) > _MAX_UNMERGED_PARTS:
            total._merge_parts()
        return total

    def __sub__(self, other: Histogram) -> Histogram:
        """Subtract the weights. Unless `other` is empty, the keys whose weights are then all 0 are removed."""
        if not other:
            return self
        entries = other.to_array()
        difference = (self + Histogram.from_weights(entries[0], *-entries[1:])).to_array()
        return Histogram.from_weights(*difference[:, difference[1:].any(axis=0)])

    def __bool__(self) -> bool:
        return bool(self._key_count)

    def to_array(self) -> Integers:
        """Return the sorted distinct keys in the first row, followed by one row for each weight."""
        if self._key_count > self._merged_key_count:
            self._merge_parts()
        return self._parts[0] if self else np.empty((0, 0), np.int64)

    def _merge_parts(self) -> None:
        entries = np.concatenate(self._parts, axis=1)
        merged = _merge_dense_keys(entries) if _has_dense_keys(entries[0]) else _merge_sparse_keys(entries)
        self._parts = [merged]
        self._merged_key_count = self._key_count = merged.shape[1]

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        serialization = core_schema.plain_serializer_function_ser_schema(lambda value: value.to_array().tolist())
        return core_schema.no_info_plain_validator_function(
            lambda rows: cls.from_weights(*np.array(rows, np.int64)) if rows else cls(), serialization=serialization
        )


def _has_dense_keys(keys: Integers) -> bool:
    return len(keys) >= _MIN_DENSE_KEY_COUNT and int(keys.max()) - int(keys.min()) < _MAX_SPAN_PER_KEY * len(keys)


def _merge_dense_keys(entries: Integers) -> Integers:
    """Sum the weights by key through a table of the keys' range, which is faster than sorting them."""
    min_key = entries[0].min()
    offsets = entries[0] - min_key
    is_used = np.zeros(offsets.max() + 1, bool)
    is_used[offsets] = True
    used_offsets = np.flatnonzero(is_used)
    ranks = np.empty(len(is_used), np.intp)
    ranks[used_offsets] = np.arange(len(used_offsets))
    entry_ranks = ranks.take(offsets)
    merged = np.zeros((len(entries), len(used_offsets)), np.int64)
    merged[0] = used_offsets + min_key
    for sums, weights in zip(merged[1:], entries[1:], strict=True):
        np.add.at(sums, entry_ranks, weights)
    return merged


def _merge_sparse_keys(entries: Integers) -> Integers:
    entries = entries.take(entries[0].argsort(), axis=1)
    key_starts = np.append(0, np.flatnonzero(entries[0, 1:] != entries[0, :-1]) + 1)
    return np.vstack([entries[0, key_starts], np.add.reduceat(entries[1:], key_starts, axis=1)])


def round_significant(amounts: Integers | int) -> Integers:
    """Round to four significant digits. The error is at most 0.05%, and round amounts are unchanged."""
    digit_counts = _POWERS_OF_TEN.searchsorted(np.abs(amounts), "right")
    units = _POWERS_OF_TEN[np.maximum(digit_counts - _SIGNIFICANT_DIGITS, 0)]
    return np.asarray((amounts + units // 2) // units * units)


def sum_exactly(amounts: Integers) -> int:
    """Sum int64 values whose total may exceed 64 bits."""
    if not len(amounts):
        return 0
    return (int((amounts >> 32).sum()) << 32) + int((amounts & 0xFFFFFFFF).sum())


def sum_groups_exactly(amounts: Array, group_indices: Array, group_count: int) -> list[int]:
    """Sum integers or booleans by group, as `sum_exactly` does."""
    if amounts.dtype == bool and group_count == 1:
        return [count_true(amounts)]
    if amounts.dtype == bool:
        return list(np.bincount(group_indices[amounts], minlength=group_count).tolist())
    if group_count == 1:
        return [sum_exactly(amounts)]
    sums = np.zeros((2, group_count), np.int64)
    np.add.at(sums[0], group_indices, amounts >> 32)
    np.add.at(sums[1], group_indices, amounts & 0xFFFFFFFF)
    return [(high << 32) + low for high, low in sums.T.tolist()]


def sum_squares(amounts: Integers) -> int:
    """Sum the squares of `amounts`, to within 0.1%, without overflow."""
    if np.abs(amounts).max(initial=0) < 2**31:
        return sum_exactly(amounts * amounts)
    shifts = np.where(np.abs(amounts) < 2**31, 0, 20)
    squares = (amounts >> shifts) ** 2
    return sum_exactly(squares[shifts == 0]) + (sum_exactly(squares[shifts > 0]) << 40)


def compute_estimate_interval(
    estimate: int, model_shortfall: int, model_excess: int, squares: int
) -> tuple[float, float]:
    """Return the 95% interval of a total at drawn prices.

    Args:
        estimate: The total.
        model_shortfall: How much lower the total is at the least favorable plausible prices.
        model_excess: How much higher it is at the most favorable ones.
        squares: The sum of squares of the amounts that draws decided. The draws and the true prices each contribute
            at most this variance.
    """
    sampling_margin = 1.96 * math.sqrt(2 * squares)
    return estimate - math.hypot(model_shortfall, sampling_margin), estimate + math.hypot(model_excess, sampling_margin)


def safe_divide(numerator: float, denominator: float) -> float | None:
    """Return the quotient, or None if `denominator` is 0."""
    return numerator / denominator if denominator else None
