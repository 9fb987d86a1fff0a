"""Reads a text file as blocks of whole lines in UTF-8. They are not decoded, because that would hold the GIL."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.byte_search import contains_bytes, count_byte
from bidreplay.engine.core.parallel import map_parallel, prefetch
from bidreplay.engine.errors import InputError
from bidreplay.replay.ingest.formats.base import RowBlock
from bidreplay.replay.ingest.formats.compression import DECODING_ERROR_HANDLER, open_as_utf8

MAX_LINE_BYTES = 2**20
MAX_LINES_PER_VALUE = 50
BLOCK_SIZE = 2**24
"""The number of bytes in a block, before it is extended to the end of its last line."""

_LINE_END_PATTERN = re.compile(rb"[\r\n]")
_REMEDIES_BY_SIGNATURE = {
    "PAR1": "is a Parquet file inside an archive. Decompress or unzip it.",
    "Obj\x01": "is an Avro file. Export the log as Parquet, CSV or JSON Lines.",
    "ORC": "is an ORC file. Export the log as Parquet, CSV or JSON Lines.",
}
_HEAD_SIZE = 2**16
_MAX_HEAD_LINES = 200
_BINARY_CHECK_LENGTH = 1000


class EmptyFileError(InputError):
    """A file has nothing but whitespace."""


@dataclass(frozen=True)
class LineBlock:
    """Consecutive whole lines of a file. `normalize` prepares them for parsing."""

    data: memoryview
    read_fraction: float
    starts_file: bool
    ends_file: bool

    @cached_property
    def line_count(self) -> int:
        return count_byte(self.data, b"\n") + (bytes(self.data[-1:]) != b"\n")

    @property
    def text(self) -> str:
        return _decode(self.data)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")[: self.line_count]

    @property
    def ends_with_open_quote(self) -> bool:
        tail = bytes(self.data[-MAX_LINE_BYTES:])
        return tail.count(b'"', tail.rfind(b"\n", 0, -1) + 1) % 2 == 1

    def normalize(self) -> LineBlock:
        """Return the block with line feeds as line endings, and with each byte that is not UTF-8 marked and escaped."""
        data = _normalize_line_endings(self.data)
        return replace(self, data=data if _is_utf8(data) else memoryview(_decode(data).encode()))

    def with_text(self, text: str) -> LineBlock:
        """Return the block with other content for the same lines."""
        return replace(self, data=memoryview(text.encode() or b"\n"))


def map_line_blocks(
    parse: Callable[[LineBlock], RowBlock],
    path: Path,
    encoding: str = "utf-8",
    header_line_count: int = 0,
    *,
    allow_quotes: bool = False,
) -> Iterator[RowBlock]:
    """Parse the lines after the first `header_line_count` on a thread pool, and yield the results in file order.

    `parse` receives a normalized block, and numbers its lines from 0. With `allow_quotes`, no block ends inside a
    quoted value.
    """

    def parse_block(load_block: Callable[[], LineBlock]) -> tuple[RowBlock, int]:
        block = load_block().normalize()
        return parse(block), block.line_count

    first_line_number = header_line_count + 1
    loaders = iter_block_loaders(path, encoding, header_line_count, allow_quotes=allow_quotes)
    for rows, line_count in map_parallel(parse_block, prefetch(loaders)):
        rejected = [row._replace(line_number=first_line_number + row.line_number) for row in rows.rejected]
        yield replace(rows, line_numbers=first_line_number + rows.line_numbers, rejected=rejected)
        first_line_number += line_count


def iter_block_loaders(
    path: Path, encoding: str = "utf-8", header_line_count: int = 0, *, allow_quotes: bool = False
) -> Iterator[Callable[[], LineBlock]]:
    """Yield a function that returns each block. Where the file allows it, that function also does the reading."""
    with open_as_utf8(path, encoding) as (stream, raw_file):
        for _ in range(header_line_count):
            _read_line(stream, path)
        file_size = raw_file.size()
        # Whether a line ends inside a quoted value depends on all the lines before it.
        is_read_by_range = stream.raw is raw_file and not allow_quotes and file_size > BLOCK_SIZE
        starts_file = True
        while stream.peek():
            if is_read_by_range:
                start = stream.tell()
                stream.seek(min(start + BLOCK_SIZE, file_size))
                _read_line(stream, path)
                read_data = partial(_read_range, path, start, stream.tell())
            else:
                data = _read_whole_lines(stream, BLOCK_SIZE, path)
                if allow_quotes and count_byte(data, b'"') % 2 == 1:
                    data = memoryview(b"".join([data, _read_to_closing_quote(stream, path)]))
                read_data = partial(memoryview, data)
            ends_file = not stream.peek().strip()
            yield partial(_load_block, read_data, min(raw_file.tell() / file_size, 1), starts_file, ends_file)
            starts_file = False


def read_first_lines(path: Path, encoding: str = "utf-8") -> list[str]:
    """Return the lines from which the format is detected. Raises `InputError` for an empty or binary file."""
    try:
        with open_as_utf8(path, encoding) as (stream, _):
            head = _decode(_normalize_line_endings(_read_whole_lines(stream, _HEAD_SIZE, path)))
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding.upper()} text: {error}. Correct log.encoding.") from None
    if "\0" in head[:_BINARY_CHECK_LENGTH]:
        for signature, remedy in _REMEDIES_BY_SIGNATURE.items():
            if head.startswith(signature):
                raise InputError(f"{path} {remedy}")
        raise InputError(
            f"{path} is neither {encoding.upper()} text nor Parquet. If it is text, set log.encoding, such as "
            '"utf-16". Otherwise save it as CSV in UTF-8.'
        )
    if not head.strip():
        raise EmptyFileError(f"{path} is empty. Give a log with at least one event.")
    return head.split("\n")[:_MAX_HEAD_LINES]


def _load_block(
    read_data: Callable[[], memoryview], read_fraction: float, starts_file: bool, ends_file: bool
) -> LineBlock:
    return LineBlock(read_data(), read_fraction, starts_file, ends_file)


def _read_range(path: Path, start: int, stop: int) -> memoryview:
    buffer = _allocate_buffer(stop - start)
    with open_as_utf8(path) as (stream, _):
        stream.seek(start)
        return buffer[: stream.readinto(buffer)]


def _read_whole_lines(stream: io.BufferedReader, size: int, path: Path) -> memoryview:
    """Read `size` bytes and the remainder of the last line."""
    buffer = _allocate_buffer(size + MAX_LINE_BYTES + 1)
    length = stream.readinto(buffer[:size])
    remainder = _read_line(stream, path)
    buffer[length : length + len(remainder)] = remainder
    data = buffer[: length + len(remainder)]
    # A small file must not keep a whole buffer allocated.
    return data if 2 * len(data) > len(buffer) else memoryview(bytes(data))


def _allocate_buffer(size: int) -> memoryview:
    # Arrow's allocator reuses its memory, whereas the pages of each large `bytes` would be faulted in again.
    return memoryview(pa.allocate_buffer(size)).cast("B")


def _read_line(stream: io.BufferedReader, path: Path) -> bytes:
    """Read through the next line ending. `readline` would not stop at a carriage return."""
    line = b""
    while not line.endswith((b"\r", b"\n")) and (buffered := stream.peek()):
        line_end = _LINE_END_PATTERN.search(buffered)
        line += stream.read(line_end.end() if line_end else len(buffered))
        if len(line) > MAX_LINE_BYTES:
            raise InputError(f"{path} has a line of over {MAX_LINE_BYTES:,} bytes. A log has one row per line.")
    if line.endswith(b"\r") and stream.peek().startswith(b"\n"):
        line += stream.read(1)
    return line


def _read_to_closing_quote(stream: io.BufferedReader, path: Path) -> bytes:
    """Read through the line that closes an open quote."""
    data = b""
    for _ in range(MAX_LINES_PER_VALUE):
        data += _read_line(stream, path)
        if data.count(b'"') % 2 == 1:
            break
    return data


def _normalize_line_endings(data: memoryview) -> memoryview:
    if not contains_bytes(data, b"\r"):
        return data
    return memoryview(bytes(data).replace(b"\r\n", b"\n").replace(b"\r", b"\n"))


def _is_utf8(data: memoryview) -> bool:
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int64)), pa.py_buffer(data)]
    try:
        pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _decode(data: memoryview) -> str:
    return str(data, "utf-8", DECODING_ERROR_HANDLER)
