"""Hashes string columns, for joins and for sampling by key."""

from functools import cache

import duckdb
import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Array
from bidreplay.replay.ingest.database import connect_database


def hash_strings(*columns: pa.Array | pa.ChunkedArray) -> Array:
    """Return one unsigned 64-bit hash for each row of `columns`."""
    table = pa.table({f"c{index}": column for index, column in enumerate(columns)})
    with _get_database().cursor() as database:
        database.register("strings", table)
        hashes = database.sql(f"SELECT hash({', '.join(table.column_names)}) FROM strings").to_arrow_table()
    return np.asarray(hashes.column(0))


@cache
def _get_database() -> duckdb.DuckDBPyConnection:
    """Return a shared database, because opening one takes longer than hashing a block."""
    return connect_database(threads="1")
