"""Reproduces table 7.1 and the distribution plots of Fan's thesis for every bidder, and measures bid shading."""

import json

import matplotlib.pyplot as plt
import numpy as np
import pyarrow.parquet as pq
from harness import iter_advertisers, parse_options, print_table

from bidreplay import replay

BUDGETS = ["1/1", "1/2", "1/4", "1/8", "1/16", "1/32"]
GAUSSIAN_BIDDERS = {f"{name} (Gaussian)": {"policy": name, "tune": "gaussian"} for name in ("rap", "rnp", "rar", "rnr")}
BIDDERS = {
    **GAUSSIAN_BIDDERS,
    **{name: {"policy": name} for name in ("rap", "rnp", "rar", "rnr", "linear", "rmp")},
    "rmp (neutral)": {"policy": "rmp", "aversion": 0},
    **{f"ortb (form {form})": {"policy": "ortb", "form": form} for form in (1, 2)},
    "paced": {"policy": "paced"},
    "paced (profit)": {"policy": "paced", "objective": "profit"},
}
HIGHLIGHTED_BIDDERS = [*GAUSSIAN_BIDDERS, "linear", "rmp", "ortb (form 1)", "paced"]
SHADING_BUDGETS = ["1/32", "1/8", "1/1"]
SHADING_EVENT_COUNT = 400_000


def train_and_replay(directory, training_log, test_log, experiment):
    """Return the metrics by bidder. A model or run that is already in `directory` is reused."""
    if not (directory / "model").exists():
        replay.train(training_log, experiment, out=directory / "model")
    if not (directory / "run").exists():
        replay.run(test_log, experiment, directory / "model", out=directory / "run")
    return json.loads((directory / "run/summary.json").read_text())["bidders"]


def format_ratio(value):
    return "-" if value is None else f"{value:.2f}"


def print_thesis_tables(advertiser, metrics_by_bidder):
    formatters = {
        "Clicks per window": lambda metrics: f"{metrics['window_mean']['clicks']:.2f}",
        "Expected clicks / hindsight optimum": lambda metrics: (
            f"{metrics['expected_clicks'] / metrics['hindsight_clicks']:.3f}"
        ),
        "Impression rate": lambda metrics: f"{metrics['impression_rate']:.1%}",
        "Sharpe ratio of profit": lambda metrics: format_ratio(metrics["sharpe_profit"]),
        "Sharpe ratio of revenue": lambda metrics: format_ratio(metrics["sharpe_revenue"]),
        "Early stops": lambda metrics: f"{metrics['early_stop_rate']:.0%}",
    }
    for title, format_cell in formatters.items():
        rows = [
            [name, *(format_cell(metrics_by_bidder[f"{name}[budget={budget}]"]) for budget in BUDGETS)]
            for name in BIDDERS
        ]
        print_table(f"{advertiser}: {title}", ["Bidder", *BUDGETS], rows)


def plot_distributions(run_directory, image_path):
    """Plot the distribution over windows of each bidder's profit, revenue and spend, at a high and a low budget."""
    all_windows = pq.read_table(run_directory / "windows.parquet").to_pylist()
    figure, axes = plt.subplots(2, 3, figsize=(11, 5.5), layout="constrained", sharey=True)
    for budget, row_axes in zip(("1/2", "1/32"), axes, strict=True):
        for metric, axis in zip(("profit", "revenue", "spend"), row_axes, strict=True):
            for name in BIDDERS:
                windows = [window for window in all_windows if window["policy"] == f"{name}[budget={budget}]"]
                style = {"label": name} if name in HIGHLIGHTED_BIDDERS else {"color": "0.85", "zorder": 0}
                axis.ecdf([window[metric] for window in windows], **style)
            axis.set(xlabel=f"{metric.capitalize()} in a window (fen), budget {budget}")
        row_axes[0].set(ylabel="Share of windows")
        row_axes[-1].axvline(windows[0]["budget"], color="black", linestyle=":", label="the budget")
    figure.legend(*axes[0][-1].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(image_path, dpi=100)


def compute_shading_gains(directory, seed):
    """Return, for each budget, the expected profit of `paced` divided by that of the best `linear` scale.

    The log is a synthetic first-price log, which is read with its true prices and click rates.
    """
    log_directory = directory / "logs"
    if not log_directory.exists():
        replay.synth(log_directory, SHADING_EVENT_COUNT, days=2, seed=seed)
    campaign = {"value_per_click": 0.6, "budget": SHADING_BUDGETS}
    scales = np.geomspace(0.08, 1, 60).round(4).tolist()
    experiment = {
        "log": {"columns": {"pctr": "true_ctr", "price": "true_top_bid", "sold": "1", "floor": "0"}},
        "bidders": {
            "paced": campaign | {"objective": "profit"},
            "linear": campaign | {"policy": "linear", "when_short": "cap", "scale": scales},
        },
    }
    metrics = train_and_replay(directory, log_directory / "day-1.csv", log_directory / "day-2.csv", experiment)
    gains = []
    for budget in SHADING_BUDGETS:
        linear_profit = max(metrics[f"linear[budget={budget},scale={scale}]"]["expected_profit"] for scale in scales)
        gains.append(metrics[f"paced[budget={budget}]"]["expected_profit"] / linear_profit)
    return gains


def main():
    options = parse_options(__doc__, "bidding_thesis", seeds=3)
    for advertiser, training_log, test_log, column_names in iter_advertisers(options.out):
        experiment = {
            "log": {"names": column_names},
            "auction": {"type": "second-price"},
            "bidders": {name: table | {"budget": BUDGETS} for name, table in BIDDERS.items()},
        }
        directory = options.out / advertiser
        print_thesis_tables(advertiser, train_and_replay(directory, training_log, test_log, experiment))
        plot_distributions(directory / "run", options.out / f"thesis-{advertiser}.png")
    rows = [
        [seed, *map(format_ratio, compute_shading_gains(options.out / f"shading-{seed}", seed))]
        for seed in range(options.seeds)
    ]
    print_table("Expected profit of paced / that of the best linear scale", ["Seed", *SHADING_BUDGETS], rows)


if __name__ == "__main__":
    main()
