"""Encodes feature values as row numbers of one embedding table.

Each feature has a vocabulary of known values. A value's *index* is its position in that vocabulary, and all unknown
values share the index after the last. Its *id* is the index plus the vocabulary's offset in the embedding table.
"""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, repeat
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidreplay.engine.core.text_numbers import parse_text_numbers

FeatureIds = NDArray[np.int32]
"""Row numbers in the embedding table, shape (event_count, feature_count)."""
FeatureGroups = Mapping[str, Sequence[str]]
"""Feature names by group (user, page, placement or context), as in Kalra et al."""

_MIN_VALUE_COUNT = 3
"""The minimum number of occurrences of a known value."""
_MAX_VOCABULARY_SIZE = 10_000
_MAX_LIST_ITEMS = 24
_BIN_COUNT = 32
_LIST_SEPARATOR_PATTERN = r"\s*[,;|]\s*"
_LIST_INDICATOR_VALUES = pa.array(["no", "yes"])
_PAGE_FEATURES = {"url", "page", "referrer"}
"""These features all identify a page, so they share one vocabulary and its embeddings."""

# A column is continuous if its first rows are nearly all numbers, with many distinct values, mostly fractional.
_CONTINUOUS_SAMPLE_SIZE = 10_000
_MAX_CATEGORICAL_NUMBERS = 200
_MAX_NON_NUMERIC_SHARE = 0.01
_MIN_FRACTIONAL_SHARE = 0.5


@dataclass(frozen=True)
class FeatureEncoder:
    """Maps string columns to embedding ids, after binning numeric features and expanding list features."""

    groups: FeatureGroups
    vocabularies: Mapping[str, Sequence[str | None]]
    """The known values of each vocabulary, most frequent first. A missing value (None) is a value like any other."""
    bin_edges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The ascending edges of each numeric feature. A number's bin is the count of edges at or below it."""
    list_items: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The frequent items of each list column. Each becomes a yes/no feature that is named `column=item`."""

    @classmethod
    def fit(
        cls,
        groups: FeatureGroups,
        features: pa.RecordBatch,
        numeric_features: Set[str] = frozenset(),
        list_features: Set[str] = frozenset(),
    ) -> Self:
        """Learn the vocabularies, bin edges and list items from the string columns of `features`.

        Args:
            groups: The columns to encode.
            features: The training events.
            numeric_features: Columns to bin at their quantiles, in addition to those with many fractional values.
            list_features: Columns whose values are lists, delimited by commas, semicolons or vertical bars.
        """
        bin_edges: dict[str, list[float]] = {}
        list_items: dict[str, list[str]] = {}
        expanded_groups: dict[str, list[str]] = {}
        for group, column_names in groups.items():
            for name in column_names:
                column = features.column(name)
                feature_names = [name]
                if name in list_features:
                    items, _ = _split_lists(column)
                    list_items[name] = _find_frequent_values(items)[:_MAX_LIST_ITEMS]
                    feature_names = [_format_item_feature(name, item) for item in list_items[name]]
                elif (name in numeric_features or _is_continuous(column)) and (edges := _compute_bin_edges(column)):
                    bin_edges[name] = edges
                if feature_names:
                    expanded_groups.setdefault(group, []).extend(feature_names)

        preprocessor = cls(expanded_groups, {}, bin_edges, list_items)
        columns = preprocessor._preprocess_columns(features)
        chunks_by_vocabulary: dict[str, list[pa.Array]] = {}
        for name in preprocessor.features:
            chunks_by_vocabulary.setdefault(get_vocabulary_name(name), []).append(columns[name])
        vocabularies = {
            name: _find_frequent_values(pa.chunked_array(chunks)) for name, chunks in chunks_by_vocabulary.items()
        }
        return cls(expanded_groups, vocabularies, bin_edges, list_items)

    @cached_property
    def features(self) -> list[str]:
        """The feature names, in the column order of `FeatureIds`."""
        return [name for names in self.groups.values() for name in names]

    @cached_property
    def input_columns(self) -> list[str]:
        """The log columns from which the features are derived."""
        list_columns = {
            _format_item_feature(name, item): name for name, items in self.list_items.items() for item in items
        }
        return list(dict.fromkeys(list_columns.get(name, name) for name in self.features))

    @property
    def id_count(self) -> int:
        """The number of rows in the embedding table."""
        return sum(len(vocabulary) + 1 for vocabulary in self.vocabularies.values())

    def get_id_range(self, feature: str) -> slice:
        """Return the rows of the embedding table that belong to `feature`. The last is for unknown values."""
        vocabulary_name = get_vocabulary_name(feature)
        start = self._vocabulary_offsets[vocabulary_name]
        return slice(start, start + len(self.vocabularies[vocabulary_name]) + 1)

    def encode_indices(self, features: pa.RecordBatch) -> pa.RecordBatch:
        """Replace each value with its int16 vocabulary index, which is much smaller to store or send than text."""
        return pa.RecordBatch.from_pydict(dict(zip(self.features, self._look_up_indices(features), strict=True)))

    def encode(self, features: pa.RecordBatch) -> FeatureIds:
        """Return the ids of `features`, which holds either the string columns or the result of `encode_indices`."""
        if self.features and pa.types.is_integer(features.schema.field(0).type):
            indices = features.select(self.features).to_tensor(row_major=False).to_numpy()
        else:
            indices = self._look_up_indices(features).T
        return np.asarray(np.add(indices, self._first_ids, dtype=np.int32, order="C"))

    def compute_unseen_bits(self, ids: FeatureIds) -> NDArray[np.uint8]:
        """Return a packed bit mask for each event, with one bit set for each feature whose value is unknown."""
        feature_count = len(self.features)
        is_unseen = np.zeros((len(ids), 8 * math.ceil(feature_count / 8)), bool)
        np.equal(ids, self._unknown_ids, out=is_unseen[:, :feature_count])
        # Rows are padded to whole bytes because packing a flat array is many times faster than packing along an axis.
        return np.packbits(is_unseen).reshape(len(ids), -1)

    def _look_up_indices(self, features: pa.RecordBatch) -> NDArray[np.int16]:
        """Return the vocabulary indices, shape (feature_count, event_count)."""
        columns = self._preprocess_columns(features)
        indices = np.empty((len(self.features), len(features)), np.int16)
        for feature_indices, name in zip(indices, self.features, strict=True):
            column = columns[name]
            vocabulary_name = get_vocabulary_name(name)
            vocabulary = self._arrow_vocabularies[vocabulary_name]
            unknown_index = len(vocabulary)
            # Arrow hashes the whole vocabulary on every call, so a dictionary is faster for a small batch.
            if 4 * len(column) < len(vocabulary) + 1000:
                get_index = self._value_indices[vocabulary_name].get
                feature_indices[:] = list(map(get_index, column.to_pylist(), repeat(unknown_index)))
            else:
                feature_indices[:] = pc.index_in(column, vocabulary).fill_null(unknown_index)
        return indices

    def _preprocess_columns(self, features: pa.RecordBatch) -> dict[str, pa.Array]:
        """Return a string column for each feature, with numbers binned and lists expanded."""
        columns = {name: features.column(name) for name in self.input_columns}
        for name, edges in self.bin_edges.items():
            numbers = parse_text_numbers(columns[name])
            bins = np.searchsorted(edges, numbers, "right")
            columns[name] = pa.array(bins, mask=np.isnan(numbers)).cast(pa.string())
        for name, known_items in self.list_items.items():
            if not known_items:
                continue
            items, row_indices = _split_lists(columns[name])
            item_indices = np.asarray(pc.index_in(items, pa.array(known_items)).fill_null(len(known_items)))
            has_item = np.zeros((len(known_items) + 1, len(features)), np.int8)  # The last row takes unknown items.
            has_item[item_indices, row_indices] = 1
            for item, indicators in zip(known_items, has_item[:-1], strict=True):
                columns[_format_item_feature(name, item)] = _LIST_INDICATOR_VALUES.take(indicators)
        return columns

    @cached_property
    def _vocabulary_offsets(self) -> dict[str, int]:
        id_counts = (len(vocabulary) + 1 for vocabulary in self.vocabularies.values())
        return dict(zip(self.vocabularies, accumulate(id_counts, initial=0), strict=False))

    @cached_property
    def _first_ids(self) -> NDArray[np.int32]:
        return np.array([self.get_id_range(name).start for name in self.features], np.int32)

    @cached_property
    def _unknown_ids(self) -> NDArray[np.int32]:
        return np.array([self.get_id_range(name).stop - 1 for name in self.features], np.int32)

    @cached_property
    def _value_indices(self) -> dict[str, dict[str | None, int]]:
        return {
            name: {value: index for index, value in enumerate(vocabulary)}
            for name, vocabulary in self.vocabularies.items()
        }

    @cached_property
    def _arrow_vocabularies(self) -> dict[str, pa.Array]:
        return {name: pa.array(vocabulary, pa.string()) for name, vocabulary in self.vocabularies.items()}


@dataclass(frozen=True)
class PredictorInputs:
    """The features of a batch of events. They are encoded once, on first use, for all predictors."""

    features: pa.RecordBatch
    encoder: FeatureEncoder

    @cached_property
    def ids(self) -> FeatureIds:
        return self.encoder.encode(self.features)


def get_vocabulary_name(feature: str) -> str:
    """Return the key in `FeatureEncoder.vocabularies` that `feature` uses."""
    return "page" if feature in _PAGE_FEATURES else feature


def _format_item_feature(column_name: str, item: str) -> str:
    return f"{column_name}={item}"


def _find_frequent_values(values: pa.Array) -> list[Any]:
    """Return the values that qualify for a vocabulary, most frequent first."""
    value_counts = pa.Table.from_struct_array(values.value_counts())
    frequent = value_counts.filter(pc.field("counts") >= _MIN_VALUE_COUNT)
    ranked = frequent.sort_by([("counts", "descending"), ("values", "ascending")])
    return list(ranked["values"][:_MAX_VOCABULARY_SIZE].to_pylist())


def _split_lists(column: pa.Array) -> tuple[pa.Array, NDArray[np.int64]]:
    """Return the items of all the lists in `column`, and the row index of each item."""
    lists = pc.split_pattern_regex(column, _LIST_SEPARATOR_PATTERN)
    return pc.list_flatten(lists), np.asarray(pc.list_parent_indices(lists))


def _compute_bin_edges(column: pa.Array) -> list[float]:
    """Return the distinct quantiles of the numbers in `column`, or an empty list if it has no numbers."""
    numbers = parse_text_numbers(column)
    numbers = numbers[~np.isnan(numbers)]
    if not len(numbers):
        return []
    return list(np.unique(np.quantile(numbers, np.arange(1, _BIN_COUNT) / _BIN_COUNT)).tolist())


def _is_continuous(column: pa.Array) -> bool:
    """Return whether `column` has many fractional numbers. Integers may be ids, so they need `log.numeric`."""
    numbers = parse_text_numbers(column.drop_null()[:_CONTINUOUS_SAMPLE_SIZE])
    return bool(
        len(np.unique(numbers)) > _MAX_CATEGORICAL_NUMBERS
        and np.isnan(numbers).mean() < _MAX_NON_NUMERIC_SHARE
        and (numbers % 1 > 0).mean() > _MIN_FRACTIONAL_SHARE
    )
