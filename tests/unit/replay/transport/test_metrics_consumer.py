import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from stored_samples import STORED_DIRECTORY, read_stored_records

from bidreplay.engine.errors import InputError
from bidreplay.replay.transport import metrics_consumer
from bidreplay.replay.transport.metrics_consumer import decode_metrics, iter_metrics

STORED_RECORDS = read_stored_records(STORED_DIRECTORY / "1/live/topics.parquet", "metrics")
DOCUMENTS_BY_KIND = {json.loads(record["value"])["kind"]: json.loads(record["value"]) for record in STORED_RECORDS}


class FakeConsumer:
    """A consumer of one partition, whose offsets may have gaps. Iterating it yields the records after its position."""

    def __init__(self, records):
        self.records = records
        self.offset = records[-1].offset + 1
        self.fetched_count = 0

    def __iter__(self):
        return (record for record in self.records if record.offset >= self.offset)

    def position(self, partition):
        return self.offset

    def seek(self, partition, offset):
        self.offset = offset

    def beginning_offsets(self, partitions):
        self.partition = partitions[0]
        return {self.partition: 0}

    def poll(self, timeout_ms, max_records):
        records = list(self)[:max_records]
        self.offset = records[-1].offset + 1
        self.fetched_count += len(records)
        return {self.partition: records}


def read_recent_positions(monkeypatch, runs_and_offsets, run_id=None):
    """Store one progress record for each pair, and return the run and the offset of those that `watch` starts with."""
    monkeypatch.setattr(metrics_consumer, "RECENT_RECORD_COUNT", 20)
    monkeypatch.setattr(metrics_consumer, "_SCAN_OFFSET_COUNT", 10)
    consumer = FakeConsumer(
        [
            SimpleNamespace(
                offset=offset,
                key=f"{run}/progress".encode(),
                value=json.dumps(DOCUMENTS_BY_KIND["progress"] | {"run": run, "position": offset}).encode(),
            )
            for run, offset in runs_and_offsets
        ]
    )
    cluster = SimpleNamespace(open_consumer=lambda *_, **__: nullcontext(consumer))
    messages = iter_metrics(cluster, "metrics", run_id, from_beginning=False)
    return [(message.run, message.record["position"]) for message in messages], consumer.fetched_count


def test_recent_start_fetches_only_end_of_long_topic(monkeypatch):
    records = [("old", 0), *(("ab"[offset % 2], offset) for offset in range(1, 500))]
    assert read_recent_positions(monkeypatch, records) == ([("a", 498), ("b", 499)], 20)


def test_recent_start_reaches_across_offsets_that_compaction_removed(monkeypatch):
    assert read_recent_positions(monkeypatch, [("old", 3), ("new", 10**9)])[0] == [("old", 3), ("new", 10**9)]


def test_recent_start_finds_requested_run_however_old(monkeypatch):
    records = [("old", 0), ("old", 1), *(("older", offset) for offset in range(2, 100))]
    assert read_recent_positions(monkeypatch, records, "old")[0] == [("old", 1)]


def test_decode_metrics_accepts_every_stored_record():
    for record in STORED_RECORDS:
        assert decode_metrics(record["value"]).as_json() == json.loads(record["value"])


@pytest.mark.parametrize(
    "value", [None, b"?", b"[]", b"7", b'{"version": 9}', b'{"version": 1, "run": "x", "in_sample": false}']
)
def test_decode_metrics_skips_foreign_record(value, caplog):
    assert decode_metrics(value) is None
    assert "Skipped a record" in caplog.text


@pytest.mark.parametrize(
    ("kind", "override"),
    [
        ("progress", {"kind": "other"}),
        ("progress", {"position": "7"}),
        ("progress", {"run": None}),
        ("total", {"figures": {}}),
        ("total", {"side": "floors", "policy": "a"}),
        ("window", {"window": DOCUMENTS_BY_KIND["window"]["window"] | {"start": "yesterday"}}),
        ("detail", {"terms": None}),
    ],
)
def test_decode_metrics_skips_record_with_invalid_field(kind, override):
    assert decode_metrics(json.dumps(DOCUMENTS_BY_KIND[kind] | override).encode()) is None


def test_decode_metrics_asks_for_upgrade_on_newer_format():
    with pytest.raises(InputError, match="Upgrade bidreplay"):
        decode_metrics(json.dumps(DOCUMENTS_BY_KIND["progress"] | {"version": 2}).encode())
