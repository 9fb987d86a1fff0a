"""Opens CSV and other delimited text: detects the delimiter and the header line."""

import csv
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.formats.base import LogFile, normalize_column_names, normalize_name
from bidreplay.replay.ingest.formats.delimited_reader import DelimitedReader
from bidreplay.replay.ingest.formats.line_blocks import read_first_lines

_CANDIDATE_DELIMITERS = ",\t;|^ "
_HEADER_SEARCH_LINES = 50

type _Rows = list[list[str]]


class _HeaderScore(NamedTuple):
    """The evidence that a line is the header. Scores are compared field by field, and the highest wins."""

    has_expected_name: bool
    matches_row_width: bool
    expected_name_count: int
    cell_count: int
    negated_line_index: int


def open_delimited(path: Path, config: LogConfig, expected_columns: Set[str]) -> LogFile:
    """Open a delimited file. `expected_columns` identify the header line, unless `log.names` is set."""
    lines = read_first_lines(path, config.encoding)
    rows_by_delimiter = {
        delimiter: [_split_cells(line, delimiter) for line in lines]
        for delimiter in config.delimiter or _CANDIDATE_DELIMITERS
    }
    if config.names is None:
        delimiter, header_index = _find_header(rows_by_delimiter, expected_columns)
        names = normalize_column_names(path, rows_by_delimiter[delimiter][header_index])
        header_line_count = header_index + 1
    else:
        names = normalize_column_names(path, config.names)
        delimiter = max(rows_by_delimiter, key=lambda key: _count_rows_of_width(rows_by_delimiter[key], len(names)))
        rows = [[normalize_name(cell) for cell in row] for row in rows_by_delimiter[delimiter]]
        if not _count_rows_of_width(rows, len(names)):
            first_line = next(filter(str.strip, lines))
            raise InputError(
                f"{path} has no line of {len(names)} columns, the length of log.names. "
                f"Its first line is {first_line[:80]!r}. Check log.names and log.delimiter."
            )
        header_line_count = rows.index(names) + 1 if names in rows else 0
    reader = DelimitedReader(path, delimiter, names, header_line_count, encoding=config.encoding)
    return LogFile(path, names, reader.read_blocks)


def _split_cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=delimiter != " ")
    return next(reader, [])


def _count_rows_of_width(rows: _Rows, width: int) -> int:
    return sum(len(row) == width for row in rows)


def _find_header(rows_by_delimiter: dict[str, _Rows], expected_columns: Set[str]) -> tuple[str, int]:
    """Return the delimiter and the line index that have the highest `_HeaderScore`."""
    scores = {}
    for delimiter, rows in rows_by_delimiter.items():
        widths = [len(row) if any(row) else 0 for row in rows]
        for index, row in enumerate(rows[:_HEADER_SEARCH_LINES]):
            scores[delimiter, index] = _score_header(row, index, widths[index + 1 :], delimiter, expected_columns)
    return max(scores, key=scores.__getitem__)


def _score_header(
    header: list[str], index: int, later_widths: list[int], delimiter: str, expected_columns: Set[str]
) -> _HeaderScore:
    """Score the line at `index`. `later_widths` has the cell count of each later line, or 0 if that line is blank."""
    data_row_count = len(later_widths) - later_widths.count(0)
    expected_name_count = len(expected_columns & set(map(normalize_name, header)))
    matches_row_width = any(header) and 2 * later_widths.count(len(header)) >= data_row_count
    # A title line also splits into many cells at its spaces, so the cell count is ignored for that delimiter.
    cell_count = 0 if delimiter == " " else sum(map(bool, header))
    if not expected_name_count:
        cell_count = min(cell_count, 2)  # Among lines with several cells and no expected name, the first wins.
    return _HeaderScore(expected_name_count > 0, matches_row_width, expected_name_count, cell_count, -index)
