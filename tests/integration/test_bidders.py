"""Tuned and paced bidders in local replays of synthetic logs."""

import numpy as np
import pytest
from helpers import read_column, read_decisions, read_windows, rewrite_log, write_file, write_rows

from bidreplay import replay

SCORED_LOG_SETTINGS = {"log": {"names": ["click", "price", "pctr"]}, "auction": {"type": "second-price"}}


@pytest.fixture
def gaussian_price_log():
    """A log whose prices are Gaussian, as `tune = "gaussian"` assumes."""
    event_count = 60_000
    rng = np.random.default_rng(1)
    pctr = rng.lognormal(-4, 0.5, event_count)
    clicks = (rng.random(event_count) < pctr).astype(int)
    prices = rng.normal(70, 15, event_count).clip(1).round()
    return write_file(
        "log.txt", "".join("{} {} {:.6f}\n".format(*row) for row in zip(clicks, prices, pctr, strict=True))
    )


def write_uncensored_log(path, name, prices=None):
    """Copy a synthetic publisher log with every price exact. `prices` defaults to the true top bids."""
    prices = read_column(path, "true_top_bid") if prices is None else prices
    return rewrite_log(path, name, price=prices, sold=None, floor=None, second=None)


@pytest.mark.training
def test_tuned_bidders_spend_their_budgets_and_risk_averse_ones_rarely_stop_early(gaussian_price_log):
    tables = {policy: {"tune": ["recorded", "gaussian"]} for policy in ("rnp", "rnr", "rap", "rar")}
    tables |= {"ortb": {"form": [1, 2]}, "rmp": {}}
    bidders = {policy: {"policy": policy, "budget": "1/4", **options} for policy, options in tables.items()}
    summary = replay.run(gaussian_price_log, SCORED_LOG_SETTINGS | {"window": {"events": 500}, "bidders": bidders})
    assert len(summary["bidders"]) == 11
    for name, metrics in summary["bidders"].items():
        is_risk_neutral = name.startswith(("rnp", "rnr", "ortb"))
        if is_risk_neutral:
            assert metrics["budget_used"] > 0.9, name
            assert 0.15 < metrics["early_stop_rate"] < 0.85, name
        else:
            assert metrics["budget_used"] > 0.3, name
            assert metrics["early_stop_rate"] < 0.2, name


def test_bidder_is_tuned_against_its_floor_policy(gaussian_price_log):
    experiment = SCORED_LOG_SETTINGS | {
        "window": {"events": 5000},
        "floors": {"flat": {"policy": "fixed", "floor": 90}},
        "bidders": {"b": {"policy": "rnr", "budget": "1/4", "floor": "flat"}},
    }
    assert replay.run(gaussian_price_log, experiment)["bidders"]["b"]["budget_used"] > 0.93


@pytest.mark.training
def test_shaded_bids_stay_below_value_and_earn_more_than_best_linear_scale(publisher_logs):
    training_log, test_log = publisher_logs
    campaign = {"value_per_click": 0.6, "budget": [2.0, 50.0]}
    bidders = {
        "paced": campaign | {"objective": "profit"},
        "linear": campaign | {"policy": "linear", "scale": np.geomspace(0.1, 1, 30).tolist(), "when_short": "cap"},
    }
    # Every bidder uses the true click-through rates, so that only the bid functions differ.
    experiment = {"log": {"columns": {"pctr": "true_ctr"}}, "bidders": bidders}
    model = replay.train(write_uncensored_log(training_log, "training.parquet"), experiment, out="model")
    summary = replay.run(write_uncensored_log(test_log, "test.parquet"), model=model.path)

    profits = {name: metrics["expected_profit"] for name, metrics in summary["bidders"].items()}
    max_bids = 600.001 * read_column(test_log, "true_ctr")  # A click is worth 0.6, which is a CPM of 600.
    for budget in campaign["budget"]:
        linear_profits = [profit for name, profit in profits.items() if name.startswith(f"linear[budget={budget},")]
        assert profits[f"paced[budget={budget}]"] > 1.04 * max(linear_profits)
        assert (read_decisions(summary)[f"bid:paced[budget={budget}]"].to_numpy() <= max_bids).all()


@pytest.mark.training
@pytest.mark.parametrize("prices", [[5], [1, 5]])
def test_shaded_bid_can_win_at_highest_training_price(prices):
    log = write_rows("log.csv", [{"price": price, "pctr": 0.1} for price in prices * 2000])
    experiment = {"bidders": {"b": {"objective": "profit", "value_per_click": 1}}}
    assert set(read_decisions(replay.run(log, experiment))["bid:b"].to_pylist()) == {5}


@pytest.mark.parametrize("auction", ["first-price", "second-price"])
@pytest.mark.parametrize("window", [{"events": 3000}, {"duration": "1h"}], ids=["count-windows", "time-windows"])
def test_paced_bids_do_not_depend_on_prices_of_lost_auctions(publisher_logs, publisher_model, auction, window):
    test_log = publisher_logs[1]
    bidders = {"b": {"budget": "1/8", "when_short": "cap"}}
    experiment = {"auction": {"type": auction}, "window": window, "bidders": bidders}
    original_log = write_uncensored_log(test_log, "original.parquet")
    expected_decisions = read_decisions(replay.run(original_log, experiment, publisher_model))
    is_lost = np.asarray(expected_decisions["cost:b"].is_null())
    assert 0.5 < is_lost.mean() < 0.95

    prices = read_column(test_log, "true_top_bid")
    increments = np.random.default_rng(0).exponential(3, len(prices)).round(2)
    modified_log = write_uncensored_log(test_log, "modified.parquet", np.where(is_lost, prices + increments, prices))
    decisions = read_decisions(replay.run(modified_log, experiment, publisher_model, batch_size=4321))
    assert np.array_equal(decisions["bid:b"].to_numpy(), expected_decisions["bid:b"].to_numpy())


def test_daily_budget_is_paced_in_local_time_across_idle_hours_and_daylight_saving_change():
    # Daylight saving time began in Paris on March 30, 2025. No event is before 06:00, and 60% are after 18:00.
    rng = np.random.default_rng(2)
    days = np.repeat(np.arange(8), 6000)
    is_evening = rng.random(len(days)) < 0.6
    hours = np.where(is_evening, rng.uniform(18, 22, len(days)), rng.uniform(6, 18, len(days)))
    times = np.sort(np.datetime64("2025-03-24", "s") + ((days * 24 + hours) * 3600).astype(int))
    rows = [{"time": time, "price": rng.integers(1, 99), "pctr": rng.lognormal(-5, 0.5)} for time in times]
    experiment = {
        "log": {"timezone": "Europe/Paris"},
        "auction": {"type": "second-price"},
        "window": {"duration": "1d", "timezone": "Europe/Paris"},
        "bidders": {"b": {"budget": 30.0}},
    }
    windows = read_windows(replay.run(write_rows("log.csv", rows), experiment)).to_pylist()
    expected_utc_starts = ["2025-03-27T23", "2025-03-28T23", "2025-03-29T23", "2025-03-30T22"]
    assert [window["window_start"][:13] for window in windows] == expected_utc_starts
    for window in windows:
        assert 29.5 < window["spend"] <= 30
        assert window["expected_clicks"] > 0.98 * window["hindsight_clicks"]


@pytest.mark.training
class TestBuyerLog:
    """A buyer's log, which hides the price of every lost auction."""

    @pytest.fixture(scope="class")
    @staticmethod
    def logs(tmp_path_factory):
        return replay.synth(tmp_path_factory.mktemp("buyer") / "logs", 400_000, days=2, layout="buyer", seed=4)

    @pytest.fixture(scope="class")
    @staticmethod
    def summary(logs, tmp_path_factory):
        directory = tmp_path_factory.mktemp("buyer")
        bidders = {"logged": {"policy": "logged"}, "linear": {"policy": "linear", "scale": [0.5, 2]}}
        model = replay.train(logs[0], {"train": {"max_events": 200_000}, "bidders": bidders}, out=directory / "model")
        return replay.run(logs[1], model=model.path, out=directory / "run")

    def test_logged_bidder_reproduces_the_log(self, logs, summary):
        is_won = read_column(logs[1], "bid") >= read_column(logs[1], "true_top_bid")
        assert is_won.mean() == pytest.approx(0.05, abs=0.01)
        winning_bids_in_cents = (read_column(logs[1], "bid")[is_won] * 100).round()
        metrics = summary["bidders"]["logged"]
        assert metrics["spend"] == metrics["best_case"]["spend"] == winning_bids_in_cents.sum() / 100_000
        assert metrics["impressions"] == is_won.sum()
        assert metrics["clicks"] == len(read_column(logs[1].with_name("day-2.clicks.csv"), "id"))
        assert metrics["undetermined"] == 0

    def test_mean_pctr_matches_true_click_through_rate(self, logs, summary):
        expected_rate = read_column(logs[1], "true_ctr").mean()
        assert read_decisions(summary)["pctr"].to_numpy().mean() == pytest.approx(expected_rate, rel=0.1)

    @pytest.mark.parametrize("name", ["linear[scale=0.5]", "linear[scale=2]"])
    def test_true_win_count_is_between_worst_and_best_case(self, logs, summary, name):
        bids = read_decisions(summary)[f"bid:{name}"].to_numpy()
        true_win_count = (bids >= read_column(logs[1], "true_top_bid")).sum()
        worst_case, best_case = (summary["bidders"][name][scenario] for scenario in ("worst_case", "best_case"))
        assert worst_case["impressions"] < true_win_count < best_case["impressions"]
        assert best_case["impressions"] - worst_case["impressions"] == worst_case["undetermined"]
        assert worst_case["unknown_clicks"] < best_case["unknown_clicks"] <= best_case["impressions"]
