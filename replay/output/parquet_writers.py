"""Writes the Parquet files of a run directory: each window's metrics and each event's decisions."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints, is_typeddict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bidreplay.engine.core.columns import MODEL_COLUMN, TIME_COLUMN
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.metrics.records import WindowMetadata, flatten_dict
from bidreplay.engine.metrics.schema import BidderMetrics, FloorMetrics
from bidreplay.engine.pipeline.decisions import iter_costs, iter_decisions

_EVENTS_PER_FILE = 5_000_000
_VALUES_PER_WRITE = 32_768
"""Parquet's default of 1,024 spends a sixth of the time between writes."""
_WINDOWS_PER_ROW_GROUP = 10_000
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string(), bool: pa.bool_()}


class WindowWriter:
    """Writes one row for each policy and window to a single file."""

    def __init__(self, path: Path) -> None:
        self._schema = _build_window_schema()
        self._writer = pq.ParquetWriter(path, self._schema)
        self._pending_rows: list[dict[str, Any]] = []

    def add_row(self, row: dict[str, Any]) -> None:
        self._pending_rows.append(row)
        if len(self._pending_rows) >= _WINDOWS_PER_ROW_GROUP:
            self._flush_rows()

    def close(self) -> None:
        with self._writer:
            self._flush_rows()

    def _flush_rows(self) -> None:
        # Most columns belong to scenarios that a run may not have.
        used_names = set().union(*self._pending_rows)
        columns = {
            name: [row.get(name) for row in self._pending_rows]
            if name in used_names
            else pa.nulls(len(self._pending_rows))
            for name in self._schema.names
        }
        self._writer.write_table(pa.table(columns, self._schema))
        self._pending_rows.clear()


class DecisionWriter:
    """Writes one row for each event to numbered files in a new directory.

    A batch is encoded on another thread while the next one is settled, because a portfolio has hundreds of columns.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self._directory = directory
        self._writer: pq.ParquetWriter | None = None
        self._file_index = -1
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def add_batch(self, settled_batch: EventBatch) -> None:
        """Append the decisions of a batch. Batches must arrive in position order."""
        rows = build_decision_rows(settled_batch)
        self._wait_for_write()
        self._pending_write = self._executor.submit(self._write_rows, rows, settled_batch.start // _EVENTS_PER_FILE)

    def close(self) -> None:
        try:
            self._wait_for_write()
        finally:
            self._executor.shutdown()
            self._close_file()

    def _wait_for_write(self) -> None:
        pending_write, self._pending_write = self._pending_write, None
        if pending_write is not None:
            pending_write.result()

    def _write_rows(self, rows: pa.RecordBatch, file_index: int) -> None:
        if self._writer is None or file_index != self._file_index:
            self._close_file()
            self._file_index = file_index
            path = self._directory / f"part-{file_index:04}.parquet"
            self._writer = pq.ParquetWriter(
                path,
                rows.schema,
                use_dictionary=False,
                write_statistics=["position", "time"],
                write_batch_size=_VALUES_PER_WRITE,
            )
        self._writer.write_batch(rows)

    def _close_file(self) -> None:
        if self._writer is not None:
            self._writer.close()


def build_decision_rows(settled_batch: EventBatch, *, include_costs: bool = True) -> pa.RecordBatch:
    """Return the events of `settled_batch` in the columns of `decisions/`."""
    rows = settled_batch.rows
    column_names = rows.schema.names
    columns = {"position": pa.array(np.arange(settled_batch.start, settled_batch.stop))}
    if "id" in column_names:
        columns["id"] = rows.column("id")
    if TIME_COLUMN in column_names:
        columns["time"] = rows.column(TIME_COLUMN).cast(pa.timestamp("us", "UTC"))
    if MODEL_COLUMN in column_names:
        columns[MODEL_COLUMN] = rows.column(MODEL_COLUMN)
    columns |= {name: rows.column(name) for name in ("pctr", "pcvr") if name in column_names}
    for column in (*iter_decisions(rows), *(iter_costs(rows) if include_costs else ())):
        columns[column.name] = column.values
    return pa.RecordBatch.from_pydict(columns)


def _build_window_schema() -> pa.Schema:
    """Derive a column from each field of a window record, for floor policies and bidders together."""
    key_hints = {"side": str, "policy": str, "window": _expand_type_hints(WindowMetadata)}
    column_hints = flatten_dict(key_hints | _expand_type_hints(FloorMetrics))
    column_hints |= flatten_dict(_expand_type_hints(BidderMetrics))
    return pa.schema((name, _get_arrow_type(hint)) for name, hint in column_hints.items())


def _expand_type_hints(hint: Any) -> Any:
    """Replace a `TypedDict` with a dictionary of its fields' hints, recursively."""
    if not is_typeddict(hint):
        return hint
    return {name: _expand_type_hints(field_hint) for name, field_hint in get_type_hints(hint).items()}


def _get_arrow_type(hint: Any) -> pa.DataType:
    """Return the Arrow type for a hint of the form `T` or `T | None`."""
    if get_origin(hint) is Literal:
        return pa.string()
    union_members = get_args(hint)
    return _ARROW_TYPES[union_members[0] if union_members else hint]
