"""Custom policies that fail on some events: live, those events are rejected, and a replay fails alone."""

import json
from pathlib import Path

import pytest
from helpers import read_decisions, write_file, write_rows
from live_workers import LiveRun, Worker

from bidreplay import replay
from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.base import ConsumerRecord
from bidreplay.agents.steps.replay import AggregateStep, ScoreStep, SettleStep
from bidreplay.engine.core.messages import EndOfStream
from bidreplay.engine.core.progress import ignore_progress
from bidreplay.replay.experiment_loader import load_experiment_and_model
from bidreplay.replay.job import ReplayJob
from bidreplay.replay.transport import wire

POLICY_MODULE = """\
import numpy as np
from bidreplay.engine import own


class Stateless(own.Floor):
    columns = ["a"]

    def floors(self, events, state):
        return events["a"].astype(float)


class OneAtATime(Stateless):
    def floors(self, events, state):
        return 1 if events["a"] == "1" else 2


class Stateful(own.Floor):
    columns = ["b"]
    step = 7

    def start(self):
        return 0

    def floors(self, events, state):
        return state + events["b"].astype(float)

    def learn(self, state, feedback):
        return state + 1 / int(feedback["covered"].sum())


class StatefulBidder(own.Bidder):
    columns = ["c"]
    step = 5
    uses_pctr = False

    def start(self):
        return 1

    def bids(self, events, state):
        return state * events["c"].astype(float)

    def learn(self, state, feedback):
        return 1 + float(feedback["won"].sum())
"""
EXPERIMENT = {
    "auction": {"type": "second-price"},
    "window": {"events": 20},
    "floors": {"stateless": {"policy": "fragile:Stateless"}, "stateful": {"policy": "fragile:Stateful"}},
    "bidders": {"bidder": {"policy": "fragile:StatefulBidder", "budget": 0.3}},
}
INVALID_VALUES = {0: ("c", "?"), 3: ("a", "?"), 9: ("c", "-1"), 11: ("b", "?"), 12: ("b", "nan"), 49: ("b", "?")}
"""The column and value with which the event at each offset makes one policy raise or return an invalid amount."""


def create_rows(row_count=50):
    return [{"id": f"e{index}", "price": 20 + index, "a": 1, "b": index % 3, "c": 30} for index in range(row_count)]


@pytest.fixture(autouse=True)
def _write_policies(_use_temp_directory):
    write_file("fragile.py", POLICY_MODULE)


def run_live(rows, experiment=EXPERIMENT, batch_size=10_000):
    worker = Worker(LiveRun(), experiment)
    for start in range(0, len(rows), batch_size):
        worker.score_rows(rows[start : start + batch_size])
        worker.settle_backlog()
    return worker.run


@pytest.mark.parametrize(("batch_size", "bidder_settings"), [(4, {}), (50, {}), (50, {"portfolio": "ours"})])
def test_live_run_rejects_failing_events_and_equals_replay_without_them(batch_size, bidder_settings):
    experiment = EXPERIMENT | {"bidders": {"bidder": EXPERIMENT["bidders"]["bidder"] | bidder_settings}}
    rows = create_rows()
    for offset, (column, value) in INVALID_VALUES.items():
        rows[offset][column] = value
    run = run_live(rows, experiment, batch_size)

    assert run.counts == {"read": 50, "replayed": 44, "filtered": 0, "rejected": 6}
    reasons = {rejection["source"]["offset"]: rejection["reason"] for rejection in run.rejections}
    assert (sorted(reasons), len(run.rejections)) == (list(INVALID_VALUES), 6)
    assert "fragile:Stateful failed at" in reasons[11]
    valid_rows = [row for offset, row in enumerate(rows) if offset not in INVALID_VALUES]
    summary = replay.run(write_rows("valid.csv", valid_rows), experiment)
    expected = read_decisions(summary).select(["position", "id", "floor:stateful", "bid:bidder"]).to_pylist()
    actual = [
        (item["position"], item["id"], item["floors"]["stateful"], item["bids"]["bidder"]) for item in run.decisions
    ]
    assert actual == [tuple(row.values()) for row in expected]
    assert run.totals["floors"] == summary["floors"]
    assert run.totals["bidders"]["bidder"]["spend"] == summary["bidders"]["bidder"]["spend"]


def test_live_run_rejects_nothing_if_policy_fails_only_on_whole_batches():
    run = run_live(create_rows(5), {"floors": {"a": {"policy": "fragile:OneAtATime"}}})
    assert [decision["floors"]["a"] for decision in run.decisions] == [1] * 5


def test_failing_learn_keeps_state_in_live_run_and_fails_replay():
    experiment = {"floors": {"a": {"policy": "fragile:Stateful"}}}
    rows = [{"price": price, "b": 5} for price in [1] * 7 + [9] * 8]  # The first step covers no event.
    run = run_live(rows, experiment)
    assert [decision["floors"]["a"] for decision in run.decisions] == [5] * 14 + [5.142857]
    assert run.learning_error_count == 1
    with pytest.raises(replay.InputError, match="ZeroDivisionError"):
        replay.run(write_rows("log.csv", rows), experiment)


def test_named_run_continues_with_corrected_code_and_its_policy_state():
    experiment = {"floors": {"a": {"policy": "fragile:Stateful"}}}
    run = run_live([{"price": 9, "b": 5}] * 7 + [{"price": 9, "b": "?"}], experiment)
    write_file("fragile.py", POLICY_MODULE.replace('events["b"].astype(float)', '(events["b"] == "?")'))
    worker = Worker(run, experiment)
    worker.score_rows([{"price": 9, "b": "?"}])
    worker.settle_backlog()
    assert run.decisions[-1]["floors"]["a"] == 1.142857
    assert run.counts == {"read": 9, "replayed": 8, "filtered": 0, "rejected": 1}


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [("return 0", "return None", "whether floors.stateful has a state"), ('["c"]\n', '["a", "c"]\n', "the columns of")],
)
def test_named_run_refuses_code_that_could_not_settle_its_backlog(old_text, new_text, message):
    run = Worker(LiveRun(), EXPERIMENT).run
    write_file("fragile.py", POLICY_MODULE.replace(old_text, new_text))
    with pytest.raises(replay.InputError, match=message):
        Worker(run, EXPERIMENT)


def encode_replay(run_id, rows, experiment=EXPERIMENT):
    job = ReplayJob.open(write_rows("log.csv", rows), experiment, None)
    with job.prepare_replay(Path(), ignore_progress) as prepared:
        run = wire.RunDescriptor(run_id, prepared.schema, False, policy_order=tuple(prepared.experiment.policies))
        messages = [*prepared.iter_batches(20), EndOfStream(prepared.counts)]
    return [record for message in messages for record in wire.encode_message(run, message)]


def run_replay_steps(encoded_records):
    """Return the metrics records of the three steps, and the runs whose state they still hold."""
    plan_cache = PlanCache(*load_experiment_and_model(EXPERIMENT, None))
    open_run_ids = []
    for step_type in (ScoreStep, SettleStep, AggregateStep):
        step = step_type(plan_cache, Snapshot(0))
        output = step.apply_records(ConsumerRecord(offset, 0, *record) for offset, record in enumerate(encoded_records))
        encoded_records = [(record.headers, record.value) for record in output.records]
        open_run_ids += step.open_run_ids
    return [json.loads(value) for _, value in encoded_records], open_run_ids


@pytest.mark.parametrize("column", ["a", "b"], ids=["score_step", "settle_step"])
def test_failed_replay_reports_its_error_and_does_not_affect_next(column):
    invalid_rows = create_rows()
    invalid_rows[30][column] = "?"
    metrics, open_run_ids = run_replay_steps(encode_replay("bad", invalid_rows) + encode_replay("good", create_rows()))
    [failure] = [record for record in metrics if record["run"] == "bad" and record.get("final")]
    assert "could not convert string to float: '?'" in failure["error"]
    assert [record for record in metrics if record["run"] == "good"] == run_replay_steps(
        encode_replay("good", create_rows())
    )[0]
    assert (metrics[-1]["events"]["replayed"], open_run_ids) == (50, [])


def test_replay_uses_policy_order_of_its_publisher():
    reordered = EXPERIMENT | {"floors": dict(reversed(EXPERIMENT["floors"].items()))}
    metrics, _ = run_replay_steps(encode_replay("run", create_rows(), reordered))
    final_policies = [record["policy"] for record in metrics if record["kind"] == "total" and record["final"]]
    assert final_policies == ["stateful", "stateless", "logged", "bidder"]
