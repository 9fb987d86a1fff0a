"""The metrics of floor policies, against hand calculations."""

import pytest
from helpers import replay_text

CENSORED_LOG = """\
floor,sold,price,second
1,1,5,4
1,1,3,1
1,1,1.5,1
3,0,,
2,0,,
"""


def replay_fixed_floor(log_text, floor, **auction):
    """Return the metrics of one fixed floor. `auction` is the experiment's `[auction]` table."""
    experiment = {"auction": auction, "floors": {"flat": {"policy": "fixed", "floor": floor}}}
    return replay_text(log_text, experiment)["floors"]["flat"]


def test_floor_metrics_on_censored_log_match_hand_calculation():
    assert replay_fixed_floor(CENSORED_LOG, 2) == {
        "picp": 2 / 3,
        "morp": 2,
        "corp": 2 / 3 * 2,
        "captured": 4 / 3,
        # Of the unsold rows, only the one with a floor of 3 might have sold at 2, at a price just below 3.
        "fill": {"low": 2 / 5, "high": 3 / 5},
        "revenue": {"low": 0.008, "high": 0.010999999},
        "shared_range": 0,
        "undetermined": 1,
        # The buyer who bid 1.5 meets the floor when 1.5 / (1 - shading) is at least 2.
        "break_even_shading": 0.25,
    }


def test_logged_floor_metrics_on_censored_log_are_exact():
    baseline = replay_text(CENSORED_LOG)["baselines"]["logged"]
    assert baseline["fill"] == {"low": 0.6, "high": 0.6}
    assert baseline["revenue"] == {"low": 0.0095, "high": 0.0095}


def test_second_price_revenue_is_maximum_of_floor_and_second_bid():
    assert replay_fixed_floor(CENSORED_LOG, 3, type="second-price")["revenue"] == {"low": 0.007, "high": 0.007}


def test_second_price_revenue_is_a_range_when_second_bids_are_unknown():
    assert replay_fixed_floor("price\n5\n3\n1\n", 3, type="second-price")["revenue"] == {"low": 0.006, "high": 0.008}


def test_break_even_shading_matches_hand_calculation():
    # A floor of 5 loses 4 + 2.5. At a shading of 0.2 the bid of 4 is raised and earns 5. At 0.5 both are, and earn 10.
    log_text = "price\n4\n2.5\n9\n"
    metrics = {shading: replay_fixed_floor(log_text, 5, shading=shading) for shading in (0, 0.2, 0.49, 0.5)}
    assert metrics[0]["break_even_shading"] == 0.5
    revenues = {shading: entry["revenue"]["low"] for shading, entry in metrics.items()}
    assert revenues == {0: 0.009, 0.2: 0.014, 0.49: 0.014, 0.5: 0.019}


def test_floor_metrics_are_null_when_no_price_is_known():
    metrics = replay_fixed_floor("price,pctr\n,0.5\n,0.5\n", 2)
    null_keys = ("picp", "morp", "corp", "captured")
    assert {key: metrics[key] for key in null_keys} == dict.fromkeys(null_keys)
    assert metrics["fill"] == {"low": 0, "high": 1}
    assert metrics["revenue"] == {"low": 0, "high": None}


@pytest.mark.parametrize("sold_and_price", ["0,", ",", "0,0"])
def test_minimum_fill_excludes_row_that_may_have_had_no_bid(sold_and_price):
    log_text = f"sold,price,x\n1,3,a\n{sold_and_price},a\n"
    summary = replay_text(log_text, {"floors": {"zero": {"policy": "fixed", "floor": 0}}})
    assert summary["floors"]["zero"]["fill"] == {"low": 0.5, "high": 1}
    assert summary["baselines"]["logged"]["fill"] == {"low": 0.5, "high": 1}
