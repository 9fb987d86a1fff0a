"""Hashes runs of consecutive events, by which a part of a training log is recognized without event times."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Array, Mask, to_numpy

_SEQUENCE_LENGTH = 64
"""The number of events in a run. It must be a power of two."""
_MIN_CHANGE_COUNT = 16
"""A run whose outcome changes less often than this could occur in an unrelated log."""
_MAX_STORED_HASHES = 2**16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class SequenceHasher:
    """Hashes the run that ends at each event. The hashes do not depend on batch boundaries, and are stored."""

    def __init__(self) -> None:
        self._previous_keys = np.zeros(0, np.uint64)

    def add_rows(self, rows: pa.RecordBatch) -> tuple[Array, Mask]:
        """Return a hash for each row, and a mask of the rows that end a complete and distinctive run."""
        row_keys = _combine(to_numpy(rows, "low").astype(np.uint64), to_numpy(rows, "high").astype(np.uint64))
        keys = np.concatenate([self._previous_keys, row_keys])
        self._previous_keys = keys[1 - _SEQUENCE_LENGTH :]
        hashes, is_distinctive = np.zeros(len(rows), np.uint64), np.zeros(len(rows), bool)
        if (run_count := len(keys) - _SEQUENCE_LENGTH + 1) > 0:
            change_counts = np.append(0, np.cumsum(keys[1:] != keys[:-1]))
            is_distinctive[-run_count:] = change_counts[-run_count:] - change_counts[:run_count] >= _MIN_CHANGE_COUNT
            for level in range(_SEQUENCE_LENGTH.bit_length() - 1):
                keys = _combine(keys[: -(2**level)], keys[2**level :])
            hashes[-run_count:] = keys
        return hashes, is_distinctive


class SequenceSampler:
    """Collects the hashes of evenly spaced runs of a log that has `event_count` events."""

    def __init__(self, event_count: int) -> None:
        self._stride = math.ceil(event_count / _MAX_STORED_HASHES)
        self._hasher = SequenceHasher()
        self._chunks: list[Array] = []

    def add_rows(self, rows: pa.RecordBatch, start_position: int) -> None:
        hashes, is_distinctive = self._hasher.add_rows(rows)
        sampled_rows = slice(-start_position % self._stride, None, self._stride)
        self._chunks.append(hashes[sampled_rows][is_distinctive[sampled_rows]])

    def get_hashes(self) -> Array:
        return np.unique(np.concatenate(self._chunks))


def iter_sequence_hashes(batches: Iterable[pa.RecordBatch]) -> Iterator[Array]:
    """Yield the hashes of the distinctive runs that end in each of `batches`."""
    hasher = SequenceHasher()
    for rows in batches:
        hashes, is_distinctive = hasher.add_rows(rows)
        yield hashes[is_distinctive]


def _combine(left: Array, right: Array) -> Array:
    mixed = (left * _MULTIPLIER + right) * _MULTIPLIER
    return np.asarray(mixed ^ (mixed >> np.uint64(29)))
