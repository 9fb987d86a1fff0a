"""Array type aliases, conversion between Arrow and NumPy, and deterministic subsampling."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

GOLDEN_RATIO_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""Spreads positions evenly over the 64-bit integers, with no period that traffic could align with."""


def to_numpy(rows: pa.RecordBatch, name: str) -> Array:
    """Return the column `name`. A column of fixed-size lists has shape (row_count, list_size)."""
    column = rows.column(name)
    data_type = column.type
    if pa.types.is_fixed_size_list(data_type):
        return np.asarray(column.flatten()).reshape(len(column), data_type.list_size)
    if pa.types.is_boolean(data_type) and len(column) and not column.null_count:
        # NumPy unpacks bits twenty times as fast as Arrow does.
        first_byte, bit_offset = divmod(column.offset, 8)
        packed_bits = np.frombuffer(column.buffers()[1], np.uint8)[first_byte:]
        return np.unpackbits(packed_bits, count=bit_offset + len(column), bitorder="little")[bit_offset:].view(bool)
    return np.asarray(column.to_numpy(zero_copy_only=False))


def get_optional_column(rows: pa.RecordBatch, name: str) -> Array | None:
    """Return the column `name`, or None if `rows` does not have it."""
    return to_numpy(rows, name) if rows.schema.get_field_index(name) >= 0 else None


def to_arrow(values: Array) -> pa.Array:
    """Convert an array to a column. A two-dimensional array becomes a column of fixed-size lists."""
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    return pa.array(values)


def subsample_evenly(values: Array, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced elements of `values`, in order."""
    if len(values) <= max_count:
        return values
    return values[np.arange(max_count) * len(values) // max_count]


def select_rows[T: tuple[Any, ...]](columns: T, rows: slice | Array) -> T:
    """Return a named tuple of the same type as `columns`, with only the given rows of each of its arrays."""
    return type(columns)(*(column[rows] for column in columns))


def expand_rows[Rows: (pa.RecordBatch, pa.Table)](rows: Rows, has_row: Mask) -> Rows:
    """Reverse a filter: return `rows` in order where `has_row` is true, and a row of nulls elsewhere."""
    return rows if has_row.all() else rows.take(pa.array(has_row.cumsum() - 1, mask=~has_row))


def resize_batches(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `batches` in batches of `size`, of which only the last may be shorter."""
    parts: list[pa.RecordBatch] = []
    free_count = size
    for batch in batches:
        start = 0
        while start < len(batch):
            parts.append(batch[start : start + free_count])
            start += free_count
            free_count -= len(parts[-1])
            if not free_count:
                yield pa.concat_batches(parts) if len(parts) > 1 else parts[0]
                parts, free_count = [], size
    if parts:
        yield pa.concat_batches(parts)


def select_first(cases: Iterable[tuple[Mask, ArrayLike]], default: Array) -> Array:
    """Return the value of the first of `cases` whose condition holds, like `np.select`, which is much slower."""
    result = default
    for condition, value in reversed(list(cases)):
        if np.count_nonzero(condition):
            result = np.where(condition, value, result)
    return result


def count_true(mask: Mask) -> int:
    return int(np.count_nonzero(mask))
