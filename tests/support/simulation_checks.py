"""Checks simulated live runs with faults against a local replay, and against the watermark property."""

import json
import random
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import live_schedules
from buyer_traffic import DURATION_MS, JOIN_TABLE, START_MS, TIMEOUTS_MS, generate_traffic, replay_locally
from helpers import read_windows
from kafka_helpers import collect_totals, select_policy_metrics
from live_simulation import REQUESTS, LiveRun, Pipeline, select_latest_records, simulate_run

from bidreplay.engine.core.events import RowCounts
from bidreplay.engine.metrics.records import to_window_row

_BIDDER = {"policy": "linear", "value_per_click": 0.5, "budget": 0.6}
_POLICIES = {
    "auction": {"type": "first-price"},
    "report": {"by": ["slot"]},
    "join": JOIN_TABLE,
    "floors": {"flat": {"policy": "fixed", "floor": 30}},
    "bidders": {"b": _BIDDER},
}
_VARIANTS = (
    {"window": {"events": 25}},
    {
        "window": {"events": 60},
        "bidders": {
            "left": _BIDDER | {"portfolio": "ours", "where": "slot != 'a'"},
            "right": _BIDDER | {"portfolio": "ours", "value_per_click": 0.4},
        },
    },
    {"window": {"duration": "4s", "grace": "2s", "idle_timeout": "2s"}},
    {"window": {"events": 40}, "log": {"conversion_key": "user", "where": "slot != 'c'"}},
)


@cache
def _create_join_run(variant_index):
    return LiveRun(_POLICIES | _VARIANTS[variant_index], tuple(TIMEOUTS_MS))


def check_join_schedule(seed, directory):
    """Assert that a run with faults ends with the results of a local replay. Return the number of each fault."""
    variant_index = seed % len(_VARIANTS)
    tables = _POLICIES | _VARIANTS[variant_index]
    has_user_keys = "log" in tables
    traffic = generate_traffic(seed, has_user_keys=has_user_keys, filtered_slot="c" if has_user_keys else None)
    summary = replay_locally(traffic.records, tables, Path(directory, str(seed)))
    start_ms = START_MS + random.Random(seed).choice([-3000, -3000, DURATION_MS // 2, 2 * DURATION_MS])
    end_ms = START_MS + DURATION_MS + 2 * sum(TIMEOUTS_MS.values())
    run = _create_join_run(variant_index)
    pipeline = simulate_run(run, traffic.records, start_ms, end_ms, seed=seed, fault_rate=0.08, tick_ms=1500)

    latest = select_latest_records(pipeline.metrics)
    [progress] = latest["progress"]
    assert (progress["events"], progress["late"]) == (summary["events"], 0)
    assert progress["join"]["final_position"] == progress["position"]
    assert (progress["join"]["backlog"], progress["join"]["evicted"]) == (0, 0)
    for notice_type, expected in traffic.expected_counts.items():
        counts = progress["join"]["notices"][notice_type]
        assert (counts["read"], counts["pending"], counts["orphaned"]) == (expected.total(), 0, expected["orphaned"])
        if not (has_user_keys and notice_type == "conversions"):  # There, two conversions can share a last click.
            assert (counts["matched"], counts["repeated"]) == (expected["matched"], expected["repeated"])
    assert collect_totals(latest["total"]) == select_policy_metrics(summary)
    _check_windows(latest["window"], summary)
    _check_details(latest, summary)
    return pipeline.fault_counts


def _check_windows(window_records, summary):
    def get_key(row):
        return row["side"], row["policy"], row["window_index"]

    assert all(record["final"] for record in window_records)
    local_rows = {get_key(row): row for row in read_windows(summary).to_pylist() if row["window_full"]}
    live_rows = {get_key(row): row for row in map(to_window_row, window_records)}
    assert live_rows.keys() == local_rows.keys() != set()
    for key, row in live_rows.items():
        figures = {name: value for name, value in row.items() if name not in {"window_start", "window_end"}}
        assert figures == {name: local_rows[key][name] for name in figures}


def _check_details(latest, summary):
    local_records = json.loads(Path(summary["run"]["folder"], "metrics.json").read_text())
    local = select_latest_records(local_records)
    local_details = {(detail["side"], detail["policy"]): detail for detail in local["detail"]}
    assert len(latest["detail"]) == len(local_details)
    for detail in latest["detail"]:
        local_detail = local_details[detail["side"], detail["policy"]]
        assert (detail["segments"], detail["blocks"]) == (local_detail["segments"], local_detail["blocks"])
    assert latest["about"][0]["trust"] == local["about"][0]["trust"]


@cache
def _create_watermark_run(has_join):
    grouping = {"group_by": ["id"]} if has_join else {}
    tables = {
        "log": {"where": "keep = 1", "columns": {"time": "time"}} | grouping,
        "join": {"win_timeout": "3s"},
        "window": {"duration": "5s", "grace": f"{live_schedules.GRACE_MS // 1000}s"},
        "floors": {"flat": {"policy": "fixed", "floor": 30}},
    }
    return LiveRun(tables)


def check_watermark_schedule(seed):
    """Assert that only events with a wrong clock are late, and that each counts once. Return the number of each fault.

    Every other schedule passes through the join step, which must preserve the watermark property.
    """
    schedule = live_schedules.generate_schedule(seed)
    pipeline = Pipeline(_create_watermark_run(has_join=bool(seed % 2)), seed, fault_rate=0.03)
    for message in schedule.messages:
        if isinstance(message, live_schedules.Fetch):
            pipeline.now_ms = max(pipeline.now_ms, message.fetch_time_ms)
            fetched = [(*record[:3], _encode_record(record)) for record in message.records]
            pipeline.publish_records(REQUESTS, fetched, message.fetch_time_ms)
        else:
            pipeline.now_ms = max(pipeline.now_ms, message.count_time_ms)
            pipeline.publish_message(REQUESTS, replace(message, topic=REQUESTS))
        if pipeline.rng.random() < 0.2:
            pipeline.advance_steps()
    pipeline.drain_steps()

    events = {_get_id(record): record for record in schedule.records if not record.is_filtered}
    decisions = [json.loads(value) for value in set(pipeline.decisions)]
    assert sorted(decision["position"] for decision in decisions) == list(range(len(events)))
    assert sorted(decision["id"] for decision in decisions) == sorted(events)
    late_ids = [decision["id"] for decision in decisions if decision["late"]]
    assert all(events[late_id].has_wrong_clock for late_id in late_ids)
    latest = select_latest_records(pipeline.metrics)
    [progress] = latest["progress"]
    record_count = len(schedule.records)
    assert progress["late"] == len(late_ids)
    assert progress["events"] == asdict(RowCounts(record_count, len(events), record_count - len(events), 0))
    if events:
        sold_count = sum(_encode_record(record)["price"] >= 30 for record in events.values())
        assert collect_totals(latest["total"])["floors"]["flat"]["fill"]["low"] == sold_count / len(events)
    return pipeline.fault_counts


def _get_id(record):
    return f"{record.partition}/{record.offset}"


def _encode_record(record):
    price = 5 + record.offset % 50
    return {"id": _get_id(record), "time": record.event_time_ms, "keep": int(not record.is_filtered), "price": price}
