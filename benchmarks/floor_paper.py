"""Reproduces the experiments of Kalra et al. on synthetic logs, and on the iPinYou week censored by random floors."""

import json
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from harness import find_week_logs, parse_options, print_table

from bidreplay import replay

RISKS = [0.1, 0.2, 0.3, 0.4]
METHODS = {
    "qd-cox": {"policy": "qd-cox", "risk": RISKS},
    "qd": {"policy": "qd", "risk": [0.3]},
    "lube": {"policy": "lube", "risk": [0.3]},
    "mve": {"policy": "mve", "risk": RISKS},
    "bootstrap": {"policy": "bootstrap", "risk": RISKS},
    "quantile": {"policy": "quantile", "risk": RISKS},
    "hazard": {"policy": "hazard", "risk": RISKS},
}
SENSITIVITY_SWEEPS = {
    "lambda": {"policy": "qd-cox", "coverage_weight": [5, 20]},
    "mu": {"policy": "qd-cox", "cox_weight": [0.001, 0.1]},
}
REFERENCE_POLICY = "qd-cox[risk=0.3]"
SYNTHETIC_EVENT_COUNT = 100_000


class Dataset(NamedTuple):
    training_logs: list[Path]
    test_log: Path
    censored_columns: dict[str, str]
    """The `log.columns` table under which the price of an unsold event is hidden."""
    true_columns: dict[str, str]
    """The `log.columns` table under which every price is known."""


def prepare_synthetic_dataset(directory, seed):
    log_directory = directory / "logs"
    if not log_directory.exists():
        replay.synth(log_directory, SYNTHETIC_EVENT_COUNT, days=2, seed=seed)
    true_columns = {"price": "true_top_bid", "sold": "1"}
    return Dataset([log_directory / "day-1.csv"], log_directory / "day-2.csv", {}, true_columns)


def prepare_ipinyou_dataset(directory, seed):
    random_floor = f"md5_number_lower(id || '{seed}') % 120"
    return Dataset(*find_week_logs(), {"floor": random_floor, "sold": f"price >= {random_floor}"}, {})


def evaluate_policies(directory, prepare_dataset, seed):
    """Train on the censored log, and return each policy's metrics on the "censored" and the "true" test log."""
    dataset = prepare_dataset(directory, seed)

    def build_experiment(columns):
        return {"log": {"columns": columns}, "train": {"seed": seed}, "floors": METHODS | SENSITIVITY_SWEEPS}

    model = directory / "model"
    if not model.exists():
        replay.train(dataset.training_logs, build_experiment(dataset.censored_columns), out=model)
    metrics_by_view = {}
    for view, columns in (("censored", dataset.censored_columns), ("true", dataset.true_columns)):
        if not (directory / view).exists():
            replay.run(dataset.test_log, build_experiment(columns), model, out=directory / view)
        metrics_by_view[view] = json.loads((directory / view / "summary.json").read_text())["floors"]
    return metrics_by_view


def collect_metric(seed_results, policy, metric, view="censored"):
    """Return the value of one metric under each seed."""
    return np.array([result[view][policy][metric] for result in seed_results])


def print_results(title, seed_results, price_digits):
    """Print the mean over seeds of every method at risk 0.3, and of every variant of `qd-cox` and `hazard`."""
    policies = [f"{method}[risk=0.3]" for method in METHODS]
    policies += [
        policy
        for policy in seed_results[0]["censored"]
        if policy.startswith((*SENSITIVITY_SWEEPS, "qd-cox", "hazard")) and policy not in policies
    ]
    columns = {
        "PICP": ("picp", "censored", 3),
        "MORP": ("morp", "censored", price_digits),
        "CORP": ("corp", "censored", price_digits),
        "Captured": ("captured", "censored", price_digits),
        "True fill": ("picp", "true", 3),
        "True captured": ("captured", "true", price_digits),
    }
    reference_corp = collect_metric(seed_results, REFERENCE_POLICY, "corp")
    rows = []
    for policy in policies:
        cells = [
            f"{collect_metric(seed_results, policy, metric, view).mean():.{digits}f}"
            for metric, view, digits in columns.values()
        ]
        win_count = np.count_nonzero(collect_metric(seed_results, policy, "corp") > reference_corp)
        rows.append([f"`{policy}`", *cells, f"{win_count} of {len(seed_results)}"])
    print_table(title, ["Policy", *columns, "CORP above `qd-cox`"], rows)


def plot_tradeoff(axis, title, seed_results):
    """Plot `captured` against PICP, with one line for each method and one point for each risk."""
    for method in METHODS:
        policies = [policy for policy in seed_results[0]["censored"] if policy.startswith(f"{method}[")]
        picp = [collect_metric(seed_results, policy, "picp").mean() for policy in policies]
        captured = [collect_metric(seed_results, policy, "captured").mean() for policy in policies]
        axis.plot(picp, captured, marker="o", label=method)
    axis.set(title=title, xlabel="PICP (share of sold events covered)", ylabel="Captured (CPM)")
    axis.grid(alpha=0.3)


def main():
    options = parse_options(__doc__, "floor_paper", seeds=3)
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    datasets = [
        ("synthetic", "Synthetic", prepare_synthetic_dataset, 2),
        ("ipinyou", "iPinYou, censored", prepare_ipinyou_dataset, 1),
    ]
    for (name, title, prepare_dataset, price_digits), axis in zip(datasets, axes, strict=True):
        seed_results = [
            evaluate_policies(options.out / f"{name}-{seed}", prepare_dataset, seed) for seed in range(options.seeds)
        ]
        print_results(title, seed_results, price_digits)
        plot_tradeoff(axis, title, seed_results)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(options.out / "floor-paper.png", dpi=100)


if __name__ == "__main__":
    main()
