"""Sorts batches of events by time, holding only those that a later batch can precede."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Integers, to_numpy
from bidreplay.engine.core.columns import TIME_COLUMN
from bidreplay.engine.core.parallel import map_parallel

_MAX_BUFFERED_BYTES = 400 * 2**20
_MAX_TIME = np.iinfo(np.int64).max


class BatchTimes(NamedTuple):
    """The earliest and latest time of a batch, and its size in memory."""

    first: int
    last: int
    is_sorted: bool
    byte_count: int

    @classmethod
    def from_times(cls, times: Integers, byte_count: int) -> Self:
        return cls(int(times.min()), int(times.max()), bool((times[1:] >= times[:-1]).all()), byte_count)


def is_in_time_order(batch_times: Sequence[BatchTimes]) -> bool:
    are_batches_ordered = all(earlier.last <= later.first for earlier, later in pairwise(batch_times))
    return are_batches_ordered and all(times.is_sorted for times in batch_times)


def can_merge_in_memory(batch_times: Sequence[BatchTimes]) -> bool:
    """Return whether `merge_by_time` stays within its memory limit: the log is small, or nearly in time order."""
    byte_counts = np.array([times.byte_count for times in batch_times])
    if byte_counts.sum() <= _MAX_BUFFERED_BYTES:
        return True
    # A batch is held from its own index up to the first index whose watermark reaches its latest time.
    start_indices = np.arange(len(batch_times))
    release_indices = _compute_watermarks(batch_times).searchsorted([times.last for times in batch_times])
    changes = byte_counts - np.bincount(np.maximum(release_indices, start_indices), byte_counts, len(batch_times))
    # Events are released only once they are half of the buffer.
    return bool(2 * changes.cumsum().max() <= _MAX_BUFFERED_BYTES)


def merge_by_time(
    batches: Iterable[pa.RecordBatch], batch_times: Sequence[BatchTimes], batch_size: int
) -> Iterator[pa.RecordBatch]:
    """Yield the events of `batches` in time order, with ties in their given order, in batches of `batch_size`."""

    def iter_selections() -> Iterator[tuple[pa.RecordBatch, Integers]]:
        buffered: list[pa.RecordBatch] = []
        buffered_times: list[Integers] = []
        for batch, watermark in zip(batches, _compute_watermarks(batch_times), strict=True):
            buffered.append(batch)
            buffered_times.append(to_numpy(batch, TIME_COLUMN))
            # Waiting for half of the buffer keeps an event from being sorted again with every batch.
            released_count = sum(int(np.count_nonzero(times <= watermark)) for times in buffered_times)
            if 2 * released_count < sum(map(len, buffered_times)):
                continue
            rows = pa.concat_batches(buffered)
            released_indices, held_indices = np.split(_argsort_stably(to_numpy(rows, TIME_COLUMN)), [released_count])
            buffered = [rows.take(held_indices)]
            buffered_times = [to_numpy(buffered[0], TIME_COLUMN)]
            for start in range(0, released_count, batch_size):
                yield rows, released_indices[start : start + batch_size]

    return map_parallel(lambda selection: selection[0].take(selection[1]), iter_selections())


def _compute_watermarks(batch_times: Sequence[BatchTimes]) -> Integers:
    """Return, for each batch, the earliest time in all later batches."""
    later_times = np.array([*(times.first for times in batch_times[1:]), _MAX_TIME], np.int64)
    return np.minimum.accumulate(later_times[::-1])[::-1]


def _argsort_stably(times: Integers) -> Integers:
    """Where a time and its index fit one integer, sort those, which is several times as fast as a stable `argsort`."""
    index_bits = len(times).bit_length()
    offsets = times - times.min()
    if int(offsets.max()).bit_length() + index_bits >= 64:
        return np.argsort(times, kind="stable")
    keys = offsets << index_bits | np.arange(len(times))
    keys.sort()
    return np.asarray(keys & (2**index_bits - 1))
