"""Measures estimates against the ground truth of simulated markets whose prices are not log-normal."""

import sys
from pathlib import Path

import numpy as np
from harness import parse_options, print_table

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

from estimate_trials import run_buyer_trials, run_publisher_trials

LOGS = {
    "Buyer, first price": (run_buyer_trials, {}),
    "Publisher": (run_publisher_trials, {}),
    "Buyer with a private signal": (run_buyer_trials, {"signal_weight": 2}),
    "Buyer, second price": (run_buyer_trials, {"auction": "second-price"}),
    "Buyer, wins and losses only": (run_buyer_trials, {"reveals_prices": False}),
    "Publisher with constant floors": (run_publisher_trials, {"explores": False}),
}
COLUMNS = [
    "Log",
    "Seeds",
    "Verdicts",
    "Wrong verdicts",
    "Median error",
    "Largest error",
    "Coverage",
    "Coverage of all",
    "Largest error of published spend",
]


def summarize_trials(trials):
    """Return the `COLUMNS` after "Seeds". The errors and "Coverage" include only the trials with a verdict."""
    decided_trials = [trial for trial in trials if trial.has_verdict]
    estimates = [estimate for trial in decided_trials for estimate in trial.estimates]
    errors = np.abs([estimate.relative_error for estimate in estimates] or [np.nan])
    return [
        f"{len(decided_trials)} of {len(trials)}",
        sum(trial.is_verdict_wrong for trial in trials),
        f"{np.median(errors):.1%}",
        f"{errors.max():.1%}",
        f"{np.mean([estimate.is_covered for estimate in estimates] or [np.nan]):.0%}",
        f"{np.mean([estimate.is_covered for trial in trials for estimate in trial.estimates]):.0%}",
        f"{max((abs(trial.published_spend_error) for trial in decided_trials), default=np.nan):.1%}",
    ]


def main():
    options = parse_options(__doc__, "estimates", events=60_000, seeds=20, variant_seeds=8, first_seed=200)
    for index, (name, (run_trials, log_options)) in enumerate(LOGS.items()):
        seed_count = options.seeds if index < 2 else options.variant_seeds
        seeds = range(options.first_seed, options.first_seed + seed_count)
        trials = [trial for seed in seeds for trial in run_trials(seed, options.events, **log_options)]
        print_table(name, COLUMNS, [[name, seed_count, *summarize_trials(trials)]])


if __name__ == "__main__":
    main()
