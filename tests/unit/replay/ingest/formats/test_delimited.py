"""Delimited text: dialects, compression and unreadable files."""

import bz2
import gzip
import io
import lzma
import zipfile
from compression import zstd

import pytest
from helpers import replay_text
from sample_logs import SAMPLE_ROWS, assert_reads_as_sample, format_sample, read_log

from bidreplay.replay import InputError

DIALECTS = {
    "plain": format_sample(),
    "tabs": format_sample("\t"),
    "semicolons": format_sample(";"),
    "pipes": format_sample("|"),
    "carets": format_sample("^"),
    "padded": format_sample(" , "),
    "crlf": format_sample(line_ending="\r\n"),
    "cr": format_sample(line_ending="\r"),
    "mixed line endings": format_sample().replace("\n", "\r\n", 2),
    "no final newline": format_sample().rstrip(),
    "byte order mark": "\ufeff" + format_sample(),
    "header case": format_sample().replace("id,time,price", "ID,Time,PRICE"),
    "blank rows": format_sample(line_ending="\n\n,,,\n  \n"),
    "title": "Price report\nMade on 1 March, at noon\n\n" + format_sample(),
    "padded title": "Price,,,\n,,,\n" + format_sample(),
    "quoted": format_sample(rows=[[f'"{cell}"' for cell in row] for row in SAMPLE_ROWS]),
    "multiline value": format_sample().replace("a b", '"a\nb"'),
    "quote inside a value": format_sample().replace("a b", '12" screen'),
    "invalid UTF-8": format_sample().encode().replace(b"a b", b"M\xfcnchen"),
}
COMPRESSED_FILES = [("log.csv.gz", gzip.compress), ("log.txt.bz2", bz2.compress)]
UNREADABLE_FILES = {
    "UTF-16": (format_sample().encode("utf-16"), "UTF-8"),
    "empty": ("", "is empty"),
    "header only": ("price\n", "no rows"),
    "duplicate column": ("price,Price\n1,2\n", 'two columns named "price"'),
    "line too long": ("price\n" + "9" * 3_000_000, "a line of over"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_delimited_file_gives_the_same_events_in_every_dialect(dialect):
    assert_reads_as_sample(DIALECTS[dialect])


@pytest.mark.parametrize(("filename", "compress"), COMPRESSED_FILES)
def test_compressed_file_is_decompressed(filename, compress):
    assert_reads_as_sample(compress(format_sample().encode()), filename)


@pytest.mark.parametrize(("filename", "compress"), COMPRESSED_FILES)
def test_compressed_file_is_an_error_when_truncated(filename, compress):
    with pytest.raises(InputError, match="cannot be read to its end"):
        replay_text(compress(format_sample().encode())[:-12], name=filename)


@pytest.mark.parametrize("case", UNREADABLE_FILES)
def test_unreadable_file_error_names_the_cause(case):
    content, message = UNREADABLE_FILES[case]
    with pytest.raises(InputError, match=message):
        replay_text(content)


def create_zip(content, names=("log.csv",)):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress, create_zip, bytes])
@pytest.mark.parametrize("filename", ["part-0", "log.csv.gz"])
def test_compression_is_detected_whatever_the_suffix(compress, filename):
    assert_reads_as_sample(compress(format_sample().encode()), filename)


def test_archive_of_several_files_is_rejected():
    with pytest.raises(InputError, match="unzip"):
        replay_text(create_zip(format_sample(), ["a.csv", "b.csv"]))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encoding_is_rejected_until_log_encoding_names_it(encoding):
    content = "id,price\nZürich,1\n".encode(encoding)
    with pytest.raises(InputError, match=r"UTF-8.*log\.encoding"):
        replay_text(content)
    assert read_log(content, encoding=encoding)[0]["id"] == ["Zürich"]


def test_quotes_may_be_escaped_with_backslashes():
    events, _ = read_log('id,price\n"say \\"a,b\\"",1\n"C:\\",2\n"x""y",3\n')
    assert events["id"] == ['say "a,b"', "C:\\", 'x"y']


@pytest.mark.parametrize(
    "footer", ["Total,,1254.625,", ',Grand Total,"$1,254.63",', "TOTAL,,1254.625,\n\n", "Total: 4"]
)
def test_total_row_is_not_an_event(footer):
    assert_reads_as_sample(format_sample() + footer)


def test_value_named_total_is_an_event():
    assert read_log("id,price\nShell,1\nTotal,2\nEsso,3\nTotal,4\n")[1].replayed == 4
