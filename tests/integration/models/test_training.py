"""Tests that train networks on a synthetic publisher's log, and then load and serve them."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
import pytest
from helpers import get_comparable_summary, read_decisions, write_file

from bidreplay import replay
from bidreplay.models.inference.predictor_set import PredictorSet
from bidreplay.replay import InputError

pytestmark = pytest.mark.training

EXPERIMENT = {
    "window": {"events": 2000},
    "train": {"max_events": 12_000},
    "floors": {"paper": {"policy": "qd-cox", "risk": 0.2}},
    "bidders": {"rap": {"policy": "rap", "budget": "1/8"}},
}


@pytest.fixture(scope="module")
def model(publisher_logs, tmp_path_factory):
    return replay.train(publisher_logs[0], EXPERIMENT, out=tmp_path_factory.mktemp("trained") / "model")


@pytest.fixture(scope="module")
def next_day_summary(publisher_logs, model, tmp_path_factory):
    return replay.run(publisher_logs[1], model=model.path, out=tmp_path_factory.mktemp("next-day") / "run")


@pytest.fixture(scope="module")
def next_day_events(publisher_logs):
    return arrow_csv.read_csv(publisher_logs[1])


def replay_floors(events, model, file_name):
    pq.write_table(events, file_name)
    return read_decisions(replay.run(file_name, model=model.path))["floor:paper"]


def test_qd_cox_meets_its_coverage_target_and_beats_a_constant_floor(next_day_summary, next_day_events):
    prices = next_day_events["price"].drop_null().to_numpy()
    constant_floor = np.quantile(prices, 0.2)
    metrics = next_day_summary["floors"]["paper"]
    assert metrics["picp"] == pytest.approx(0.8, abs=0.05)
    assert metrics["captured"] > 1.15 * constant_floor * (prices >= constant_floor).mean()


def test_click_model_is_calibrated_and_correlated_with_true_click_rate(
    publisher_logs, publisher_model, next_day_events
):
    summary = replay.run(publisher_logs[1], {"bidders": {"a": {"policy": "linear"}}}, publisher_model)
    pctr = read_decisions(summary)["pctr"].to_numpy()
    true_ctr = next_day_events["true_ctr"].to_numpy()
    assert pctr.mean() == pytest.approx(true_ctr.mean(), rel=0.15)
    assert np.corrcoef(pctr, true_ctr)[0, 1] > 0.5


def test_automatic_features_exclude_ground_truth_and_outcome_columns(model):
    assert set(model.encoder.features) == {
        *("user", "region", "os", "browser", "bandwidth", "device", "ad_unit", "size", "position"),
        *("page", "channel", "section", "trending", "referrer", "hour"),
    }


def test_floors_do_not_change_when_outcomes_change(next_day_events, model):
    events = next_day_events[:3000]
    outcomes = {"price": [9.0] * 3000, "sold": [1] * 3000, "true_top_bid": [9.0] * 3000}
    changed_events = pa.table(dict(zip(events.column_names, events.columns, strict=True)) | outcomes)
    assert replay_floors(events, model, "original.parquet") == replay_floors(changed_events, model, "changed.parquet")


def test_floor_is_plausible_when_every_feature_value_is_unseen(model):
    features = {name: ["never seen"] * 3000 for name in model.encoder.features}
    [floor] = replay_floors(pa.table({"price": [9.0] * 3000, **features}), model, "unseen.parquet").unique().to_pylist()
    assert 0.1 < floor < 10


def test_served_qd_cox_matches_numpy_reference_on_stored_weights(model):
    spec = model.manifest.predictors[0].spec
    encoder = model.encoder
    weights = model.load_weights(spec)
    columns = {}
    for name in encoder.features:
        vocabulary = encoder.vocabularies.get(name, encoder.vocabularies["page"])
        columns[name] = [vocabulary[index] for index in (0, 1, -1)]
    features = pa.record_batch(columns)
    embeddings = dict(zip(encoder.features, weights["embedding.embeddings"][encoder.encode(features).T], strict=True))

    def apply_layer(name, inputs):
        return inputs @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]

    group_outputs = [
        apply_layer(group, np.hstack([embeddings[name] for name in names])) for group, names in encoder.groups.items()
    ]
    hidden = np.hstack(group_outputs)
    for name in ("hidden0", "hidden1", "hidden2", "output"):
        hidden = apply_layer(name, np.maximum(hidden, 0))
    expected_floors = np.log1p(np.exp(hidden[:, 0])) * weights["scale"]
    assert PredictorSet.from_model(model, [spec])(features)[spec.key] == pytest.approx(expected_floors, rel=1e-4)


def test_qd_cox_loss_matches_hand_calculation():
    from bidreplay.models.predictors.qd_cox import compute_loss

    # Every floor is 1, which covers one of the two sold events. The unsold events had floors of 2 and 9.
    targets = np.array([[3, 1, 0], [0.2, 1, 0], [2, 0, 1], [9, 0, 1]], np.float32)
    outputs = np.array([[math.log(math.e - 1), log_hazard] for log_hazard in (0.5, 7, 1.5, 4)], np.float32)
    width_loss = -1
    coverage_loss = 10 * 2 / (0.3 * 0.7) * (0.7 - 0.5) ** 2
    cox_loss = math.log(math.exp(0.5) + math.exp(1.5)) - 1.5  # The last event is alone in its risk set, and adds 0.
    loss = compute_loss(targets, outputs, risk=0.3, coverage_weight=10, cox_weight=0.1)
    assert float(loss) == pytest.approx(width_loss + coverage_loss + 0.1 * cox_loss, abs=0.002)


@pytest.fixture(scope="module")
def self_trained_summaries(publisher_logs, tmp_path_factory):
    """The summaries of two identical runs on 4,000 events, each of which trains its own model."""
    directory = tmp_path_factory.mktemp("without-model")
    lines = publisher_logs[0].read_text().splitlines(keepends=True)
    log = write_file(directory / "log.csv", "".join(lines[:4001]))
    experiment = {"window": {"events": 200}, "bidders": EXPERIMENT["bidders"]}
    return [replay.run(log, experiment, out=directory / name) for name in ("first", "second")]


def test_run_without_model_trains_on_first_half_and_replays_second_half(self_trained_summaries):
    summary = self_trained_summaries[0]
    assert summary["events"] == {"read": 4000, "replayed": 2000, "filtered": 2000, "rejected": 0}
    assert (summary["trained_on"], summary["in_sample"]) == (2000, False)
    assert read_decisions(summary)["id"][0].as_py() == "a2000"
    assert Path(summary["run"]["folder"], "model", "model.json").is_file()


def test_training_is_reproducible_with_same_seed(self_trained_summaries):
    first, second = self_trained_summaries
    assert first["run"]["model"] == second["run"]["model"]
    assert get_comparable_summary(first) == get_comparable_summary(second)


def test_run_imports_neither_tensorflow_nor_scipy_stats_when_model_has_no_network():
    log = write_file("log.csv", "price\n" + "".join(f"{1 + index % 50}\n" for index in range(600)))
    replay.train(log, {"floors": {"hazard": {}, "quantile": {"policy": "quantile"}}}, out="model")
    script = "import sys; from bidreplay import replay; replay.run('log.csv', model='model'); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    modules = set(result.stdout.split())
    assert "bidreplay.models.predictors.hazard" in modules
    assert modules.isdisjoint({"keras", "tensorflow", "scipy.stats"})


def test_run_rejects_log_that_lacks_a_model_feature(model):
    with pytest.raises(InputError, match=r'no column "user", which the model .* takes as a feature'):
        replay.run(write_file("log.csv", "price\n1\n"), model=model.path)


def test_run_rejects_model_that_lacks_a_required_predictor(publisher_logs, model):
    with pytest.raises(InputError, match=r"needs qd-cox\[risk=0.25.*Train it again"):
        replay.run(publisher_logs[1], {"floors": {"a": {"policy": "qd-cox", "risk": 0.25}}}, model.path)


def test_run_rejects_directory_without_manifest(publisher_logs):
    with pytest.raises(InputError, match="not a model directory"):
        replay.run(publisher_logs[1], model=".")


@pytest.mark.parametrize("file_name", ["weights_0.npz", "held_out_0.npz"])
def test_run_rejects_model_with_truncated_file(publisher_logs, model, file_name):
    shutil.copytree(model.path, "damaged")
    write_file(f"damaged/{file_name}", (model.path / file_name).read_bytes()[:-100])
    with pytest.raises(InputError, match="is damaged"):
        replay.run(publisher_logs[1], model="damaged")


def test_run_rejects_model_in_newer_format(publisher_logs, model):
    shutil.copytree(model.path, "newer")
    write_file("newer/model.json", json.dumps({"version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        replay.run(publisher_logs[1], model="newer")
