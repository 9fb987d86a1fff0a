"""Selects a limited number of Prebid rules, given what each floor is worth in each segment.

A segment is the set of events that have the same value in every field. A rule covers one segment or, through
wildcards, several.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import orjson
from scipy.sparse import csr_array

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.floors.prebid.rules import WILDCARD, RuleKey

_RULE_OVERHEAD_BYTES = 16
"""The size of a rule's floor and punctuation in JSON."""
_GAIN_SEARCH_STEPS = 24


@dataclass(frozen=True)
class RuleLimits:
    max_rules: int
    max_bytes: int
    """The maximum size of the rules in JSON."""
    max_fields: int | None = None
    """The maximum number of fields to select by their gain. None uses every field."""


class SelectedRules(NamedTuple):
    """Floors are given as the indices of cells, which are the columns of the values."""

    rule_cells: dict[RuleKey, int]
    segment_cells: Array


@dataclass(frozen=True)
class _RuleGroup:
    """The candidate rules that have wildcards in the same fields."""

    keys: list[RuleKey]
    rule_indices: Array
    """The index in `keys` of the rule that covers each segment."""
    byte_sizes: Array
    """The size of each rule in JSON, or infinity if the rule cannot be expressed."""


@dataclass(frozen=True)
class RuleSelector:
    """Selects the rules that gain the most over the less specific rules that they override."""

    segments: Sequence[RuleKey]
    """Distinct keys. An empty value gets no rule of its own."""
    limits: RuleLimits

    def sum_by_rule(self, values: Array) -> list[Array]:
        """Sum `values`, shape (segment_count, cell_count), for every candidate rule. The last item equals `values`."""
        return [sum_by_group(values, group.rule_indices) for group in self._rule_groups]

    def select_rules(self, rule_values: Sequence[Array]) -> SelectedRules:
        """Maximize the total value. `rule_values` is a result of `sum_by_rule`."""
        segment_values = rule_values[-1]
        best_cells = [values.argmax(axis=1) for values in rule_values]

        # Bisect for the lowest minimum gain at which the rules fit within the limits.
        low, high = 0.0, float(np.ptp(segment_values, axis=1).sum())
        for _ in range(_GAIN_SEARCH_STEPS):
            min_gain = max(np.sqrt(low * high), high / 100)
            byte_sizes, _ = self._filter_rules(rule_values, best_cells, min_gain)
            if len(byte_sizes) <= self.limits.max_rules and byte_sizes.sum() <= self.limits.max_bytes:
                high = min_gain
            else:
                low = min_gain

        # Refit each rule's floor on the segments that no more specific rule has taken.
        _, rule_ids = self._filter_rules(rule_values, best_cells, high)
        used_rule_ids, rule_indices = np.unique(rule_ids, return_inverse=True)
        cells = sum_by_group(segment_values, rule_indices).argmax(axis=1)
        keys = [key for group in self._rule_groups for key in group.keys]
        rule_cells = {keys[0]: int(best_cells[0][0])}
        rule_cells |= {keys[rule_id]: int(cell) for rule_id, cell in zip(used_rule_ids, cells, strict=True)}
        return SelectedRules(rule_cells, cells[rule_indices])

    def _filter_rules(
        self, rule_values: Sequence[Array], best_cells: Sequence[Array], min_gain: float
    ) -> tuple[Array, Array]:
        """Keep the rules that gain over `min_gain`. Return their sizes, and the id of the rule for each segment."""
        segment_indices = np.arange(len(self.segments))
        segment_cells = np.zeros_like(segment_indices)
        segment_rule_ids = np.zeros_like(segment_indices)
        byte_sizes = []
        first_rule_id = 0
        for group, values, cells in zip(self._rule_groups, rule_values, best_cells, strict=True):
            overridden_values = np.bincount(group.rule_indices, rule_values[-1][segment_indices, segment_cells])
            gains = values[np.arange(len(cells)), cells] - overridden_values
            is_catch_all = first_rule_id == 0
            is_kept = (gains > min_gain) & np.isfinite(group.byte_sizes) | is_catch_all
            is_overridden = is_kept[group.rule_indices]
            segment_cells = np.where(is_overridden, cells[group.rule_indices], segment_cells)
            segment_rule_ids = np.where(is_overridden, first_rule_id + group.rule_indices, segment_rule_ids)
            byte_sizes.append(group.byte_sizes[is_kept])
            first_rule_id += len(cells)
        return np.concatenate(byte_sizes), segment_rule_ids

    @cached_property
    def _rule_groups(self) -> list[_RuleGroup]:
        """The groups in increasing order of Prebid's matching priority, starting with the catch-all rule."""
        field_masks = sorted(itertools.product([False, True], repeat=len(self.segments[0])), key=sum)
        return [self._create_rule_group(field_mask) for field_mask in field_masks]

    def _create_rule_group(self, field_mask: Sequence[bool]) -> _RuleGroup:
        index_by_key: dict[RuleKey, int] = {}
        rule_indices = np.empty(len(self.segments), np.intp)
        for segment_index, segment in enumerate(self.segments):
            key = tuple(value if is_exact else WILDCARD for value, is_exact in zip(segment, field_mask, strict=True))
            rule_indices[segment_index] = index_by_key.setdefault(key, len(index_by_key))
        byte_sizes = [
            len(orjson.dumps("|".join(key))) + _RULE_OVERHEAD_BYTES if all(key) else np.inf for key in index_by_key
        ]
        return _RuleGroup(list(index_by_key), rule_indices, np.array(byte_sizes, np.float64))


def sum_by_group(curves: Array, group_indices: Array) -> Array:
    """Sum the rows of `curves` that have the same group index. The result has one row for each group."""
    row_count = len(group_indices)
    membership = csr_array((np.ones(row_count, curves.dtype), (group_indices, np.arange(row_count))))
    return np.asarray(membership @ curves)
