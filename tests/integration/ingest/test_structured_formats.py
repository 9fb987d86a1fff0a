"""Tests of reading JSON Lines, Parquet and in-memory tables."""

import bz2
import json
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, get_comparable_summary, read_decisions, replay_text, write_rows
from sample_logs import SAMPLE_ROWS, format_json_lines

from bidreplay import replay
from bidreplay.replay import InputError

ROWS = [{"time": 1_700_000_000 + index, "size": "ab"[index % 2], "price": index % 7 + 0.5} for index in range(300)]
NESTED_ROWS = [{"Time": row["time"], "Win": {"Bid": {"CPM": row["price"]}}} for row in ROWS]
NESTED_EXPERIMENT = FIXED_FLOOR_EXPERIMENT | {"log": {"columns": {"price": "win.bid.cpm"}}}


def assert_matches_csv(summary):
    expected = replay.run(write_rows("expected.csv", ROWS), FIXED_FLOOR_EXPERIMENT)
    assert get_comparable_summary(summary) == get_comparable_summary(expected)


def test_arrow_table_matches_csv():
    assert_matches_csv(replay.run(pa.Table.from_pylist(ROWS), FIXED_FLOOR_EXPERIMENT))


def test_pandas_frame_with_a_categorical_column_matches_csv():
    assert_matches_csv(replay.run(pd.DataFrame(ROWS).astype({"size": "category"}), FIXED_FLOOR_EXPERIMENT))


def test_polars_frame_matches_csv():
    assert_matches_csv(replay.run(pl.DataFrame(ROWS), FIXED_FLOOR_EXPERIMENT))


def test_parquet_with_nested_fields_matches_csv():
    pq.write_table(pa.Table.from_pylist(NESTED_ROWS), "nested.parquet")
    assert_matches_csv(replay.run("nested.parquet", NESTED_EXPERIMENT))


def test_parquet_with_timestamp_and_float32_columns_is_read_exactly():
    ids, times, prices, _ = zip(*SAMPLE_ROWS[1:], strict=True)
    columns = {
        "Id": ids,
        "time": list(map(datetime.fromisoformat, times)),
        "price": pa.array(map(float, prices), pa.float32()),
    }
    filename = "it's [my] log"  # It has no suffix, and has characters that are special in SQL and in globs.
    pq.write_table(pa.table(columns), filename)

    summary = replay.run(filename, FIXED_FLOOR_EXPERIMENT)

    decisions = read_decisions(summary)
    assert summary["events"] == {"read": 4, "replayed": 4, "filtered": 0, "rejected": 0}
    assert summary["floors"]["flat"]["revenue"]["low"] == 1.2545  # (1250 + 2.5 + 2) / 1000
    assert decisions["id"].to_pylist() == list("abcd")
    assert decisions["time"][3].as_py() == datetime(2024, 3, 1, 10, 0, 2, tzinfo=UTC)


def test_parquet_is_an_error_when_damaged():
    with pytest.raises(InputError, match="damaged Parquet"):
        replay_text(b"PAR1 and no more")


def test_json_lines_with_compression_and_a_byte_order_mark_matches_csv():
    content = "\ufeff\n" + format_json_lines(ROWS)
    assert_matches_csv(replay_text(bz2.compress(content.encode()), name="log.json.bz2"))


def test_json_lines_with_nested_fields_and_crlf_matches_csv():
    content = format_json_lines(NESTED_ROWS).replace("\n", "\r\n")
    assert_matches_csv(replay_text(content, NESTED_EXPERIMENT, "nested.jsonl"))


def test_json_lines_rejects_a_truncated_record():
    summary = replay_text(format_json_lines(ROWS) + '{"time": 1700000000, "pri', name="log.jsonl")
    assert "301,the record is not a JSON object" in Path(summary["run"]["folder"], "rejected.csv").read_text()


@pytest.mark.parametrize("indent", [None, 1])
def test_json_array_is_an_error(indent):
    with pytest.raises(InputError, match=r"not one object per line\. Convert it: jq -c '\.\[\]' FILE"):
        replay_text(json.dumps(ROWS, indent=indent), name="log.json")


@pytest.mark.parametrize("indent", [None, 1])
def test_concatenated_json_objects_are_an_error(indent):
    with pytest.raises(InputError, match=r"not one object per line\. Convert it: jq -c \. FILE"):
        replay_text("".join(json.dumps(row, indent=indent) for row in ROWS), name="log.json")


def test_json_lines_requires_log_names_for_a_role_that_appears_after_the_sample():
    content = format_json_lines([*ROWS * 40, ROWS[0] | {"click": 1}])
    with pytest.raises(InputError, match=r'names = \["click"\]'):
        replay_text(content, name="log.jsonl")
    summary = replay_text(content, FIXED_FLOOR_EXPERIMENT | {"log": {"names": ["click"]}}, "log.jsonl")
    assert summary["events"]["replayed"] == 12_001
