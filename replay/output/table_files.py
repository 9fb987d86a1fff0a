"""Writes batches of rows to one Parquet or CSV file."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from bidreplay.engine.core.csv_escape import escape_csv_formula
from bidreplay.engine.errors import InputError

_SUFFIXES = (".parquet", ".csv")


def check_table_suffix(path: Path) -> None:
    """Raise `InputError` unless the name of `path` selects a format that `write_table_file` writes."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"the name of the output file must end in {' or '.join(_SUFFIXES)}, got {path}.")


def write_table_file(path: Path, suffix: str, batches: Iterator[pa.RecordBatch]) -> None:
    """Write `batches`, of which there must be at least one, in the format that `suffix` selects."""
    if is_csv := suffix.lower() == ".csv":
        batches = map(_escape_formulas, batches)
    first_batch = next(batches)
    schema = first_batch.schema
    with (
        arrow_csv.CSVWriter(path, schema) if is_csv else pq.ParquetWriter(path, schema, use_dictionary=False) as writer
    ):
        for batch in chain([first_batch], batches):
            writer.write_batch(batch)


def _escape_formulas(rows: pa.RecordBatch) -> pa.RecordBatch:
    for index, column in enumerate(rows.columns):
        if pa.types.is_string(column.type):
            cells = [cell and escape_csv_formula(cell) for cell in column.to_pylist()]
            rows = rows.set_column(index, rows.schema.field(index), pa.array(cells, pa.string()))
    return rows
