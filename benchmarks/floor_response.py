"""Measures a replay's verdicts under the measured buyer response, against the truth for floors set per request."""

import shutil

import numpy as np
import pyarrow.parquet as pq
from harness import parse_options, print_table

from bidreplay import replay
from bidreplay.replay.synthetic.header_bidding import HeaderBiddingMarket

RISKS = [0.02, 0.05, 0.1, 0.2, 0.3, 0.5]
EXPERIMENT = {"floors": {"hazard": {"risk": RISKS}}}
REQUEST_COUNT = 100_000
"""At most one chunk of the generator, so that a day can be drawn again in memory."""


def run_trial(directory, seed, responsiveness):
    """Return each risk's estimated lift, the ends of its interval, and its true lift."""
    options = {"layout": "prebid", "file_format": "parquet", "seed": seed, "responsiveness": responsiveness}
    first_day = replay.synth(directory / "before", REQUEST_COUNT, **options)
    replay.optimize(first_day, out=directory / "loop")
    replay.train(first_day, EXPERIMENT, out=directory / "model")
    floors = directory / "loop/floors.json"
    test_days = replay.synth(directory / "test", 2 * REQUEST_COUNT, days=2, first_day=2, floors=floors, **options)
    summary = replay.run(test_days, model=directory / "model", out=directory / "run")

    decisions = pq.read_table(directory / "run/decisions")
    days = [HeaderBiddingMarket(seed, responsiveness).draw_requests(index, 0, REQUEST_COUNT) for index in (1, 2)]

    def compute_revenue(floors):
        day_floors = zip(days, np.split(np.floor(floors * 1e4) / 1e4, len(days)), strict=True)
        return sum(requests.clear_auctions(floors).revenues.sum() for requests, floors in day_floors)

    unfloored_revenue = compute_revenue(np.zeros(len(decisions)))
    results = []
    for name, verdict in summary["verdicts"]["floors"].items():
        true_lift = compute_revenue(decisions[f"floor:{name}"].to_numpy()) / unfloored_revenue - 1
        results.append([verdict["relative"]["low"], *verdict["relative_interval"].values(), true_lift])
    return results


def main():
    options = parse_options(__doc__, "floor_response", seeds=3, first_seed=100, responsiveness=[0.0, 0.3, 0.8])
    columns = [
        "Buyers who respond",
        "Coverage",
        "Wrong verdicts",
        "Median error",
        "Best true lift",
        "Of the chosen risk",
    ]
    for responsiveness in options.responsiveness:
        trials = []
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            shutil.rmtree(options.out / "trial", ignore_errors=True)
            trials.append(run_trial(options.out / "trial", seed, responsiveness))
        estimates, lows, highs, truths = np.array(trials).transpose(2, 0, 1)
        chosen_truths = truths[np.arange(len(trials)), estimates.argmax(axis=1)]
        row = [
            f"{responsiveness:.0%}",
            f"{((lows <= truths) & (truths <= highs)).sum()} of {truths.size}",
            ((lows > 0) & (truths < 0) | (highs < 0) & (truths > 0)).sum(),
            f"{np.median(np.abs(estimates - truths)):.1%}",
            f"{truths.max(axis=1).mean():+.1%}",
            f"{chosen_truths.mean():+.1%}",
        ]
        print_table(f"`hazard` at the risks {RISKS}", columns, [row])


if __name__ == "__main__":
    main()
