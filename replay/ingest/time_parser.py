"""Parses columns of times. Arrow and NumPy handle ISO 8601 and numbers, and DuckDB is the slower fallback."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array, Mask
from bidreplay.engine.core.windows import MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.database import quote_literal
from bidreplay.replay.ingest.parsers import Column, cast_or_fail_fast, evaluate_sql, to_text
from bidreplay.replay.ingest.rounded_numbers import ROUNDED_NUMBER_PATTERN, explain_rounded_number
from bidreplay.replay.ingest.time_notation import (
    SERIAL_DATE_RANGE,
    TimeNotation,
    is_known_abbreviation,
    rewrite_zones_as_offsets,
)

MAX_TIME_US = 7_258_118_400 * MICROSECONDS_PER_SECOND
"""The start of the year 2200. A later time, or one before 1970, is treated as a parsing error."""

_MAX_YEAR = 2200
_UNIX_EPOCH_DATE = date(1970, 1, 1)
_INT64_PATTERN = r"^\d{1,18}$|^[1-8]\d{18}$"
_NUMBER_PATTERN = r"^\d+(\.\d*)?([eE]\+?\d+)?$"
_EPOCH_UNIT_THRESHOLDS = np.array([10**11, 10**14, 10**17])
"""The smallest epoch times that are read as milliseconds, microseconds and nanoseconds instead of seconds."""
_MICROSECONDS_PER_EPOCH_UNIT = np.array([MICROSECONDS_PER_SECOND, 1000, 1, 0])
_COMPACT_TIME_DIGITS = len("yyyyMMddHHmmssSSS")
_MIN_YEARS_BY_DIGIT_COUNT = {8: 2000, 10: 2000, 12: 2000, 14: 1970, 17: 1970}
"""The earliest accepted year for each recognized prefix of yyyyMMddHHmmssSSS, by its number of digits."""
_EPOCH_SECONDS_DIGITS = 10
_EPOCH_FORMAT = "%s"
_SERIAL_FORMAT = "serial"
_SERIAL_UNIX_EPOCH = 25_569
"""The spreadsheet serial date of 1 January 1970."""

_TIME_FORMATS = (" %H:%M", " %H:%M:%S", " %H:%M:%S.%n", " %I:%M %p", " %I:%M:%S %p", " %I:%M:%S.%n %p")
_DATE_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%Y-%m-%d", "%Y/%m/%d")
_LOCAL_FORMATS = [day + time for day in _DATE_FORMATS for time in ("", *_TIME_FORMATS)]
_OFFSET_FORMATS = [f"{day}{time}%z" for day in _DATE_FORMATS for time in _TIME_FORMATS]
_TEXT_REWRITES = [
    ("% +%", r" (\+\d\d(?::?\d\d)?)$", r"\1"),
    ("% -%", r" (-\d\d(?::?\d\d)?)$", r"\1"),
    ("____-__-__-%", r"^(.{10})-", r"\1 "),
]
"""Rewrites of a space before an offset and a hyphen before a time: (LIKE prefilter, pattern, replacement)."""
_ISO_DATE_PATTERN = r"^\d{4}-\d\d-\d\d"
_YEAR_DAY_FORMAT_PATTERN = re.compile(r"%Y-%-?d")
"""Matches a `log.time_format` under which a value that looks like ISO 8601 has its day before its month."""
_ZONE_NAME_PATTERN = r" [A-Za-z]+/[\w/+-]+"
_ISO_LIKE_PATTERN = rf"\d{{4}}[-/][\d/:. T+-]+({_ZONE_NAME_PATTERN})?"
_TEXT_TIME_SQL = f"""epoch_us(coalesce(
    if(regexp_full_match(value, '{_ISO_LIKE_PATTERN}'), TRY_CAST(value AS TIMESTAMPTZ), NULL),
    try_strptime(value, {_LOCAL_FORMATS})::TIMESTAMPTZ,
    try_strptime(value, {_OFFSET_FORMATS})::TIMESTAMPTZ))"""
"""Accepts only dates that start with the year or name the month, and no abbreviation, which DuckDB would guess."""

_ABBREVIATION_PATTERN = re.compile(r":\d\d\S*(?: [AP]M)? ?\b(?!UTC|GMT)([A-Z]{3,5})\b")
_INVALID_TIME_REASON = (
    "time is missing or invalid; day and month are never guessed, so for such dates set log.time_format, "
    'such as "%d/%m/%Y %H:%M:%S"'
)
_SERIAL_DATE_REASON = (
    f'time is either a spreadsheet serial date or a time on 1 January 1970; set log.time_format to "{_SERIAL_FORMAT}" '
    f'for serial dates, or to "{_EPOCH_FORMAT}" for seconds'
)
_TEN_DIGIT_REASON = f'time is not a valid yyyyMMddHH; for seconds since 1970 set log.time_format to "{_EPOCH_FORMAT}"'


@dataclass(frozen=True)
class TimeParser:
    """Parses times according to `log.time_format` and `log.timezone`. `database` must be set to that time zone."""

    database: duckdb.DuckDBPyConnection
    config: LogConfig
    notation: TimeNotation

    def parse_times(self, column: Column) -> Column:
        """Return microseconds since the Unix epoch. An invalid time is null, or outside 0 to `MAX_TIME_US`."""
        if pa.types.is_temporal(column.type):
            return self._parse_calendar_times(column)
        if self.config.time_format is not None:
            strings = column.cast(pa.string())
            return self._fill_iso_times(strings, self._parse_formatted_times(strings, self.config.time_format))
        if not pa.types.is_integer(column.type):
            column = to_text(column)
        with suppress(pa.ArrowInvalid):
            return self._parse_numeric_times(cast_or_fail_fast(column, pa.int64()))
        strings = to_text(column)
        times_us = self._cast_iso_times(strings)
        return self._parse_mixed_times(strings) if times_us is None else times_us

    def explain_invalid_times(self, column: Column, times_us: Column) -> dict[str, Mask]:
        """Return the rows of `column` for which `parse_times` gave an invalid time in `times_us`, by reason."""
        times = _to_numbers(times_us)
        invalid_indices = np.flatnonzero((times < 0) | (times > MAX_TIME_US))
        masks: dict[str, Mask] = {}
        if not len(invalid_indices):
            return masks
        values = column.take(invalid_indices).cast(pa.string()).fill_null("").to_pylist()
        for index, value in zip(invalid_indices, values, strict=True):
            if (reason := self._explain_invalid_time(value)) not in masks:
                masks[reason] = np.zeros(len(times), bool)
            masks[reason][index] = True
        return masks

    def _explain_invalid_time(self, value: str) -> str:
        match = _ABBREVIATION_PATTERN.search(value)
        if match and not is_known_abbreviation(match[1], self.config.timezone):
            return (
                "time has a zone abbreviation, which is never guessed; set log.timezone to the zone that uses it, "
                'such as "Europe/London" for BST'
            )
        if re.match(ROUNDED_NUMBER_PATTERN, value):
            return explain_rounded_number("time")
        if self.config.time_format is not None:
            return f'time is missing or does not match log.time_format, "{self.config.time_format}"'
        if re.fullmatch(r"\d{5}([.,]\d*)?", value):
            return _SERIAL_DATE_REASON
        return _TEN_DIGIT_REASON if re.fullmatch(r"2\d{9}", value) else _INVALID_TIME_REASON

    def _parse_formatted_times(self, strings: Column, time_format: str) -> Column:
        number_sql = "TRY_CAST(replace(value, ',', '.') AS DOUBLE)"
        if time_format == _EPOCH_FORMAT:
            return evaluate_sql(self.database, f"TRY_CAST({number_sql} * 1e6 AS BIGINT)", strings)
        if time_format == _SERIAL_FORMAT:  # A serial date has a precision of about a millisecond.
            local_time_sql = f"epoch_ms(TRY_CAST(({number_sql} - {_SERIAL_UNIX_EPOCH}) * 864e5 AS BIGINT))"
            return evaluate_sql(self.database, f"TRY(epoch_us({local_time_sql}::TIMESTAMPTZ))", strings)
        sql = f"try_strptime(value, {quote_literal(time_format)})::TIMESTAMPTZ"
        if "%Z" in time_format:
            strings = rewrite_zones_as_offsets(strings, self.config.timezone)
            offset_sql = f"try_strptime(value, {quote_literal(time_format.replace('%Z', '%z'))})::TIMESTAMPTZ"
            sql = f"if(regexp_matches(value, '{_ZONE_NAME_PATTERN}'), {sql}, {offset_sql})"
        return evaluate_sql(self.database, f"epoch_us({sql})", strings)

    def _fill_iso_times(self, strings: Column, times_us: Column) -> Column:
        """Replace each null of `times_us` whose string is in ISO 8601. A spreadsheet may rewrite only some files."""
        if not times_us.null_count or _YEAR_DAY_FORMAT_PATTERN.match(self.config.time_format or ""):
            return times_us
        is_iso = pc.and_(times_us.is_null(), pc.match_substring_regex(strings, _ISO_DATE_PATTERN))
        if not pc.any(is_iso).as_py():
            return times_us
        return pc.coalesce(times_us, self._parse_calendar_times(pc.if_else(is_iso, strings, None)))

    def _parse_mixed_times(self, strings: Column) -> Column:
        """Parse each value as an integer, a fractional number or a calendar time, whichever it is."""
        is_number = pc.match_substring_regex(strings, _NUMBER_PATTERN)
        if not pc.any(is_number).as_py():
            return self._parse_calendar_times(strings)
        is_integer = pc.match_substring_regex(strings, _INT64_PATTERN)
        is_rounded = pc.match_substring_regex(strings, ROUNDED_NUMBER_PATTERN)
        is_float = pc.and_not(is_number, pc.or_(is_integer, is_rounded))
        return pc.coalesce(
            self._parse_numeric_times(pc.if_else(is_integer, strings, None).cast(pa.int64())),
            self._parse_numeric_times(pc.if_else(is_float, strings, None).cast(pa.float64())),
            self._parse_calendar_times(pc.if_else(is_number, None, strings)),
        )

    def _parse_numeric_times(self, column: Column) -> Column:
        """Parse compact dates such as 20130606 or 20130606000104828, and any other number as an epoch time."""
        numbers = _to_numbers(column)
        unit_indices = _EPOCH_UNIT_THRESHOLDS.searchsorted(numbers, "right")
        is_nanoseconds = unit_indices == len(_EPOCH_UNIT_THRESHOLDS)
        times_us = np.where(is_nanoseconds, numbers // 1000, numbers * _MICROSECONDS_PER_EPOCH_UNIT[unit_indices])
        if pa.types.is_floating(column.type):
            times_us = np.rint(np.clip(times_us, -1, MAX_TIME_US + 1)).astype(np.int64)
        else:
            self._overwrite_compact_times(numbers, times_us)
        is_invalid = numbers < 0
        if not self.notation.has_relative_seconds:
            is_invalid |= (numbers >= SERIAL_DATE_RANGE[0]) & (numbers < SERIAL_DATE_RANGE[1])
        return pa.chunked_array([pa.array(times_us, mask=is_invalid)])

    def _overwrite_compact_times(self, numbers: Array, times_us: Array) -> None:
        """Update `times_us` in place wherever the number is a prefix of yyyyMMddHHmmssSSS."""
        min_number, max_number = (int(numbers.min()), int(numbers.max())) if len(numbers) else (0, 0)
        for digit_count, min_year in _MIN_YEARS_BY_DIGIT_COUNT.items():
            year_scale = 10 ** (digit_count - len("yyyy"))
            if max_number < min_year * year_scale or min_number >= _MAX_YEAR * year_scale:
                continue
            indices = np.flatnonzero((numbers >= min_year * year_scale) & (numbers < _MAX_YEAR * year_scale))
            if len(indices) and (digit_count != _EPOCH_SECONDS_DIGITS or self.notation.has_compact_hours):
                padded_numbers = numbers[indices] * 10 ** (_COMPACT_TIME_DIGITS - digit_count)
                times_us[indices] = self._parse_compact_times(padded_numbers)

    def _parse_compact_times(self, numbers: Array) -> Array:
        """Parse yyyyMMddHHmmssSSS in the log's time zone. An invalid date or time gives -1."""
        # NumPy divides by a constant several times as fast as it takes a remainder.
        dates, hours, minutes = numbers // 10**9, numbers // 10**7, numbers // 10**5
        hour, minute, millisecond = hours - 100 * dates, minutes - 100 * hours, numbers - 10**5 * minutes
        if (dates == dates[0]).all():
            days = np.array([_parse_compact_date(int(dates[0]))])
        else:
            encoded = pa.array(dates).dictionary_encode()
            days = np.array(list(map(_parse_compact_date, encoded.dictionary.to_pylist())))[encoded.indices]
        times_us = (
            days * MICROSECONDS_PER_DAY + (hour * 60 + minute) * 60 * MICROSECONDS_PER_SECOND + millisecond * 1000
        )
        if self.config.timezone != "UTC":
            local_times = pa.array(times_us, pa.timestamp("us"))
            utc_times = pc.assume_timezone(local_times, self.config.timezone, ambiguous="latest", nonexistent="latest")
            times_us = np.asarray(utc_times.cast(pa.int64()))
        return np.where((days >= 0) & (hour < 24) & (minute < 60) & (millisecond < 60_000), times_us, -1)

    def _parse_calendar_times(self, column: Column) -> Column:
        """Parse a column that has a temporal type or holds dates as text."""
        if (times_us := self._cast_iso_times(column)) is not None:
            return times_us
        if not pa.types.is_string(column.type):
            return evaluate_sql(self.database, "epoch_us(TRY_CAST(value AS TIMESTAMPTZ))", column)
        strings = rewrite_zones_as_offsets(column, self.config.timezone)
        for like_pattern, pattern, replacement in _TEXT_REWRITES:
            if pc.any(pc.match_like(strings, like_pattern)).as_py():
                strings = pc.replace_substring_regex(strings, pattern, replacement)
        times_us = self._cast_iso_times(strings)
        return evaluate_sql(self.database, _TEXT_TIME_SQL, strings) if times_us is None else times_us

    def _cast_iso_times(self, column: Column) -> Column | None:
        """Convert with Arrow if every value has a UTC offset, or if none has and the log is in UTC."""
        target_types = []
        if pa.types.is_string(column.type) or getattr(column.type, "tz", None):
            target_types.append(pa.timestamp("us", "UTC"))
        if self.config.timezone == "UTC":
            target_types.append(pa.timestamp("us"))
        for target_type in target_types:
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return cast_or_fail_fast(column, target_type).cast(pa.int64())
        return None


def _parse_compact_date(number: int) -> int:
    """Return the days from the Unix epoch to yyyyMMdd, or -1 if that is not a date."""
    try:
        return (date(number // 10**4, number // 100 % 100, number % 100) - _UNIX_EPOCH_DATE).days
    except ValueError:
        return -1


def _to_numbers(column: Column) -> Array:
    """Return the values of `column`, with -1 for null."""
    return np.asarray(column.fill_null(-1) if column.null_count else column)
