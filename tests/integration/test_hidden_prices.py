"""Replays of logs that hide prices, against the results at the true prices."""

import numpy as np
import pyarrow as pa
import pytest
import reference
from helpers import replay_text

from bidreplay import replay

EVENT_COUNT = 120
WINDOW_SIZE = 40
ASSIGNMENT_COUNT = 40
TOLERANCE = 1e-9
HIGHEST_PRICE = 30


def draw_prices(rng, low, high):
    """Yield assignments of prices within their intervals: random ones, and ones with every price at an end."""
    yield from (low, high)
    for _ in range(ASSIGNMENT_COUNT):
        yield rng.integers(low, high + 1)
        yield np.where(rng.random(len(low)) < rng.random(), low, high)


def assert_contains(bounds, value):
    assert bounds["low"] - TOLERANCE <= value
    assert bounds["high"] is None or value <= bounds["high"] + TOLERANCE


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("budget", "when_short"), [(None, "cap"), (60, "cap"), (60, "stop"), (150, "stop")])
@pytest.mark.parametrize("auction", ["first-price", "second-price"])
def test_bidder_bounds_contain_results_at_any_true_prices(auction, budget, when_short, seed):
    rng = np.random.default_rng(seed)
    prices, logged_bids, bids = rng.integers(1, 12, (3, EVENT_COUNT))
    pctr = rng.integers(1, 100, EVENT_COUNT) / 1000
    has_bid = rng.random(EVENT_COUNT) < 0.8
    is_won = has_bid & (logged_bids >= prices)
    is_exact = (has_bid & (rng.random(EVENT_COUNT) < 0.3 * (seed + 1))) | (is_won & (auction == "second-price"))
    log = {"bid": pa.array(logged_bids, mask=~has_bid), "won": is_won, "price": pa.array(prices, mask=~is_exact)}
    bidder = {"policy": "column", "column": "new_bid", "value_per_click": 0.1, "when_short": when_short}
    experiment = {
        "auction": {"type": auction},
        "window": {"events": WINDOW_SIZE},
        "bidders": {"a": bidder | ({} if budget is None else {"budget": budget / 1000})},
    }
    metrics = replay.run(pa.table(log | {"pctr": pctr, "new_bid": bids}), experiment)["bidders"]["a"]

    assert metrics["prices"] == "highest"
    low = np.select([is_exact, has_bid & ~is_won], [prices, logged_bids + 1], 1)
    high = np.select([is_exact, is_won], [prices, logged_bids], HIGHEST_PRICE)
    for true_prices in draw_prices(rng, low, high):
        windows = reference.settle_windows(bids, true_prices, budget or np.inf, WINDOW_SIZE, auction, when_short)
        costs = np.array([cost or 0 for window in windows for cost in window.costs])
        expected_clicks, spend = pctr @ (costs > 0), costs.sum() / 1000
        assert_contains(metrics["bounds"]["expected_clicks"], expected_clicks)
        assert_contains(metrics["bounds"]["spend"], spend)
        assert_contains(metrics["bounds"]["expected_profit"], 0.1 * expected_clicks - spend)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("auction", ["first-price", "second-price"])
def test_floor_bounds_contain_results_at_any_true_prices(auction, seed):
    """A top bid of 0 means that there was no bid."""
    rng = np.random.default_rng(seed)
    prices, floors = rng.integers(0, 8, (2, EVENT_COUNT))
    logged_floors = rng.integers(1, 6, EVENT_COUNT)
    is_sold = prices >= logged_floors
    is_exact = is_sold | ((prices > 0) & (rng.random(EVENT_COUNT) < 0.2))
    log = {"floor": logged_floors, "sold": is_sold, "price": pa.array(prices, mask=~is_exact), "new_floor": floors}
    experiment = {"auction": {"type": auction}, "floors": {"a": {"policy": "column", "column": "new_floor"}}}
    metrics = replay.run(pa.table(log), experiment)["floors"]["a"]

    for top_bids in draw_prices(rng, np.where(is_exact, prices, 0), np.where(is_exact, prices, logged_floors - 1)):
        is_sale = (top_bids > 0) & (top_bids >= floors)
        payments = top_bids if auction == "first-price" else np.maximum(floors, rng.integers(0, top_bids + 1))
        assert_contains(metrics["fill"], is_sale.mean())
        assert_contains(metrics["revenue"], payments @ is_sale / 1000)


def test_zero_floor_does_not_certainly_sell_unsold_auction():
    experiment = {"floors": {"zero": {"policy": "fixed", "floor": 0}}}
    metrics = replay_text("price,floor,sold\n3,1,1\n,1,0\n", experiment)["floors"]["zero"]
    assert metrics["fill"] == {"low": 0.5, "high": 1}


def test_unsold_auction_with_top_bid_has_exact_price():
    experiment = {"floors": {"low": {"policy": "fixed", "floor": 0.5}}}
    metrics = replay_text("price,floor,sold\n0.8,1,0\n0.4,1,0\n", experiment)["floors"]["low"]
    assert (metrics["fill"], metrics["revenue"]) == ({"low": 0.5, "high": 0.5}, {"low": 0.0008, "high": 0.0008})
    assert metrics["picp"] is None


def test_bid_below_logged_floor_does_not_win():
    experiment = {"bidders": {"a": {"policy": "column", "column": "2"}}}
    assert replay_text("price,floor\n1,3\n1,1.5\n", experiment)["bidders"]["a"]["impressions"] == 1


def test_bidder_that_loses_between_the_scenarios_is_not_better():
    """Both scenarios favor the challenger, but at prices between them it spends its budget on worthless events."""
    rows = ",0,,0.0001\n" * 10 + "1,1,1,0.1\n" * 5 + "1,1,1,0.2\n" * 5
    bids = {"current": "if(pctr > 0.15, 1, NULL)", "challenger": "if(pctr > 0.05, 1, 10)"}
    bidders = {name: {"policy": "column", "column": bid, "budget": 0.01} for name, bid in bids.items()}
    bidders["challenger"]["baseline"] = "current"
    experiment = {"auction": {"type": "second-price"}, "window": {"events": 20}, "bidders": bidders}
    summary = replay_text("bid,won,price,pctr\n" + rows * 100, experiment)

    challenger, current = (summary["bidders"][name] for name in ("challenger", "current"))
    assert challenger["worst_case"]["expected_clicks"] > current["expected_clicks"]
    assert challenger["best_case"]["expected_clicks"] > current["expected_clicks"]
    verdict = summary["verdicts"]["bidders"]["challenger"]
    assert (verdict["verdict"], verdict["basis"], verdict["doubt"]) == (
        "not enough evidence",
        "bounds",
        "the log's range",
    )
