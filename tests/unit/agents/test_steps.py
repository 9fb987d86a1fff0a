"""The steps without a broker: after a restore at any cut point, they produce the results of a local run."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
from helpers import read_decisions, write_file, write_rows

from bidreplay import replay
from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.base import ConsumerRecord
from bidreplay.agents.steps.live_scorer import LiveScorer
from bidreplay.agents.steps.live_settle import LiveSettleStep
from bidreplay.agents.steps.replay import AggregateStep, ScoreStep, SettleStep
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import EndOfStream, SourceHeartbeat
from bidreplay.engine.core.progress import ignore_progress
from bidreplay.replay.experiment_loader import load_experiment_and_model
from bidreplay.replay.ingest.stream import LiveReader, SourceRecords
from bidreplay.replay.job import ReplayJob
from bidreplay.replay.transport import wire
from bidreplay.report.live.run_registry import RunRegistry
from bidreplay.report.web.render import render_report

SIDES = ("floors", "bidders", "baselines")
START_SECONDS = 1_700_000_040
EVENT_COUNT = 900
FETCH_TIME_MS = (START_SECONDS + EVENT_COUNT) * 1000
BATCH_SIZE = 170
"""Not a multiple of any window length or update interval, so batch boundaries fall inside both."""

POLICY_MODULE = """\
from bidreplay.engine import own


class AdaptiveFloor(own.Floor):
    step = 70

    def start(self):
        return {"floor": 10.0}

    def floors(self, events, state):
        return state["floor"]

    def learn(self, state, feedback):
        return {"floor": state["floor"] + float((feedback["covered"] == 1).sum()) / 8 - 4}


class AdaptiveBidder(own.Bidder):
    step = 70

    def start(self):
        return 400.0

    def bids(self, events, state):
        return state * events.pctr

    def learn(self, state, feedback):
        return state * (1.25 - float(feedback["won"].mean()))
"""

EXPERIMENT = """\
[auction]
type = "second-price"
[window]
{window}
[report]
by = ["slot"]
[floors.logged]
policy = "logged"
[floors.fixed]
policy = "fixed"
floor = 30
[floors.calibrated]
policy = "quantile"
by = ["slot"]
calibrate = true
[floors.custom]
policy = "step_test_policies:AdaptiveFloor"
[bidders.paced]
budget = "1/4"
[bidders.custom]
policy = "step_test_policies:AdaptiveBidder"
budget = 1.5
floor = "custom"
"""


@dataclass
class Scenario:
    """An experiment, its expected results from a local run, and the scored topic of its replay and its live run."""

    plan_cache: PlanCache
    local_summary: dict
    scored_records: dict[str, list[ConsumerRecord]]


def generate_rows(seed, row_count, hides_prices):
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(row_count):
        slot = int(rng.integers(4))
        price = int(rng.integers(1, 50 + 20 * slot))
        row = {"id": f"e{index}", "time": START_SECONDS + index, "slot": f"s{slot}", "floor": 5, "price": price}
        if hides_prices:
            row |= {"floor": 15, "sold": int(price >= 15), "price": price if price >= 15 else None}
        rows.append(row | {"pctr": round(rng.random() / 10, 4), "click": int(rng.integers(2))})
    return rows


def assign_offsets(encoded_records):
    """Return (headers, value) pairs as the records of a topic, with timestamps one second apart."""
    return [
        ConsumerRecord(offset, START_SECONDS + offset, headers, value)
        for offset, (headers, value) in enumerate(encoded_records)
    ]


def to_input_records(outputs):
    return assign_offsets((record.headers, record.value) for output in outputs for record in output.records)


def score_replay(plan_cache, job, directory):
    """Score batches that arrive out of order and with duplicates, as they do from several score workers."""
    with job.prepare_replay(directory, ignore_progress) as prepared:
        run = wire.RunDescriptor("run", prepared.schema, prepared.in_sample, prepared.provenance)
        messages = [*prepared.iter_batches(BATCH_SIZE), EndOfStream(prepared.counts)]
    assert len(messages) == 7
    arrival_order = [1, 0, 2, 1, 4, 6, 3, 5, 0]
    records = assign_offsets(record for index in arrival_order for record in wire.encode_message(run, messages[index]))
    return to_input_records([ScoreStep(plan_cache, Snapshot(0)).apply_records(records)])


def score_live_traffic(plan_cache, rows):
    """Score JSON records with one invalid record, heartbeats, and a fetch that repeats earlier offsets."""
    reader = LiveReader("auctions", plan_cache.experiment, plan_cache.model_info)
    scorer = LiveScorer(plan_cache, reader, "run", "auctions")
    values = [json.dumps(row).encode() for row in rows]
    values.insert(200, b"not JSON")

    def score_offsets(start, stop):
        offsets = np.arange(start, stop)
        timestamps_ms = (START_SECONDS + offsets) * 1000
        records = SourceRecords(np.zeros_like(offsets), offsets, timestamps_ms, values[start:stop], FETCH_TIME_MS)
        return scorer.score_records(records).batch

    messages = [
        score_offsets(0, 170),
        score_offsets(170, 345),
        SourceHeartbeat("auctions", "worker", 1, {0: FETCH_TIME_MS}, 1, FETCH_TIME_MS, {0: 345}),
        score_offsets(345, 520),
        score_offsets(400, 690),
        SourceHeartbeat("auctions", "worker", 2, {0: FETCH_TIME_MS}, 1, FETCH_TIME_MS, {0: 690}),
        score_offsets(690, len(values)),
        SourceHeartbeat("auctions", "worker", 3, {0: FETCH_TIME_MS}, 1, FETCH_TIME_MS, {0: len(values)}),
    ]
    run = wire.RunDescriptor("run", reader.schema, False, reader.provenance, "auctions")
    return assign_offsets(record for message in messages for record in wire.encode_message(run, message))


@pytest.fixture(
    scope="module",
    params=[("events = 400", False), ('duration = "6m"', True)],
    ids=["count_windows", "time_windows_and_hidden_prices"],
)
def scenario(request, tmp_path_factory):
    window, hides_prices = request.param
    directory = tmp_path_factory.mktemp("steps")
    write_file(directory / "step_test_policies.py", POLICY_MODULE)
    experiment_path = write_file(directory / "experiment.toml", EXPERIMENT.format(window=window))
    training_log = write_rows(directory / "training.csv", generate_rows(0, 2000, hides_prices))
    model_path = replay.train(training_log, experiment_path, out=directory / "model").path
    rows = generate_rows(1, EVENT_COUNT, hides_prices)
    log = write_rows(directory / "log.csv", rows)
    plan_cache = PlanCache(*load_experiment_and_model(experiment_path, model_path))
    scored_records = {
        "replay": score_replay(plan_cache, ReplayJob.open(log, experiment_path, model_path), directory),
        "live": score_live_traffic(plan_cache, rows),
    }
    return Scenario(plan_cache, replay.run(log, experiment_path, model_path, out=directory / "run"), scored_records)


def run_step(step, records):
    """Apply `records` one at a time, and return the outputs, including any that the step had buffered."""
    return [*(step.apply_records([record]) for record in records), step.flush_output()]


def run_step_with_restore(step_type, plan_cache, records, cut_index):
    """Checkpoint after `cut_index` records, and continue with a new step that is restored from the snapshot."""
    step = step_type(plan_cache, Snapshot(0))
    outputs = run_step(step, records[:cut_index])
    snapshot = step.create_snapshot()
    return outputs + run_step(step_type(plan_cache, snapshot), records[snapshot.offset :])


def run_settle_step(scenario, mode):
    step_type = LiveSettleStep if mode == "live" else SettleStep
    return run_step(step_type(scenario.plan_cache, Snapshot(0)), scenario.scored_records[mode])


def decode_settled_output(outputs):
    """Return the settled rows, the other messages and the decision records, regardless of batch boundaries."""
    messages = [wire.decode_message(record.headers, record.value)[1] for record in to_input_records(outputs)]
    rows = pa.Table.from_batches(message.rows for message in messages if isinstance(message, EventBatch))
    other_messages = [message for message in messages if not isinstance(message, EventBatch)]
    return rows, other_messages, [value for output in outputs for value in output.decisions]


def decode_metrics(outputs):
    return [json.loads(record.value) for output in outputs for record in output.records]


def assert_totals_match_local_run(outputs, local_summary):
    totals = {side: {} for side in SIDES}
    for record in decode_metrics(outputs):
        if record["kind"] == "total":
            totals[record["side"]][record["policy"]] = record["figures"]
    assert totals == {side: local_summary[side] for side in SIDES}


def test_scenario_changes_state_of_every_stateful_policy(scenario):
    decisions = read_decisions(scenario.local_summary)
    assert len(decisions["floor:custom"].unique()) > 5
    assert len(decisions["floor:calibrated"].unique()) > 4  # Without calibration, each of four slots has one floor.
    assert all(scenario.local_summary["bidders"][name]["spend"] > 0 for name in ("paced", "custom"))
    assert decisions["bid:custom"].null_count > 0  # The budget runs out.


@pytest.mark.parametrize(("mode", "step_type"), [("replay", SettleStep), ("live", LiveSettleStep)])
def test_settle_step_output_is_unchanged_by_restore_at_any_cut_point(scenario, mode, step_type):
    records = scenario.scored_records[mode]
    expected = decode_settled_output(run_settle_step(scenario, mode))
    assert len(expected[0]) == EVENT_COUNT
    for cut_index in range(1, len(records) + 1):
        outputs = run_step_with_restore(step_type, scenario.plan_cache, records, cut_index)
        assert decode_settled_output(outputs) == expected, f"restored after {cut_index} records"


@pytest.mark.parametrize("mode", ["replay", "live"])
def test_aggregate_step_output_is_unchanged_by_restore_at_any_cut_point(scenario, mode):
    records = to_input_records(run_settle_step(scenario, mode))
    expected_outputs = run_step(AggregateStep(scenario.plan_cache, Snapshot(0)), records)
    assert_totals_match_local_run(expected_outputs, scenario.local_summary)
    for cut_index in range(1, len(records) + 1):
        outputs = run_step_with_restore(AggregateStep, scenario.plan_cache, records, cut_index)
        assert decode_metrics(outputs) == decode_metrics(expected_outputs), f"restored after {cut_index} records"


@pytest.mark.parametrize(("mode", "step_type"), [("replay", SettleStep), ("live", LiveSettleStep)])
def test_totals_match_local_run_when_settle_step_repeats_output_after_crash(scenario, mode, step_type):
    records = scenario.scored_records[mode]
    step = step_type(scenario.plan_cache, Snapshot(0))
    outputs = run_step(step, records[:2])
    snapshot = step.create_snapshot()
    outputs += run_step(step, records[2:5])  # The crash loses the state of these records.
    outputs += run_step(step_type(scenario.plan_cache, snapshot), records[snapshot.offset :])
    assert len(decode_settled_output(outputs)[0]) > EVENT_COUNT
    metrics_outputs = run_step(AggregateStep(scenario.plan_cache, Snapshot(0)), to_input_records(outputs))
    assert_totals_match_local_run(metrics_outputs, scenario.local_summary)


def test_live_decisions_match_local_run(scenario):
    decisions = [json.loads(value) for output in run_settle_step(scenario, "live") for value in output.decisions]
    for decision, row in zip(decisions, read_decisions(scenario.local_summary).to_pylist(), strict=True):
        assert (decision["position"], decision["id"]) == (row["position"], row["id"])
        assert decision["floors"] == {name: row[f"floor:{name}"] for name in scenario.local_summary["floors"]}
        assert decision["bids"] == {name: row[f"bid:{name}"] for name in scenario.local_summary["bidders"]}


def test_snapshot_offset_is_that_of_oldest_buffered_record(scenario):
    step = SettleStep(scenario.plan_cache, Snapshot(0))
    step.apply_records(scenario.scored_records["replay"][:6])  # Offsets 4 and 5 wait for the batch at offset 6.
    assert (step.next_offset, step.create_snapshot().offset) == (6, 4)


def test_step_skips_record_in_another_format(scenario, caplog):
    step = SettleStep(scenario.plan_cache, Snapshot(0))
    output = step.apply_records([ConsumerRecord(0, START_SECONDS, [], b"other")])
    assert (output.records, step.next_offset) == ([], 1)
    assert "skipped offset 0" in caplog.text


def test_step_evicts_run_after_twelve_idle_hours(scenario):
    first_record = scenario.scored_records["replay"][0]
    run, message = wire.decode_message(first_record.headers, first_record.value)
    [(headers, value)] = wire.encode_message(wire.RunDescriptor("other", run.schema, False), message)
    step = SettleStep(scenario.plan_cache, Snapshot(0))
    step.apply_records([first_record, ConsumerRecord(1, START_SECONDS + 12 * 3600, headers, value)])
    assert step.open_run_ids == ["run", "other"]
    step.apply_records([ConsumerRecord(2, START_SECONDS + 12 * 3600 + 1, headers, value)])
    assert step.open_run_ids == ["other"]


def get_last_progress(scenario, settled_records, skipped_records=slice(0, 0)):
    step = AggregateStep(scenario.plan_cache, Snapshot(0))
    return decode_metrics(run_step_with_gap(step, scenario.plan_cache, settled_records, skipped_records))[-1]


def run_step_with_gap(step, plan_cache, records, skipped_records):
    """Skip a slice of `records` as expired, and restore the step from a snapshot before it continues."""
    outputs = run_step(step, records[: skipped_records.start])
    step.skip_records(skipped_records.stop)
    return outputs + run_step(type(step)(plan_cache, step.create_snapshot()), records[skipped_records.stop :])


@pytest.mark.parametrize(
    ("skipped_records", "expired_count"),
    [(slice(1, 2), 175), (slice(1, 3), 175), (slice(2, 3), 0), (slice(3, 4), 55), (slice(4, 5), 170)],
)
def test_settle_step_counts_the_source_records_of_expired_scored_batches(scenario, skipped_records, expired_count):
    step = LiveSettleStep(scenario.plan_cache, Snapshot(0))
    outputs = run_step_with_gap(step, scenario.plan_cache, scenario.scored_records["live"], skipped_records)
    progress = get_last_progress(scenario, to_input_records(outputs))
    assert (progress["expired"], progress["events"]["read"]) == (expired_count, EVENT_COUNT + 1 - expired_count)


def test_aggregate_step_counts_the_events_of_expired_settled_batches(scenario):
    records = to_input_records(run_settle_step(scenario, "live"))
    event_count = len(wire.decode_message(records[2].headers, records[2].value)[1].rows)
    progress = get_last_progress(scenario, records, slice(2, 3))
    assert (progress["expired"], progress["events"]["replayed"]) == (event_count, EVENT_COUNT - event_count)


def test_report_shows_the_count_of_expired_records(scenario):
    records = to_input_records(run_settle_step(scenario, "live"))
    outputs = run_step_with_gap(
        AggregateStep(scenario.plan_cache, Snapshot(0)), scenario.plan_cache, records, slice(2, 3)
    )
    registry = RunRegistry()
    for output in outputs:
        for message in output.metrics:
            registry.add_message(message)
    event_count = len(wire.decode_message(records[2].headers, records[2].value)[1].rows)
    assert f"{event_count} records expired before they were read" in render_report(registry.runs["run"].metrics)


def test_first_totals_of_all_live_events_include_the_windows_that_they_close(scenario):
    records = to_input_records(run_settle_step(scenario, "live"))
    metrics = decode_metrics(run_step(AggregateStep(scenario.plan_cache, Snapshot(0)), records))
    final_totals = (record for record in metrics if record["kind"] == "total" and record["position"] == EVENT_COUNT)
    paced_totals = next(record["figures"] for record in final_totals if record["policy"] == "paced")
    assert paced_totals["full_windows"] == scenario.local_summary["bidders"]["paced"]["full_windows"] > 0
