"""Reads a log's conversion notices, and credits each to the last click that has its key."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.attribution import OUTSIDE_WINDOW, find_last_clicks
from bidreplay.engine.core.arrays import Array, Mask, get_optional_column, to_numpy
from bidreplay.engine.core.columns import CONVERSION_DELAY_COLUMN, CONVERSION_KEY_COLUMN, TIME_COLUMN
from bidreplay.engine.core.money import MISSING
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.database import connect_database
from bidreplay.replay.ingest.formats.base import LogFile, RowBlock, normalize_name
from bidreplay.replay.ingest.hashing import hash_strings
from bidreplay.replay.ingest.mapping import ColumnMapping
from bidreplay.replay.ingest.notices import check_no_rejected_rows, find_positive_notices
from bidreplay.replay.ingest.parsers import cast_to_string, normalize_text
from bidreplay.replay.ingest.rounded_numbers import check_keys_are_not_rounded
from bidreplay.replay.ingest.time_columns import COMMON_TIME_COLUMNS
from bidreplay.replay.ingest.time_notation import TimeNotation
from bidreplay.replay.ingest.time_parser import TimeParser

_TIME_COLUMNS = ("conversion_time", "conversion_timestamp", "time", "timestamp")
_MAX_SAMPLED_TIMES = 2000


@dataclass(frozen=True)
class ConversionNotices:
    """The conversions in a log's side files, in file order."""

    keys: pa.Array
    times: Array | None
    """Microseconds since the Unix epoch, or None unless both the log and the notices have times."""

    @classmethod
    def read(cls, mapping: ColumnMapping, config: LogConfig) -> Self:
        """Read `mapping.file.conversion_files`. Raises `InputError` if a notice could not be attributed."""
        _check_log_roles(mapping, config)
        files = mapping.file.conversion_files
        time_role = mapping.roles.get("time")
        time_names = list_time_columns(time_role.text) if time_role else []  # Without it, no delay can be computed.
        time_columns = [_find_column(file, time_names) for file in files]
        has_times = any(time_columns)
        key_arrays, time_arrays = [pa.array([], pa.string())], [np.empty(0, np.int64)]
        for file, time_column in zip(files, time_columns, strict=True):
            for block in file.read_blocks(file.columns):
                check_no_rejected_rows(file, block)
                notices = block.drop_rows(~find_positive_notices("conversions", block.rows))
                key_column = _find_key_column(file, mapping, config)
                check_keys_are_not_rounded(file, notices, key_column)
                key_arrays.append(cast_to_string(normalize_text(notices.rows[key_column])))
                if time_column is not None:
                    time_arrays.append(parse_notice_times(file, notices, time_column, config))
                elif has_times or config.conversion_key:
                    raise InputError(
                        f'{file.path} has no column "time". Its columns are {", ".join(file.columns)}. Add the time '
                        "of each conversion, or rename the column that holds it."
                    )
        return cls(pa.concat_arrays(key_arrays), np.concatenate(time_arrays) if has_times else None)


@dataclass(frozen=True)
class AttributedConversions:
    """The result of attribution. Each array has one element for each click, in replay order."""

    is_converted: Mask
    delays: Array | None
    """The values of `CONVERSION_DELAY_COLUMN`, or None if the notices have no times."""
    note: str | None
    """How many notices were not credited and why, for display with the results."""

    @classmethod
    def from_notices(cls, notices: ConversionNotices, batches: Iterable[pa.RecordBatch], config: LogConfig) -> Self:
        """Attribute `notices` to the clicks among `batches`, which are all of a log's events in replay order."""
        key_column = CONVERSION_KEY_COLUMN if config.conversion_key else "id"
        clicks = pa.concat_batches([_select_clicks(batch, key_column) for batch in batches])
        notice_times = np.zeros(len(notices.keys), np.int64) if notices.times is None else notices.times
        click_times = np.zeros(len(clicks), np.int64) if notices.times is None else to_numpy(clicks, TIME_COLUMN)
        window_us = config.conversion_window_us
        click_indices = find_last_clicks(
            hash_strings(clicks[key_column]),
            click_times,
            hash_strings(notices.keys),
            notice_times,
            window_us,
            is_id=config.conversion_key is None,
        )
        click_indices[np.asarray(notices.keys.is_null())] = MISSING
        is_credited = click_indices >= 0
        credited_indices = click_indices[is_credited]
        is_converted = np.bincount(credited_indices, minlength=len(clicks)) > 0
        note = _describe_uncredited_notices(click_indices, config)
        if notices.times is None or not len(notice_times):
            return cls(is_converted, None, note)
        # The side files are taken to be complete up to their last notice, and to say nothing about later times.
        end_times = np.minimum(click_times + window_us, notice_times.max())
        np.minimum.at(end_times, credited_indices, notice_times[is_credited])
        return cls(is_converted, np.maximum(end_times - click_times, 0), note)

    def add_columns(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield `batches`, which are the events that were attributed, with their conversion columns."""
        click_count = 0
        for batch in batches:
            clicks = to_numpy(batch, "click")
            is_clicked = clicks == 1
            click_range = slice(click_count, click_count + int(np.count_nonzero(is_clicked)))
            click_count = click_range.stop
            conversions = clicks.copy()
            conversions[is_clicked] = self.is_converted[click_range]
            batch = batch.append_column("conversion", pa.array(conversions))
            if self.delays is not None:
                delays = np.full(len(batch), MISSING, np.int64)
                delays[is_clicked] = self.delays[click_range]
                batch = batch.append_column(CONVERSION_DELAY_COLUMN, pa.array(delays))
            yield batch


def list_time_columns(log_time_column: str) -> list[str]:
    """Return the names under which a notice can state its time, in order of preference."""
    return list(dict.fromkeys([*_TIME_COLUMNS, log_time_column, *COMMON_TIME_COLUMNS]))


def _check_log_roles(mapping: ColumnMapping, config: LogConfig) -> None:
    for role in ("click", "time" if config.conversion_key else "id"):
        if role not in mapping.roles:
            raise InputError(
                f"{mapping.file.conversion_files[0].path} holds conversions, but {mapping.file.path} has no {role} to "
                f"attribute them by. Set log.columns.{role}{' or log.clicks' if role == 'click' else ''}."
            )


def _find_column(file: LogFile, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in file.columns), None)


def _find_key_column(file: LogFile, mapping: ColumnMapping, config: LogConfig) -> str:
    names = [normalize_name(config.conversion_key)] if config.conversion_key else [mapping.roles["id"].text, "id"]
    if (name := _find_column(file, names)) is None:
        raise InputError(
            f'{file.path} has no column "{names[0]}" to join on. Its columns are {", ".join(file.columns)}. Set '
            "log.conversion_key to a column that the log has too, such as the user."
        )
    return name


def parse_notice_times(file: LogFile, notices: RowBlock, column_name: str, config: LogConfig) -> Array:
    column = normalize_text(notices.rows[column_name])
    sample = column.drop_null()[:_MAX_SAMPLED_TIMES].cast(pa.string()).to_pylist()
    with connect_database(config.timezone, threads="1") as database:
        parser = TimeParser(database, config, TimeNotation.infer(sample, is_computed=False))
        times = parser.parse_times(column)
        for reason, is_invalid in parser.explain_invalid_times(column, times).items():
            raise InputError(f"{file.path}, line {notices.line_numbers[is_invalid][0]}: {reason}.")
    return np.asarray(times)


def _select_clicks(batch: pa.RecordBatch, key_column: str) -> pa.RecordBatch:
    names = [key_column] if get_optional_column(batch, TIME_COLUMN) is None else [key_column, TIME_COLUMN]
    return batch.select(names).filter(to_numpy(batch, "click") == 1)


def _describe_uncredited_notices(click_indices: Array, config: LogConfig) -> str | None:
    counts_by_reason = {
        f"follow no click with the same {config.conversion_key or 'id'}": np.count_nonzero(click_indices == MISSING),
        f"came more than log.conversion_window, {config.conversion_window}, after their click": np.count_nonzero(
            click_indices == OUTSIDE_WINDOW
        ),
    }
    clauses = [f"{count:,} {reason}" for reason, count in counts_by_reason.items() if count]
    if not clauses:
        return None
    return f"Of {len(click_indices):,} conversion notices, {' and '.join(clauses)}. They are not counted."
