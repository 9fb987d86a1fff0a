"""The rules by which the live steps join notices and group bids, on in-memory topics."""

import gc
import json

import pyarrow as pa
import pytest
from kafka_helpers import collect_totals
from live_simulation import REQUESTS, LiveRun, Record, select_latest_records, simulate_run

from bidreplay.engine.pipeline import join_aggregate, join_buffer

START_MS = 1_800_000_000_000
JOIN = {"join": {"win_timeout": "4s", "click_timeout": "8s"}}
BUYER = JOIN | {"bidders": {"b": {"policy": "linear", "value_per_click": 1, "budget": 100}}}
PUBLISHER = JOIN | {"floors": {"flat": {"policy": "fixed", "floor": 2}}}


def create_record(seconds, partition=0, **fields):
    return Record(START_MS + int(seconds * 1000), fields, partition)


def create_request(seconds, request_id, **fields):
    """Return a request with a logged bid of 5, on which the bidder of `BUYER` bids 100."""
    return create_record(seconds, **{"id": request_id, "bid": 5, "pctr": 0.1} | fields)


def run_join(tables, requests, *, start_seconds=0, end_seconds=24, **notices):
    """Return the pipeline of a run without faults, and its latest metrics records by kind."""
    run = LiveRun(tables, tuple(notices))
    start_ms, end_ms = START_MS + start_seconds * 1000, START_MS + end_seconds * 1000
    pipeline = simulate_run(run, {REQUESTS: requests, **notices}, start_ms, end_ms, tick_ms=2000)
    return pipeline, select_latest_records(pipeline.metrics)


def get_nonzero_counts(latest, notice_type):
    return {name: count for name, count in latest["progress"][0]["join"]["notices"][notice_type].items() if count}


def get_logged_totals(latest):
    """Return the results of the logged bids, which win exactly the requests that have a win notice."""
    [totals] = collect_totals(latest["total"])["baselines"].values()
    return totals


@pytest.mark.parametrize("start_seconds", [0, 20], ids=["live", "backlog"])
def test_join_counts_early_repeated_orphaned_and_rejected_wins(start_seconds):
    requests = [
        create_request(3, "early"),
        create_request(3, "repeated"),
        create_request(3, "overdue"),
        create_request(3, "no bid", bid=None),
    ]
    wins = [
        create_record(1, id="early"),
        create_record(4, id="repeated"),
        create_record(5, id="repeated"),
        create_record(5, id="repeated", attempt=2),
    ]
    wins += [
        create_record(5, id="unknown"),
        create_record(5, id="no bid"),
        create_record(6, price=1),
        Record(START_MS + 6000, b"{"),
        create_record(8, id="overdue"),
    ]
    pipeline, latest = run_join(BUYER, requests, start_seconds=start_seconds, wins=wins)
    expected = {"read": 9, "matched": 2, "early": 1, "repeated": 2, "orphaned": 3, "rejected": 2}
    assert get_nonzero_counts(latest, "wins") == expected
    assert get_logged_totals(latest)["impressions"] == 2
    assert sorted(json.loads(value)["reason"] for value in pipeline.rejections) == [
        'the notice has no field "id" to join on',
        "the record is not a JSON object",
    ]


def test_join_gives_one_win_to_the_first_of_two_requests_with_its_id():
    _, latest = run_join(
        BUYER, [create_request(1, "a"), create_request(3, "a", bid=7)], wins=[create_record(3.5, id="a")]
    )
    totals = get_logged_totals(latest)
    assert (totals["impressions"], totals["spend"]) == (1, 0.005)


def test_join_reads_mapped_fields_of_win_notices():
    tables = BUYER | {"auction": {"type": "second-price"}}
    tables["log"] = {"columns": {"id": "request.key", "price": '"wins.micros" / 1e6'}}
    requests = [create_record(1, request={"key": 17}, bid=5, pctr=0.1)]
    _, latest = run_join(tables, requests, wins=[create_record(2, id="17", micros=3_000_000)])
    assert get_logged_totals(latest)["spend"] == 0.003


def test_join_marks_publisher_requests_with_win_notice_as_sold():
    requests = [create_record(1, id=name, floor=1) for name in "abcd"]
    _, latest = run_join(
        PUBLISHER, requests, wins=[create_record(2, id="a", price=3), create_record(2, id="b", price=1.5)]
    )
    assert collect_totals(latest["total"])["floors"]["flat"]["fill"] == {"low": 0.25, "high": 0.25}


def test_join_rejects_request_whose_win_notice_has_invalid_price():
    pipeline, latest = run_join(
        BUYER, [create_request(1, "a"), create_request(1, "b")], wins=[create_record(2, id="b", price="high")]
    )
    assert latest["progress"][0]["events"] == {"read": 2, "replayed": 1, "filtered": 0, "rejected": 1}
    [rejection] = map(json.loads, pipeline.rejections)
    assert (rejection["source"]["offset"], json.loads(rejection["record"])["wins.price"]) == (1, "high")


def test_join_ignores_future_timestamp_of_one_notice_in_backlog():
    requests = [create_request(index / 2, str(index)) for index in range(40)]
    wins = [create_record(index / 2 + 1, id=str(index)) for index in range(40)]
    wins[3] = wins[3]._replace(timestamp_ms=START_MS + 3_600_000)
    _, latest = run_join(BUYER, requests, start_seconds=60, end_seconds=66, wins=wins)
    assert get_nonzero_counts(latest, "wins") == {"read": 40, "matched": 40}


def test_grouping_reduces_bids_from_several_partitions_to_auctions():
    tables = PUBLISHER | {"log": {"group_by": ["auction"]}, "auction": {"type": "second-price"}}
    bids = [
        create_record(1, auction="a", bid="invalid"),
        create_record(1, auction="b", bid=1),
        create_record(2, 1, auction="a", bid=9),
    ]
    bids += [
        create_record(4.5, 1, auction="a", bid=4),
        create_record(4.5, auction="b", bid=1.5),
        create_record(5, bid=3),
    ]
    _, latest = run_join(tables, bids)
    assert latest["progress"][0]["events"] == {"read": 6, "replayed": 2, "filtered": 2, "rejected": 2}
    # Auction a clears at its second bid of 4, and auction b is below the floor.
    assert collect_totals(latest["total"])["floors"]["flat"]["revenue"]["low"] == 0.004


def test_click_revises_closed_window_which_is_final_after_click_timeout():
    requests = [create_record(1, id=name, price=50, pctr=0.1) for name in "abc"]
    clicks = [
        create_record(5, id="a"),
        create_record(6, id="a"),
        create_record(6, id="c", click=False),
        create_record(12, id="b"),
    ]
    pipeline, latest = run_join(BUYER | {"window": {"events": 2}}, requests, clicks=clicks)
    windows = [record for record in pipeline.metrics if record["kind"] == "window" and record["side"] == "bidders"]
    history = [(record["revision"], record["final"], record["figures"]["clicks"]) for record in windows]
    assert history == [(0, False, 0), (1, False, 1), (2, True, 1)]
    assert get_nonzero_counts(latest, "clicks") == {"read": 4, "matched": 2, "repeated": 1, "orphaned": 1}


def test_requests_do_not_wait_when_only_clicks_are_joined():
    pipeline, _ = run_join(BUYER, [create_record(0, id="a", price=50, pctr=0.1)], end_seconds=0, clicks=[])
    assert [json.loads(value)["id"] for value in pipeline.decisions] == ["a"]


def test_conversion_topic_revises_clicks_that_requests_record():
    requests = [create_record(1, id=name, price=50, pctr=0.1, click=click) for name, click in (("a", 1), ("b", 0))]
    _, latest = run_join(BUYER, requests, conversions=[create_record(9, id="a"), create_record(9, id="b")])
    assert collect_totals(latest["total"])["bidders"]["b"]["conversions"] == 1
    assert get_nonzero_counts(latest, "conversions") == {"read": 2, "matched": 1, "pending": 1}


def test_full_request_buffer_releases_oldest_requests_and_counts_them(monkeypatch):
    monkeypatch.setattr(join_buffer, "MAX_BUFFERED_ROWS", 3)
    _, latest = run_join(BUYER, [create_request(0, str(index)) for index in range(5)], end_seconds=2, wins=[])
    [progress] = latest["progress"]
    assert (progress["position"], progress["join"]["backlog"], progress["join"]["evicted"]) == (2, 3, 2)


def test_click_counts_in_totals_when_its_window_was_evicted(monkeypatch):
    monkeypatch.setattr(join_aggregate, "MAX_PROVISIONAL_WINDOWS", 1)
    requests = [create_record(1, id=name, price=50, pctr=0.1) for name in "ab"]
    _, latest = run_join(
        BUYER | {"window": {"events": 1}}, requests, clicks=[create_record(7, id="a"), create_record(7, id="b")]
    )
    windows = [record for record in latest["window"] if record["side"] == "bidders"]
    assert [(record["final"], record["figures"]["clicks"]) for record in windows] == [(True, 0), (True, 1)]
    assert collect_totals(latest["total"])["bidders"]["b"]["clicks"] == 2
    assert latest["progress"][0]["join"]["evicted"] == 1


def test_checkpoint_size_does_not_grow_with_buffered_requests():
    pipeline, _ = run_join(BUYER, [create_request(0, str(index)) for index in range(5000)], end_seconds=2, wins=[])
    assert len(pipeline.steps[0].create_snapshot().state) < 2000


def test_live_steps_leave_no_arrow_buffer_in_a_reference_cycle():
    requests = [create_request(1, str(index)) for index in range(2000)]
    notices = [create_record(2, id=str(index), price=1) for index in range(100)]
    gc.collect()
    gc.disable()
    try:
        pipeline, _ = run_join(BUYER, requests, wins=notices, clicks=notices)
        allocated_bytes = pa.total_allocated_bytes()
        gc.collect()
    finally:
        gc.enable()
    assert len(pipeline.decisions) == 2000
    assert pa.total_allocated_bytes() == allocated_bytes
