"""The custom policies of examples/ in local replays."""

from pathlib import Path

import numpy as np
import pytest
from helpers import read_column, read_decisions, write_file, write_rows

from bidreplay import replay

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
EXAMPLE_EXPERIMENT = EXAMPLES_DIRECTORY / "own_policies.toml"
EXAMPLE_SOURCE = (EXAMPLES_DIRECTORY / "own_policies.py").read_text()


@pytest.fixture(scope="module")
def log(publisher_logs):
    return publisher_logs[0]


@pytest.fixture(scope="module")
def summary(log, tmp_path_factory):
    return replay.run(log, EXAMPLE_EXPERIMENT, out=tmp_path_factory.mktemp("examples") / "run")


def test_column_example_scales_the_logged_floor(log, summary):
    assert read_decisions(summary)["floor:computed"].to_numpy() == pytest.approx(read_column(log, "floor") * 0.8)


def test_stateless_example_sets_floor_by_size(log, summary):
    expected_floors = [1.5 if size in {"300x600", "970x250"} else 0.8 for size in read_column(log, "size")]
    assert read_decisions(summary)["floor:by_size"].to_pylist() == expected_floors


def test_stateful_floor_example_increases_by_two_percent_per_step_at_first(summary):
    # The log cannot show a miss for a floor below the logged floor, so the first updates are increases.
    assert read_decisions(summary)["floor:adaptive"].to_pylist()[:401:200] == pytest.approx([0.5, 0.51, 0.5202])


def test_stateful_bidder_example_reaches_its_target_win_rate(summary):
    assert summary["bidders"]["win_rate"]["impression_rate"] == pytest.approx(0.2, abs=0.01)


def test_example_decisions_do_not_depend_on_batch_size(log, summary):
    assert read_decisions(replay.run(log, EXAMPLE_EXPERIMENT, batch_size=777)) == read_decisions(summary)


def test_topic_fingerprint_changes_with_policy_source():
    experiment = {"floors": {"a": {"policy": "edited_policies:AdaptiveFloor"}}}
    write_file("edited_policies.py", EXAMPLE_SOURCE)
    original_topic = replay.topics(experiment)["state"]
    assert replay.topics(experiment)["state"] == original_topic
    write_file("edited_policies.py", EXAMPLE_SOURCE.replace("1.02", "1.03"))
    assert replay.topics(experiment)["state"] != original_topic


def test_model_with_custom_policy_runs_only_with_an_explicit_experiment():
    write_file("trained_policies.py", EXAMPLE_SOURCE)
    experiment = {"floors": {"a": {"policy": "trained_policies:AdaptiveFloor"}}}
    # The example updates its floor every 200 events. The second block's prices are below it, so it then decreases.
    log = write_rows("log.csv", [{"price": price} for price in np.repeat([1, 0.1, 1, 1], 200)])
    model = replay.train(log, experiment, out="model")
    with pytest.raises(replay.InputError, match="never runs"):
        replay.run(log, model=model.path)

    summary = replay.run(log, experiment, model.path)
    expected_floors = 0.5 * np.cumprod([1, 1.02, 0.98, 1.02])
    assert read_decisions(summary)["floor:a"].to_numpy() == pytest.approx(expected_floors.repeat(200))
    assert summary["floors"]["a"]["picp"] == 0.75
    assert summary["floors"]["a"]["captured"] == pytest.approx(expected_floors[[0, 2, 3]].sum() / 4)
