"""Small logs and readers that several ingestion tests share."""

import json
from datetime import UTC, datetime

import pyarrow as pa
from helpers import write_file

from bidreplay.engine.core.events import RowCounts
from bidreplay.engine.core.progress import ignore_progress
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.log import LogReader
from bidreplay.replay.ingest.rejections import RejectionWriter

SAMPLE_ROWS = [
    ["id", "time", "price", "site"],
    ["c", "2024-03-01 10:00:02", "2.5", "a b"],
    ["a", "2024-03-01 10:00:00", "1250", "x"],
    ["d", "2024-03-01 10:00:02", "0.125", "x"],
    ["b", "2024-03-01 10:00:01", "2", "y"],
]


def format_sample(delimiter=",", rows=SAMPLE_ROWS, line_ending="\n"):
    return "".join(delimiter.join(row) + line_ending for row in rows)


def format_sample_times(format_time):
    """Return the sample as CSV, with each time written by `format_time`, which receives a datetime in UTC."""
    header, *rows = SAMPLE_ROWS
    rows = [[event_id, format_time(datetime.fromisoformat(time + "Z")), *rest] for event_id, time, *rest in rows]
    return format_sample(rows=[header, *rows])


def read_file_events(path, experiment, features=()):
    """Read a log without replaying it. Return its event columns as lists, and its row counts."""
    with LogReader.open(path, experiment).read_events(features, RejectionWriter(None), ignore_progress) as events:
        return pa.concat_batches([batch.rows for batch in events.iter_batches()]).to_pydict(), events.counts


def read_log(content, **log_config):
    """Write `content` as a log, and return what `read_file_events` does."""
    return read_file_events(write_file("log.csv", content), Experiment.parse({"log": log_config}))


def assert_reads_as_sample(content, filename="log.csv", **log_config):
    """Assert that a file with `content` gives exactly the events of `SAMPLE_ROWS`, in replay order."""
    events, counts = read_file_events(write_file(filename, content), Experiment.parse({"log": log_config}))
    start_seconds = int(datetime(2024, 3, 1, 10, tzinfo=UTC).timestamp())
    assert counts == RowCounts(read=4, replayed=4, filtered=0, rejected=0)
    assert events["id"] == list("abcd")
    assert events["low"] == events["high"] == [1_250_000_000, 2_000_000, 2_500_000, 125_000]
    assert events["time"] == [(start_seconds + seconds) * 10**6 for seconds in (0, 1, 2, 2)]


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def create_bid_request(request_id, bids, **response_fields):
    """Return an OpenRTB record with two impressions. With `bids=None` it has no bid."""
    impressions = [
        {"id": "1", "tagid": "top", "bidfloor": 1, "banner": {"w": 300, "h": 250}},
        {"id": "2", "tagid": "rail", "bidfloor": 0.5, "banner": {"format": [{"w": 728, "h": 90}]}},
    ]
    return {
        "time": 1_700_000_000,
        "request": {"id": request_id, "at": 1, "imp": impressions, "site": {"domain": "a.com"}},
        "response": None if bids is None else {"id": request_id, "seatbid": [{"bid": bids}], **response_fields},
    }


BID_REQUESTS = [
    create_bid_request(
        "a", [{"impid": "1", "price": 3}, {"impid": "1", "price": 2, "dealid": "d"}, {"impid": "2", "price": 1}]
    ),
    create_bid_request("b", None),
    *[create_bid_request("c", [{"impid": "2", "price": 2.5}])] * 200,
    create_bid_request("in euros", [{"impid": "1", "price": 3}], cur="EUR"),
    create_bid_request("no impid", [{"price": 3}]),
]
PREBID_FLOORS = {"schema": {"fields": ["adUnitCode", "size"]}, "values": {"top|300x250": 2, "*|728x90": 1.5}}
PREBID_EXPERIMENT_TOML = '[floors.a]\npolicy = "prebid"\nfile = "floors.json"\n'
