"""The columnar first-in, first-out buffer in which requests, events and notices wait for each other."""

import zlib
from bisect import bisect_right
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array, Integers, Mask

MAX_BUFFERED_ROWS = 5_000_000
"""The limit of each buffer. Beyond it, the oldest rows are treated as if their timeout had expired."""

_GROWTH_FACTOR = 1.5


class RowIndex(NamedTuple):
    """The columns by which buffered rows are found without reading them. Each has shape (row_count,)."""

    keys: Array
    """The uint64 hash of each row's join key."""
    times_ms: Array
    tags: Array
    """An int64 that distinguishes rows with one key: the checksum of a notice, or the position of an event."""
    flags: Array
    """The uint8 join status. It is the only column that changes, and the only one that a checkpoint stores."""


@dataclass(frozen=True)
class BufferCheckpoint:
    """The part of a buffer that cannot be derived from its input."""

    start: int = 0
    """The number of rows that have left the buffer."""
    flags: bytes = zlib.compress(b"")


class RowBuffer:
    """Holds a range of the rows of one stream. Indices are relative to the oldest row.

    Args:
        checkpoint: The buffer to rebuild. It is complete once the caller has appended the same rows again.
        is_compressed: Whether to store the rows compressed, which suits rows that are rarely read.
    """

    def __init__(self, checkpoint: BufferCheckpoint, *, is_compressed: bool = False) -> None:
        self.start = checkpoint.start
        self._restored_flags = np.frombuffer(zlib.decompress(checkpoint.flags), np.uint8)
        self._is_compressed = is_compressed
        self._storage = RowIndex(*(np.empty(0, dtype) for dtype in (np.uint64, np.int64, np.int64, np.uint8)))
        self._head = self._tail = 0
        self._chunk_starts: list[int] = []
        self._chunks: list[pa.RecordBatch | bytes] = []

    def __len__(self) -> int:
        return self._tail - self._head

    @property
    def index(self) -> RowIndex:
        """Writable views, which are valid until rows are appended or dropped."""
        return RowIndex(*(column[self._head : self._tail] for column in self._storage))

    def append_rows(self, stream_index: int, rows: pa.RecordBatch, index: RowIndex) -> None:
        """Append `rows`, the first of which is row `stream_index` of the stream. Rows before `start` are skipped."""
        skipped_count = max(self.start - stream_index, 0)
        row_count = len(rows) - skipped_count
        if row_count <= 0:
            return
        self._reserve_rows(row_count)
        for stored_column, column in zip(self._storage, index, strict=True):
            stored_column[self._tail : self._tail + row_count] = column[skipped_count:]
        restored_flags, self._restored_flags = np.split(self._restored_flags, [row_count])
        self._storage.flags[self._tail : self._tail + len(restored_flags)] = restored_flags
        self._tail += row_count
        self._chunk_starts.append(stream_index)
        self._chunks.append(_compress_rows(rows) if self._is_compressed else rows)

    def take_rows(self, indices: Integers) -> list[pa.RecordBatch]:
        """Return the rows at the increasing `indices`, in one batch for each run of rows that share a schema."""
        stream_indices = indices + self.start
        batches = []
        while len(stream_indices):
            chunk_index = bisect_right(self._chunk_starts, stream_indices[0]) - 1
            chunk_start, chunk = self._chunk_starts[chunk_index], self._chunks[chunk_index]
            rows = _decompress_rows(chunk) if isinstance(chunk, bytes) else chunk
            row_count = stream_indices.searchsorted(chunk_start + len(rows))
            batches.append(rows if row_count == len(rows) else rows.take(stream_indices[:row_count] - chunk_start))
            stream_indices = stream_indices[row_count:]
        return [pa.concat_batches(list(group)) for _, group in groupby(batches, attrgetter("schema"))]

    def count_expired(self, expired_before_ms: int) -> tuple[int, int]:
        """Return the number of oldest rows that must leave, and how many of them only because the buffer is full."""
        is_waiting = self.index.times_ms >= expired_before_ms
        expired_count = int(is_waiting.argmax()) if is_waiting.any() else len(self)
        evicted_count = max(len(self) - expired_count - MAX_BUFFERED_ROWS, 0)
        return expired_count + evicted_count, evicted_count

    def drop_oldest(self, row_count: int) -> None:
        self.start += row_count
        self._head += row_count
        chunk_count = bisect_right(self._chunk_starts, self.start) - 1 if len(self) else len(self._chunks)
        del self._chunk_starts[:chunk_count], self._chunks[:chunk_count]

    def create_checkpoint(self) -> BufferCheckpoint:
        return BufferCheckpoint(self.start, zlib.compress(self.index.flags.tobytes(), level=1))

    def _reserve_rows(self, row_count: int) -> None:
        if self._tail + row_count <= len(self._storage.keys):
            return
        capacity = int((len(self) + row_count) * _GROWTH_FACTOR)
        storage = RowIndex(*(np.empty(capacity, column.dtype) for column in self._storage))
        for stored_column, column in zip(storage, self.index, strict=True):
            stored_column[: len(self)] = column
        self._storage, self._head, self._tail = storage, 0, len(self)


def hash_keys(strings: pa.Array | pa.ChunkedArray) -> Array:
    """Return the `RowIndex.keys` of `strings`. They differ between processes, so they must not be stored or sent."""
    values = strings.to_numpy(zero_copy_only=False)
    return np.fromiter(map(hash, values), np.int64, len(values)).view(np.uint64)


def find_keys(keys: Array, searched_keys: Array) -> Mask:
    """Return whether each of `keys` is in `searched_keys`. Unlike `np.isin`, this does not sort `keys`."""
    if not len(searched_keys):
        return np.zeros(len(keys), bool)
    return np.asarray(pc.is_in(pa.array(keys), pa.array(searched_keys)))


def _compress_rows(rows: pa.RecordBatch) -> bytes:
    # The whole stream is compressed, because the schema is most of a small batch.
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "zstd") as stream, pa.ipc.new_stream(stream, rows.schema) as writer:
        writer.write(rows)
    return bytes(sink.getvalue())


def _decompress_rows(data: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.CompressedInputStream(pa.BufferReader(data), "zstd")).read_next_batch()
