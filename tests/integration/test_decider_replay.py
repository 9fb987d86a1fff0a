"""`Decider` and `predict` against the `decisions/` of a replay, for every kind of built-in policy."""

import re
import shlex
from itertools import batched
from pathlib import Path

import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
import pytest
from contract_logs import write_buyer_log, write_floors_file
from helpers import read_decisions
from typer.testing import CliRunner

from bidreplay import cli, replay

pytestmark = pytest.mark.training

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
EVENT_COUNT = 500
OUTCOME_COLUMNS = ["price", "won", "click"]
BUDGET = {"budget": "1/4"}
CAMPAIGN = {"policy": "paced", "budget": "1/8", "portfolio": "ours"}
FLIGHT = {"start": "2025-03-04", "end": "2025-03-04", "budget": 1.0}
FLOORS = {
    "picp": {"policy": "hazard", "risk": 0.3},
    "fill": {"policy": "hazard", "risk": 0.4, "target": "fill"},
    "stateful": {"policy": "contract_policies:StatefulFloor"},
}
BIDDERS = {
    "paced": {"policy": "paced", **BUDGET},
    "floored": {"policy": "paced", "where": "site <> 'news'", "floor": "picp", **BUDGET},
    "stopping": {"policy": "logged", **BUDGET},
    "capping": {"policy": "linear", "when_short": "cap", **BUDGET},
    "stateful": {"policy": "contract_policies:StatefulBidder", **BUDGET},
    "goal": {"policy": "linear", "max_cpc": 0.02},
    "first": CAMPAIGN | {"max_cpc": 0.03, "flight": FLIGHT},
    "second": CAMPAIGN | {"frequency_cap": {"key": "site", "impressions": 5, "period": "20m"}},
    "third": CAMPAIGN | {"policy": "contract_policies:StatefulBidder"},
}
CONFIGURATIONS = {
    "first-price-count-windows": {"auction": {"type": "first-price", "shading": 0.1}, "window": {"events": 200}},
    "second-price-time-windows": {"auction": {"type": "second-price"}, "window": {"duration": "30m"}},
}


def create_experiment(directory, configuration_name):
    floors = FLOORS | {"file": {"policy": "prebid", "file": str(directory / "floors.json")}}
    log = {"features": {"placement": ["site", "size"]}}
    return CONFIGURATIONS[configuration_name] | {"log": log, "floors": floors, "bidders": BIDDERS}


def to_columns(decisions):
    """Return decisions in the columns of `decisions/`."""
    rows = [
        {"position": decision.position, "pctr": decision.pctr}
        | {f"floor:{name}": floor for name, floor in decision.floors.items()}
        | {f"bid:{name}": bid for name, bid in decision.bids.items()}
        for decision in decisions
    ]
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("decider")
    write_buyer_log(directory / "training.parquet", 3000, "2025-03-03", seed=1)
    write_buyer_log(directory / "replay.parquet", EVENT_COUNT, "2025-03-04", seed=2)
    write_floors_file(directory / "floors.json")
    experiment = create_experiment(directory, "first-price-count-windows")
    # A model does not run the custom policies of its own experiment, and the manual's examples use that experiment.
    experiment |= {
        "floors": {"picp": FLOORS["picp"]},
        "bidders": {name: BIDDERS[name] for name in ("paced", "floored")},
    }
    replay.train(directory / "training.parquet", experiment, out=directory / "model")
    return directory


@pytest.fixture(scope="module", params=CONFIGURATIONS)
def case(request, directory):
    """An experiment, and the decisions of its replay."""
    experiment = create_experiment(directory, request.param)
    summary = replay.run(directory / "replay.parquet", experiment, directory / "model", out=directory / request.param)
    assert summary["bidders"]["paced"]["prices"] == "estimated"
    return experiment, read_decisions(summary).to_pydict()


def test_decider_reproduces_a_replay_in_batches_and_single_calls_across_a_restore(case, directory):
    experiment, expected_columns = case
    rows = pq.read_table(directory / "replay.parquet").to_pylist()
    decider = replay.Decider(experiment, directory / "model")
    decisions = [decision for [decision] in decider.decide_batch(rows[:325], outcomes=rows[:325])]
    # The single calls cover the first hidden price, a calibration step, a custom policy's step and a window boundary.
    for row in rows[325:405]:
        decisions += decider.decide({name: row[name] for name in row if name not in OUTCOME_COLUMNS})
        if len(decisions) == 345:
            decider.save_state("state.json")
            decider = replay.Decider(experiment, directory / "model", state="state.json")
        assert decider.record_outcome(decisions[-1].key, row)
    decisions += [decision for [decision] in decider.decide_batch(rows[405:], outcomes=rows[405:])]

    columns = to_columns(decisions)
    assert columns.keys() == {name for name in expected_columns if not name.startswith(("cost:", "time"))}
    for name, values in columns.items():
        assert values == expected_columns[name], name
    for name in BIDDERS:
        assert any(expected_columns[f"cost:{name}"]), name


def test_decide_batch_equals_single_calls_without_outcomes(case, directory):
    rows = pq.read_table(directory / "replay.parquet").to_pylist()[180:205]
    rows[2], rows[22] = rows[22], rows[2]
    single_decider, batch_decider = (replay.Decider(case[0], directory / "model") for _ in range(2))
    expected_columns = to_columns(decision for row in rows for decision in single_decider.decide(row))
    assert to_columns(decision for [decision] in batch_decider.decide_batch(rows)) == expected_columns


def test_predict_gives_equal_requests_the_decision_of_the_start_of_a_replay(case, directory):
    experiment, expected_columns = case
    requests = pq.read_table(directory / "replay.parquet").drop_columns(OUTCOME_COLUMNS)
    decisions = replay.predict(requests.take([*range(EVENT_COUNT)] * 3), experiment, directory / "model").to_pydict()
    assert decisions.keys() == {name for name in expected_columns if not name.startswith("cost:")}
    for name in decisions.keys() - {"position", "floor:file"}:
        assert decisions[name] == decisions[name][:EVENT_COUNT] * 3, name
    assert decisions["floor:file"][:EVENT_COUNT] == expected_columns["floor:file"]
    assert decisions["floor:picp"][:100] == expected_columns["floor:picp"][:100]
    if "events" in experiment["window"]:
        # The first pacing step is a fiftieth of the window.
        assert decisions["bid:paced"][:4] == expected_columns["bid:paced"][:4]


def test_calibrated_floor_falls_when_it_is_enforced_and_nothing_sells(directory):
    decider = replay.Decider(model=directory / "model")
    requests = [{"site": "news", "size": "large"}] * 101
    decisions = decider.decide_batch(requests, [{"sold": False}] * len(requests))
    assert decisions[-1][0].floors["picp"] < decisions[0][0].floors["picp"]


def test_paced_bidder_spends_its_budget_when_outcomes_arrive_late(directory):
    experiment = {"auction": {"type": "second-price"}, "window": {"events": EVENT_COUNT}}
    experiment |= {"bidders": {"a": {"policy": "paced", "budget": 0.2}}}
    decider = replay.Decider(experiment, directory / "model")
    rows = pq.read_table(directory / "training.parquet").to_pylist()[:EVENT_COUNT]
    spend = 0
    for batch in batched(rows, 20, strict=True):
        for row, [decision] in reversed(list(zip(batch, decider.decide_batch(batch), strict=True))):
            price = row["price"] or 9
            decider.record_outcome(decision.key, {"price": price})
            spend += price / 1000 * ((decision.bids["a"] or 0) >= price)
    assert 0.18 < spend <= 0.2


def test_examples_in_the_manual_run(directory, capsys):
    Path("model").symlink_to(directory / "model")
    requests = pq.read_table(directory / "replay.parquet").drop_columns(OUTCOME_COLUMNS)
    arrow_csv.write_csv(requests, "requests.csv")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (DOCS_DIRECTORY / "predict.md").read_text(), re.DOTALL):
        if language == "python":
            exec(code, {})
        else:
            result = CliRunner().invoke(cli.app, shlex.split(code)[1:], catch_exceptions=False)
            assert f"Wrote decisions for {EVENT_COUNT} requests" in result.output
    assert len(arrow_csv.read_csv("decisions.csv")) == EVENT_COUNT
    assert "'paced': " in capsys.readouterr().out


def test_state_keeps_its_budget_when_it_is_restored_with_another_model():
    experiment = {"window": {"events": 10}, "bidders": {"a": {"policy": "column", "column": "offer", "budget": "1/1"}}}
    for price in (1, 5):
        replay.train(pa.table({"price": [price] * 600, "offer": [1] * 600}), experiment, out=f"model-{price}")
    decider = replay.Decider(experiment, "model-1")
    decider.decide_batch([{"offer": 4}], [{"won": True}])
    decider.save_state("state.json")
    decider = replay.Decider(experiment, "model-5", state="state.json")
    # Ten events at the first model's mean price give a budget of 10, in this window and in the next.
    decisions = decider.decide_batch([{"offer": 99}] * 10, [{"won": False}] * 10)
    assert [decision.bids["a"] for [decision] in decisions] == [6] * 9 + [10]
