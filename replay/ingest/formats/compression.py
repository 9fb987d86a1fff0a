"""Opens plain or compressed text files as streams of UTF-8."""

import codecs
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from bidreplay.engine.errors import InputError
from bidreplay.replay.ingest.formats.s3 import open_binary

DECODING_ERROR_HANDLER = "bidreplay.mark"
INVALID_BYTE_MARKER = "\ufdd0"
"""A Unicode noncharacter. It precedes the backslash escape of each byte that could not be decoded."""
COMPRESSION_SUFFIX_PATTERN = "gz|bz2|zst|zstd|lz4|xz|zip"

_CODECS_BY_SIGNATURE = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\xfd7zXZ\x00": "xz",
    rb"PK\x03\x04": "zip",
}
_SIGNATURE_LENGTH = 10
_BUFFER_SIZE = 2**13


def _mark_invalid_bytes(error: UnicodeError) -> tuple[str, int]:
    escapes, position = codecs.backslashreplace_errors(error)
    return f"{INVALID_BYTE_MARKER}{escapes!s}", position


codecs.register_error(DECODING_ERROR_HANDLER, _mark_invalid_bytes)


@contextmanager
def open_as_utf8(path: Path, encoding: str = "utf-8") -> Iterator[tuple[io.BufferedReader, pa.NativeFile]]:
    """Open a text file that is in `encoding`. A file in UTF-8 is not validated.

    Yields:
        The decompressed text after any byte order mark, and the underlying file, whose position shows how much has
        been read.
    """
    try:
        with open_binary(path) as raw_file:
            source = _decompress(raw_file, path)
            if codecs.lookup(encoding).name != "utf-8":
                source = _transcode(source, encoding)
            stream = io.BufferedReader(source, _BUFFER_SIZE)
            if stream.peek().startswith(codecs.BOM_UTF8):
                stream.read(len(codecs.BOM_UTF8))
            yield stream, raw_file
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read to its end: {error}. Copy or export it again.") from None


def _transcode(source: Any, encoding: str) -> Any:
    """Convert to UTF-8. An invalid byte is marked and escaped, so that it affects only the column that has it."""
    decoder = codecs.getincrementaldecoder(encoding)(DECODING_ERROR_HANDLER)
    return pa.TransformInputStream(
        pa.input_stream(source), lambda chunk: decoder.decode(bytes(chunk), final=not len(chunk)).encode()
    )


def _decompress(raw_file: pa.NativeFile, path: Path) -> Any:
    """Select the codec by the file's first bytes, because exports often have no suffix or a wrong one."""
    head = raw_file.read(_SIGNATURE_LENGTH)
    raw_file.seek(0)
    codec = next((codec for signature, codec in _CODECS_BY_SIGNATURE.items() if re.match(signature, head)), None)
    if codec == "xz":
        return lzma.LZMAFile(raw_file)
    return _open_zip_member(raw_file, path) if codec == "zip" else pa.input_stream(raw_file, codec)


def _open_zip_member(raw_file: pa.NativeFile, path: Path) -> Any:
    archive = zipfile.ZipFile(raw_file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise InputError(f"{path} is a spreadsheet. Save it as CSV in UTF-8.")
    if len(names) != 1:
        raise InputError(f"{path} is an archive of {len(names)} files. Extract it with unzip, and give the directory.")
    try:
        return archive.open(names[0])
    except RuntimeError:  # The member is encrypted, or has an unsupported compression method.
        raise InputError(f"{path} cannot be decompressed. Extract it with unzip, and give the file.") from None
