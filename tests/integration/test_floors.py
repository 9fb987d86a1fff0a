"""Learned floor policies in local replays of synthetic logs, whose true prices are known."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import get_comparable_summary, read_column, read_decisions, rewrite_log, write_rows
from scipy.stats import norm

from bidreplay import replay
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.policy.price_curves import HAZARD_PREDICTOR, PriceGrid
from bidreplay.models.inference.predictor_set import PredictorSet
from bidreplay.models.storage import Model

pytestmark = pytest.mark.training


def read_feature(path, name):
    """Return a feature of a synthetic log as strings, with None for an empty value."""
    if name == "hour":
        return (read_column(path, "time").astype("datetime64[h]").astype(int) % 24).astype(str)
    return [value or None for value in read_column(path, name)]


def compute_brier_score(model, log, event_count=10_000):
    """Score the hazard network's probabilities that the true price reaches each of five CPMs."""
    features = {name: pa.array(read_feature(log, name)[:event_count], pa.string()) for name in model.encoder.features}
    predictors = PredictorSet.from_model(model, [HAZARD_PREDICTOR])
    curves = predictors.predict_with_curves(pa.record_batch(features))[HAZARD_PREDICTOR.key]
    cell_starts = PriceGrid.from_tuning_data(model.tuning_data).starts / MICROS_PER_CPM
    cells = np.minimum(cell_starts.searchsorted([0.75, 1, 1.5, 2, 3]), len(cell_starts) - 1)
    is_reached = read_column(log, "true_top_bid")[:event_count, None] >= cell_starts[cells]
    return np.mean((curves[:, cells] - is_reached) ** 2)


@pytest.mark.parametrize("is_censored", [True, False], ids=["censored", "uncensored"])
def test_calibration_restores_coverage_after_price_drop_at_any_batch_size(publisher_logs, publisher_model, is_censored):
    test_log = publisher_logs[1]
    prices = read_column(test_log, "true_top_bid")
    prices = np.where(np.arange(len(prices)) < 30_000, prices, prices * 0.7).round(2)
    is_sold = prices >= (read_column(test_log, "floor") if is_censored else 0)
    log = rewrite_log(test_log, "price_drop.parquet", price=prices, sold=is_sold, second=None)
    experiment = {"floors": {"calibrated": {"risk": 0.1}, "uncalibrated": {"risk": 0.1, "calibrate": False}}}
    decisions = read_decisions(replay.run(log, experiment, publisher_model))

    def compute_coverage(name, rows):
        is_covered = decisions[f"floor:{name}"].to_numpy() <= prices
        return is_covered[rows][is_sold[rows]].mean()

    assert compute_coverage("calibrated", slice(32_000, 35_000)) == pytest.approx(0.9, abs=0.02)
    assert compute_coverage("calibrated", slice(35_000, None)) == pytest.approx(0.9, abs=0.005)
    assert compute_coverage("uncalibrated", slice(35_000, None)) < 0.88
    assert read_decisions(replay.run(log, experiment, publisher_model, batch_size=777)) == decisions


@pytest.mark.parametrize("auction", ["first-price", "second-price"])
@pytest.mark.parametrize("second_column", ["second", "NULL"])
def test_bounds_contain_true_fill_and_revenue_on_censored_log(publisher_logs, publisher_model, auction, second_column):
    log = publisher_logs[1]
    policies = {
        "hazard": {"risk": [0.02, 0.1]},
        "fixed": {"policy": "fixed", "floor": [0, 0.8, 3]},
        "logged": {"policy": "logged"},
    }
    experiment = {"log": {"columns": {"second": second_column}}, "auction": {"type": auction}, "floors": policies}
    summary = replay.run(log, experiment, publisher_model)
    decisions = read_decisions(summary)
    top_bids = read_column(log, "true_top_bid")
    # No log has the second bid of an unsold event, so the bounds must hold for an arbitrary one.
    second_bids = np.where(read_column(log, "sold"), read_column(log, "second"), top_bids * 0.7)
    assert len(summary["floors"]) == 6
    for name, metrics in summary["floors"].items():
        floors = decisions[f"floor:{name}"].to_numpy()
        is_sold = floors <= top_bids
        payments = top_bids if auction == "first-price" else np.maximum(floors, second_bids)
        true_revenue = (payments * is_sold).sum() / 1000
        assert metrics["fill"]["low"] <= is_sold.mean() <= metrics["fill"]["high"]
        assert metrics["revenue"]["low"] - 1e-9 <= true_revenue <= metrics["revenue"]["high"] + 1e-9


def test_training_on_unsold_rows_improves_brier_score(publisher_logs, publisher_model):
    training_log, test_log = publisher_logs
    sold_only_model = replay.train(training_log, {"log": {"where": "sold = 1"}, "floors": {"a": {}}}, out="model")
    sold_only_score = compute_brier_score(sold_only_model, test_log)
    assert compute_brier_score(Model.open(publisher_model), test_log) < 0.85 * sold_only_score


def test_fill_target_holds_fill_at_one_minus_risk(publisher_logs, publisher_model):
    experiment = {"floors": {"a": {"risk": [0.2, 0.25], "target": "fill"}}}
    summary = replay.run(publisher_logs[1], experiment, publisher_model)
    estimates = [metrics["estimate"]["fill"] for metrics in summary["floors"].values()]
    assert estimates == pytest.approx([0.8, 0.75], abs=0.005)
    decisions, top_bids = read_decisions(summary), read_column(publisher_logs[1], "true_top_bid")
    true_fills = [
        np.mean((top_bids > 0) & (top_bids >= decisions[f"floor:{name}"].to_numpy())) for name in summary["floors"]
    ]
    assert true_fills == pytest.approx([0.8, 0.75], abs=0.03)


@pytest.mark.parametrize(
    ("auction", "min_ratio_to_no_floor"),
    [({"shading": 0.1}, 0.998), ({"shading": 0.4}, 1.005), ({"type": "second-price"}, 0.998)],
    ids=["low-shading", "high-shading", "second-price"],
)
def test_revenue_objective_earns_most_under_assumed_auction(
    publisher_logs, publisher_model, auction, min_ratio_to_no_floor
):
    top_bids = read_column(publisher_logs[1], "true_top_bid")
    second_bids = (top_bids * np.random.default_rng(0).beta(5, 2, len(top_bids))).round(2)
    log = rewrite_log(publisher_logs[1], "log.parquet", price=top_bids, second=second_bids, sold=None, floor=None)
    policies = {
        "revenue": {"maximize": "revenue"},
        "captured": {"risk": [0.1, 0.3]},
        "flat": {"policy": "fixed", "floor": [0, 0.5, 1]},
    }
    summary = replay.run(log, {"auction": auction, "floors": policies}, publisher_model)
    revenues = {name: metrics["revenue"]["low"] for name, metrics in summary["floors"].items()}
    optimized_revenue = revenues.pop("revenue")
    assert optimized_revenue > 0.998 * max(revenues.values())
    assert optimized_revenue > min_ratio_to_no_floor * revenues["flat[floor=0]"]


@pytest.mark.parametrize(
    ("cell_interval", "expected_probability"),
    [([0, 0], 1 / 2), ([1, 1], 1 / 8), ([2, 2], 3 / 8), ([0, 1], 5 / 8), ([1, 2], 1 / 2)],
)
def test_hazard_loss_is_negative_log_probability_of_interval(cell_interval, expected_probability):
    from bidreplay.models.predictors import hazard

    # Hazards of 1/2 and 1/4 give the three cells probabilities of 1/2, 1/8 and 3/8.
    logits = np.log(np.array([[1, 1 / 3]], np.float32))
    loss = float(hazard.compute_loss(np.array([cell_interval], np.float32), logits))
    assert np.exp(-loss) == pytest.approx(expected_probability, rel=1e-5)


class TestLogWithoutFeatures:
    """A log of prices alone, 30% of which are exactly 1.23."""

    @pytest.fixture
    def log(self):
        rng = np.random.default_rng(0)
        prices = np.where(rng.random(8000) < 0.3, 1.23, rng.lognormal(0.7, 0.6, 8000).round(4))
        return write_rows("log.csv", [{"price": price} for price in prices])

    @pytest.fixture
    def experiment(self):
        return {"floors": {"a": {"risk": 0.2, "calibrate": False}}}

    def test_hazard_floor_equals_the_point_mass(self, log, experiment):
        assert set(read_decisions(replay.run(log, experiment))["floor:a"].to_pylist()) == {1.23}

    def test_training_and_replay_are_deterministic(self, log, experiment):
        expected_summary = get_comparable_summary(replay.run(log, experiment))
        assert get_comparable_summary(replay.run(log, experiment)) == expected_summary

    def test_default_policy_is_hazard(self, log):
        assert next(iter(replay.run(log)["floors"])) == "hazard[risk=0.02]"


INTERVAL_ESTIMATORS = ["mve", "lube", "qd", "quantile", "bootstrap"]


class TestIntervalEstimators:
    """Logs with Gaussian prices: N(100, 20) in the premium slot, and N(40, 5) in the other. The risk is 0.3."""

    @pytest.fixture(scope="class")
    @staticmethod
    def logs(tmp_path_factory):
        directory = tmp_path_factory.mktemp("gaussian")
        rng = np.random.default_rng(0)
        paths = {}
        for name, price_scale in {"training": 1, "stationary": 1, "price_drop": 0.85}.items():
            is_premium = rng.random(6000) < 0.5
            prices = price_scale * np.where(is_premium, rng.normal(100, 20, 6000), rng.normal(40, 5, 6000))
            rows = [{"slot": slot, "price": round(price, 2)} for slot, price in zip(is_premium, prices, strict=True)]
            paths[name] = write_rows(directory / f"{name}.csv", rows)
        return paths

    @pytest.fixture(scope="class")
    @staticmethod
    def summaries(logs, tmp_path_factory):
        directory = tmp_path_factory.mktemp("gaussian")
        policies = {policy: {"policy": policy, "calibrate": [False, True]} for policy in INTERVAL_ESTIMATORS}
        policies["bootstrap"]["networks"] = 2
        model = replay.train(logs["training"], {"floors": policies}, out=directory / "model")
        return {
            name: replay.run(logs[name], model=model.path, out=directory / name)
            for name in ("stationary", "price_drop")
        }

    @pytest.mark.parametrize("policy", ["mve", "bootstrap", "quantile"])
    def test_floor_matches_gaussian_quantile(self, logs, summaries, policy):
        is_premium = read_column(logs["stationary"], "slot")
        expected_floors = np.where(is_premium, norm.ppf(0.3, 100, 20), norm.ppf(0.3, 40, 5))
        floors = read_decisions(summaries["stationary"])[f"floor:{policy}[calibrate=false]"].to_numpy()
        assert floors == pytest.approx(expected_floors, rel=0.04)

    @pytest.mark.parametrize("policy", INTERVAL_ESTIMATORS)
    def test_uncalibrated_floor_holds_coverage_on_stationary_prices(self, summaries, policy):
        metrics = summaries["stationary"]["floors"][f"{policy}[calibrate=false]"]
        assert metrics["picp"] > 0.65
        assert metrics["captured"] > 40

    @pytest.mark.parametrize("policy", INTERVAL_ESTIMATORS)
    def test_only_calibrated_floor_holds_coverage_after_price_drop(self, summaries, policy):
        floors = summaries["price_drop"]["floors"]
        assert floors[f"{policy}[calibrate=false]"]["picp"] < 0.6
        assert floors[f"{policy}[calibrate=true]"]["picp"] == pytest.approx(0.7, abs=0.03)
