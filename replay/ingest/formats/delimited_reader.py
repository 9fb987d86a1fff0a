"""Splits delimited text into rows and columns. Every line that is not blank is parsed or rejected.

Quotes are repaired here because DuckDB's `read_csv(store_rejects=true)` drops the rows after an unclosed quote without
reporting them, miscounts lines after a multiline value, and cannot read `.bz2` files.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from bidreplay.engine.core.arrays import Array, Mask
from bidreplay.engine.core.byte_search import contains_bytes
from bidreplay.replay.ingest.formats.base import RejectedRow, RowBlock
from bidreplay.replay.ingest.formats.delimited_repairs import blank_total_rows, convert_backslash_escapes
from bidreplay.replay.ingest.formats.line_blocks import MAX_LINES_PER_VALUE, LineBlock, map_line_blocks
from bidreplay.replay.ingest.formats.total_rows import may_contain_total_label
from bidreplay.replay.ingest.parsers import NULL_MARKERS

_PARSE_CHUNK_BYTES = 2**20
"""Arrow parses three times as fast in chunks that fit in the CPU cache."""
_NEWLINE_PATTERN = re.compile(b"\n")
_DOS_END_OF_FILE = "\x1a"


@dataclass(frozen=True)
class DelimitedReader:
    """Reads a delimited file whose layout is known."""

    path: Path
    delimiter: str
    column_names: Sequence[str]
    header_line_count: int
    """The number of lines before the first data row."""
    allow_quotes: bool = True
    encoding: str = "utf-8"
    may_have_totals: bool = True

    def read_blocks(
        self, columns: Sequence[str], transform: Callable[[RowBlock], RowBlock] = lambda block: block
    ) -> Iterator[RowBlock]:
        """Yield `columns` as strings, in file order. `transform` is applied to each block on the parsing threads."""
        return map_line_blocks(
            lambda block: transform(self._parse_block(block, columns)),
            self.path,
            self.encoding,
            self.header_line_count,
            allow_quotes=self.allow_quotes,
        )

    def _parse_block(self, block: LineBlock, columns: Sequence[str]) -> RowBlock:
        block = self._repair_lines(block)
        rows, malformed_widths = self._parse_csv(block.data, columns)
        reasons_by_line: dict[int, str] = {}
        if self.allow_quotes and contains_bytes(block.data, b'"'):
            has_multiline_row = len(rows) + len(malformed_widths) != block.line_count
            if has_multiline_row or block.ends_with_open_quote:
                repaired_data, unclosed_indices = self._repair_quotes(block.lines)
                reasons_by_line = dict.fromkeys(unclosed_indices, "a quote opens and never closes")
                rows, malformed_widths = self._parse_csv(repaired_data, columns)
        for line_index, width in malformed_widths.items():
            reasons_by_line[line_index] = f"the row has {width} columns, not {len(self.column_names)}"
        line_indices = np.delete(np.arange(block.line_count), list(malformed_widths))

        # A blank line is not an event. A line with an unclosed quote was parsed as blank, and is rejected below.
        dropped_rows = [
            row_index
            for row_index in _find_blank_rows(rows).tolist()
            if line_indices[row_index] in reasons_by_line or self._is_blank_line(block.lines[line_indices[row_index]])
        ]
        if dropped_rows:
            remaining_rows = np.delete(np.arange(len(rows)), dropped_rows)
            rows, line_indices = rows.take(remaining_rows), line_indices[remaining_rows]
        rejected = [
            RejectedRow(line_index, reason, block.lines[line_index])
            for line_index, reason in reasons_by_line.items()
            if not self._is_blank_line(block.lines[line_index])
        ]
        return RowBlock(
            rows,
            line_indices,
            lambda row_index: block.lines[line_indices[row_index]],
            rejected,
            block.read_fraction,
        )

    def _repair_lines(self, block: LineBlock) -> LineBlock:
        if self.allow_quotes and contains_bytes(block.data, b'\\"'):
            text = convert_backslash_escapes(block.text, self.delimiter, len(self.column_names))
            block = block.with_text(text)
        if self.may_have_totals and may_contain_total_label(block.data):
            text = blank_total_rows(
                block.text, self.delimiter, starts_file=block.starts_file, ends_file=block.ends_file
            )
            block = block.with_text(text)
        return block

    def _is_blank_line(self, line: str) -> bool:
        return not line.replace('""', "").strip(f"{self.delimiter} \t{_DOS_END_OF_FILE}")

    def _parse_csv(self, data: bytes | memoryview, columns: Sequence[str]) -> tuple[pa.Table, dict[int, int]]:
        """Return the rows that have the expected column count, and the column count of the others by row index."""
        malformed_widths = {}

        def skip_malformed_row(row: arrow_csv.InvalidRow) -> str:
            malformed_widths[row.number - 1] = row.actual_columns
            return "skip"

        rows = arrow_csv.read_csv(
            pa.py_buffer(data),
            arrow_csv.ReadOptions(
                column_names=self.column_names, use_threads=False, block_size=self._select_chunk_size(data)
            ),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char='"' if self.allow_quotes else False,
                ignore_empty_lines=False,
                invalid_row_handler=skip_malformed_row,
            ),
            arrow_csv.ConvertOptions(
                include_columns=columns,
                column_types=dict.fromkeys(columns, pa.string()),
                null_values=NULL_MARKERS,
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
        return rows.combine_chunks(), malformed_widths

    def _select_chunk_size(self, data: bytes | memoryview) -> int:
        # A chunk must end at a row boundary. Quoted values and very long lines can prevent that.
        step = _PARSE_CHUNK_BYTES // 2
        has_quotes = self.allow_quotes and contains_bytes(data, b'"')
        if has_quotes or any(
            not _NEWLINE_PATTERN.search(data, start, start + step) for start in range(0, len(data), step)
        ):
            return len(data) + 1
        return _PARSE_CHUNK_BYTES

    def _repair_quotes(self, lines: list[str]) -> tuple[bytes, list[int]]:
        """Rewrite the text with one row per line, and return it with the indices of the lines with an unclosed quote.

        A multiline row is joined onto its first line and its other lines are blanked, in `lines` too. A line with an
        unclosed quote is blanked only in the returned text, where it would otherwise consume the rows after it.
        """
        repaired_lines = lines.copy()
        unclosed_indices = []
        for start in range(len(lines)):
            if not _has_open_quote(repaired_lines[start], self.delimiter):
                continue
            if line_count := self._count_lines_of_row(lines[start : start + MAX_LINES_PER_VALUE]):
                stop = start + line_count
                joined_lines = [" ".join(lines[start:stop])] + [""] * (line_count - 1)
                repaired_lines[start:stop] = lines[start:stop] = joined_lines
            else:
                repaired_lines[start] = ""
                unclosed_indices.append(start)
        return ("\n".join(repaired_lines) + "\n").encode(), unclosed_indices

    def _count_lines_of_row(self, lines: list[str]) -> int | None:
        """Return the number of lines that the first row spans, or None if that row is not valid."""
        reader = csv.reader((line + "\n" for line in lines), delimiter=self.delimiter, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            return None
        # A multiline value with a whole row's delimiters is more likely two stray quotes on separate rows.
        enclosed_delimiter_count = sum(cell.count(self.delimiter) for cell in cells if "\n" in cell)
        is_valid = len(cells) == len(self.column_names) and enclosed_delimiter_count < len(cells) - 1
        return reader.line_num if is_valid else None


def _has_open_quote(line: str, delimiter: str) -> bool:
    if '"' not in line:
        return False
    try:
        cells = next(csv.reader([line + "\n"], delimiter=delimiter))
    except csv.Error:
        return True
    return cells[-1].endswith("\n")


def _find_blank_rows(rows: pa.Table) -> Array:
    """Return the indices of the rows in which every value is null or whitespace."""
    indices = np.flatnonzero(_is_blank(rows.column(0)))
    if len(indices):
        for column in rows.columns[1:]:
            indices = indices[_is_blank(column)[indices]]
    return indices


def _is_blank(column: pa.ChunkedArray) -> Mask:
    return np.asarray(pc.ascii_is_space(column).fill_null(True))
