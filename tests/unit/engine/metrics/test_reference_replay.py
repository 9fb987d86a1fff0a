"""The metrics of a whole replay, against the reference implementation."""

import random
import statistics
from dataclasses import dataclass
from itertools import batched

import pytest
import reference
from helpers import get_comparable_summary, read_windows, write_rows

from bidreplay import replay

WINDOW_SIZE = 100
FULL_WINDOW_COUNT = 25
EVENT_COUNT = FULL_WINDOW_COUNT * WINDOW_SIZE + 50
"""The last window is partial, so it counts in totals but not in statistics over windows."""
IMPRESSIONS_PER_CPM = 1000
VALUE_PER_CLICK = 1


@dataclass(frozen=True)
class ReplayCase:
    seed: int
    auction: str
    when_short: str
    budget: int

    @property
    def experiment(self):
        bidder = {"value_per_click": VALUE_PER_CLICK, "budget": self.budget, "when_short": self.when_short}
        return {
            "auction": {"type": self.auction},
            "window": {"events": WINDOW_SIZE},
            "floors": {"logged": {"policy": "logged"}},
            "bidders": {"b": {"policy": "linear", **bidder}},
        }


@pytest.fixture(
    scope="module",
    params=[
        ReplayCase(seed=0, auction="first-price", when_short="stop", budget=9),
        ReplayCase(seed=1, auction="second-price", when_short="stop", budget=4),
        ReplayCase(seed=2, auction="first-price", when_short="cap", budget=9),
        ReplayCase(seed=3, auction="second-price", when_short="cap", budget=4),
    ],
    ids=lambda case: f"{case.auction}-{case.when_short}",
)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def rows(case):
    rng = random.Random(case.seed)
    return [
        {
            "price": rng.randint(1, 120),
            "floor": round(rng.lognormvariate(3, 1), 4),
            "pctr": rng.randint(1, 200) / 1000,
            "click": int(rng.random() < 0.2),
        }
        for _ in range(EVENT_COUNT)
    ]


@pytest.fixture(scope="module")
def log_path(rows, tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("reference") / "log.csv", rows)


@pytest.fixture(scope="module")
def summary(case, log_path):
    return replay.run(log_path, case.experiment, out=log_path.with_name("run"))


def get_min_winning_bid(row):
    return max(row["price"], row["floor"])


@pytest.fixture
def reference_windows(case, rows):
    """The reference implementation's windows, whose amounts are CPMs."""
    bids = [round(row["pctr"] * VALUE_PER_CLICK * IMPRESSIONS_PER_CPM) for row in rows]
    prices = list(map(get_min_winning_bid, rows))
    budget = case.budget * IMPRESSIONS_PER_CPM
    return reference.settle_windows(bids, prices, budget, WINDOW_SIZE, case.auction, case.when_short)


@pytest.fixture
def window_spends(case, reference_windows):
    return [case.budget - window.remaining_budget / IMPRESSIONS_PER_CPM for window in reference_windows]


def test_summary_does_not_depend_on_batch_size(case, log_path, summary):
    small_batch_summary = replay.run(log_path, case.experiment, batch_size=37)
    assert get_comparable_summary(small_batch_summary) == get_comparable_summary(summary)


def test_floor_metrics_match_reference(rows, summary):
    covered_floors = [row["floor"] for row in rows if row["floor"] <= row["price"]]
    metrics = summary["floors"]["logged"]
    assert metrics["picp"] == len(covered_floors) / EVENT_COUNT
    assert metrics["morp"] == pytest.approx(statistics.median(covered_floors), rel=0.001)
    assert metrics["captured"] == pytest.approx(sum(covered_floors) / EVENT_COUNT)


def test_bidder_metrics_match_reference(case, rows, summary, reference_windows, window_spends):
    wins_by_window = [
        [row for row, cost in zip(window_rows, window.costs, strict=True) if cost]
        for window_rows, window in zip(batched(rows, WINDOW_SIZE, strict=False), reference_windows, strict=True)
    ]
    click_counts = [sum(row["click"] for row in wins) for wins in wins_by_window]
    revenues = [click_count * VALUE_PER_CLICK for click_count in click_counts]
    profits = [revenue - spend for revenue, spend in zip(revenues, window_spends, strict=True)]
    full = slice(FULL_WINDOW_COUNT)
    stop_indices = [window.stop_index for window in reference_windows[full] if window.stop_index is not None]
    assert 0 < len(stop_indices) < FULL_WINDOW_COUNT

    expected = {
        "impressions": sum(map(len, wins_by_window)),
        "clicks": sum(click_counts),
        "expected_clicks": sum(row["pctr"] for wins in wins_by_window for row in wins),
        "spend": sum(window_spends),
        "profit": sum(profits),
        "full_windows": FULL_WINDOW_COUNT,
        "early_stop_rate": len(stop_indices) / FULL_WINDOW_COUNT,
        "ran_out_at": statistics.mean(stop_indices) / WINDOW_SIZE,
        "budget_used": statistics.mean(window_spends[full]) / case.budget,
        "sharpe_profit": statistics.mean(profits[full]) / statistics.stdev(profits[full]),
        "sharpe_revenue": statistics.mean(revenues[full]) / statistics.stdev(revenues[full]),
    }
    metrics = summary["bidders"]["b"]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    # The worst 5% of 25 windows are the worst window and a quarter of the second worst.
    worst, second_worst, *_ = sorted(profits[full])
    assert metrics["cvar_profit"] == pytest.approx((worst + 0.25 * second_worst) / 1.25, rel=0.001)


def test_hindsight_clicks_match_fractional_knapsack(case, rows, summary):
    expected_clicks = 0
    for window_rows in batched(rows, WINDOW_SIZE, strict=False):
        prices = list(map(get_min_winning_bid, window_rows))
        pctr = [row["pctr"] for row in window_rows]
        expected_clicks += reference.solve_fractional_knapsack(prices, pctr, case.budget * IMPRESSIONS_PER_CPM)
    assert summary["bidders"]["b"]["hindsight_clicks"] == pytest.approx(expected_clicks, rel=0.001)


def test_window_rows_match_reference(summary, window_spends):
    window_rows = [row for row in read_windows(summary).to_pylist() if row["policy"] == "b"]
    assert [row["spend"] for row in window_rows] == pytest.approx(window_spends)
    assert [row["window_full"] for row in window_rows] == [True] * FULL_WINDOW_COUNT + [False]
