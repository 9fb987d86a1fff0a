"""Tests the recommendation of each side, on logs whose best policy follows from a hand calculation."""

import shlex

import numpy as np
import pyarrow as pa
import pytest
from helpers import read_column, read_decisions
from rich.console import Console

from bidreplay import replay
from bidreplay.report.terminal.summary import render_summary

# A floor f of at most 4 earns f from every auction. One of at most 8 earns f from three in four.
SECOND_PRICE_LOG = pa.table({"price": [8, 8, 8, 4] * 640, "second": [1] * 2560})
# A bid of 2 wins half of the auctions at a CPM of 1, and one of 6 also wins the others at 5.
BIDDER_LOG = pa.table({"price": [1, 5] * 1280, "pctr": [0.01] * 2560})
SECOND_PRICE = {"auction": {"type": "second-price"}}


def recommend(log, side, policies, **tables):
    return replay.run(log, SECOND_PRICE | {side: policies} | tables)["recommendations"][side]


def create_floors(*floors):
    return {f"f{floor}": {"policy": "fixed", "floor": floor} for floor in floors}


def create_bidder(bid, **settings):
    return {"policy": "column", "column": str(bid), **settings}


def test_recommendation_ships_floor_with_highest_revenue():
    result = recommend(SECOND_PRICE_LOG, "floors", create_floors(2, 8, 4, 9))
    assert (result["action"], result["policy"], result["headline"]) == ("ship", "f8", "Ship f8.")
    assert result["gain"]["amount"]["low"] == pytest.approx((6 - 1) * 2.56)
    assert (result["runner_up"], result["runner_up_verdict"]) == ("f4", "worse")
    assert "+12.80 of revenue on these 2,560 requests, or +5,000 per million" in result["earnings"]
    assert "Fill falls from 100.0% to 75.0%" in result["earnings"]


def test_recommendation_admits_runner_up_that_differs_by_noise():
    # Floors of 4 and 8 earn the same in expectation.
    log = pa.table({"price": np.random.default_rng(0).choice([4, 8], 2560), "second": [1] * 2560})
    result = recommend(log, "floors", create_floors(4, 8))
    assert (result["action"], result["runner_up_verdict"]) == ("ship", "not enough evidence")
    assert f"cannot tell it apart from the runner-up, {result['runner_up']}" in result["confidence"]


@pytest.mark.parametrize(("row_count", "floor"), [(2560, 9), (4, 8)], ids=["worse", "too few events"])
def test_recommendation_keeps_baseline_without_better_verdict(row_count, floor):
    result = recommend(SECOND_PRICE_LOG.slice(0, row_count), "floors", create_floors(floor))
    assert (result["action"], result["policy"], result["gain"]) == ("keep", None, None)
    assert result["headline"] == "Keep the logged floors."


def test_recommendation_passes_over_floor_that_exceeds_max_fill_loss():
    result = recommend(SECOND_PRICE_LOG, "floors", create_floors(8, 4), optimize={"max_fill_loss": 0.2})
    assert (result["policy"], result["excluded"]) == ("f4", {"f8": "max_fill_loss"})
    assert "max_fill_loss: f8" in result["confidence"]


@pytest.fixture(scope="module")
def quantile_model(tmp_path_factory):
    """A model whose one floor is 8, at a risk of 0.1."""
    log = pa.table({"price": [8] * 400, "second": [1] * 400, "site": ["a"] * 400})
    floors = {"q": {"policy": "quantile", "by": "site", "risk": 0.1, "calibrate": False}}
    return replay.train(log, SECOND_PRICE | {"floors": floors}, out=tmp_path_factory.mktemp("q") / "model").path, log


def test_recommendation_passes_over_floor_that_exceeds_its_risk(quantile_model):
    summary = replay.run(SECOND_PRICE_LOG.append_column("site", [["a"] * 2560]), model=quantile_model[0])
    result = summary["recommendations"]["floors"]
    assert summary["verdicts"]["floors"]["q"]["verdict"] == "better"
    assert (result["action"], result["excluded"]) == ("keep", {"q": "risk"})


def test_recommendation_does_not_ship_from_in_sample_run(quantile_model):
    summary = replay.run(quantile_model[1], model=quantile_model[0])
    result = summary["recommendations"]["floors"]
    assert summary["verdicts"]["floors"]["q"]["verdict"] == "better"
    assert (result["action"], result["headline"]) == ("replay", "Replay q on a later log.")


@pytest.mark.parametrize(("shading", "caveat"), [({}, "untested response"), ({"shading": 0.25}, "assumed shading")])
def test_recommendation_tests_first_price_floor_live(shading, caveat):
    name = "it's $(5)"
    floors = create_floors(4.1, 100) | {name: {"policy": "fixed", "floor": 5}}
    result = recommend(pa.table({"price": [4, 8] * 1280}), "floors", floors, auction={"type": "first-price", **shading})
    assert (result["action"], result["policy"], result["caveats"]) == ("test", name, [caveat])
    # Bids of 4 are lost if buyers ignore the floor, and rise to 5 if they respond.
    assert result["gain"]["amount"] == pytest.approx({"low": 1.28 if shading else -4 * 1.28, "high": 1.28})
    arguments = shlex.split(result["command"])
    assert arguments[arguments.index("--floor") + 1] == name
    assert "--test-share" in arguments


def test_recommendation_skips_first_price_floor_that_cannot_break_even():
    result = recommend(pa.table({"price": [4, 8] * 100}), "floors", create_floors(100), auction={"type": "first-price"})
    assert (result["action"], result["command"].split()[1]) == ("keep", "optimize")


def test_recommendation_ranks_bidders_only_within_one_budget():
    bidders = {
        f"{name}{budget}": create_bidder(bid, budget=budget)
        for budget in (100, 200)
        for name, bid in [("none", 0), ("some", 2), ("all", 6)][: budget // 100 + 1]
    }
    result = recommend(BIDDER_LOG, "bidders", bidders, window={"events": 256})
    choices = [(choice["budget"], choice["policy"]) for choice in (result, *result["alternatives"])]
    assert choices == [(100, "some100"), (200, "all200")]


def test_recommendation_does_not_rank_profit_against_clicks():
    bidders = {
        "base": create_bidder(0, value_per_click=1),
        "profit": create_bidder(2, value_per_click=1, judge_by="profit"),
        "clicks": create_bidder(6, value_per_click=1, judge_by="clicks"),
    }
    result = recommend(BIDDER_LOG, "bidders", bidders, window={"events": 256})
    assert [choice["candidates"] for choice in (result, *result["alternatives"])] == [["profit"], ["clicks"]]
    assert result["alternatives"][0]["gain"]["amount"]["low"] == pytest.approx(25.6 - 1.28 - 6.4)


def test_recommendation_values_clicks_at_cost_of_baseline_without_click_value():
    bidders = {"half": create_bidder(2, budget=100), "all": create_bidder(6, budget=100)}
    gain = recommend(BIDDER_LOG, "bidders", bidders, window={"events": 256})["gain"]
    assert (gain["kind"], gain["amount"]["low"]) == ("saving", pytest.approx(2 * 1.28 - (1.28 + 6.4)))


def test_recommendation_does_not_ship_bidder_that_beats_only_a_worse_baseline():
    bidders = {
        name: create_bidder(bid, budget=100) | baseline
        for name, bid, baseline in [("all", 6, {}), ("none", 0, {}), ("half", 2, {"baseline": "none"})]
    }
    result = recommend(BIDDER_LOG, "bidders", bidders, window={"events": 256})
    assert (result["action"], result["headline"]) == ("keep", "Keep all.")
    assert result["alternatives"][0]["caveats"] == ["worse baseline"]


@pytest.mark.parametrize(
    ("goal", "expected_action"),
    [
        ({"max_cpc": 0.2}, "test"),
        ({"max_cpc": 0.4}, "keep"),
        ({"min_roas": 5, "value_per_click": 1}, "test"),
        ({"min_roas": 2.5, "value_per_click": 1}, "keep"),
    ],
)
def test_recommendation_does_not_keep_baseline_that_misses_the_goal(goal, expected_action):
    # The baseline pays 0.3 for a click, and the candidate 0.1 for half as many.
    bidders = {"old": create_bidder(6), "new": create_bidder(2, budget=100, baseline="old", judge_by="clicks", **goal)}
    result = recommend(BIDDER_LOG, "bidders", bidders, window={"events": 256})
    assert (result["action"], result["caveats"]) == (expected_action, ["missed goal"] * (expected_action == "test"))


@pytest.mark.parametrize(("budget", "is_over_budget"), [(0.3, True), (0.8, False)])
def test_recommendation_keeps_baseline_over_the_budget_only_conditionally(budget, is_over_budget):
    # The baseline spends 0.768 in each window, and has the higher profit.
    bidders = {"old": create_bidder(6), "new": create_bidder(2, budget=budget, baseline="old", value_per_click=1)}
    result = recommend(BIDDER_LOG, "bidders", bidders, window={"events": 256})
    assert (result["action"], result["caveats"]) == ("keep", ["over budget"] * is_over_budget)
    assert result["headline"] == ("Keep old only if you can exceed the budget." if is_over_budget else "Keep old.")


def test_recommendation_explains_bidder_without_baseline():
    result = recommend(BIDDER_LOG, "bidders", {"alone": create_bidder(2)})
    assert (result["action"], result["policy"]) == ("compare", None)
    assert "no baseline for alone" in result["confidence"]


def test_recommendation_asks_for_rival_of_table_that_is_named_logged():
    log = pa.table({"bid": [2, 2], "won": [1, 0], "click": [0, 0], "pctr": [0.1, 0.1]})
    assert recommend(log, "bidders", {"logged": {}})["headline"] == "Add a bidder to compare with the logged bids."


def test_terminal_summary_opens_with_recommendation_and_unbroken_command():
    summary = replay.run(SECOND_PRICE_LOG, SECOND_PRICE | {"floors": create_floors(8)})
    console = Console(color_system=None, width=50)
    with console.capture() as capture:
        console.print(render_summary(summary), crop=False)
    assert capture.get().startswith("Floors: Ship f8.\n")
    assert summary["recommendations"]["floors"]["command"] in capture.get()


def test_recommendation_ranks_first_price_floors_by_estimate_of_hidden_prices(publisher_logs):
    floors = {"q": {"policy": "quantile", "by": "ad_unit", "risk": [0.02, 0.3]}}
    model = replay.train(publisher_logs[0], {"floors": floors, "train": {"max_events": 10_000}}, out="model")
    summary = replay.run(publisher_logs[1], model=model.path)
    top_bids, decisions = read_column(publisher_logs[1], "true_top_bid"), read_decisions(summary)
    true_revenues = {
        name: top_bids[top_bids >= decisions[f"floor:{name}"].to_numpy()].sum() / 1000 for name in summary["floors"]
    }
    result = summary["recommendations"]["floors"]
    assert (result["policy"], result["gain"]["basis"]) == (max(true_revenues, key=true_revenues.get), "estimate")
    assert "--control" in result["command"]
