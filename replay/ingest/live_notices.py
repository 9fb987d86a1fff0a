"""Decodes the records of notice topics, and assigns buffered notices to rows by the rules that side files follow."""

import zlib
from collections.abc import Sequence

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array, Integers
from bidreplay.engine.core.columns import TIME_COLUMN
from bidreplay.engine.core.money import MISSING
from bidreplay.engine.core.notices import OUTCOME_NOTICE_TYPES
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.engine.pipeline.join_notices import BufferedNotices
from bidreplay.replay.ingest.conversions import list_time_columns
from bidreplay.replay.ingest.database import connect_database
from bidreplay.replay.ingest.formats.base import LogFile, RowBlock, normalize_name
from bidreplay.replay.ingest.formats.json_codec import JsonDecoder, JsonRecord
from bidreplay.replay.ingest.notices import (
    FLAG_COLUMNS,
    JoinKeys,
    NoticeIndex,
    find_positive_notices,
    to_trimmed_strings,
)
from bidreplay.replay.ingest.parsers import cast_to_string, normalize_text
from bidreplay.replay.ingest.side_files import select_join_keys
from bidreplay.replay.ingest.time_notation import TimeNotation
from bidreplay.replay.ingest.time_parser import TimeParser

POSITIVE_COLUMN = "is_positive"
"""False for a notice whose flag denies the win, click or conversion."""
CHECKSUM_COLUMN = "checksum"
"""The CRC-32 of the whole record. Notices with the same key and checksum are identical."""


class NoticeDecoder:
    """Decodes the notices of one type for the topic that `file` describes.

    A decoded notice has its key in the column named after its type. A win or loss also has the columns that the
    mapping can read, such as `wins.price`, and a conversion has its time in microseconds or null.
    """

    def __init__(self, notice_type: str, file: LogFile, config: LogConfig) -> None:
        self._notice_type = notice_type
        self._key_fields = list(dict.fromkeys([select_join_keys(notice_type, file, config).id, "id"]))
        self._payload_fields = [name.partition(".")[2] for name in list_payload_columns(notice_type, file)]
        self._time_fields: list[str] = []
        if notice_type == "conversions":
            if config.conversion_key:
                self._key_fields = [normalize_name(config.conversion_key)]
            self._time_fields = list_time_columns(normalize_name(config.columns.get("time", "time")))
            notation = TimeNotation.infer([], is_computed=False)
            self._time_parser = TimeParser(connect_database(config.timezone, threads="1"), config, notation)
        fields = [*self._key_fields, *self._payload_fields, *self._time_fields, *FLAG_COLUMNS[notice_type]]
        self._decoder = JsonDecoder(fields)

    def decode_notices(self, values: Sequence[JsonRecord]) -> RowBlock:
        """Return the valid notices. The block's line numbers are indices into `values`."""
        notice_type, flag_fields = self._notice_type, FLAG_COLUMNS[self._notice_type]
        block = self._decoder.decode_records(values, np.arange(len(values)))
        rows = block.rows
        keys = pc.coalesce(*(rows[name] for name in self._key_fields))
        # A win or loss meets the text of a request, and the other notices meet the id of an event.
        keys = to_trimmed_strings(keys) if notice_type in OUTCOME_NOTICE_TYPES else cast_to_string(normalize_text(keys))
        # Unlike a file's row, a record may omit a flag.
        flags = rows.select([name for name in flag_fields if rows[name].null_count < len(rows)])
        for index, name in enumerate(flags.column_names):
            flags = flags.set_column(index, name, flags[name].fill_null("1"))
        columns = {
            notice_type: keys,
            **{f"{notice_type}.{name}": to_trimmed_strings(rows[name]) for name in self._payload_fields},
            POSITIVE_COLUMN: find_positive_notices(notice_type, flags),
            CHECKSUM_COLUMN: _compute_checksums([values[index] for index in block.line_numbers.tolist()]),
        }
        errors = {f'the notice has no field "{self._key_fields[0]}" to join on': np.asarray(keys.is_null())}
        if self._time_fields:
            times = normalize_text(pc.coalesce(*(rows[name] for name in self._time_fields)))
            columns[TIME_COLUMN] = self._time_parser.parse_times(times)
            for reason, is_invalid in self._time_parser.explain_invalid_times(times, columns[TIME_COLUMN]).items():
                errors[reason] = is_invalid & np.asarray(times.is_valid())
        # A side file's rows that deny a conversion are skipped too, whereas those that deny a win can give a price.
        is_valid = np.asarray(columns[POSITIVE_COLUMN]) | (notice_type != "conversions")
        block = block.with_rows(pa.table(columns)).drop_rows(~is_valid)
        for reason, is_invalid in errors.items():
            block = block.drop_rows(is_invalid[is_valid], reason)
            is_valid &= ~is_invalid
        return block


def list_payload_columns(notice_type: str, file: LogFile) -> list[str]:
    """Return the columns of `file`, such as `wins.price`, that come from the fields of a notice."""
    return [name for name in file.columns if name in file.outcome_columns and name.startswith(f"{notice_type}.")]


def match_notices(
    notices: BufferedNotices,
    candidates: Integers,
    rows: pa.Table,
    row_times_ms: Array,
    keys: JoinKeys,
    payload_columns: Sequence[str] = (),
) -> pa.Table:
    """Assign the buffered notices at `candidates` to `rows`, and count those that a row receives as matched.

    Returns:
        For each row, whether it has a positive notice, in the column named after the type, and `payload_columns`.
    """
    notice_type = notices.notice_type
    if not len(candidates):
        nulls = pa.nulls(len(rows), pa.string())
        return pa.table({notice_type: np.zeros(len(rows), bool), **dict.fromkeys(payload_columns, nulls)})
    table = notices.take_rows(candidates)
    index = NoticeIndex.from_notices(table.select([notice_type, CHECKSUM_COLUMN]), np.asarray(table[POSITIVE_COLUMN]))
    notice_indices, _ = index.assign_notices(rows, keys, index.create_claims())
    has_notice = notice_indices != MISSING
    notices.mark_matched(candidates[notice_indices[has_notice]], row_times_ms[has_notice])
    payload = select_text_columns(table, payload_columns).take(pa.array(notice_indices, mask=~has_notice))
    columns = {notice_type: index.take_columns(notice_indices)[notice_type]}
    return pa.table(columns | {name: payload[name] for name in payload_columns})


def select_text_columns(rows: pa.Table, names: Sequence[str]) -> pa.Table:
    """Select `names`. One is null if the rows were decoded for an earlier model or mapping, which did not read it."""
    for name in set(names).difference(rows.column_names):
        rows = rows.append_column(name, pa.nulls(len(rows), pa.string()))
    return rows.select(names)


def _compute_checksums(values: Sequence[JsonRecord]) -> Integers:
    texts = (value if isinstance(value, bytes) else orjson.dumps(value) for value in values)
    return np.fromiter(map(zlib.crc32, texts), np.int64, len(values))
