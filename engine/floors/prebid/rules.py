"""Matches requests to the rules of a Prebid floors file, as Prebid.js and Prebid Server do."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Floats, Mask

WILDCARD = "*"
DEFAULT_CURRENCY = "USD"
MEDIA_TYPE_FIELD = "mediaType"
INSTREAM_VIDEO_TYPES = ("video", "video-instream")
"""The values of `MEDIA_TYPE_FIELD` that Prebid Server for Java tries for an instream video, in order."""

RuleKey = tuple[str, ...]
"""A rule's value, or a wildcard, for each field."""


class RuleMatches(NamedTuple):
    floors: Floats
    """Each event's floor as a CPM."""
    is_matched: Mask
    """True where the event met a rule other than the catch-all."""


@dataclass(frozen=True)
class PrebidRuleSet:
    """The rules of one model group."""

    fields: list[str]
    floors: dict[RuleKey, float]
    """The floor of each rule as a CPM, keyed by its lower-case field values."""
    version: str | None = None
    weight: float = 1
    skip_rate: float = 0
    """The share of auctions that get no floor, from 0 to 1."""
    currency: str | None = DEFAULT_CURRENCY
    """None if the file disables floors."""
    delimiter: str = "|"

    def find_rule(self, values: RuleKey) -> RuleKey | None:
        """Return the matching rule with the fewest wildcards, or None. Ties prefer leftmost exact values."""
        keys = itertools.product(*map(_list_matching_values, self.fields, values, strict=True))
        ranked_keys = sorted(keys, key=lambda key: "".join(key).count(WILDCARD))
        return next((key for key in ranked_keys if key in self.floors), None)

    def match_columns(self, columns: list[pa.Array], event_count: int) -> RuleMatches:
        """Match events to rules, given one string column for each of `fields`."""
        # A value that no rule names is equivalent to a wildcard, which leaves few distinct combinations to look up.
        combination_ids = np.zeros(event_count, np.int64)
        value_indices = []
        for column, values in zip(columns, self._field_values, strict=True):
            indices = np.asarray(pc.index_in(pc.utf8_lower(column), pa.array(values)).fill_null(0))
            combination_ids = np.unique(combination_ids * len(values) + indices, return_inverse=True)[1]
            value_indices.append(indices)
        rules = []
        for row in np.unique(combination_ids, return_index=True)[1].tolist():
            key = tuple(values[indices[row]] for values, indices in zip(self._field_values, value_indices, strict=True))
            rules.append(self.find_rule(key))
        floors = np.array([0 if rule is None else self.floors[rule] for rule in rules], np.float64)
        is_matched = np.array([bool(set(rule or ()) - {WILDCARD}) for rule in rules], bool)
        return RuleMatches(floors[combination_ids], is_matched[combination_ids])

    @cached_property
    def _field_values(self) -> list[list[str]]:
        """For each field, the wildcard followed by the distinct values that match a rule's value."""
        field_values = []
        for index, field in enumerate(self.fields):
            values = (value for key in self.floors for value in _list_matching_values(field, key[index]))
            field_values.append(list(dict.fromkeys([WILDCARD, *values])))
        return field_values


def _list_matching_values(field: str, value: str) -> tuple[str, ...]:
    """Return the values with which a rule matches a request's `value`, in order of precedence."""
    is_instream_video = field == MEDIA_TYPE_FIELD and value in INSTREAM_VIDEO_TYPES
    return (*INSTREAM_VIDEO_TYPES, WILDCARD) if is_instream_video else (value, WILDCARD)
