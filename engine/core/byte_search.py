"""Searches the bytes of files and string columns, several times as fast as the methods of `bytes`."""

import numpy as np
import pyarrow as pa
import stringzilla

from bidreplay.engine.core.arrays import Integers

_CHUNK_SIZE = 2**21
"""The masks of a chunk stay in the CPU cache."""


def get_text_data(strings: pa.Array | pa.ChunkedArray) -> memoryview:
    """Return a buffer that holds the values of a string column. Searching it is much faster than an Arrow kernel."""
    chunks = strings.chunks if isinstance(strings, pa.ChunkedArray) else [strings]
    buffers = [chunk.buffers()[2] or b"" for chunk in chunks]
    return memoryview(buffers[0] if len(buffers) == 1 else b"".join(buffers))


def is_ascii(data: memoryview) -> bool:
    return bool(np.frombuffer(data, np.uint8).max(initial=0) < 128)


def count_byte(data: bytes | memoryview, byte: bytes) -> int:
    return int(stringzilla.count(data, byte))


def find_byte(data: bytes | memoryview, byte: bytes) -> Integers:
    """Return the positions of `byte` in `data`, which must not be empty."""
    codes = np.frombuffer(data, np.uint8)
    starts = range(0, len(codes), _CHUNK_SIZE)
    return np.concatenate([start + np.flatnonzero(codes[start : start + _CHUNK_SIZE] == byte[0]) for start in starts])


def contains_bytes(data: bytes | memoryview, pattern: bytes) -> bool:
    return bool(stringzilla.contains(data, pattern))
