"""Converts between JSON records and Arrow columns of text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.byte_search import contains_bytes, get_text_data
from bidreplay.replay.ingest.formats.base import RejectedRow, RowBlock
from bidreplay.replay.ingest.formats.json_bulk import (
    MAX_RECORD_BYTES,
    MIN_BULK_RECORDS,
    infer_record_type,
    parse_in_bulk,
)
from bidreplay.replay.ingest.formats.json_fields import (
    AmbiguousValuesError,
    ArrayExtractor,
    JsonObject,
    ObjectExtractor,
    format_array,
    format_json,
    format_values,
)
from bidreplay.replay.ingest.parsers import MAX_STACKED_LENGTH, unstack


class DiscardedRecord(NamedTuple):
    """A record, or one impression of it, that is valid JSON but is not an event."""

    text: bytes
    reason: str | None = None
    """The rejection reason, or None if the record is filtered."""


type JsonRecord = bytes | JsonObject | DiscardedRecord
"""A record as JSON text, or one that has already been parsed."""

type JsonMembers = dict[str, pa.Array | str | JsonMembers]
"""An object's members. A value is JSON text for each record, JSON text that all records share, or a nested object."""

NOT_JSON_REASON = "the record is not a JSON object"
"""The rejection reason by which a live worker recognizes a topic in another format."""

_RECORD_TOO_LONG = f"the record is over {MAX_RECORD_BYTES:,} bytes long"
_RECORDS_PER_BULK_PARSE = 8192
_MAX_SKIPPED_BULK_PARSES = 32
_RECORDS_PER_CHUNK = 256
"""A chunk of parsed records stays in the CPU cache while its fields are extracted."""
_CANONICAL_NUMBER_PATTERN = r"^(0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d*[1-9])$"
_LOSSY_NUMBER_PATTERN = r".{16}|0\.0{5}|\d{10}\."
"""Numbers that would lose digits, or gain an exponent, when they are decoded."""
_STRING_TYPE = pa.string()
_JOIN_OPTIONS = pc.JoinOptions("replace", "null")
_MAX_CACHED_SCALARS = 1024


class JsonDecoder:
    """Extracts the fields `columns`, by their normalized names, from the records of one file or topic.

    Arrow parses records in bulk if they have the fields and types of earlier ones. Others, such as those beside an
    invalid record, are parsed one at a time and extend the known type. The result is the same either way, so threads
    can share a decoder.
    """

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = list(dict.fromkeys(columns))
        self._record_type: pa.StructType | None = None
        self._failure_count = 0
        """The number of consecutive bulk parses that have failed."""
        self._skip_count = 0
        """The number of bulk parses to skip, so that records of varying types are rarely parsed twice."""

    def decode_records(self, records: Sequence[JsonRecord], line_numbers: Array, read_fraction: float = 0) -> RowBlock:
        """Return string columns, with null for a missing or empty field. A record that is not an object is rejected.

        Args:
            records: The records.
            line_numbers: The location of each record in its file or fetched batch, shape (record_count,).
            read_fraction: The fraction of the file that has been read.
        """
        batches: list[pa.RecordBatch] = []
        invalid_indices: list[int] = []
        start = 0
        while start < len(records) or not batches:
            is_type_needed = self._record_type is None and not self._failure_count
            stop = start + (_RECORDS_PER_CHUNK if is_type_needed else _RECORDS_PER_BULK_PARSE)
            columns, slice_invalid_indices = self._decode_slice(records[start:stop])
            batches.append(pa.RecordBatch.from_arrays(columns, self._columns))
            invalid_indices += [start + index for index in slice_invalid_indices]
            start = stop

        rejected = []
        for index in invalid_indices:
            if reason := _get_rejection_reason(records[index]):
                rejected.append(RejectedRow(int(line_numbers[index]), reason, format_record(records[index])))
        valid_indices = np.arange(len(records))
        if invalid_indices:
            valid_indices = np.delete(valid_indices, invalid_indices)
        rows = pa.Table.from_batches(batches)
        return RowBlock(
            rows if len(batches) == 1 else rows.combine_chunks(),
            line_numbers[valid_indices],
            lambda row_index: format_record(records[valid_indices[row_index]]),
            rejected,
            read_fraction,
            filtered_count=len(invalid_indices) - len(rejected),
        )

    def _decode_slice(self, records: Sequence[JsonRecord]) -> tuple[list[pa.Array], list[int]]:
        """Return the columns of the valid records, and the indices of the others."""
        if len(records) < MIN_BULK_RECORDS:
            return self._decode_objects(records, updates_type=False)
        if self._skip_count > 0:
            self._skip_count -= 1
            return self._decode_objects(records, updates_type=False)
        if (columns := self._decode_in_bulk(records)) is not None:
            self._failure_count = 0
            return columns, []
        self._skip_count = min(self._failure_count**2 // 4, _MAX_SKIPPED_BULK_PARSES)
        self._failure_count += 1
        return self._decode_objects(records, updates_type=True)

    def _decode_in_bulk(self, records: Sequence[JsonRecord]) -> list[pa.Array] | None:
        record_type = self._record_type
        if record_type is None or (structs := parse_in_bulk(records, record_type)) is None:
            return None
        extractor = ArrayExtractor(structs)
        try:
            return [format_array(extractor.extract_column(name)) for name in self._columns]
        except AmbiguousValuesError:
            return None

    def _decode_objects(self, records: Sequence[JsonRecord], *, updates_type: bool) -> tuple[list[pa.Array], list[int]]:
        columns: list[list[Any]] = [[] for _ in self._columns]
        invalid_indices = []
        for start in range(0, len(records), _RECORDS_PER_CHUNK):
            documents = parse_json(list(records[start : start + _RECORDS_PER_CHUNK]))
            if set(map(type, documents)) != {dict}:
                invalid_indices += [index for index, value in enumerate(documents, start) if type(value) is not dict]
                documents = [document for document in documents if type(document) is dict]
            if updates_type:
                self._record_type = infer_record_type(documents, self._record_type)
            extractor = ObjectExtractor(documents)
            for name, values in zip(self._columns, columns, strict=True):
                values += extractor.extract_column(name)
        if columns and len(records) <= MAX_STACKED_LENGTH:
            return unstack(format_values(list(chain.from_iterable(columns))), len(columns)), invalid_indices
        return list(map(format_values, columns)), invalid_indices


def parse_json(records: Sequence[JsonRecord]) -> list[Any]:
    """Parse each record that is JSON text. One that is invalid or longer than `MAX_RECORD_BYTES` gives None."""
    # The fast path makes no Python call per record. orjson raises the same error for a record that is already parsed.
    if max(map(len, records), default=0) <= MAX_RECORD_BYTES:
        with suppress(orjson.JSONDecodeError):
            return list(map(orjson.loads, records))  # type: ignore[arg-type]
    return [_parse_or_none(record) if isinstance(record, bytes) else record for record in records]


def _parse_or_none(text: bytes) -> Any:
    try:
        return orjson.loads(text) if len(text) <= MAX_RECORD_BYTES else None
    except orjson.JSONDecodeError:
        return None


def _get_rejection_reason(record: JsonRecord) -> str | None:
    if isinstance(record, DiscardedRecord):
        return record.reason
    return _RECORD_TOO_LONG if len(record) > MAX_RECORD_BYTES else NOT_JSON_REASON


def format_record(record: JsonRecord) -> str:
    """Return the text of `record`, for a report of its rejection."""
    if isinstance(record, dict):
        return format_json(record)
    text = record.text if isinstance(record, DiscardedRecord) else record
    return text.decode(errors="backslashreplace")


def encode_json_values(column: pa.Array, *, bare_numbers: bool = False) -> pa.Array:
    """Encode each value of `column` as JSON text. A null may stay null, for `encode_json_objects` to replace.

    With `bare_numbers`, a string is written as a JSON number if decoding that number gives the same string.
    """
    if not pa.types.is_string(column.type):
        return column.cast(_STRING_TYPE)
    if _needs_escapes(column):
        quoted = pa.array([orjson.dumps(value) for value in column.to_pylist()], _STRING_TYPE)
    else:
        quoted = pc.binary_join_element_wise(_get_scalar('"'), column, _get_scalar('"'), _get_scalar(""))
    if not bare_numbers:
        return quoted
    is_number = pc.match_substring_regex(column, _CANONICAL_NUMBER_PATTERN)
    is_lossy = pc.match_substring_regex(column, _LOSSY_NUMBER_PATTERN)
    return pc.if_else(pc.and_not(is_number, is_lossy).fill_null(False), column, quoted)


def encode_json_objects(members: JsonMembers) -> pa.Array:
    """Return the JSON text of one object per record. Whole columns are concatenated, with no Python call per record."""
    fragments: list[pa.Array | str] = []
    for fragment in _iter_fragments(members):
        if isinstance(fragment, str) and fragments and isinstance(fragments[-1], str):
            fragments[-1] += fragment
        else:
            fragments.append(fragment)
    arguments = [_get_scalar(fragment) if isinstance(fragment, str) else fragment for fragment in [*fragments, ""]]
    return pc.binary_join_element_wise(*arguments, options=_JOIN_OPTIONS)


def _needs_escapes(strings: pa.Array) -> bool:
    data = get_text_data(strings)
    has_control_character = int(np.frombuffer(data, np.uint8).min(initial=255)) < ord(" ")
    return has_control_character or contains_bytes(data, b'"') or contains_bytes(data, b"\\")


@lru_cache(_MAX_CACHED_SCALARS)
def _get_scalar(text: str) -> pa.Scalar:
    """Converting its arguments takes longer than a short call of an Arrow function."""
    return pa.scalar(text, _STRING_TYPE)


def _iter_fragments(members: JsonMembers) -> Iterator[pa.Array | str]:
    yield "{"
    for index, (name, value) in enumerate(members.items()):
        separator = "," if index else ""
        yield f"{separator}{format_json(name)}:"
        if isinstance(value, dict):
            yield from _iter_fragments(value)
        else:
            yield value
    yield "}"
