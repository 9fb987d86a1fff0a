"""Measures bid shading on censored logs of a first-price buyer, at the true prices of simulated markets."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from harness import parse_options, print_table

from bidreplay import replay

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

from hidden_markets import PRICE_FAMILIES, create_buyer_log, simulate_day

BUDGETS = ["1/2", "1/1", "3/1"]
VALUE_QUANTILE = 0.8
"""For surplus, a click is valued so that this quantile of the impressions' values equals the median price."""
LINEAR_SCALES = np.linspace(0.1, 1, 91)


def run_trial(seed, event_count, reveals_prices):
    """Return shading's relative gain in expected clicks at each budget, and two shares of the optimal surplus."""
    training_day, day = (simulate_day(seed, index, event_count) for index in (0, 1))
    value_per_click = float(np.median(day.prices) / np.quantile(day.pctr, VALUE_QUANTILE) / 1000)
    bidders = {
        "paced": {"budget": BUDGETS, "shade": [True, False]},
        "profit": {"objective": "profit", "value_per_click": value_per_click},
    }
    true_log = pa.table({**day.columns, "pctr": day.pctr, "price": day.prices})
    with TemporaryDirectory() as directory:
        training_log = create_buyer_log(training_day, reveals_prices=reveals_prices)
        model = replay.train(training_log, {"window": {"duration": "1d"}, "bidders": bidders}, out=f"{directory}/model")
        results = replay.run(true_log, model=model.path, out=f"{directory}/run")["bidders"]

    def get_clicks(budget, shade):
        return results[f"paced[budget={budget},shade={shade}]"]["expected_clicks"]

    gains = [get_clicks(budget, "true") / get_clicks(budget, "false") - 1 for budget in BUDGETS]
    values = 1000 * value_per_click * day.pctr
    optimum = np.maximum(values - day.prices, 0).sum()
    linear_surplus = max((1 - scale) * values[scale * values >= day.prices].sum() for scale in LINEAR_SCALES)
    return gains, [1000 * results["profit"]["expected_profit"] / optimum, linear_surplus / optimum]


def main():
    options = parse_options(__doc__, "shading", events=60_000, seeds=len(PRICE_FAMILIES))
    rows = []
    for title, reveals_prices in {"Half of the bids": True, "None": False}.items():
        for seed in range(options.seeds):
            gains, shares = run_trial(seed, options.events, reveals_prices)
            family = PRICE_FAMILIES[seed % len(PRICE_FAMILIES)]
            rows.append([title, family, *(f"{gain:+.1%}" for gain in gains), *(f"{share:.1%}" for share in shares)])
    header = ["Exact prices", "Market", *(f"Clicks, budget {budget}" for budget in BUDGETS), "Surplus", "Best linear"]
    print_table("Shading's gain over shade = false, and surplus as a share of the optimum", header, rows)


if __name__ == "__main__":
    main()
