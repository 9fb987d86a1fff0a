"""Rewrites the lines of a delimited file that follow another convention than RFC 4180. Line numbers do not change."""

import csv
import re

import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.replay.ingest.formats.total_rows import find_total_label, select_total_rows

_QUOTED_VALUE_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*"')
_ESCAPE_PATTERN = re.compile(r'\\(["\\])')
_UNESCAPED = {'"': '""', "\\": "\\"}
_TOTAL_CANDIDATE_PATTERN = r"(?im)^[^a-z\n]*(grand |sub-? ?|report )?totals?([^\w.]|$)"
"""A fast prefilter for rows of totals: their first word is the label. It is applied to a block, then to lines."""


def convert_backslash_escapes(text: str, delimiter: str, column_count: int) -> str:
    """Double the quotes that Spark and MySQL escape with a backslash, in the lines that are otherwise invalid."""
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if '\\"' in line and len(_split_strictly(line, delimiter)) != column_count:
            converted_line = _QUOTED_VALUE_PATTERN.sub(_convert_quoted_value, line)
            if len(_split_strictly(converted_line, delimiter)) == column_count:
                lines[index] = converted_line
    return "\n".join(lines)


def blank_total_rows(text: str, delimiter: str, *, starts_file: bool, ends_file: bool) -> str:
    """Blank the lines that are rows of totals."""
    if not pc.match_substring_regex(pa.scalar(text), _TOTAL_CANDIDATE_PATTERN).as_py():
        return text
    lines = text.split("\n")
    labels = {
        index: label
        for index in pc.indices_nonzero(pc.match_substring_regex(pa.array(lines), _TOTAL_CANDIDATE_PATTERN)).to_pylist()
        if (label := find_total_label(_split_strictly(lines[index], delimiter)))
    }
    if not labels:
        return text
    first_index, last_index = min(labels), max(labels)
    edge_indices = []
    if starts_file and not "".join(lines[:first_index]).strip(f"{delimiter} "):
        edge_indices.append(first_index)
    if ends_file and not any(delimiter in line.strip(f"{delimiter} ") for line in lines[last_index + 1 :]):
        edge_indices.append(last_index)
    for index in select_total_rows(labels, edge_indices):
        lines[index] = ""
    return "\n".join(lines)


def _convert_quoted_value(match: re.Match[str]) -> str:
    return _ESCAPE_PATTERN.sub(lambda escape: _UNESCAPED[escape[1]], match[0])


def _split_strictly(line: str, delimiter: str) -> list[str]:
    """Return the cells of a line, or none if it is not valid."""
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True), [])
    except csv.Error:
        return []
