"""Copies an in-memory table to a temporary Parquet file, so that it is read like any other log."""

from pathlib import Path
from typing import Protocol, override, runtime_checkable

import pyarrow as pa
import pyarrow.parquet as pq

from bidreplay.engine.errors import InputError


@runtime_checkable
class ArrowStreamable(Protocol):
    """An in-memory table of pandas, Polars or Arrow."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


class TablePath(Path):
    """The path of a table's copy. Messages name it "the table", because the user has never seen the file."""

    @override
    def __format__(self, format_spec: str) -> str:
        return format("the table", format_spec)


def write_table(table: ArrowStreamable, directory: str) -> TablePath:
    path = TablePath(directory, "table")
    try:
        reader = pa.RecordBatchReader.from_stream(table)
        with pq.ParquetWriter(path, reader.schema) as writer:
            for batch in reader:
                writer.write(batch)
    except pa.ArrowException as error:
        raise InputError(f"the table cannot be read: {error}. Give each column a single type.") from None
    return path
