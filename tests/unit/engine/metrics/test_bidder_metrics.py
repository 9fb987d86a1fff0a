"""The metrics of bidders on rows whose price is not exactly known."""

import pytest
from helpers import read_decisions, replay_text

LINEAR_BIDDER_EXPERIMENT = {"bidders": {"b": {"policy": "linear", "value_per_click": 1}}}


def test_bidder_metrics_are_null_without_prices_clicks_or_budget():
    metrics = replay_text("price,pctr\n,0.5\n,0.5\n", LINEAR_BIDDER_EXPERIMENT)["bidders"]["b"]
    null_keys = ("budget", "clicks", "revenue", "profit", "hindsight_clicks", "early_stop_rate", "sharpe_profit")
    assert {key: metrics[key] for key in null_keys} == dict.fromkeys(null_keys)
    assert metrics["undetermined"] == 2
    assert metrics["impressions"] == 0
    assert metrics["best_case"]["impressions"] == 2


def test_bidder_wins_unsold_row_at_its_logged_floor():
    experiment = {"auction": {"type": "second-price"}, "bidders": {"b": {"policy": "linear", "value_per_click": 0.005}}}
    summary = replay_text("floor,sold,price,click,pctr\n5,0,,0,1\n5.01,0,,0,1\n1,1,2,1,1\n", experiment)
    assert read_decisions(summary)["cost:b"].to_pylist() == [0.005, None, 0.002]
    metrics = summary["bidders"]["b"]
    assert metrics["clicks"] == 1
    assert metrics["unknown_clicks"] == 1
    assert metrics["undetermined"] == 0
    assert "best_case" not in metrics


@pytest.mark.parametrize("log_text", ["won,price,pctr\n0,0,1\n", "won,price,bid,pctr\n0,0,5,1\n", "price,pctr\n,1\n"])
def test_bid_against_hidden_price_is_undetermined_and_not_a_free_win(log_text):
    metrics = replay_text(log_text, LINEAR_BIDDER_EXPERIMENT)["bidders"]["b"]
    assert metrics["impressions"] == 0
    assert metrics["undetermined"] == 1
