"""Checks between a stored model and the log and experiment that it is used with."""

import json
import random
from pathlib import Path

import pytest
from helpers import write_rows

from bidreplay import replay

BIDDERS = {"b": {"policy": "linear", "budget": "1/4", "value_per_click": 1.0}}
FLOORS = {"a": {"policy": "quantile"}}


def generate_rows(seed=0, row_count=1200):
    rng = random.Random(seed)
    return [
        {"price": rng.randint(1, 4), "slot": "top", "pctr": rng.randint(1, 99) / 1000, "click": int(rng.random() < 0.1)}
        for _ in range(row_count)
    ]


def train_model(rows, **experiment):
    return replay.train(
        write_rows("training.csv", rows), {"auction": {"type": "second-price"}} | experiment, out="model"
    )


def replay_rows(rows, columns=None, **policies):
    experiment = {"auction": {"type": "second-price"}, "log": {"columns": columns or {}}} | policies
    return replay.run(write_rows("log.csv", rows), experiment, "model")


def edit_manifest(edit):
    manifest = json.loads(Path("model/model.json").read_text())
    edit(manifest)
    Path("model/model.json").write_text(json.dumps(manifest, indent=4), newline="\r\n")


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest["totals"].update(spend=2 * manifest["totals"]["spend"]),
        lambda manifest: manifest["experiment"]["floors"]["a"].update(risk=0.5),
        lambda manifest: manifest.update(currency="EUR"),
        lambda manifest: manifest.update(version=1),
    ],
)
def test_model_with_an_edited_manifest_is_damaged(edit):
    train_model(generate_rows(), floors=FLOORS)
    edit_manifest(edit)
    with pytest.raises(replay.InputError, match="model is damaged"):
        replay_rows(generate_rows(), floors=FLOORS)


def test_model_with_a_reformatted_manifest_keeps_its_id():
    model = train_model(generate_rows(), floors=FLOORS)
    edit_manifest(lambda _: None)
    assert replay_rows(generate_rows(), floors=FLOORS)["run"]["model"] == model.manifest.id


@pytest.mark.parametrize(("role", "expression"), [("pctr", "pctr / 10"), ("pctr", "other"), ("click", "1 - click")])
def test_changed_role_mapping_is_rejected_until_the_model_is_trained_with_it(role, expression):
    rows = [row | {"other": 0.5} for row in generate_rows()]
    train_model(rows, bidders=BIDDERS)
    with pytest.raises(replay.InputError, match=f'reads {role} from .* trained with "{role}"'):
        replay_rows(rows, {role: expression}, bidders=BIDDERS)
    Path("model").rename("earlier-model")
    train_model(rows, log={"columns": {role: expression}}, bidders=BIDDERS)
    assert replay_rows(rows, {role: expression}, bidders=BIDDERS)["bidders"]["b"]["impressions"] > 0


def test_renamed_column_and_converted_price_unit_give_the_same_result():
    rows = generate_rows()
    train_model(rows, bidders=BIDDERS)
    new_rows = [
        {"price": 100 * row["price"], "slot": "top", "score": row["pctr"], "click": row["click"]} for row in rows
    ]
    summary = replay_rows(new_rows, {"price": "price / 100", "pctr": "score"}, bidders=BIDDERS)
    assert summary["bidders"] == replay_rows(rows, bidders=BIDDERS)["bidders"]


def test_changed_pctr_mapping_is_accepted_for_floor_policies():
    train_model(generate_rows(), floors=FLOORS)
    assert replay_rows(generate_rows(), {"pctr": "pctr / 10"}, floors=FLOORS)["floors"]["a"]["captured"] > 0


def test_bidder_is_rejected_with_a_model_that_has_no_source_of_pctr():
    train_model([{"price": row["price"], "slot": "top"} for row in generate_rows()], floors=FLOORS)
    with pytest.raises(replay.InputError, match=r"bidders\.paced: .* no click predictor"):
        replay_rows(generate_rows(), bidders={"paced": {"budget": "1/4"}})


def test_slice_of_a_training_log_without_times_is_in_sample():
    rows = generate_rows(row_count=70_000)
    train_model(rows, floors=FLOORS)
    assert replay_rows(rows[333:400], floors=FLOORS)["in_sample"]
    assert replay_rows(generate_rows(1, 500) + rows[-100:], floors=FLOORS)["in_sample"]
    assert not replay_rows(generate_rows(1, 20_000), floors=FLOORS)["in_sample"]


def test_other_log_with_the_same_constant_price_is_not_in_sample():
    train_model([{"price": 2, "slot": "top"}] * 500, floors=FLOORS)
    assert not replay_rows([{"price": 2, "slot": "top"}] * 300, floors=FLOORS)["in_sample"]


def test_price_may_be_mapped_differently_than_in_training():
    train_model(generate_rows(), bidders=BIDDERS)
    assert replay_rows(generate_rows(), {"price": "price * 0.8"}, bidders=BIDDERS)["bidders"]["b"]["impressions"] > 0
