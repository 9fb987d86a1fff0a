"""`run --retrain`, with predictors that need no neural network."""

from pathlib import Path

import numpy as np
import pytest
from helpers import read_decisions, write_rows

from bidreplay import replay
from bidreplay.models.storage import Model

DAY_SECONDS = 86_400
START_SECONDS = 19_700 * DAY_SECONDS
EVENTS_PER_DAY = 600
EXPERIMENT = {
    "auction": {"type": "second-price"},
    "window": {"duration": "1d"},
    "floors": {"learned": {"policy": "quantile", "by": ["slot"]}},
    "bidders": {"paced": {"budget": "1/4"}},
}


def generate_day(day, event_count=EVENTS_PER_DAY):
    """Return the rows of one day of a market whose prices double every day."""
    rng = np.random.default_rng(day)
    return [
        {
            "time": START_SECONDS + day * DAY_SECONDS + index * DAY_SECONDS // event_count,
            "slot": f"s{index % 2}",
            "price": int(rng.integers(10, 50)) * (1 + index % 2) * 2**day,
            "pctr": round(rng.random() / 10, 4),
            "click": int(rng.integers(2)),
        }
        for index in range(event_count)
    ]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("days")
    return [write_rows(directory / f"day-{day}.csv", generate_day(day)) for day in range(4)]


@pytest.fixture(scope="module")
def summary(logs, tmp_path_factory):
    return replay.run(logs, EXPERIMENT, retrain="1d", out=tmp_path_factory.mktemp("retrained") / "run")


def test_each_day_gets_floors_of_model_trained_on_previous_day(logs, summary):
    expected_floors = []
    for day in range(1, 4):
        model = replay.train(logs[day - 1], EXPERIMENT, out=f"model-{day}")
        expected_floors += read_decisions(replay.run(logs[day], EXPERIMENT, model.path))["floor:learned"].to_pylist()
    assert read_decisions(summary)["floor:learned"].to_pylist() == expected_floors
    assert len(set(expected_floors)) == 6


def test_first_day_only_trains_and_each_decision_names_its_stored_model(summary):
    assert summary["events"] == {"read": 2400, "replayed": 1800, "filtered": 600, "rejected": 0}
    model_paths = sorted(Path(summary["run"]["folder"], "models").iterdir())
    model_ids = [Model.open(path).manifest.id for path in model_paths]
    assert read_decisions(summary)["model"].to_pylist() == np.repeat(model_ids, EVENTS_PER_DAY).tolist()
    assert summary["periods"] == [
        {"start": f"2023-12-{10 + index}T00:00:00+00:00", "first_event": 600 * index, "events": 600, "model": model_id}
        for index, model_id in enumerate(model_ids)
    ]


def test_relative_budget_stays_that_of_first_model(summary):
    expected_budget = sum(row["price"] for row in generate_day(0)) / 1000 / 4
    assert summary["bidders"]["paced"]["budget"] == pytest.approx(expected_budget, rel=0.01)
    daily_costs = np.nan_to_num(read_decisions(summary)["cost:paced"].to_numpy()).reshape(3, -1).sum(axis=1)
    assert (daily_costs <= summary["bidders"]["paced"]["budget"] + 1e-9).all()
    assert (daily_costs > 0.8 * expected_budget).all()


def test_decisions_do_not_depend_on_batch_size(logs, summary):
    assert read_decisions(replay.run(logs, EXPERIMENT, retrain="1d", batch_size=170)) == read_decisions(summary)


def test_given_model_replays_first_period(logs, summary):
    model = replay.train(logs[0], EXPERIMENT, out="model")
    continued = replay.run(logs[1:], EXPERIMENT, model.path, retrain="1d")
    assert (continued["trained_on"], continued["periods"][0]["model"]) == (0, model.manifest.id)
    assert (continued["floors"], continued["bidders"]) == (summary["floors"], summary["bidders"])


def test_period_with_few_events_trains_together_with_earlier_ones():
    event_counts = [20, 600, 20, 600]
    log = write_rows("log.csv", [row for day, count in enumerate(event_counts) for row in generate_day(day, count)])
    summary = replay.run(log, EXPERIMENT, retrain="1d", out="run")
    assert (summary["trained_on"], [period["events"] for period in summary["periods"]]) == (620, [20, 600])
    models = [Model.open(path) for path in sorted(Path("run/models").iterdir())]
    assert [model.manifest.totals.event_count for model in models] == [620, 620]


@pytest.mark.parametrize(("period", "message"), [("daily", "must be a duration"), ("1d", "leaves nothing to replay")])
def test_unusable_period_is_refused(logs, period, message):
    with pytest.raises(replay.InputError, match=message):
        replay.run(logs[0], EXPERIMENT, retrain=period, out="run")
    assert not Path("run").exists()
