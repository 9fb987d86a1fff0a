"""Measures the floor loop against the ground truth of two simulated markets."""

import sys
from pathlib import Path

import numpy as np
from harness import parse_options, print_table

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

from floor_markets import ProductMarket, SecondMarket, fit_ideal_floors, measure_file, run_loop

MAX_FILL_LOSS = 0.1
WEEK_MARKETS = {
    "`synth`, 30% respond": lambda seed: ProductMarket(seed, 0.3),
    "`synth`, 60% respond": lambda seed: ProductMarket(seed, 0.6),
    "Second, 10% respond, large fallback": lambda seed: SecondMarket(seed, 0.1, fallback_ratio=0.3),
    "Second, 30% respond": lambda seed: SecondMarket(seed, 0.3),
    "Second, 60% respond": lambda seed: SecondMarket(seed, 0.6),
    "`synth`, none respond": lambda seed: ProductMarket(seed, 0),
    "Second, none respond": lambda seed: SecondMarket(seed, 0),
}
MONTH_MARKETS = ("`synth`, 60% respond", "Second, 60% respond")
MONTH_DAYS = 30
DAYS_AFTER_STOP = 4
WEEK_COLUMNS = ["Market", "Ideal lift", "Lift of `best.json`", "Lowest", "Share of ideal", "Lowest share", "Worst file"]
MONTH_COLUMNS = ["Market", "Lift of the file", "Highest fill loss of the file", "Of the best rules"]
MONTH_COLUMNS += [f"Worst lift on day {day + 1}" for day in range(DAYS_AFTER_STOP)]


def measure_week(market, request_count):
    """Return the lifts of the best rules and of the ideal floors after five days, and the lowest lift of a file."""
    steps = list(run_loop(market, 5, request_count))
    ideal_floors = fit_ideal_floors(market.draw_day(5, 2 * request_count), MAX_FILL_LOSS)
    next_day = market.draw_day(5, request_count + 1)  # Another size gives other requests.
    best_lift, ideal_lift = (next_day.measure_rules(rules)[0] for rules in (steps[-1][2].best.rules, ideal_floors))
    return best_lift, ideal_lift, min(measure_file(day, groups)[0] for day, groups, _ in steps[1:])


def summarize_weeks(results):
    best_lifts, ideal_lifts, file_lifts = np.array(results).T
    has_gain = ideal_lifts.mean() > 0.002
    shares = (
        [f"{best_lifts.sum() / ideal_lifts.sum():.0%}", f"{(best_lifts / ideal_lifts).min():.0%}"]
        if has_gain
        else ["-"] * 2
    )
    lifts = ideal_lifts.mean(), best_lifts.mean(), best_lifts.min()
    return [*(f"{lift:+.2%}" for lift in lifts), *shares, f"{file_lifts.min():+.2%}"]


def measure_month(market, request_count):
    """Return each day's true lift and fill loss, for the whole file and then for the best rules."""
    results = []
    for day, groups, _ in run_loop(market, MONTH_DAYS + DAYS_AFTER_STOP, request_count, stop_day=MONTH_DAYS):
        best_rules = [rules for name, (_, rules) in groups.items() if "best" in name]
        results.append([*measure_file(day, groups), *(day.measure_rules(best_rules[0]) if best_rules else (0, 0))])
    return results


def summarize_months(results):
    file_lifts, file_losses, _, best_losses = np.array(results).transpose(2, 0, 1)
    month_cells = [f"{losses[:, :MONTH_DAYS].max():.1%}" for losses in (file_losses, best_losses)]
    stop_cells = [f"{lift:+.1%}" for lift in file_lifts[:, MONTH_DAYS:].min(axis=0)]
    return [f"{file_lifts[:, 5:MONTH_DAYS].mean():+.1%}", *month_cells, *stop_cells]


def main():
    options = parse_options(__doc__, "floor_loop", seeds=10, first_seed=100, requests=200_000, month_requests=100_000)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for name, create_market in WEEK_MARKETS.items():
        results = [measure_week(create_market(seed), options.requests) for seed in seeds]
        print_table("Five days", WEEK_COLUMNS, [[name, *summarize_weeks(results)]])
    for name in MONTH_MARKETS:
        results = [measure_month(WEEK_MARKETS[name](seed), options.month_requests) for seed in seeds]
        print_table(
            "Thirty days, after which buyers stop responding", MONTH_COLUMNS, [[name, *summarize_months(results)]]
        )


if __name__ == "__main__":
    main()
