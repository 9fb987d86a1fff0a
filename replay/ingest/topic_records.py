"""Reads a log and its side files as the JSON records of separate topics, in the order in which they would arrive."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Integers, to_numpy
from bidreplay.engine.core.columns import TIME_COLUMN
from bidreplay.engine.core.events import EventBatch, RowCounts
from bidreplay.engine.core.notices import REQUEST_STREAM
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.conversions import list_time_columns, parse_notice_times
from bidreplay.replay.ingest.converter import RECORD_COLUMN, encode_rows_as_json
from bidreplay.replay.ingest.file_conversion import convert_files
from bidreplay.replay.ingest.formats.base import LogFile, RowBlock
from bidreplay.replay.ingest.log import LogReader
from bidreplay.replay.ingest.mapping import ColumnMapping
from bidreplay.replay.ingest.notices import FLAG_COLUMNS, check_no_rejected_rows
from bidreplay.replay.ingest.parsers import cast_to_string, normalize_text
from bidreplay.replay.ingest.rejections import RejectionWriter
from bidreplay.replay.ingest.spool import Spool

STREAM_COLUMN = "stream"
"""`REQUEST_STREAM`, or the type of a notice."""

_DEFAULT_DELAYS_US = {"wins": 500_000, "losses": 500_000, "clicks": 10_000_000, "conversions": 600_000_000}
"""The time from a request to a notice that has no time of its own."""
_UNTIMED_INTERVAL_US = 1000
"""The time between the requests of a log that has no times."""
_MAX_TIME = np.iinfo(np.int64).max
_NOTICE_SCHEMA = pa.schema({TIME_COLUMN: pa.int64(), RECORD_COLUMN: pa.string(), STREAM_COLUMN: pa.string()})


@dataclass(frozen=True)
class TopicRecords:
    """The requests of a log, and its notices in time order.

    Attributes:
        counts: The counts of the requests. A row is rejected only if it cannot be read or has an invalid time.
    """

    requests: Spool
    notices: pa.RecordBatch
    counts: RowCounts

    def iter_batches(self) -> Iterator[EventBatch]:
        """Yield all records in time order, with `TIME_COLUMN`, `RECORD_COLUMN` and `STREAM_COLUMN`."""
        notice_times = to_numpy(self.notices, TIME_COLUMN)
        position = notice_start = 0
        for times, requests in _iter_timed_requests(self.requests):
            streams = pa.repeat(REQUEST_STREAM, len(requests))
            rows = pa.RecordBatch.from_arrays([times, requests[RECORD_COLUMN], streams], schema=_NOTICE_SCHEMA)
            notice_stop = int(notice_times.searchsorted(times[-1]))
            rows = pa.concat_batches([rows, self.notices[notice_start:notice_stop]]).sort_by(TIME_COLUMN)
            yield EventBatch(position, rows)
            position, notice_start = position + len(rows), notice_stop
        if notice_start < len(self.notices):
            yield EventBatch(position, self.notices[notice_start:])


@contextmanager
def read_topic_records(log: LogReader, rejections: RejectionWriter, progress: Progress) -> Iterator[TopicRecords]:
    """Read the rows of `log` as they are stored, without notices, filters or grouping. They are spooled on disk."""
    mappings = list(map(_keep_id_and_time, log.mappings))
    read_count = 0

    def iter_requests() -> Iterator[pa.RecordBatch]:
        nonlocal read_count
        for path, result in convert_files(mappings, log.experiment, log.schema.auction, [], progress, True):
            rejections.add_rows(path, result.rejected)
            read_count += result.row_count
            yield result.events

    with TemporaryDirectory(prefix="bidreplay-") as directory:
        requests = Spool.write(Path(directory, "requests.arrows"), iter_requests())
        rejections.check_rejected_fraction(read_count)
        tables = [
            _read_notices(notice_type, files, requests, mappings[0], log.experiment.log)
            for notice_type, files in log.mappings[0].file.notice_files.items()
        ]
        notices = pa.concat_tables([_NOTICE_SCHEMA.empty_table(), *tables]).sort_by(TIME_COLUMN)
        filtered_count = read_count - requests.event_count - rejections.count
        counts = RowCounts(read_count, requests.event_count, filtered_count, rejections.count)
        columns = [column.combine_chunks() for column in notices.columns]
        yield TopicRecords(requests, pa.RecordBatch.from_arrays(columns, schema=_NOTICE_SCHEMA), counts)


def _keep_id_and_time(mapping: ColumnMapping) -> ColumnMapping:
    roles = {role: expression for role, expression in mapping.roles.items() if role in {"id", "time"}}
    file = mapping.file.unjoined_file or mapping.file
    return replace(mapping, file=file, roles=roles, where=None, requested_columns={}, group_by=())


def _iter_timed_requests(requests: Spool) -> Iterator[tuple[Integers, pa.RecordBatch]]:
    position = 0
    for rows in requests.iter_sorted() if requests.event_count else ():
        if requests.time_range is None:
            yield np.arange(position, position + len(rows)) * _UNTIMED_INTERVAL_US, rows
        else:
            yield to_numpy(rows, TIME_COLUMN), rows
        position += len(rows)


def _read_notices(
    notice_type: str, files: Sequence[LogFile], requests: Spool, mapping: ColumnMapping, config: LogConfig
) -> pa.Table:
    time_names = list_time_columns(mapping.roles["time"].text) if "time" in mapping.roles else []
    id_names = [mapping.roles["id"].text, "id"] if "id" in mapping.roles else []
    tables = [_NOTICE_SCHEMA.empty_table()]
    for file in files:
        time_name = next((name for name in time_names if name in file.columns), None)
        id_name = next((name for name in id_names if name in file.columns), None)
        for block in file.read_blocks(file.columns):
            check_no_rejected_rows(file, block)
            if time_name is not None:
                times = parse_notice_times(file, block, time_name, config)
            else:
                times = _derive_times(block, id_name, requests, _DEFAULT_DELAYS_US[notice_type])
            columns: Mapping[str, object] = {
                TIME_COLUMN: times,
                RECORD_COLUMN: encode_rows_as_json(_deny_missing_flags(notice_type, block.rows)),
                STREAM_COLUMN: pa.repeat(notice_type, len(times)),
            }
            tables.append(pa.table(columns, _NOTICE_SCHEMA))
    return pa.concat_tables(tables)


def _derive_times(notices: RowBlock, id_name: str | None, requests: Spool, delay_us: int) -> Integers:
    """Return the time of each notice's first request plus `delay_us`. A notice without a request is sent last."""
    times = np.full(len(notices.rows), _MAX_TIME)
    last_time = 0
    for request_times, rows in _iter_timed_requests(requests):
        last_time = int(request_times[-1])
        if id_name is not None:
            indices = pc.index_in(cast_to_string(normalize_text(notices.rows[id_name])), rows["id"])
            times = np.minimum(times, np.asarray(pa.array(request_times).take(indices).fill_null(_MAX_TIME)))
    return np.asarray(np.minimum(times, last_time) + delay_us)


def _deny_missing_flags(notice_type: str, rows: pa.Table) -> pa.Table:
    """Write an empty flag as 0. It is false in a file, whereas a record without the flag is a positive notice."""
    for name in set(FLAG_COLUMNS[notice_type]).intersection(rows.column_names):
        flags = normalize_text(rows[name].cast(pa.string())).fill_null("0")
        rows = rows.set_column(rows.column_names.index(name), name, flags)
    return rows
