"""Reads Parquet files. A nested field becomes the column "outer.inner"."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.formats.base import LogFile, RowBlock, normalize_column_names
from bidreplay.replay.ingest.formats.parquet_types import flatten_column, is_flat_list, normalize_type
from bidreplay.replay.ingest.formats.s3 import open_binary
from bidreplay.replay.ingest.formats.total_rows import find_total_label, select_total_rows

_MAGIC_BYTES = b"PAR1"
_ROWS_PER_BLOCK = 2**17
_PANDAS_INDEX_PREFIX = "__index_level_"


@dataclass(frozen=True)
class _StoredField:
    name: str
    """The dotted name, in its stored letter case."""
    read_path: str
    """The path to request from the reader. A list can only be read whole."""
    data_type: pa.DataType


def open_parquet(path: Path, config: LogConfig) -> LogFile | None:
    """Open a Parquet file, or return None if `path` is in another format."""
    with path.open("rb") as raw_file:
        if raw_file.read(len(_MAGIC_BYTES)) != _MAGIC_BYTES:
            return None
    with _open_file(path) as file:
        stored_fields = [
            _StoredField(name, _find_read_path(field, name), column.type)
            for field in file.schema_arrow
            if not field.name.startswith(_PANDAS_INDEX_PREFIX)
            for name, column in flatten_column(field.name, pa.chunked_array([pa.nulls(0, field.type)]))
        ]
    names = normalize_column_names(path, [field.name for field in stored_fields])
    fields = dict(zip(names, stored_fields, strict=True))
    list_columns = frozenset(name for name, field in fields.items() if is_flat_list(field.data_type))
    read_blocks = partial(_read_blocks, path, fields, config.encoding)
    return LogFile(path, names, read_blocks, format="Parquet", list_columns=list_columns)


def _find_read_path(root_field: pa.Field, name: str) -> str:
    return str(name.partition(".0.")[0] if pa.types.is_nested(root_field.type) else root_field.name)


@contextmanager
def _open_file(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # In nanoseconds, an INT96 placeholder such as the year 9999 would overflow to a plausible time.
        with open_binary(path) as raw_file:
            yield pq.ParquetFile(raw_file, pre_buffer=False, coerce_int96_timestamp_unit="us")
    except (pa.ArrowException, OSError) as error:
        cause = str(error).rstrip(". ")
        raise InputError(f"{path} is a damaged Parquet file ({cause}). Copy or export it again.") from None


def _read_blocks(
    path: Path, fields: dict[str, _StoredField], encoding: str, columns: Sequence[str]
) -> Iterator[RowBlock]:
    with _open_file(path) as file:
        # Some writers leave the row count of the file at 0.
        total_count = sum(file.metadata.row_group(index).num_rows for index in range(file.num_row_groups))
        int96_paths = {column.path for column in file.schema if column.physical_type == "INT96"}
        read_paths = list(dict.fromkeys(fields[name].read_path for name in columns))
        total_row_numbers = _find_total_rows(file, encoding)
        row_count = 0
        for batch in file.iter_batches(_ROWS_PER_BLOCK, columns=read_paths):
            stored_columns: dict[str, pa.ChunkedArray] = {}
            for root_name, root_column in zip(batch.schema.names, batch.columns, strict=True):
                stored_columns.update(flatten_column(root_name, pa.chunked_array([root_column])))
            for name in int96_paths & stored_columns.keys():  # Spark and Hive store these in UTC.
                stored_columns[name] = stored_columns[name].cast(pa.timestamp("us", "UTC"))
            rows = pa.table({name: normalize_type(stored_columns[fields[name].name], encoding) for name in columns})
            row_numbers = np.arange(row_count + 1, row_count + 1 + len(rows))
            row_count += len(rows)
            block = RowBlock(
                rows, row_numbers, partial(_format_row, rows), [], row_count / max(total_count, row_count, 1)
            )
            yield block.drop_rows(np.isin(row_numbers, total_row_numbers))


def _find_total_rows(file: pq.ParquetFile, encoding: str) -> list[int]:
    """Return the numbers of the rows of totals. The first column of times or words usually rules out every row."""
    fields = sorted(filter(_may_hold_words, file.schema_arrow), key=lambda field: not pa.types.is_temporal(field.type))
    labels = {}
    row_count = 0
    for group_index in range(file.num_row_groups):
        group_size = file.metadata.row_group(group_index).num_rows
        is_possible, has_label = np.ones(group_size, bool), np.zeros(group_size, bool)
        for field in fields:
            if not is_possible.any():
                break
            column = normalize_type(file.read_row_group(group_index, [field.name]).column(0), encoding)
            if column.type != pa.string():
                is_possible &= np.asarray(column.is_null())
                continue
            is_label = np.asarray(pc.match_substring(column, "total", ignore_case=True).fill_null(False))
            has_label |= is_label
            is_possible &= is_label | ~np.asarray(pc.match_substring_regex(column, "[A-Za-z]{2}|:").fill_null(False))
        if len(indices := np.flatnonzero(is_possible & has_label)):
            rows = file.read_row_group(group_index).take(indices).to_pylist()
            for index, row in zip(indices.tolist(), rows, strict=True):
                if label := find_total_label(row.values()):
                    labels[row_count + index + 1] = label
        row_count += group_size
    return select_total_rows(labels, [1, row_count])


def _may_hold_words(field: pa.Field) -> bool:
    is_number = pa.types.is_integer(field.type) or pa.types.is_floating(field.type) or pa.types.is_decimal(field.type)
    return not (is_number or pa.types.is_nested(field.type) or pa.types.is_boolean(field.type))


def _format_row(rows: pa.Table, index: int) -> str:
    values = {name: rows[name].slice(index, 1).cast(pa.string())[0].as_py() for name in rows.column_names}
    return json.dumps(values, ensure_ascii=False)
