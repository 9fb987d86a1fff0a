"""Sums each policy's measures by the values of one column, in bounded memory."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array

MAX_SEGMENT_VALUES = 1000
"""The number of distinct values that get exact sums. Values that first occur later share one overflow segment."""
_MAX_REPORTED_SEGMENTS = 100
_MAX_VALUE_LENGTH = 100
_DIGEST_LENGTH = 12
EVENT_COUNT_KEY = "events"

Measures = Mapping[str, Array]
"""Integer arrays with one element for each event, by name."""


@dataclass(frozen=True)
class MeasureSplit:
    """Divides the measures of a portfolio among its campaigns, without an array for each campaign.

    Attributes:
        rows: The events at which the measures can be nonzero.
        member_indices: The campaign to which each of `rows` belongs.
        member_count: The number of campaigns.
        member_names: For each measure of the portfolio, the name of each campaign's part, by campaign index.
    """

    rows: Array
    member_indices: Array
    member_count: int
    member_names: Mapping[str, Mapping[int, str]]

    def add_to_sums(self, sums: dict[str, list[int]], measures: Measures, bin_indices: Array, bin_count: int) -> None:
        """Add each campaign's part of `measures` to `sums`, in the bins that `bin_indices` gives for every event."""
        cells = self.member_indices * bin_count + bin_indices[self.rows]
        used_cells = np.flatnonzero(np.bincount(cells))
        coordinates = [divmod(cell, bin_count) for cell in used_cells.tolist()]
        for measure, names in self.member_names.items():
            member_sums = {index: sums.setdefault(name, []) for index, name in names.items()}
            for entry in member_sums.values():
                entry += [0] * (bin_count - len(entry))
            cell_sums = np.zeros(self.member_count * bin_count, np.int64)
            np.add.at(cell_sums, cells, measures[measure][self.rows].astype(np.int64))
            for (member_index, bin_index), amount in zip(coordinates, cell_sums[used_cells].tolist(), strict=True):
                if member_index in member_sums:
                    member_sums[member_index][bin_index] += amount


@dataclass
class SegmentAccumulator:
    values: list[str] = field(default_factory=list)
    """The distinct values in order of first occurrence. A null value is stored as the empty string."""
    sums: dict[str, list[int]] = field(default_factory=dict)
    """For each measure, the sum of the overflow segment, followed by the sum of each of `values`."""

    def add_batch(self, column: pa.Array, measures: Measures, splits: Iterable[MeasureSplit] = ()) -> None:
        """Add the `measures` of a batch whose segment values are `column`. They may override the event count."""
        if self.sums:
            # A run started by an earlier version has fewer measures, and a new one would omit earlier events.
            measures = {name: values for name, values in measures.items() if name in self.sums}
        segment_indices = self._assign_segments(column)
        for split in splits:
            split.add_to_sums(self.sums, measures, segment_indices, len(self.values) + 1)
        is_sorted = (segment_indices[1:] >= segment_indices[:-1]).all()
        order = slice(None) if is_sorted else segment_indices.argsort(kind="stable")
        segment_indices = segment_indices[order]
        group_starts = np.append(0, np.flatnonzero(np.diff(segment_indices)) + 1)
        group_segments = segment_indices[group_starts].tolist()
        batch_sums = {
            name: np.add.reduceat(values[order], group_starts, dtype=np.int64) for name, values in measures.items()
        }
        batch_sums.setdefault(EVENT_COUNT_KEY, np.diff(group_starts, append=len(segment_indices)))
        for name, amounts in batch_sums.items():
            sums = self.sums.setdefault(name, [])
            sums += [0] * (len(self.values) + 1 - len(sums))
            for segment_index, amount in zip(group_segments, amounts.tolist(), strict=True):
                sums[segment_index] += amount

    def iter_largest(self, metric_sources: Mapping[str, tuple[str, int]]) -> Iterator[dict[str, Any]]:
        """Yield a row for each of the largest segments, and then one with the value None for all others.

        Args:
            metric_sources: For each metric of a row, the name of its measure and the divisor that gives its unit.
        """
        event_counts = self.sums[EVENT_COUNT_KEY]
        ranked_indices = sorted(range(1, len(event_counts)), key=lambda index: -event_counts[index])
        groups: list[tuple[str | None, list[int]]] = [
            (self.values[index - 1], [index]) for index in ranked_indices[:_MAX_REPORTED_SEGMENTS]
        ]
        groups.append((None, [0, *ranked_indices[_MAX_REPORTED_SEGMENTS:]]))
        for value, indices in groups:
            if not (event_count := sum(event_counts[index] for index in indices)):
                continue
            row: dict[str, Any] = {"value": value, EVENT_COUNT_KEY: event_count}
            for metric, (measure, divisor) in metric_sources.items():
                total = sum(self.sums[measure][index] for index in indices)
                row[metric] = total if divisor == 1 else total / divisor
            yield row

    def _assign_segments(self, column: pa.Array) -> Array:
        """Return each event's index in the lists of `sums`, and register new values while there is capacity."""
        # The dictionary is in order of first occurrence, so the registered values do not depend on batch boundaries.
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        values = _shorten_values(encoded.dictionary.cast(pa.string()).fill_null(""))
        if capacity := MAX_SEGMENT_VALUES - len(self.values):
            new_values = values.filter(pc.invert(pc.is_in(values, pa.array(self.values, pa.string()))))
            self.values += new_values.unique()[:capacity].to_pylist()
        indices = np.asarray(pc.index_in(values, pa.array(self.values, pa.string())).fill_null(-1)) + 1
        return np.asarray(indices.astype(np.int16)[np.asarray(encoded.indices)])


def _shorten_values(values: pa.Array) -> pa.Array:
    """Replace the end of each overlong value with a digest of the whole, so that distinct values stay distinct."""
    is_overlong = pc.greater(pc.utf8_length(values), _MAX_VALUE_LENGTH)
    prefix_length = _MAX_VALUE_LENGTH - _DIGEST_LENGTH - 1
    shortened_values = [
        f"{value[:prefix_length]}…{hashlib.sha256(value.encode()).hexdigest()[:_DIGEST_LENGTH]}"
        for value in values.filter(is_overlong).to_pylist()
    ]
    return pc.replace_with_mask(values, is_overlong, pa.array(shortened_values, pa.string()))
