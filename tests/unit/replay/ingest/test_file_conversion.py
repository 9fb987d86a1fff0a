"""Blocks and files that are converted on several threads give the events of one pass in file order."""

import codecs
import gzip
import json

import pytest
from helpers import write_file
from sample_logs import create_bid_request, format_json_lines, read_file_events, read_log

from bidreplay.engine.core import parallel
from bidreplay.engine.core.events import RowCounts
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.formats import line_blocks
from bidreplay.replay.ingest.log import LogReader


@pytest.fixture(autouse=True)
def _use_small_blocks_and_many_threads(monkeypatch):
    monkeypatch.setattr(line_blocks, "BLOCK_SIZE", 50)
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 8)


def test_first_currency_of_the_log_applies_to_blocks_that_were_converted_ahead():
    events, counts = read_log("price,currency\n" + "1,\n" * 40 + "2,GBP\n" + "3,EUR\n" * 100 + "4,GBP\n")
    assert counts == RowCounts(read=142, replayed=42, filtered=0, rejected=100)
    assert events["low"][-3:] == [1_000_000, 2_000_000, 4_000_000]


def test_every_thread_evaluates_expressions_in_the_time_zone_of_the_log():
    _, counts = read_log("time,price\n" + "1700000000,1\n" * 100, timezone="Asia/Tokyo", where="hour(time) = 7")
    assert counts.replayed == 100


def test_small_files_keep_their_order():
    paths = [write_file(f"{index}.csv", "price\n" + f"{index + 1}\n" * 60) for index in range(12)]
    events, _ = read_file_events(paths, Experiment.parse({}))
    assert events["low"] == [(index + 1) * 1_000_000 for index in range(12) for _ in range(60)]


@pytest.mark.parametrize("line_ending", ["\r", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_block_boundaries_split_no_line_ending_or_character(line_ending, encoding):
    ids = ["é" * (index % 7 + 1) for index in range(100)]
    text = line_ending.join(["id,price", *(f"{event_id},1" for event_id in ids)])
    events, _ = read_log(text.encode(encoding), encoding=encoding)
    assert events["id"] == ids


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_json_lines_keep_their_line_numbers_across_blocks(compress):
    lines = [b"{" if number % 7 == 0 else b'{"price":%d}' % number for number in range(1, 101)]
    path = write_file("log.jsonl", compress(codecs.BOM_UTF8 + b"\r\n".join(lines)))
    [mapping] = LogReader.open(path, Experiment.parse({})).mappings
    blocks = list(mapping.file.read_blocks(["price"]))
    assert [row.line_number for block in blocks for row in block.rejected] == list(range(7, 101, 7))
    expected = [number for number in range(1, 101) if number % 7]
    assert [number for block in blocks for number in block.line_numbers] == expected
    assert [int(price) for block in blocks for price in block.rows["price"].to_pylist()] == expected


def test_row_text_of_a_bid_request_is_that_of_its_own_impression(monkeypatch):
    monkeypatch.setattr(line_blocks, "BLOCK_SIZE", 2**20)
    requests = [{"id": "test", "test": 1, "imp": []}, create_bid_request("a", None), create_bid_request("b", None)]
    [mapping] = LogReader.open(write_file("log.jsonl", format_json_lines(requests)), Experiment.parse({})).mappings
    [block] = mapping.file.read_blocks(["id"])
    assert block.line_numbers.tolist() == [2, 2, 3, 3]
    assert [json.loads(block.get_row_text(index))["id"] for index in range(4)] == ["a/1", "a/2", "b/1", "b/2"]
