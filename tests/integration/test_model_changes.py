"""A live run that continues with another model, and the checks on the workers that join it."""

from copy import deepcopy

import numpy as np
import pytest
from helpers import read_decisions, write_rows
from live_workers import START_SECONDS, LiveRun, Worker

from bidreplay import replay
from bidreplay.replay.transport import wire

EXPERIMENT = {
    "auction": {"type": "second-price"},
    "window": {"duration": "1d"},
    "floors": {
        "static": {"policy": "quantile", "by": ["slot"]},
        "calibrated": {"policy": "quantile", "by": ["slot"], "calibrate": True},
    },
    "bidders": {"paced": {"budget": "1/4"}},
}
EVENTS_PER_DAY = 600
MIDDAY = EVENTS_PER_DAY // 2


def generate_day(day, prices):
    rng = np.random.default_rng(day)
    return [
        {
            "id": f"{day}-{index}",
            "time": START_SECONDS + day * 86_400 + index * 86_400 // EVENTS_PER_DAY,
            "slot": f"s{index % 2}",
            "price": int(rng.choice(prices)),
            "pctr": round(rng.random() / 10, 4),
            "click": int(rng.integers(2)),
        }
        for index in range(EVENTS_PER_DAY)
    ]


TRAINING_DAYS = generate_day(0, range(10, 50)), generate_day(1, [60, 90, 120])
"""The second day spends three times as much, and its few prices give the calibrator fewer candidates."""
LIVE_DAY = generate_day(2, range(10, 100))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return [
        replay.train(write_rows(directory / f"{day}.csv", rows), EXPERIMENT, out=directory / f"model-{day}")
        for day, rows in enumerate(TRAINING_DAYS)
    ]


def run_with_midday_swap(models, *, drains_backlog):
    run = LiveRun()
    first_worker = Worker(run, EXPERIMENT, models[0].path)
    first_worker.score_rows(LIVE_DAY[:MIDDAY], 110)
    if drains_backlog:
        first_worker.settle_backlog()
    second_worker = Worker(run, EXPERIMENT, models[1].path)
    second_worker.score_rows(LIVE_DAY[MIDDAY:], 110)
    second_worker.settle_backlog()
    return run


@pytest.fixture(scope="module")
def swapped_run(models):
    return run_with_midday_swap(models, drains_backlog=True)


def test_midday_swap_spends_one_budget_that_first_model_derived(swapped_run):
    expected_budget = sum(row["price"] for row in TRAINING_DAYS[0]) / 1000 / 4
    spend = sum(
        row["price"] / 1000
        for row, decision in zip(LIVE_DAY, swapped_run.decisions, strict=True)
        if (decision["bids"]["paced"] or 0) >= row["price"]
    )
    totals = swapped_run.totals["bidders"]["paced"]
    assert (totals["budget"], totals["spend"]) == (pytest.approx(expected_budget, rel=0.01), pytest.approx(spend))
    assert 0.9 * totals["budget"] < spend <= totals["budget"]
    assert swapped_run.counts == {"read": 600, "replayed": 600, "filtered": 0, "rejected": 0}


def test_each_decision_comes_from_model_that_it_names(models, swapped_run):
    log = write_rows("log.csv", LIVE_DAY)
    expected = []
    for model, rows in zip(models, (slice(MIDDAY), slice(MIDDAY, None)), strict=True):
        floors = read_decisions(replay.run(log, EXPERIMENT, model.path))["floor:static"].to_pylist()
        expected += [(model.manifest.id, floor) for floor in floors[rows]]
    assert [(decision["model"], decision["floors"]["static"]) for decision in swapped_run.decisions] == expected


def test_new_worker_settles_backlog_of_old_model_as_old_worker_would(models, swapped_run):
    run = run_with_midday_swap(models, drains_backlog=False)
    batches = [wire.decode_message(record.headers, record.value)[1] for record in run.scored_records]
    assert batches[0].rows.schema != batches[-2].rows.schema
    assert (run.decisions, run.totals) == (swapped_run.decisions, swapped_run.totals)


def test_decisions_of_rolling_restart_do_not_depend_on_model_of_settle_worker(models):
    runs = LiveRun(), LiveRun()
    for settling_index, run in enumerate(runs):
        workers = [Worker(run, EXPERIMENT, model.path) for model in models]
        for index, start in enumerate(range(0, EVENTS_PER_DAY, 150)):
            workers[index % 2].score_rows(LIVE_DAY[start : start + 150])
        workers[settling_index].settle_backlog()
    assert len(runs[0].decisions) == EVENTS_PER_DAY
    assert runs[0].decisions == runs[1].decisions


def test_workers_with_policies_in_another_order_share_run_and_its_default_baseline():
    bidders = {name: {"policy": "column", "column": f"{scale} * pctr"} for name, scale in [("low", 400), ("high", 900)]}
    floors = {name: {"policy": "fixed", "floor": floor} for name, floor in [("b", 30), ("a", 50)]}
    experiment = {"auction": {"type": "second-price"}, "floors": floors, "bidders": bidders}
    reordered = experiment | {"floors": dict(reversed(floors.items())), "bidders": dict(reversed(bidders.items()))}
    run = LiveRun(name=None)
    workers = Worker(run, experiment), Worker(run, reordered)
    assert workers[0].topics == workers[1].topics
    workers[0].score_rows(LIVE_DAY[:MIDDAY])
    workers[1].score_rows(LIVE_DAY[MIDDAY:])
    workers[1].settle_backlog()

    summary = replay.run(write_rows("log.csv", LIVE_DAY), experiment)
    assert run.totals["floors"] == summary["floors"]
    details = [message.record for message in run.metrics if message.record["kind"] == "detail"]
    baselines = {record["policy"]: record["terms"]["baseline"] for record in details if record["side"] == "bidders"}
    assert baselines == {"low": None, "high": ["bidders", "low"]}


@pytest.mark.parametrize(
    ("section", "table", "message"),
    [
        ("bidders", {"paced": {"budget": "1/2"}}, "bidders.paced.budget"),
        ("window", {"duration": "1h"}, "window.duration"),
        ("floors", {"static": EXPERIMENT["floors"]["static"]}, "floors.calibrated"),
    ],
)
def test_worker_with_other_settings_is_refused_and_stores_nothing(models, swapped_run, section, table, message):
    run = LiveRun(snapshots=deepcopy(swapped_run.snapshots))
    with pytest.raises(replay.InputError, match=f"--run shadow cannot continue.*{message}"):
        Worker(run, EXPERIMENT | {section: table}, models[1].path)
    assert run.snapshots == swapped_run.snapshots


def test_unnamed_run_continues_by_its_id_once_its_own_model_has_registered(models):
    fingerprint = Worker(LiveRun(name=None), EXPERIMENT, models[0].path).topics.fingerprint
    run = LiveRun(name=f"live-{fingerprint}-0a1b2c")
    with pytest.raises(replay.InputError, match="Start a worker once with the run's own"):
        Worker(run, EXPERIMENT, models[1].path)
    first_worker = Worker(run, EXPERIMENT, models[0].path)
    second_worker = Worker(run, EXPERIMENT, models[1].path)
    assert second_worker.topics.with_run_name(run.name) == first_worker.topics


def test_run_estimates_hidden_prices_with_every_model_or_with_none(models):
    log = write_rows("log.csv", TRAINING_DAYS[0])
    model_without_prices = replay.train(log, EXPERIMENT | {"bidders": {}}, out="model")
    rows_without_outcomes = [row | {"price": None, "click": None} for row in LIVE_DAY[:20]]
    for first_model, expected_prices in [(model_without_prices, "highest"), (models[0], "estimated")]:
        run = LiveRun()
        Worker(run, EXPERIMENT, first_model.path).score_rows(rows_without_outcomes[:10])
        worker = Worker(run, EXPERIMENT, models[1].path)
        worker.score_rows(rows_without_outcomes[10:])
        worker.settle_backlog()
        assert (run.counts["replayed"], run.totals["bidders"]["paced"]["prices"]) == (20, expected_prices)
    with pytest.raises(replay.InputError, match="the new model has no price model"):
        Worker(run, EXPERIMENT, model_without_prices.path)


def test_unseen_values_are_counted_by_feature_name_across_models():
    run = LiveRun()
    training_log = write_rows("log.csv", [row | {"country": "fr", "site": "a"} for row in TRAINING_DAYS[0]])
    for features, row_count in [(["slot", "site"], 10), (["country", "slot"], 30)]:
        experiment = {
            "log": {"features": {"placement": features}},
            "floors": {"static": EXPERIMENT["floors"]["static"]},
        }
        worker = Worker(run, experiment, replay.train(training_log, experiment, out=features[0]).path)
        worker.score_rows([{"slot": "s0", "country": "de", "site": "b", "price": 5}] * row_count)
    worker.settle_backlog()
    metadata = [message.record for message in run.metrics if message.record["kind"] == "about"][-1]
    assert metadata["trust"]["unseen"] == {"slot": 0, "site": 0.25, "country": 0.75}
