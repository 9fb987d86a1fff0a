"""Reads JSON Lines files. Each line is one event, or one OpenRTB bid request with its outcome."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import ROLES, LogConfig
from bidreplay.replay.ingest.formats import openrtb
from bidreplay.replay.ingest.formats.base import MAX_COLUMNS, LogFile, RowBlock, normalize_column_names
from bidreplay.replay.ingest.formats.json_bulk import PackedRecords
from bidreplay.replay.ingest.formats.json_codec import JsonDecoder, format_record, parse_json
from bidreplay.replay.ingest.formats.json_fields import JsonObject
from bidreplay.replay.ingest.formats.line_blocks import LineBlock, iter_block_loaders, map_line_blocks, read_first_lines
from bidreplay.replay.ingest.formats.total_rows import find_total_label, may_contain_total_label, select_total_rows

_FORMAT_SAMPLE_SIZE = 5
"""A file is JSON Lines if one of this many leading lines is a JSON object."""
_FIELD_SAMPLE_SIZE = 10_000
"""The number of leading records from which the columns are inferred."""
_SAMPLE_CHUNK_SIZE = 100
_MAX_SAMPLED_FIELDS = 10 * MAX_COLUMNS
"""Sampling stops at this many names. It exceeds `MAX_COLUMNS` because names that differ in case are one column."""
_MAX_NESTING_DEPTH = 8
_JSON_START_PATTERN = re.compile(r'(?P<array>\[\s*(\{|$))|\{\s*("|$)')
_LOG_PREFIX_PATTERN = re.compile(rb'^\d{4}/\d\d/\d\d \d\d:\d\d:\d\d[^{]{1,200}(?=\{"type":)')
_TOTAL_CANDIDATE_PATTERN = r'(?i):\s*"\s*(grand |sub-? ?|report )?totals?[ :"]'
"""A fast prefilter for rows of totals."""


def open_json_lines(path: Path, config: LogConfig) -> LogFile | None:
    """Open a JSON Lines file, or return None if `path` is not JSON. Raises `InputError` for JSON in another layout."""
    first_lines = [line.strip() for line in read_first_lines(path) if line.strip()][:_FORMAT_SAMPLE_SIZE]
    first_records = _strip_log_prefixes([line.encode() for line in first_lines])
    if not any(type(document) is dict for document in parse_json(first_records)):
        if match := _JSON_START_PATTERN.match(first_lines[0]):
            jq_filter = "'.[]'" if match["array"] else "."
            raise InputError(
                f"{path} is JSON, but not one object per line. Convert it: jq -c {jq_filter} FILE > log.jsonl"
            )
        return None

    sample_values: JsonObject = {}
    openrtb_sample = openrtb.OpenRtbSample()
    all_records = chain.from_iterable(_split_records(load().normalize())[0] for load in iter_block_loaders(path))
    for records in batched(islice(all_records, _FIELD_SAMPLE_SIZE), _SAMPLE_CHUNK_SIZE, strict=False):
        expanded_records = openrtb.expand_impressions(records, config).records
        openrtb_sample.add_records(expanded_records)
        sample_values.update(_iter_sample_fields(parse_json(expanded_records)))
        if len(sample_values) > _MAX_SAMPLED_FIELDS:
            break
    field_names = dict.fromkeys(name.lower() for name in [*sample_values, *(config.names or [])])
    columns = normalize_column_names(path, list(field_names))
    list_columns = frozenset(name.lower() for name, value in sample_values.items() if type(value) is list)
    read_blocks = partial(_read_blocks, path, config, columns)
    return openrtb_sample.apply_defaults(
        LogFile(path, columns, read_blocks, format="JSON Lines", list_columns=list_columns)
    )


def _strip_log_prefixes(lines: list[bytes]) -> list[bytes]:
    """Remove the date, level and source that Prebid Server's file logger writes before each record."""
    if not any(map(_LOG_PREFIX_PATTERN.match, lines[:_FORMAT_SAMPLE_SIZE])):
        return lines
    return [_LOG_PREFIX_PATTERN.sub(b"", line) for line in lines]


def _iter_sample_fields(documents: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the fields of `documents`. An object that the impressions of a bid request share is visited once."""
    previous: JsonObject = {}
    for document in documents:
        if type(document) is dict:
            new_members = {
                key: value for key, value in document.items() if key not in previous or previous[key] is not value
            }
            yield from _flatten_fields(new_members)
            previous = document


def _split_records(block: LineBlock) -> tuple[Sequence[bytes], Array]:
    """Return the lines that are neither blank nor rows of totals, and their indices."""
    records = PackedRecords.from_lines(block.data)
    line_numbers = np.arange(len(records))
    may_have_totals = may_contain_total_label(records.data)
    if not may_have_totals and records.are_enclosed_in_braces():
        return records, line_numbers
    lines = list(records)
    if may_have_totals:
        _blank_total_rows(lines, starts_file=block.starts_file, ends_file=block.ends_file)
    is_filled = list(map(bool, map(bytes.strip, lines)))
    return _strip_log_prefixes(list(compress(lines, is_filled))), line_numbers[is_filled]


def _blank_total_rows(lines: list[bytes], *, starts_file: bool, ends_file: bool) -> None:
    is_candidate = pc.match_substring_regex(pa.array(lines, pa.binary()), _TOTAL_CANDIDATE_PATTERN)
    indices = pc.indices_nonzero(is_candidate).to_pylist()
    labels = {
        index: label
        for index, document in zip(indices, parse_json([lines[index] for index in indices]), strict=True)
        if type(document) is dict and (label := find_total_label(document.values()))
    }
    if labels:
        filled_indices = [index for index, line in enumerate(lines) if line.strip()]
        for index in select_total_rows(
            labels, compress([filled_indices[0], filled_indices[-1]], [starts_file, ends_file])
        ):
            lines[index] = b""


def _flatten_fields(document: JsonObject, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each field. A list of objects contributes its first element."""
    can_descend = prefix.count(".") < _MAX_NESTING_DEPTH
    for key, value in document.items():
        name = prefix + key.strip()
        if can_descend and type(value) is dict:
            yield from _flatten_fields(value, f"{name}.")
        elif can_descend and type(value) is list and value and type(value[0]) is dict:
            yield from _flatten_fields(value[0], f"{name}.0.")
        else:
            yield name, value


def _decode_lines(decoder: JsonDecoder, config: LogConfig, lines: LineBlock) -> RowBlock:
    records, line_indices = _split_records(lines)
    expanded = openrtb.expand_impressions(records, config)
    source_indices = expanded.source_indices
    block = decoder.decode_records(expanded.records, np.arange(len(source_indices)), lines.read_fraction)
    expanded_indices = block.line_numbers

    # Parsed requests are ten times the size of their text, so a rejected row is expanded again instead of being kept.
    def get_row_text(row_index: int) -> str:
        expanded_index = expanded_indices[row_index]
        source_index = source_indices[expanded_index]
        impressions = openrtb.expand_impressions([records[source_index]], config).records
        return format_record(impressions[expanded_index - source_indices.searchsorted(source_index)])

    line_numbers = line_indices[source_indices]
    rejected = [row._replace(line_number=int(line_numbers[row.line_number])) for row in block.rejected]
    return replace(block, line_numbers=line_numbers[expanded_indices], get_row_text=get_row_text, rejected=rejected)


def _read_blocks(
    path: Path, config: LogConfig, file_columns: Sequence[str], columns: Sequence[str]
) -> Iterator[RowBlock]:
    # A role that first appears after the sample is not mapped. It is decoded too, so that it is not silently ignored.
    unmapped_roles = [role for role in ROLES if role not in file_columns]
    decoder = JsonDecoder([*columns, *unmapped_roles])

    def decode_block(lines: LineBlock) -> RowBlock:
        block = _decode_lines(decoder, config, lines)
        if late_roles := [role for role in unmapped_roles if block.rows[role].null_count < len(block.rows)]:
            raise InputError(
                f'{path} has a field "{late_roles[0]}", but not in its first {_FIELD_SAMPLE_SIZE:,} records. '
                f"Declare it with [log] names = {orjson.dumps(late_roles).decode()}."
            )
        return block.with_rows(block.rows.select(columns))

    return map_line_blocks(decode_block, path)
