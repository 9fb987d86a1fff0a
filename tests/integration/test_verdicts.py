"""Tests the verdicts of local replays on logs whose true differences are known."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import get_comparable_summary, replay_text, run_cli, write_file, write_rows
from time_series import generate_ar1_series

from bidreplay import replay

COLUMN_BIDDER = {"policy": "column", "budget": 1000, "value_per_click": 1}
FLOOR_EXPERIMENT = {"window": {"events": 10}, "floors": {"a": {"policy": "fixed", "floor": 5}}}
SECOND_PRICE_EXPERIMENT = FLOOR_EXPERIMENT | {"auction": {"type": "second-price"}}
FIRST_PRICE_LOG = "price\n" + "4\n8\n" * 100


def compare_simulated_bidders(seed, autocorrelation, gain=0.0):
    """Return the verdict of a bidder that wins `gain` more auctions than its baseline on average.

    Each bidder wins about half of the events in each of 60 windows, with its own autocorrelated variation.
    """
    window_count, window_size = 60, 100
    rng = np.random.default_rng(seed)
    win_rates = {
        name: 0.5 * (1 + bidder_gain + 0.03 * generate_ar1_series(rng, window_count, autocorrelation))
        for name, bidder_gain in [("baseline", 0), ("candidate", gain)]
    }
    win_thresholds = rng.random(window_count * window_size)
    columns = {"price": np.ones(len(win_thresholds)), "pctr": rng.uniform(0.001, 0.01, len(win_thresholds))}
    columns |= {name: 2.0 * (win_thresholds < rates.repeat(window_size)) for name, rates in win_rates.items()}
    bidders = {name: COLUMN_BIDDER | {"column": name} for name in win_rates}
    summary = replay.run(pa.table(columns), {"window": {"events": window_size}, "bidders": bidders})
    return summary["verdicts"]["bidders"]["candidate"]


def test_verdict_false_positive_rate_with_autocorrelated_windows():
    verdicts = [compare_simulated_bidders(seed, autocorrelation=0.7) for seed in range(40)]
    assert sum(verdict["verdict"] != "not enough evidence" for verdict in verdicts) <= 2


def test_verdict_detects_and_covers_five_percent_gain():
    verdicts = [compare_simulated_bidders(seed, autocorrelation=0.3, gain=0.05) for seed in range(20)]
    assert {verdict["verdict"] for verdict in verdicts} == {"better"}
    intervals = [verdict["relative_interval"] for verdict in verdicts]
    assert sum(interval["low"] < 0.05 < interval["high"] for interval in intervals) >= 18


def test_verdict_detects_five_percent_loss():
    assert compare_simulated_bidders(0, autocorrelation=0.3, gain=-0.05)["verdict"] == "worse"


@pytest.mark.parametrize("window", [{"events": 2000}, {"duration": "1h"}])
def test_verdict_detects_gain_with_daily_seasonality(publisher_logs, window):
    columns = {"pctr": "true_ctr", "price": "true_top_bid", "sold": "1"}
    bids = {"most": "if(hash(id) % 21 = 0, NULL, 1000)", "all": "1000"}
    bidders = {name: COLUMN_BIDDER | {"column": bid, "budget": 1e9} for name, bid in bids.items()}
    summary = replay.run(publisher_logs[1], {"log": {"columns": columns}, "window": window, "bidders": bidders})
    verdict = summary["verdicts"]["bidders"]["all"]
    assert (verdict["verdict"], verdict["baseline"], verdict["measure"]) == ("better", "most", "expected_clicks")
    assert verdict["relative"]["low"] == pytest.approx(0.05, abs=0.005)


def test_first_price_floor_needs_live_test_without_shading():
    verdict = replay_text(FIRST_PRICE_LOG, FLOOR_EXPERIMENT)["verdicts"]["floors"]["a"]
    assert (verdict["verdict"], verdict["break_even_shading"]) == ("needs a live test", 0.2)
    assert verdict["revenue_at_risk"] == pytest.approx(0.4)
    assert "33.3% less revenue than the logged floors" in verdict["sentence"]


@pytest.mark.parametrize(
    ("shading", "expected_verdict", "expected_gain", "expected_assumption"),
    [
        (0, "worse", -4 / 12, "if bids stay as logged"),
        (0.1, "worse", -4 / 12, "if buyers shade by 10.0%"),
        (0.25, "better", 1 / 12, "if buyers shade by 25.0%"),
    ],
)
def test_first_price_floor_gets_verdict_with_shading(shading, expected_verdict, expected_gain, expected_assumption):
    summary = replay_text(FIRST_PRICE_LOG, FLOOR_EXPERIMENT | {"auction": {"shading": shading}})
    verdict = summary["verdicts"]["floors"]["a"]
    assert verdict["verdict"] == expected_verdict
    assert verdict["relative"]["low"] == pytest.approx(expected_gain)
    assert expected_assumption in verdict["sentence"]


@pytest.mark.parametrize(
    ("log_text", "expected_reason", "expected_event_count"),
    [
        pytest.param("price,second\n" + "8,1\n" * 4, "noise", 36, id="four events"),
        pytest.param("price\n" + "8\n" * 400, "the log's range", None, id="unknown second bids"),
        pytest.param("price,second,id\n" + ",,a\n8,1,b\n" * 200, "the log's range", None, id="unknown prices"),
        pytest.param("price,second\n" + "8,6\n" * 400, "no difference", None, id="floor below second bids"),
        pytest.param("price,second\n" + "8,6\n" * 399 + "8,1\n", "noise", 3600, id="one differing window"),
    ],
)
def test_inconclusive_verdict_states_reason_and_required_events(log_text, expected_reason, expected_event_count):
    verdict = replay_text(log_text, SECOND_PRICE_EXPERIMENT)["verdicts"]["floors"]["a"]
    assert verdict["verdict"] == "not enough evidence"
    assert (verdict["doubt"], verdict["more_events"]) == (expected_reason, expected_event_count)


@pytest.fixture
def buyer_summary():
    """The summary of two bidders on the log of a buyer that won half of its bids of 4."""
    win = {"bid": 4, "won": 1, "price": 4, "pctr": 0.5}
    loss = {"bid": 4, "won": 0, "price": None, "pctr": 0.5}
    bidders = {"high": COLUMN_BIDDER | {"column": "9"}, "none": COLUMN_BIDDER | {"column": "NULL"}}
    return replay.run(write_rows("log.csv", [win, loss] * 200), {"window": {"events": 20}, "bidders": bidders})


def test_logged_bids_are_implicit_baseline_for_buyer_log(buyer_summary):
    verdict = buyer_summary["verdicts"]["bidders"]["none"]
    assert (verdict["verdict"], verdict["baseline"]) == ("worse", "logged bids[value_per_click=1.0]")
    assert buyer_summary["baselines"]["logged bids[value_per_click=1.0]"]["impressions"] == 200
    assert list(buyer_summary["bidders"]) == ["high", "none"]


def test_verdict_is_inconclusive_when_bounds_include_a_loss(buyer_summary):
    """Bidding 9 pays 5 more for each of 200 logged wins, and may win each of 200 losses at a profit of 0.491."""
    verdict = buyer_summary["verdicts"]["bidders"]["high"]
    assert (verdict["verdict"], verdict["measure"]) == ("not enough evidence", "expected_profit")
    assert verdict["difference"] == pytest.approx({"low": -1, "high": 200 * 0.491 - 1})


def compare_different_budgets(**large_bidder_options):
    log = write_rows("log.csv", [{"price": 900, "pctr": 0.5}] * 400)
    bidder = COLUMN_BIDDER | {"column": "900"}
    bidders = {"small": bidder | {"budget": 1}, "large": bidder | {"budget": 100} | large_bidder_options}
    return replay.run(log, {"window": {"events": 20}, "bidders": bidders})["verdicts"]["bidders"]


def test_bidders_with_different_budgets_have_no_default_baseline():
    assert compare_different_budgets() == {}


def test_bidders_with_different_budgets_are_compared_by_profit():
    verdict = compare_different_budgets(baseline="small")["large"]
    assert (verdict["verdict"], verdict["measure"]) == ("worse", "expected_profit")
    assert verdict["difference"]["low"] == pytest.approx(20 * 19 * (0.5 - 0.9))


def test_verdict_counts_thousands_of_windows_at_any_batch_size():
    log = write_rows("log.csv", [{"price": 6 + index % 7, "second": index % 5} for index in range(3001)])
    experiment = SECOND_PRICE_EXPERIMENT | {"window": {"events": 2}}
    summary = replay.run(log, experiment)
    verdict = summary["verdicts"]["floors"]["a"]
    assert verdict["windows"] == 1500
    assert verdict["difference"]["low"] == pytest.approx(sum(5 - index % 5 for index in range(3001)) / 1000)
    assert get_comparable_summary(replay.run(log, experiment, batch_size=101)) == get_comparable_summary(summary)


def run_with_require(policy_name, *options):
    """Run floors of 5 and 9 with `--require`. The price is 8, so the first is better and the second is worse."""
    write_file("log.csv", "price,second\n" + "8,1\n" * 200)
    write_file("a.toml", '[auction]\ntype="second-price"\n[window]\nevents=10\n[floors.a]\npolicy="fixed"\nfloor=[5,9]')
    return run_cli("run", "log.csv", "-c", "a.toml", "-o", "run", "--require", policy_name, *options)


def test_require_exits_with_0_for_better_policy():
    result = run_with_require("a[floor=5]")
    assert result.returncode == 0
    assert "a[floor=5]: better. It earns 400.0% more revenue" in result.stdout


def test_require_exits_with_3_and_keeps_run_for_worse_policy():
    result = run_with_require("floors.a[floor=9]", "--json")
    assert result.returncode == 3
    assert json.loads(result.stdout)["verdicts"]["floors"]["a[floor=9]"]["verdict"] == "worse"
    assert Path("run/report.html").exists()


def test_require_exits_with_2_before_replay_for_unknown_policy():
    result = run_with_require("a[flor=5]")
    assert result.returncode == 2
    assert 'Did you mean "a[floor=5]"' in result.stderr
    assert not Path("run").exists()


def test_one_day_under_a_daily_budget_gets_a_verdict():
    """Both bidders spend the whole budget, and one selects events whose mean pCTR is 5% higher."""
    rng = np.random.default_rng(0)
    event_count = 100_000
    slots = rng.integers(2, size=event_count)
    times = 1_750_032_000 + 86_400 * np.sort(rng.beta(1.5, 1.2, event_count))
    pctr = rng.uniform(0.005, 0.015, event_count) * (1 + 0.05 * slots)
    log = pa.table({"time": times.astype(int), "slot": slots, "pctr": pctr, "price": np.ones(event_count)})
    bidders = {
        f"slot_{slot}": COLUMN_BIDDER | {"column": f"if(slot = {slot}, 1, NULL)", "budget": 45} for slot in (0, 1)
    }
    summary = replay.run(log, {"window": {"duration": "1d"}, "bidders": bidders})
    verdict = summary["verdicts"]["bidders"]["slot_1"]
    assert (verdict["verdict"], verdict["basis"]) == ("better", "exact")
    assert verdict["relative_interval"]["low"] < 0.05 < verdict["relative_interval"]["high"]
