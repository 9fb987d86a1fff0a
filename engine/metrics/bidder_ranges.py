"""Accumulates the ranges of a bidder's results where prices are hidden: true bounds and confidence intervals."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bidreplay.engine.auction.clearing import PriceBounds
from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.core.arrays import Integers, Mask, count_true
from bidreplay.engine.core.money import MISSING, NANOS_PER_CURRENCY_UNIT, Micros
from bidreplay.engine.metrics.accumulators import (
    Accumulator,
    Histogram,
    compute_estimate_interval,
    safe_divide,
    sum_exactly,
    sum_squares,
)
from bidreplay.engine.metrics.bidder_auctions import UNITS_PER_ACTION, BidResults, CampaignAuctions
from bidreplay.engine.metrics.bidders import BidderAccumulator
from bidreplay.engine.metrics.knapsack import bin_knapsack_items, solve_knapsack
from bidreplay.engine.metrics.schema import BidderRanges, Bounds

_UNITS = {
    "expected_clicks": UNITS_PER_ACTION,
    "expected_conversions": UNITS_PER_ACTION,
    "spend": NANOS_PER_CURRENCY_UNIT,
    "expected_profit": NANOS_PER_CURRENCY_UNIT,
}


@dataclass(frozen=True)
class RangedTotals(Accumulator):
    """The totals that have ranges, in the units of `BidderAccumulator`."""

    expected_clicks: int = 0
    spend: int = 0
    expected_profit: int = 0
    expected_conversions: int = 0

    @classmethod
    def from_bidder(cls, totals: BidderAccumulator) -> Self:
        return cls(
            totals.expected_clicks, totals.spend, totals.expected_revenue - totals.spend, totals.expected_conversions
        )

    @classmethod
    def from_costs(cls, auctions: CampaignAuctions, costs: Micros) -> Self:
        return cls(*map(sum_exactly, _get_win_amounts(auctions, costs)))


@dataclass(frozen=True)
class BoundsAccumulator(Accumulator):
    """Bounds the results of a static bidder over every assignment of prices within the logged intervals.

    It covers the events at and after each window's first hidden price. The results before that event are exact.
    """

    event_count: int = 0
    hidden_price_count: int = 0
    low: RangedTotals = field(default_factory=RangedTotals)
    high: RangedTotals = field(default_factory=RangedTotals)
    """The upper bounds. They ignore the window's budget until `close_window` is called."""
    worst_case: RangedTotals = field(default_factory=RangedTotals)
    """The worst-case scenario's results on the covered events. `compute_bounds` replaces them with `low` and `high`."""
    worst_case_stop_count: int = 0
    """The worst-case scenario's early stops on the covered events."""
    knapsack: Histogram = field(default_factory=Histogram)
    """An open window's possible wins, at their lowest prices."""
    conversion_knapsack: Histogram = field(default_factory=Histogram)
    """The same wins, valued by their expected conversions."""

    @classmethod
    def from_bids(
        cls, auctions: CampaignAuctions, bids: Micros, worst_case: BidResults, auction: AuctionType, budget: int | None
    ) -> Self:
        """Bound the results of uncapped `bids`. `budget` is the minimum remaining budget, and may be negative."""
        prices = PriceBounds(auctions.min_price, auctions.max_price)
        low, high = _compute_ranges(auctions, bids, prices, auction, budget)
        is_possible = bids >= prices.low
        knapsack = conversion_knapsack = Histogram()
        if budget is not None:
            knapsack = bin_knapsack_items(prices.low[is_possible], auctions.compute_action_units("clicks")[is_possible])
        if budget is not None and auctions.pcvr is not None:
            conversions = auctions.compute_action_units("conversions")
            conversion_knapsack = bin_knapsack_items(prices.low[is_possible], conversions[is_possible])
        return cls(
            event_count=len(bids),
            hidden_price_count=count_true(auctions.has_hidden_price),
            low=low,
            high=high,
            worst_case=RangedTotals.from_costs(auctions, worst_case.costs),
            worst_case_stop_count=count_true(worst_case.is_stop),
            knapsack=knapsack,
            conversion_knapsack=conversion_knapsack,
        )

    def close_window(self, budget: int | None, worst_case: BidderAccumulator) -> Self:
        """Limit the upper bounds to what the window's `budget` can buy."""
        if budget is None or not self.event_count:
            return self
        remaining_budget = budget - (worst_case.spend - self.worst_case.spend)
        high = replace(
            self.high,
            expected_clicks=solve_knapsack(self.knapsack, remaining_budget, is_upper_bound=True),
            expected_conversions=solve_knapsack(self.conversion_knapsack, remaining_budget, is_upper_bound=True),
            spend=min(self.high.spend, remaining_budget),
        )
        return replace(self, high=high, knapsack=Histogram(), conversion_knapsack=Histogram())

    def compute_bounds(self, worst_case: BidderAccumulator) -> BidderRanges | None:
        """Return the bounds of the totals, or None unless every hidden price was covered."""
        if self.hidden_price_count != worst_case.hidden_price_count:
            return None
        ranges = {}
        for name, total in vars(RangedTotals.from_bidder(worst_case)).items():
            exact_part = total - getattr(self.worst_case, name)
            low, high = (exact_part + getattr(end, name) for end in (self.low, self.high))
            ranges[name] = Bounds(low=low / _UNITS[name], high=high / _UNITS[name])
        return _select_available(ranges, worst_case)


@dataclass(frozen=True)
class UncertaintyAccumulator(Accumulator):
    """Accumulates the uncertainty of the results of a bidder's published bids at drawn prices."""

    estimate: RangedTotals = field(default_factory=RangedTotals)
    """The results of the bids at the drawn prices."""
    low: RangedTotals = field(default_factory=RangedTotals)
    """The minimum results of the bids over the plausible prices."""
    high: RangedTotals = field(default_factory=RangedTotals)
    """The maximum results of the bids over the plausible prices."""
    squares: RangedTotals = field(default_factory=RangedTotals)
    """The sums of squares over the wins that a draw decided."""
    extrapolated: RangedTotals = field(default_factory=RangedTotals)

    @classmethod
    def from_results(
        cls,
        auctions: CampaignAuctions,
        results: BidResults,
        plausible: PriceBounds,
        is_extrapolated: Mask,
        auction: AuctionType,
    ) -> Self:
        """Summarize `results`, given the plausible minimum winning bids and a mask of the extrapolated events."""
        is_undetermined = results.bids < auctions.max_price
        has_drawn_result = is_undetermined | (auctions.has_hidden_price & (auction == "second-price"))
        drawn_amounts = _get_win_amounts(auctions, np.where(has_drawn_result, results.costs, MISSING))
        return cls(
            RangedTotals.from_costs(auctions, results.costs),
            *_compute_ranges(auctions, results.bids, plausible, auction, budget=None),
            squares=RangedTotals(*map(sum_squares, drawn_amounts)),
            extrapolated=RangedTotals.from_costs(
                auctions, np.where(is_undetermined & is_extrapolated, results.costs, MISSING)
            ),
        )

    def compute_intervals(self, totals: BidderAccumulator) -> BidderRanges:
        """Return the 95% intervals of the estimated `totals`."""
        ranges = {}
        for name, total in vars(RangedTotals.from_bidder(totals)).items():
            estimate, low, high, squares = (
                getattr(part, name) for part in (self.estimate, self.low, self.high, self.squares)
            )
            interval = compute_estimate_interval(total, estimate - low, high - estimate, squares)
            minimum = -math.inf if name == "expected_profit" else 0
            ranges[name] = Bounds(low=max(interval[0], minimum) / _UNITS[name], high=interval[1] / _UNITS[name])
        return _select_available(ranges, totals)

    def compute_extrapolated_share(self, totals: BidderAccumulator) -> float:
        """Return the greatest of the extrapolated shares of expected clicks, expected conversions and spend."""
        names = "expected_clicks", "expected_conversions", "spend"
        return max(safe_divide(getattr(self.extrapolated, name), getattr(totals, name)) or 0.0 for name in names)


def _get_win_amounts(auctions: CampaignAuctions, costs: Micros) -> list[Integers]:
    """Return each win's amounts, in the order of the fields of `RangedTotals`."""
    rows = np.flatnonzero(costs != MISSING)
    wins = auctions[rows]
    profits = wins.compute_expected_revenues() - costs[rows]
    return [wins.compute_action_units("clicks"), costs[rows], profits, wins.compute_action_units("conversions")]


def _compute_ranges(
    auctions: CampaignAuctions, bids: Micros, prices: PriceBounds, auction: AuctionType, budget: int | None
) -> tuple[RangedTotals, RangedTotals]:
    """Return the lowest and the highest totals of `bids` when each minimum winning bid is within `prices`."""
    rows = np.flatnonzero(bids >= prices.low)
    auctions, bids, min_prices, max_prices = auctions[rows], bids[rows], prices.low[rows], prices.high[rows]
    max_costs = bids if auction == "first-price" else np.minimum(bids, max_prices)
    # From the earliest event at which the budget can run out, no win is certain, and a capped bid can pay less.
    is_affordable = np.ones(len(rows), bool) if budget is None else max_costs.cumsum() <= min(budget, 2**62)
    min_costs = np.where(is_affordable & (auction == "first-price"), bids, min_prices)
    is_certain = is_affordable & (bids >= max_prices)
    clicks, revenues = auctions.compute_action_units("clicks"), auctions.compute_expected_revenues()
    conversions = auctions.compute_action_units("conversions")
    min_profits, max_profits = revenues - max_costs, revenues - min_costs
    low = (
        clicks[is_certain],
        min_costs[is_certain],
        min_profits[is_certain | (min_profits < 0)],
        conversions[is_certain],
    )
    high = clicks, max_costs, max_profits[is_certain | (max_profits > 0)], conversions
    return RangedTotals(*map(sum_exactly, low)), RangedTotals(*map(sum_exactly, high))


def _select_available(ranges: dict[str, Bounds], totals: BidderAccumulator) -> BidderRanges:
    unknown = Bounds(low=None, high=None)
    available = BidderRanges(
        expected_clicks=ranges["expected_clicks"] if totals.pctr_count else unknown,
        spend=ranges["spend"],
        expected_profit=ranges["expected_profit"] if totals.has_expected_revenue else unknown,
    )
    if totals.pcvr_count:
        available["expected_conversions"] = ranges["expected_conversions"]
    return available
