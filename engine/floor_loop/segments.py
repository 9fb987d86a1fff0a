"""Groups requests into segments, which have the same value in every Prebid field."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from bidreplay.engine.core.arrays import Array, Floats, subsample_evenly
from bidreplay.engine.core.forward_selection import select_forward
from bidreplay.engine.floor_tests.arm_log import ArmLog, Categories
from bidreplay.engine.floors.prebid.rules import PrebidRuleSet, RuleKey

_MAX_SEGMENTS = 4000
_MAX_FIELD_VALUES = 500
_MAX_SELECTION_REQUESTS = 100_000
_MIN_VARIANCE_GAIN = 0.002
_PRIOR_REQUESTS = 10


@dataclass(frozen=True)
class Segments:
    fields: list[str]
    keys: list[RuleKey]
    """A rare value is replaced by the empty string, which only a wildcard matches."""
    indices: Array
    """The index in `keys` of each request's segment."""

    @classmethod
    def from_log(cls, log: ArmLog, fields: Sequence[str]) -> Self:
        if not fields:
            return cls([], [()], np.zeros(len(log), np.intp))
        max_value_count = _MAX_FIELD_VALUES
        while True:
            columns = [log.prebid_fields[field].keep_frequent_values(max_value_count) for field in fields]
            first_rows, indices = _find_combinations(columns)
            if len(first_rows) <= _MAX_SEGMENTS:
                keys = [tuple(column.values[column.codes[row]] for column in columns) for row in first_rows]
                return cls(list(fields), keys, indices)
            max_value_count //= 2

    def __len__(self) -> int:
        return len(self.keys)

    def sum_rows(self, rows: Array | slice, weights: Array | None = None) -> Floats:
        """Return each segment's sum of `weights`, which has one element for each of `rows`."""
        return np.bincount(self.indices[rows], weights, len(self)).astype(np.float64)

    def match_floors(self, rule_set: PrebidRuleSet) -> Floats:
        """Return each segment's floor as a CPM. A field that the segments lack matches only the wildcard."""
        rules = []
        for key in self.keys:
            values_by_field = dict(zip(self.fields, key, strict=True))
            rules.append(rule_set.find_rule(tuple(values_by_field.get(field, "") for field in rule_set.fields)))
        return np.array([0 if rule is None else rule_set.floors[rule] for rule in rules], np.float64)

    @cached_property
    def value_indicators(self) -> csr_array:
        """One row for each segment and one column for each value of each field, which is 1 where the segment has it."""
        columns_by_value: dict[tuple[int, str], int] = {}
        columns = [
            columns_by_value.setdefault(value, len(columns_by_value)) for key in self.keys for value in enumerate(key)
        ]
        rows = np.repeat(np.arange(len(self)), len(self.fields))
        shape = len(self), len(columns_by_value)
        return csr_array((np.ones(len(rows)), (rows, np.array(columns, np.intp))), shape=shape)


def select_fields(log: ArmLog, max_count: int) -> list[str]:
    """Select at most `max_count` of the log's fields, by forward selection on the variance of the log top bid."""
    candidates = list(log.prebid_fields)
    sample = log.select_rows(subsample_evenly(np.flatnonzero(log.top_bids), _MAX_SELECTION_REQUESTS))
    if len(candidates) <= max_count or not len(sample):
        return candidates[:max_count]
    deviations = np.log(sample.top_bids) - np.log(sample.top_bids).mean()

    def compute_explained_share(fields: Sequence[str]) -> float:
        _, indices = _find_combinations([sample.prebid_fields[field] for field in fields])
        sums, counts = np.bincount(indices, deviations)[indices], np.bincount(indices)[indices]
        residuals = deviations - (sums - deviations) / (counts - 1 + _PRIOR_REQUESTS)  # Leave-one-out means.
        return float(1 - residuals.var() / max(deviations.var(), 1e-12))

    return select_forward(candidates, max_count, lambda fields: (compute_explained_share(fields), _MIN_VARIANCE_GAIN))


def _find_combinations(columns: Sequence[Categories]) -> tuple[Array, Array]:
    """Return the first row of each distinct combination of values, and the index of each row's combination."""
    indices = np.zeros(len(columns[0].codes), np.int64)
    for column in columns:
        combined_codes = indices * len(column.values) + column.codes
        indices = (np.cumsum(np.bincount(combined_codes) > 0) - 1)[combined_codes]
    first_rows = np.zeros(indices.max() + 1, np.intp)
    first_rows[indices[::-1]] = np.arange(len(indices))[::-1]
    return first_rows, indices
