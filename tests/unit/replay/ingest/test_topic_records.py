"""`publish --live` sends a log's requests and notices in the order in which they would arrive."""

import json

from helpers import write_file

from bidreplay.engine.core.progress import ignore_progress
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.log import LogReader
from bidreplay.replay.ingest.rejections import RejectionWriter
from bidreplay.replay.ingest.topic_records import read_topic_records


def read_records(path, **log_table):
    log = LogReader.open(path, Experiment.parse({"log": log_table}))
    with read_topic_records(log, RejectionWriter(None), ignore_progress) as records:
        rows = [row for batch in records.iter_batches() for row in batch.rows.to_pylist()]
    return [(row["stream"], json.loads(row["record"])) for row in rows]


def test_topic_records_are_ordered_by_own_time_or_by_default_delay():
    log = write_file("day.csv", "id,time,bid\nb,1700000008,2\na,1700000000,1\nc,1700000020,3\n")
    write_file("day.wins.csv", "id,time,price\na,1700000009,1\nb,1700000008,2\n")
    write_file("day.clicks.csv", "id,click\nunknown,1\na,1\nb,\n")
    assert read_records(log, where="bid > 1") == [
        ("requests", {"id": "a", "time": 1700000000, "bid": 1}),
        ("requests", {"id": "b", "time": 1700000008, "bid": 2}),
        ("wins", {"id": "b", "time": 1700000008, "price": 2}),
        ("wins", {"id": "a", "time": 1700000009, "price": 1}),
        ("clicks", {"id": "a", "click": 1}),
        ("clicks", {"id": "b", "click": 0}),
        ("requests", {"id": "c", "time": 1700000020, "bid": 3}),
        ("clicks", {"id": "unknown", "click": 1}),
    ]


def test_topic_records_keep_every_bid_of_grouped_log_without_times():
    log = write_file("bids.csv", "auction,price\nx,1\nx,2\n")
    assert [record["price"] for _, record in read_records(log, group_by=["auction"])] == [1, 2]
