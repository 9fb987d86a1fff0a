"""Estimates against the ground truth of simulated markets. benchmarks/estimates.py covers more seeds and logs."""

import numpy as np
import pytest
from estimate_trials import run_buyer_trials, run_publisher_trials
from helpers import get_comparable_summary, read_decisions
from hidden_markets import create_buyer_log, simulate_day

from bidreplay import replay

EVENT_COUNT = 60_000
PACED_EXPERIMENT = {"window": {"duration": "1d"}, "bidders": {"paced": {"budget": "1/1"}}}


@pytest.mark.parametrize("run_trials", [run_buyer_trials, run_publisher_trials])
def test_estimates_are_near_the_truth_wherever_a_verdict_is_given(run_trials):
    trials = [trial for trial in run_trials(1, EVENT_COUNT) if trial.has_verdict]
    estimates = [estimate for trial in trials for estimate in trial.estimates]
    assert any(trial.verdict["verdict"].startswith("likely") for trial in trials)
    assert not any(trial.is_verdict_wrong for trial in trials)
    assert max(abs(estimate.relative_error) for estimate in estimates) < 0.1
    assert np.mean([estimate.is_covered for estimate in estimates]) >= 0.75
    assert max(abs(trial.published_spend_error) for trial in trials) < 0.1


def test_private_signal_gives_no_wrong_verdict_and_none_on_a_biased_estimate():
    trials = run_buyer_trials(100, EVENT_COUNT, signal_weight=2)
    biased_trials = [trial for trial in trials if abs(trial.published_spend_error) > 0.1]
    assert biased_trials
    assert not any(trial.verdict["verdict"].startswith("likely") for trial in biased_trials)
    assert not any(trial.is_verdict_wrong for trial in trials)


@pytest.fixture(scope="module")
def buyer_log():
    return create_buyer_log(simulate_day(0, 1, 8000))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    training_log = create_buyer_log(simulate_day(0, 0, 8000))
    return replay.train(training_log, PACED_EXPERIMENT, out=tmp_path_factory.mktemp("estimates") / "model").path


def test_estimates_do_not_depend_on_batch_size(buyer_log, model_path):
    summary = replay.run(buyer_log, model=model_path)
    assert summary["bidders"]["paced"]["prices"] == "estimated"
    small_batch_summary = replay.run(buyer_log, model=model_path, batch_size=333)
    assert get_comparable_summary(small_batch_summary) == get_comparable_summary(summary)


def test_bidder_does_not_exceed_hindsight_in_any_scenario(buyer_log, model_path):
    metrics = replay.run(buyer_log, model=model_path)["bidders"]["paced"]
    for scenario in (metrics, metrics["worst_case"], metrics["best_case"]):
        assert 0 < scenario["expected_clicks"] <= scenario["hindsight_clicks"]


def test_published_bids_keep_the_budget_on_log_without_outcomes(model_path):
    day = simulate_day(0, 1, 8000)
    log = create_buyer_log(day)
    empty_columns = {"bid": "NULL", "won": "0", "price": "NULL"}
    summary = replay.run(log, PACED_EXPERIMENT | {"log": {"columns": empty_columns}}, model_path, out="run")
    bids = read_decisions(summary)["bid:paced"].to_numpy()
    true_spend = np.where(bids >= day.prices, bids, 0).sum() / 1000
    assert true_spend == pytest.approx(summary["bidders"]["paced"]["budget"], rel=0.25)


def test_adaptive_bidder_without_price_model_gets_scenarios_and_no_verdict(buyer_log, tmp_path):
    (tmp_path / "adaptive_policy.py").write_text(
        "from bidreplay.engine import own\n"
        "class Bidder(own.Bidder):\n"
        "    def start(self): return 2.0\n"
        "    def bids(self, events, state): return state\n"
        "    def learn(self, state, feedback): return state * (1.1 - float(feedback['won'].mean()))\n"
    )
    (tmp_path / "experiment.toml").write_text('[bidders.a]\npolicy = "adaptive_policy:Bidder"\njudge_by = "clicks"\n')
    summary = replay.run(buyer_log, tmp_path / "experiment.toml")
    metrics, verdict = summary["bidders"]["a"], summary["verdicts"]["bidders"]["a"]
    assert (metrics["prices"], "bounds" in metrics) == ("highest", False)
    assert (verdict["verdict"], verdict["basis"], verdict["doubt"]) == (
        "not enough evidence",
        "scenarios",
        "no price model",
    )


def test_interval_of_estimate_lies_within_the_bounds(buyer_log, model_path):
    experiment = {"bidders": {"a": {"policy": "column", "column": "5", "budget": 1}}}
    metrics = replay.run(buyer_log, experiment, model_path)["bidders"]["a"]
    interval, bounds = metrics["intervals"]["spend"], metrics["bounds"]["spend"]
    assert bounds["low"] <= interval["low"] <= metrics["spend"] <= interval["high"] <= bounds["high"]


def test_price_model_is_rejected_for_log_in_another_unit(model_path):
    day = simulate_day(0, 1, 8000)
    day.prices *= 1000
    with pytest.raises(replay.InputError, match="one unit"):
        replay.run(create_buyer_log(day), {"bidders": {"a": {"policy": "column", "column": "5"}}}, model_path)
