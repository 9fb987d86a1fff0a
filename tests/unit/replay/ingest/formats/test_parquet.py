"""Parquet as Spark, Hive, Impala, DuckDB and pandas write it."""

import uuid
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_logs import read_file_events

from bidreplay.engine.experiment.schema import Experiment

SAMPLE_UUID = uuid.UUID("ffeeddcc-bbaa-4988-8766-554433221100")


def read_parquet(stored_columns, write_options=None, **config):
    pq.write_table(pa.table(stored_columns), "log.parquet", **(write_options or {}))
    return read_file_events("log.parquet", Experiment.parse({"log": config}))[0]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pa.array([SAMPLE_UUID.bytes, None], pa.uuid()), [str(SAMPLE_UUID), None]),
        (pa.array(["météo".encode(), b"\xff\x00"]), ["météo", "ff00"]),
        (pa.array([34_500_000_007.0, None]), ["34500000007", None]),
        (pa.array([[b"a", b"b"], None]), ["a,b", None]),
        (pa.array(["", r"\N"]).dictionary_encode(), [None, None]),
    ],
)
def test_column_is_read_as_the_text_that_it_stands_for(ids, expected):
    assert read_parquet({"id": ids, "price": [1, 2]})["id"] == expected


def test_int96_time_is_utc_in_any_log_timezone():
    columns = {"time": [datetime(1970, 1, 2)], "price": [1]}
    events = read_parquet(
        columns, {"use_deprecated_int96_timestamps": True, "store_schema": False}, timezone="Asia/Tokyo"
    )
    assert events["time"] == [86_400 * 10**6]


def test_list_of_structs_contributes_its_first_element():
    auctions = [
        {"key": "a", "bids": [{"cpm": 3.0}, {"cpm": 1.0}]},
        {"key": "b", "bids": []},
        {"key": "c", "bids": None},
    ]
    events = read_parquet({"auction": auctions}, columns={"price": "auction.bids.0.cpm", "id": "auction.key"})
    assert (events["id"], events["low"]) == (["a", "b", "c"], [3_000_000, -1, -1])
