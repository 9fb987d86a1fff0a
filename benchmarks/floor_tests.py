"""Measures the error rates of `analyze`, and the traffic that it needs beside gbstats.

gbstats pins an old NumPy that it does not need, so install it with `pip install --no-deps gbstats`.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from gbstats.frequentist.tests import SequentialConfig, SequentialTwoSidedTTest
from gbstats.models.statistics import SampleMeanStatistic
from harness import parse_options, print_table
from scipy.optimize import brentq

from bidreplay.engine.floor_loop.control import NO_FLOORS
from bidreplay.engine.floor_tests.analysis import analyze_test
from bidreplay.engine.floor_tests.confidence_sequence import compute_margin
from bidreplay.engine.floor_tests.split import check_split

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

from floor_markets import ProductMarket, SecondMarket, build_arm_log, record_day

MARKETS = {"`synth`": lambda seed: ProductMarket(seed, 0.6), "Second": lambda seed: SecondMarket(seed, 0.6)}
TESTED_RULES = replace(NO_FLOORS, fields=["mediaType"], floors={("*",): 0.25, ("video",): 0.8})
DAY_COUNT = 30
TRUE_LIFT = 0.02


def analyze_days(day_tables):
    log = build_arm_log(day_tables)
    return analyze_test(log, "control", check_split(log, []))["arms"]["test"]


def run_daily_looks(market, rules, request_count):
    """Test `rules` with a new weight each day. Return whether any look had a verdict, and any missed the truth."""
    rng = np.random.default_rng(market.seed)
    day_tables, weighted_revenues = [], np.zeros(2)
    has_verdict = has_miss = False
    for day_index in range(DAY_COUNT):
        day = market.draw_day(day_index, request_count)
        weight = int(rng.choice([10, 30, 50, 80]))
        day_tables.append(record_day(day, day_index, {"control": (100 - weight, NO_FLOORS), "test": (weight, rules)}))
        revenues = [day.compute_results(day.match_floors(rule_set))[0].sum() for rule_set in (rules, NO_FLOORS)]
        weighted_revenues += weight * (100 - weight) * np.array(revenues)
        arm = analyze_days(day_tables)
        has_verdict |= arm["verdict"] in {"better", "worse"}
        if arm["lift"]["low"] is not None:
            has_miss |= not arm["lift"]["low"] <= weighted_revenues[0] / weighted_revenues[1] - 1 <= arm["lift"]["high"]
    return has_verdict, has_miss


def compute_needed_requests(market, request_count):
    """Return the requests at which an even split shows `TRUE_LIFT`: for bidreplay, gbstats, and a tuned gbstats."""
    day_table = record_day(market.draw_day(0, request_count), 0, {"control": (50, NO_FLOORS), "test": (50, NO_FLOORS)})
    lift = analyze_days([day_table])["lift"]
    standard_error = brentq(lambda error: compute_margin(error, 1) - (lift["high"] - lift["estimate"]), 1e-6, 1)
    revenues = day_table["revenue"].to_numpy() / 1e6

    def compute_gbstats_margin(count, **config):
        sums = {"sum": revenues.mean() * count / 2, "sum_squares": (revenues**2).mean() * count / 2}
        statistic = SampleMeanStatistic(n=int(count / 2), **sums)
        low, high = SequentialTwoSidedTTest(statistic, statistic, SequentialConfig(**config)).confidence_interval
        return (high - low) / 2

    margin_functions = [
        lambda count: compute_margin(standard_error * np.sqrt(request_count / count), 1),
        compute_gbstats_margin,
        lambda count: compute_gbstats_margin(count, sequential_tuning_parameter=count),
    ]
    return [brentq(lambda count, f=function: f(count) - TRUE_LIFT, 1e3, 1e9) for function in margin_functions]


def main():
    options = parse_options(__doc__, "floor_tests", seeds=50, first_seed=100, requests=3000)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    rows = []
    for name, create_market in MARKETS.items():
        counts = np.mean([compute_needed_requests(create_market(seed), 200_000) for seed in seeds[:10]], axis=0)
        rows.append(
            [name, *(f"{count:,.0f}" for count in counts), *(f"{counts[0] / count:.2f}" for count in counts[1:])]
        )
    columns = ["Market", "bidreplay", "gbstats", "gbstats, tuned", "Ratio", "Ratio to tuned"]
    print_table(f"Requests for a verdict on a lift of {TRUE_LIFT:.0%}", columns, rows)
    for name, create_market in MARKETS.items():
        verdict_count, _ = np.sum(
            [run_daily_looks(create_market(seed), NO_FLOORS, options.requests) for seed in seeds], 0
        )
        _, miss_count = np.sum(
            [run_daily_looks(create_market(seed), TESTED_RULES, options.requests) for seed in seeds], 0
        )
        columns = [
            "Market",
            "Tests",
            "A/A tests with a verdict at any look",
            "A/B tests that miss the truth at any look",
        ]
        print_table(f"{DAY_COUNT} daily looks", columns, [[name, len(seeds), verdict_count, miss_count]])


if __name__ == "__main__":
    main()
