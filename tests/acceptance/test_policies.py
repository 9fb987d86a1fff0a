"""The default floor policy and bidder on the iPinYou logs."""

import pytest
from helpers import write_file

from bidreplay import replay
from bidreplay.models.storage import Model

IPINYOU_PRICE_FIELD_INDEX = 20
ADVERTISER_2997_TRAINING_EVENTS = 56_063


def test_logged_baseline_counts_every_ipinyou_impression_as_sold(week_logs):
    _, test_log = week_logs
    baseline = replay.run(test_log, {"floors": {"a": {"policy": "logged"}}})["baselines"]["logged"]
    prices = [int(line.split("\t")[IPINYOU_PRICE_FIELD_INDEX]) for line in test_log.read_text().splitlines()]
    assert baseline["fill"]["low"] == 1
    assert baseline["revenue"]["high"] == sum(prices) / 1000


def test_hazard_floor_holds_its_risk_and_captures_more_than_slot_quantile(week_logs, week_floor_model):
    floors = replay.run(week_logs[1], model=week_floor_model)["floors"]
    processor_tolerance = 0.3  # Training results differ by up to this much between processor types.
    for risk, hazard_captured, quantile_captured in [(0.1, 46.5, 40.6), (0.2, 48.5, 42.2), (0.3, 49, 44.0)]:
        assert floors[f"ours[risk={risk}]"]["picp"] == pytest.approx(1 - risk, abs=0.01)
        assert floors[f"ours[risk={risk}]"]["captured"] > hazard_captured - processor_tolerance
        assert floors[f"slots[risk={risk}]"]["captured"] == pytest.approx(quantile_captured, abs=1.5)


@pytest.mark.parametrize("advertiser", [1458, 2997])
def test_paced_bidder_approaches_hindsight_optimum(data_directory, experiment_directory, advertiser):
    experiment_toml = (experiment_directory / "bidders.toml").read_text()
    if advertiser == 1458:
        training_log = data_directory / "scored/1458.train.txt"
        test_log = data_directory / "scored/1458.test.txt"
    else:
        # This advertiser's sample is a single file without an hour column.
        lines = (data_directory / "scored/2997.test.txt").read_text().splitlines(keepends=True)
        training_log = write_file("training.txt", "".join(lines[:ADVERTISER_2997_TRAINING_EVENTS]))
        test_log = write_file("test.txt", "".join(lines[ADVERTISER_2997_TRAINING_EVENTS:]))
        experiment_toml = experiment_toml.replace(', "hour"', "")
    model = replay.train(training_log, write_file("experiment.toml", experiment_toml), out="model")
    bidders = replay.run(test_log, model=model.path)["bidders"]
    for budget, min_hindsight_ratio in {"1/2": 0.99, "1/8": 0.99, "1/32": 0.98}.items():
        metrics = bidders[f"ours[budget={budget}]"]
        assert min_hindsight_ratio <= metrics["expected_clicks"] / metrics["hindsight_clicks"] <= 1.001
        assert metrics["early_stop_rate"] <= 0.1
        assert metrics["budget_used"] > 0.99


def test_click_model_report_warns_when_clicks_are_too_few(week_model):
    report = Model.open(week_model).manifest.predictors[-1].report
    assert "too few" in report["warning"]
    assert {"auc", "log_loss", "calibration"} <= set(report)
