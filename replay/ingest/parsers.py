"""Parses columns as text, numbers or flags. Arrow handles the common notations, and DuckDB is the slower fallback."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Mask
from bidreplay.engine.core.byte_search import contains_bytes, get_text_data, is_ascii
from bidreplay.engine.core.integer_text import restore_integer_text
from bidreplay.replay.ingest.number_notation import NumberNotation

type Column = pa.ChunkedArray

MAX_TEXT_LENGTH = 1000
"""Ids and feature values are truncated to this many characters."""
NULL_MARKERS = ["", "null", "NULL", "Na", r"\N"]
"""The text that means a missing value in every format. "NA" does not, because it is a country code."""

MAX_STACKED_LENGTH = 256
"""Up to this many rows, the fixed cost of a call exceeds the cost of its values, so columns are processed as one."""

_MAX_UNPROBED_LENGTH = 1000
_PROBE_LENGTH = 16
_STRING_TYPE = pa.string()
_NULL_MARKER_ARRAY = pa.array(NULL_MARKERS)


@dataclass(frozen=True)
class ColumnParser:
    """Parses columns of any type as float64. A missing value gives null, and an unparsable one gives NaN."""

    database: duckdb.DuckDBPyConnection
    notation: NumberNotation

    def parse_numbers(self, column: Column) -> Column:
        return self._parse_floats(column, lambda notation: notation.build_sql("value"))

    def parse_flags(self, column: Column) -> Column:
        """Parse like `parse_numbers`, and also accept words such as true, false, yes and no."""
        if pa.types.is_string(column.type) and column.null_count < len(column):
            with suppress(pa.ArrowInvalid):
                column = cast_or_fail_fast(column, pa.bool_())
        return self._parse_floats(column, _build_flag_sql)

    def _parse_floats(self, column: Column, build_sql: Callable[[NumberNotation], str]) -> Column:
        if column.null_count == len(column):
            return pa.chunked_array([pa.nulls(len(column), pa.float64())])
        if pa.types.is_float64(column.type) or pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
            return column.cast(pa.float64(), safe=False)
        # Converting through text keeps a float32 0.7 from becoming 0.699999988.
        strings = to_text(column)
        notation = self.notation if pa.types.is_string(column.type) else NumberNotation()
        if notation.has_plain_floats:
            with suppress(pa.ArrowInvalid):
                return cast_or_fail_fast(strings, pa.float64())
        return evaluate_sql(self.database, build_sql(notation), strings)


def evaluate_sql(database: duckdb.DuckDBPyConnection, expression: str, column: Column) -> Column:
    """Evaluate a SQL expression in which `value` refers to `column`."""
    database.register("single_column", pa.table({"value": column}))
    return database.sql(f"SELECT {expression} FROM single_column").to_arrow_table().column(0)


def cast_or_fail_fast(column: Column, data_type: pa.DataType) -> Column:
    """Cast `column`, trying its first values first. A failing cast is slow, as Arrow formats an error per value."""
    if len(column) > _MAX_UNPROBED_LENGTH:
        column[:_PROBE_LENGTH].cast(data_type)
    return column.cast(data_type)


def to_text(column: Column) -> Column:
    """Cast `column` to strings, without the cost of a call if it has that type."""
    return column if pa.types.is_string(column.type) else column.cast(pa.string())


def is_number_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type))


def map_columns[Result: (pa.Array, Column)](
    function: Callable[[Column], Result], columns: Sequence[Column]
) -> list[Result]:
    """Apply an elementwise `function` to columns of one length. Short columns of text take a single call."""
    stacked_column = _stack_short_text(columns)
    return list(map(function, columns)) if stacked_column is None else unstack(function(stacked_column), len(columns))


def _stack_short_text(columns: Sequence[Column]) -> Column | None:
    """Concatenate columns of one length. Return None unless they are short and all hold text."""
    if not columns or not 0 < len(columns[0]) <= MAX_STACKED_LENGTH:
        return None
    if any(column.type != _STRING_TYPE for column in columns):
        return None
    return pa.chunked_array([pa.concat_arrays(list(map(combine_chunks, columns)))])


def unstack[Values: (pa.Array, Column)](values: Values, column_count: int) -> list[Values]:
    """Split concatenated columns of one length."""
    row_count = len(values) // column_count
    return [values.slice(index * row_count, row_count) for index in range(column_count)]


def normalize_text(column: Column) -> Column:
    """Trim the values of a string column, and replace `NULL_MARKERS` with null."""
    if not pa.types.is_string(column.type):
        return column
    data = get_text_data(column)
    if contains_bytes(data, b" "):
        column = pc.ascii_trim_whitespace(column)
    elif not contains_bytes(data, b"N") and not contains_bytes(data, b"ull"):
        return column
    is_marker = pc.is_in(column, _NULL_MARKER_ARRAY)
    return pc.if_else(is_marker, None, column) if pc.any(is_marker).as_py() else column


def find_substring_rows(column: Column, substring: str) -> Mask | None:
    """Return the mask of the rows that contain a rare `substring`, or None if there are certainly none."""
    if not pa.types.is_string(column.type) or not contains_bytes(get_text_data(column), substring.encode()):
        return None
    return np.asarray(pc.match_substring(column, substring).fill_null(False))


def cast_to_string(column: Column) -> pa.Array:
    """Convert a column of any type to one string array, with values truncated to `MAX_TEXT_LENGTH`."""
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        strings = pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())
    else:
        strings = combine_chunks(to_text(column))
    strings = restore_integer_text(strings)
    # Lengths come from the offsets buffer, because the overhead of an Arrow kernel call matters for a live batch.
    offsets = np.frombuffer(strings.buffers()[1] or b"", np.int32)[strings.offset : strings.offset + len(strings) + 1]
    max_byte_length = (offsets[1:] - offsets[:-1]).max(initial=0)
    return pc.utf8_slice_codeunits(strings, 0, MAX_TEXT_LENGTH) if max_byte_length > MAX_TEXT_LENGTH else strings


def compose_unicode(strings: pa.Array) -> pa.Array:
    """Normalize a string array to NFC, so that canonically equivalent values are one category."""
    return strings if is_ascii(get_text_data(strings)) else pc.utf8_normalize(strings, "NFC")


def combine_chunks(column: Column) -> pa.Array:
    """Return `column` as one array, without copying if it has a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _build_flag_sql(notation: NumberNotation) -> str:
    return f"coalesce(TRY_CAST(value AS BOOLEAN)::DOUBLE, {notation.build_sql('value')})"
