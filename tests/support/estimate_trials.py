"""Replays simulated logs that hide prices, and compares each estimate with the simulator's ground truth."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from hidden_markets import create_buyer_log, create_publisher_log, reveal_prices, simulate_day

from bidreplay import replay

BIDDERS = {
    "paced": {"budget": ["1/2", "1/1", "3/2"], "shade": False, "judge_by": "clicks"},
    "lower": {"policy": "column", "column": "bid * 0.8", "judge_by": "clicks"},
    "higher": {"policy": "column", "column": "bid * 1.3", "judge_by": "clicks"},
    "flat": {"policy": "column", "column": "1.0", "judge_by": "clicks"},
}
FLOORS = {
    "scaled": {"policy": "column", "column": ["floor * 0.3", "floor * 0.7"]},
    "flat": {"policy": "fixed", "floor": [0.1, 1.0]},
}


class Estimate(NamedTuple):
    metric: str
    value: float
    interval: dict
    true_value: float

    @property
    def relative_error(self):
        return self.value / self.true_value - 1

    @property
    def is_covered(self):
        return self.interval["low"] - 1e-9 <= self.true_value <= self.interval["high"] + 1e-9


class Trial(NamedTuple):
    """The results of one policy on one simulated day."""

    policy: str
    verdict: dict
    estimates: list[Estimate]
    true_difference: float
    published_spend_error: float = 0
    """How much more the published bids spend at the true prices than is reported, as a share."""

    @property
    def has_verdict(self):
        return self.verdict["verdict"] != "not enough evidence"

    @property
    def is_verdict_wrong(self):
        return self.has_verdict and self.verdict["verdict"].endswith("better") != (self.true_difference > 0)


def run_buyer_trials(seed, event_count, auction="first-price", **log_options):
    """Train on one day of a buyer's log, replay the next, and return a trial for each of `BIDDERS`."""
    days = [simulate_day(seed, day, event_count) for day in (0, 1)]
    training_log, log = (create_buyer_log(day, auction, **log_options) for day in days)
    experiment = {"auction": {"type": auction}, "window": {"duration": "1d"}, "bidders": BIDDERS}
    with TemporaryDirectory() as directory:
        model = replay.train(training_log, experiment, out=Path(directory, "model")).path
        summary = replay.run(log, experiment, model, out=Path(directory, "run"))
        truth = replay.run(reveal_prices(log, days[1]), experiment, model, out=Path(directory, "truth"))["bidders"]
        decisions = pq.read_table(Path(directory, "run", "decisions"))

    prices, logged_clicks = days[1].prices, days[1].pctr @ log["won"].to_numpy()
    trials = []
    for name, metrics in summary["bidders"].items():
        bids = decisions[f"bid:{name}"].to_numpy()
        published_spend = np.where(bids >= prices, bids if auction == "first-price" else prices, 0).sum() / 1000
        estimates = [
            Estimate(metric, metrics[metric], metrics["intervals"][metric], truth[name][metric])
            for metric in ("expected_clicks", "spend")
        ]
        true_difference = truth[name]["expected_clicks"] - logged_clicks
        spend_error = published_spend / metrics["spend"] - 1
        trials.append(Trial(name, summary["verdicts"]["bidders"][name], estimates, true_difference, spend_error))
    return trials


def run_publisher_trials(seed, event_count, **log_options):
    """Train on one day of a publisher's log, replay the next, and return a trial for each of `FLOORS`."""
    days = [simulate_day(seed, day, event_count, no_bid_share=0.1 * (seed % 3)) for day in (0, 1)]
    training_log, log = (create_publisher_log(day, **log_options) for day in days)
    experiment = {"auction": {"shading": 0.0}, "floors": FLOORS}
    with TemporaryDirectory() as directory:
        model = replay.train(training_log, experiment, out=Path(directory, "model")).path
        summary = replay.run(log, experiment, model, out=Path(directory, "run"))
        decisions = pq.read_table(Path(directory, "run", "decisions"))

    prices = days[1].prices
    logged_revenue = prices @ log["sold"].to_numpy() / 1000
    trials = []
    for name, metrics in summary["floors"].items():
        is_sold, estimate = prices >= decisions[f"floor:{name}"].to_numpy(), metrics["estimate"]
        true_values = {"fill": is_sold.mean(), "revenue": prices @ is_sold / 1000}
        estimates = [
            Estimate(key, estimate[key], estimate[f"{key}_interval"], value) for key, value in true_values.items()
        ]
        trials.append(
            Trial(name, summary["verdicts"]["floors"][name], estimates, true_values["revenue"] - logged_revenue)
        )
    return trials
