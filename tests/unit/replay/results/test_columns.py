"""Tests the columns of a bidder whose first window has exact prices, and whose second has hidden ones."""

import pandas as pd

from bidreplay.replay.results.columns import select_metric_columns


def select_spend_columns(totals, hidden_window):
    rows = pd.DataFrame([{"spend": 1.0}, {"spend": 5.0, "best_case_spend": 3.0} | hidden_window])
    columns = select_metric_columns(rows, pd.Series([10, 10]), {"spend": 6.0, "undetermined": 2} | totals)
    return columns.to_dict("list")


def test_estimate_is_apart_from_its_interval_and_its_bounds():
    hidden_window = {"intervals_spend_low": 4, "intervals_spend_high": 6, "bounds_spend_low": 2}
    assert select_spend_columns(
        {"prices": "estimated", "bounds": {"spend": {"low": 3, "high": None}}}, hidden_window
    ) == {
        "spend_estimate": [1, 5],
        "spend_estimate_low": [1, 4],
        "spend_estimate_high": [1, 6],
        "spend_low": [1, 2],
        "spend_high": [1, float("inf")],
    }


def test_adaptive_bidder_without_price_model_has_only_scenarios():
    expected = {"spend_at_highest_prices": [1, 5], "spend_at_lowest_prices": [1, 3]}
    assert select_spend_columns({"prices": "highest"}, {}) == expected
