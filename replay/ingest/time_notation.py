"""Resolves the notations of times that a single value leaves ambiguous, and rewrites time zones as UTC offsets."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Self
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

SERIAL_DATE_RANGE = (36_526, 54_789)
"""The spreadsheet serial dates of the years 2000 to 2049. As epoch seconds, they are all on 1 January 1970."""

_COMPACT_HOUR_PATTERN = re.compile(r"2[01]\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])")
_MIN_MATCHING_FRACTION = 0.9
_MAX_RELATIVE_SECONDS = 10**7
_ABBREVIATION_YEARS = range(2015, 2040)
_OFFSET_REWRITES = [
    # An offset makes an adjacent abbreviation redundant, as in "-0800 PST" and "GMT+0100 (CET)".
    (r"([+-]\d\d:?\d\d) \(?[A-Z]{1,5}\)?$", r"\1"),
    (r"(?:UTC|GMT)([+-])(\d)$", r"\10\2"),
    (r"(?:UTC|GMT)([+-]\d\d)", r"\1"),
]


@dataclass(frozen=True)
class TimeNotation:
    has_compact_hours: bool = True
    """Whether ten digits from 2000000000 up are yyyyMMddHH, and not epoch seconds from the year 2033."""
    has_relative_seconds: bool = False
    """Whether times are seconds since the start of the log, even if they are within `SERIAL_DATE_RANGE`."""

    @classmethod
    def infer(cls, values: list[str], *, is_computed: bool) -> Self:
        """Infer the notation from a sample of the time column. A computed time is in the unit that the user chose."""
        numbers = [float(value) for value in values if re.fullmatch(r"\d+(\.\d*)?", value)]
        ten_digit_values = [value for value in values if re.fullmatch(r"\d{10}", value)]
        compact_count = sum(1 for value in ten_digit_values if _COMPACT_HOUR_PATTERN.fullmatch(value))
        min_serial, max_serial = SERIAL_DATE_RANGE
        serial_count = sum(min_serial <= number < max_serial for number in numbers)
        small_count = sum(number < _MAX_RELATIVE_SECONDS for number in numbers)
        return cls(
            has_compact_hours=compact_count >= _MIN_MATCHING_FRACTION * len(ten_digit_values),
            # A few zeros for missing dates do not make a column of serial dates relative.
            has_relative_seconds=is_computed or serial_count < _MIN_MATCHING_FRACTION * small_count,
        )


def rewrite_zones_as_offsets(strings: pa.ChunkedArray, timezone: str) -> pa.ChunkedArray:
    """Replace Z, UTC, GMT and the abbreviations of `timezone` with offsets. Any other abbreviation is ambiguous."""
    if not pc.any(pc.match_substring_regex(strings, r"[A-Z]{3}|Z$")).as_py():
        return strings
    rewrites = [*_OFFSET_REWRITES, (r"([\d ])Z$", r"\1+00:00")]
    rewrites += [(rf"([\d ]){name}\b", rf"\1{offset}") for name, offset in _find_offsets(timezone).items()]
    for pattern, replacement in rewrites:
        strings = pc.replace_substring_regex(strings, pattern, replacement)
    return strings


def is_known_abbreviation(name: str, timezone: str) -> bool:
    return name in _find_offsets(timezone)


@cache
def _find_offsets(timezone: str) -> dict[str, str]:
    """Return the offset of each abbreviation that has had only one meaning in `timezone` in recent years."""
    zone = ZoneInfo(timezone)
    offsets: dict[str, set[str]] = {"UTC": {"+00:00"}, "GMT": {"+00:00"}}
    for year in _ABBREVIATION_YEARS:
        for month in (1, 7):
            time = datetime(year, month, 1, tzinfo=zone)
            offsets.setdefault(time.strftime("%Z"), set()).add(time.strftime("%:z"))
    return {name: values.pop() for name, values in offsets.items() if name.isalpha() and len(values) == 1}
