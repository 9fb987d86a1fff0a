"""Stores a log's events in memory or in a temporary file, and sorts or groups them in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import Template
from typing import NamedTuple, Self

import duckdb
import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.spend import LoggedSpend
from bidreplay.engine.core.arrays import get_optional_column
from bidreplay.engine.core.columns import (
    ARM_COLUMN,
    FALLBACK_COLUMN,
    PAID_COLUMN,
    TIME_COLUMN,
    WAIVED_COLUMN,
    ColumnGroup,
)
from bidreplay.engine.core.money import MISSING, UNBOUNDED
from bidreplay.engine.core.parallel import map_parallel, prefetch
from bidreplay.replay.ingest.database import connect_database
from bidreplay.replay.ingest.formats.base import BidStatus
from bidreplay.replay.ingest.time_merge import BatchTimes, can_merge_in_memory, is_in_time_order, merge_by_time

DEFAULT_BATCH_SIZE = 32_768
GROUP_COLUMN = "group"
"""The event column that identifies the auction of a bid, until the bids are grouped."""
BID_STATUS_COLUMN = ColumnGroup.TEXT.format_name("\tbid status")
"""The event column that holds each row's `BidStatus`, until the bids are grouped. Only some formats have it."""

_QUERY_MEMORY_LIMIT = "1GB"
_MERGED_COLUMNS = ("click", "conversion", ARM_COLUMN, FALLBACK_COLUMN)
"""The columns that describe a whole auction, but may be filled on only some of its rows."""

# In these queries, $name is an event column and `position` is the index of a row in the spool.
_SORT_QUERY = Template(f"SELECT * EXCLUDE (position) FROM events ORDER BY ${TIME_COLUMN}, position")
_REPEATED_IDS_QUERY = Template("SELECT count($id) - count(DISTINCT $id) FROM events")
_HAS_PRICE_SQL = "($low = $high AND $low >= 0)"


class _StoredBatch(NamedTuple):
    """The location of a batch in the file. Each is a whole Arrow stream, so that threads can process them at once."""

    offset: int
    size: int


@dataclass(frozen=True)
class Spool:
    """Events in the order in which they were read, with the statistics gathered while storing them."""

    path: Path
    event_count: int
    logged_spend: LoggedSpend
    _memory_batches: Sequence[pa.RecordBatch]
    _stored_batches: Sequence[_StoredBatch]
    """Empty if the events are in `_memory_batches`."""
    _batch_times: Sequence[BatchTimes]
    """Empty if the log has no times."""

    @classmethod
    def write(cls, path: Path, batches: Iterable[pa.RecordBatch], max_memory_bytes: int = 0) -> Self:
        """Write `batches`, which must share one schema, to `path`, unless they all fit in `max_memory_bytes`."""
        event_count = 0
        logged_spend = LoggedSpend()
        memory_batches: deque[pa.RecordBatch] = deque()
        stored_batches = []
        batch_times = []

        def iter_batches_to_store() -> Iterator[pa.RecordBatch]:
            nonlocal event_count
            total_bytes = 0
            for batch in filter(len, batches):
                event_count += len(batch)
                logged_spend.add_batch(batch)
                if (times := get_optional_column(batch, TIME_COLUMN)) is not None:
                    batch_times.append(BatchTimes.from_times(times, batch.nbytes))
                memory_batches.append(batch)
                total_bytes += batch.get_total_buffer_size()
                while total_bytes > max_memory_bytes and memory_batches:
                    yield memory_batches.popleft()

        with pa.OSFile(str(path), "wb") as file:
            for buffer in map_parallel(_serialize_batch, iter_batches_to_store()):
                stored_batches.append(_StoredBatch(file.tell(), len(buffer)))
                file.write(buffer)
        return cls(path, event_count, logged_spend, memory_batches, stored_batches, batch_times)

    @property
    def time_range(self) -> tuple[int, int] | None:
        """The earliest and latest event times in microseconds, or None if the log has no times."""
        if not self._batch_times:
            return None
        return min(times.first for times in self._batch_times), max(times.last for times in self._batch_times)

    def iter_sorted(self) -> Iterator[pa.RecordBatch]:
        """Yield the events in time order, with ties in file order."""
        if is_in_time_order(self._batch_times):
            return self.iter_unsorted()
        if can_merge_in_memory(self._batch_times):
            return merge_by_time(self.iter_unsorted(), self._batch_times, DEFAULT_BATCH_SIZE)
        return prefetch(self._run_query(_SORT_QUERY))

    def iter_unsorted(self) -> Iterator[pa.RecordBatch]:
        """Yield the events in the order in which they were read."""
        yield from self._memory_batches
        with pa.OSFile(str(self.path)) as file:
            yield from map_parallel(partial(_read_batch, file), self._stored_batches)

    def group_bids_into_auctions(self) -> Iterator[pa.RecordBatch]:
        """Yield one event per auction: the row of its winning or top bid, with the next highest bid as `second`."""
        names = self._read_schema().names
        event_names = [name for name in names if name not in {GROUP_COLUMN, BID_STATUS_COLUMN}]
        return (batch.select(event_names) for batch in self._run_query(_build_group_query(names)))

    def count_repeated_ids(self) -> int:
        """Return the number of events whose id also occurs on an earlier event."""
        [result] = self._run_query(_REPEATED_IDS_QUERY, returns_events=False)
        return int(result.column(0)[0].as_py())

    def _run_query(self, query: Template, *, returns_events: bool = True) -> Iterator[pa.RecordBatch]:
        spill_directory = str(self.path.with_name("sort"))
        with connect_database(memory_limit=_QUERY_MEMORY_LIMIT, temp_directory=spill_directory) as database:
            yield from _query_events(
                database, query, self.iter_unsorted, self._read_schema(), returns_events=returns_events
            )

    def _read_schema(self) -> pa.Schema:
        if self._memory_batches:
            return self._memory_batches[0].schema
        with pa.OSFile(str(self.path)) as file:
            return pa.ipc.open_stream(file).schema


def _serialize_batch(batch: pa.RecordBatch) -> pa.Buffer:
    stream = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(stream, batch.schema, options=options) as writer:
        writer.write(batch)
    return stream.getvalue()


def _read_batch(file: pa.NativeFile, batch: _StoredBatch) -> pa.RecordBatch:
    stream = file.get_stream(batch.offset, batch.size)
    return pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()


def group_bids(database: duckdb.DuckDBPyConnection, bids: pa.RecordBatch) -> pa.RecordBatch:
    """Group bids that are in memory like `Spool.group_bids_into_auctions`, but keep all of their columns."""
    batches = _query_events(
        database, _build_group_query(bids.schema.names), lambda: [bids], bids.schema, returns_events=True
    )
    return pa.concat_batches([bids[:0], *batches])


def _query_events(
    database: duckdb.DuckDBPyConnection,
    query: Template,
    read_batches: Callable[[], Iterable[pa.RecordBatch]],
    schema: pa.Schema,
    *,
    returns_events: bool,
) -> Iterator[pa.RecordBatch]:
    # Columns are aliased because DuckDB would confuse names that differ only in case.
    aliases = {name: f"c{index}" for index, name in enumerate(schema.names)}
    aliased_fields = [field.with_name(aliases[field.name]) for field in schema]
    query_schema = pa.schema([*aliased_fields, pa.field("position", pa.int64())])
    for table_name in ("events", "events_again"):  # A stream can be scanned only once.
        query_input = _append_positions(read_batches(), query_schema)
        database.register(table_name, pa.RecordBatchReader.from_batches(query_schema, query_input))
    for batch in database.sql(query.substitute(aliases)).to_arrow_reader(DEFAULT_BATCH_SIZE):
        yield batch.rename_columns(schema.names).cast(schema) if returns_events else batch


def _build_group_query(column_names: Sequence[str]) -> Template:
    """Build the query that reduces each auction to one row."""
    status = f"c{column_names.index(BID_STATUS_COLUMN)}" if BID_STATUS_COLUMN in column_names else "NULL"
    is_won, is_preempted, is_blocked, is_under_floor, is_eligible = (
        f"({status} IS NOT DISTINCT FROM '{value}')"
        for value in (BidStatus.WON, BidStatus.PREEMPTED, BidStatus.BLOCKED, BidStatus.UNDER_FLOOR, BidStatus.ELIGIBLE)
    )
    is_waived = f"${WAIVED_COLUMN}" if WAIVED_COLUMN in column_names else "false"
    waived_column = f", {is_waived} AND NOT is_void AS {is_waived}" if WAIVED_COLUMN in column_names else ""
    merged_names = [name for name in _MERGED_COLUMNS if name in column_names]
    merged_aliases = ", ".join(f"merged_{name}" for name in merged_names)
    merged_replacements = ", ".join(f"merged_{name} AS ${name}" for name in merged_names)
    merged_maximums = ", ".join(f"max(${name}) OVER auction AS merged_{name}" for name in merged_names)
    # Among rows without a price, the one with the highest known floor bounds the auction's top bid.
    # An aggregate that keeps the two best bids would be faster than a window, but DuckDB cannot spill its state.
    # The windows read only the columns that they need, and the others are joined to one row of each auction.
    return Template(f"""
        WITH auctions AS MATERIALIZED (
            SELECT position,
                min(position) OVER auction AS first_position,
                lead(if({_HAS_PRICE_SQL}, $low, 0)) OVER bids AS next_bid,
                {merged_maximums},
                {is_won} AS has_win,
                bool_or({is_blocked}) OVER auction AS has_blocked_bid,
                bool_or({is_eligible}) OVER auction AS has_eligible_bid
            FROM events
            WINDOW bids AS (
                PARTITION BY ${GROUP_COLUMN}
                ORDER BY {is_won} DESC, {_HAS_PRICE_SQL} DESC, $unsold AND {_HAS_PRICE_SQL},
                    if($unsold AND NOT {_HAS_PRICE_SQL}, {MISSING}, $low) DESC,
                    if($high = {UNBOUNDED}, {MISSING} - 1, $high) DESC, position),
                auction AS (bids ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
            QUALIFY row_number() OVER bids = 1 AND ({is_won} OR NOT bool_or({is_preempted}) OVER auction))
        SELECT * EXCLUDE (position, first_position, next_bid, is_void, {merged_aliases}) REPLACE (
            if(is_void, {MISSING}, $low) AS $low,
            if(is_void, {MISSING}, $high) AS $high,
            is_void OR $unsold AS $unsold,
            CASE WHEN is_void THEN 0 WHEN {is_under_floor} THEN greatest($floor, $low + 1) ELSE $floor END AS $floor,
            if({_HAS_PRICE_SQL} AND NOT is_void, least(coalesce(next_bid, 0), $low), {MISSING}) AS $second,
            if(is_void OR {is_under_floor} OR ($low < $floor AND NOT {is_waived}), 0, ${PAID_COLUMN})
                AS ${PAID_COLUMN},
            {merged_replacements} {waived_column})
        FROM events_again JOIN (
            SELECT * EXCLUDE (has_win, has_blocked_bid, has_eligible_bid, log_has_wins),
                NOT has_win AND (has_blocked_bid OR (has_eligible_bid AND log_has_wins)) AS is_void
            FROM auctions, (SELECT bool_or(has_win) AS log_has_wins FROM auctions)) USING (position)
        ORDER BY first_position""")


def _append_positions(batches: Iterable[pa.RecordBatch], output_schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    start = 0
    for batch in batches:
        positions = pa.array(np.arange(start, start + len(batch)))
        yield pa.RecordBatch.from_arrays([*batch.columns, positions], schema=output_schema)
        start += len(batch)
