"""Accumulates the metrics of a bidder. docs/metrics.md defines them."""

import math
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Annotated, NamedTuple, Self

import numpy as np

from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.core.arrays import Floats, count_true
from bidreplay.engine.core.money import NANOS_PER_CURRENCY_UNIT
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.metrics.accumulators import (
    Accumulator,
    Histogram,
    round_significant,
    safe_divide,
)
from bidreplay.engine.metrics.bidder_auctions import UNITS_PER_ACTION, AvailableInputs, BidResults, CampaignAuctions
from bidreplay.engine.metrics.bidder_sums import UNITS_PER_WINDOW, count_events, sum_results_by_member
from bidreplay.engine.metrics.knapsack import (
    select_knapsack_items,
    solve_knapsack,
    solve_mixed_knapsack,
)
from bidreplay.engine.metrics.schema import BidderScenarioMetrics, CumulativeBidderScenarioMetrics, WindowMeans

_NANOS_PER_STORED_UNIT = 1000
"""Histograms of window totals are in millionths of a currency unit, so that any total fits in 64 bits."""
_STORED_SPEND_DIVISORS = np.array([[1], [_NANOS_PER_STORED_UNIT]])
"""Converts the weights of a histogram of spend to stored units, and leaves its keys."""
_CVAR_TAIL_SHARE = 0.05


class WindowTotals(NamedTuple):
    """The sums over windows from which the use of the budget is computed."""

    window_count: int
    spend: int
    stop_count: int
    stop_fraction_total: int


@dataclass(frozen=True)
class BidderAccumulator(Accumulator):
    """Sums over events. Money is in nanos."""

    event_count: Annotated[int, stored_as("events")] = 0
    targeted_count: Annotated[int, stored_as("targeted")] = 0
    hidden_price_count: Annotated[int, stored_as("intervals")] = 0
    """The number of targeted events whose minimum winning bid is not exactly known."""
    click_label_count: Annotated[int, stored_as("with_click")] = 0
    """The number of events with a click label. If it is 0, the metrics that need click labels are None."""
    pctr_count: Annotated[int, stored_as("with_pctr")] = 0
    """The number of events with pCTR. If it is 0, the metrics that need pCTR are None."""
    click_value_count: Annotated[int, stored_as("with_value")] = 0
    """The number of events with a value of a click or a conversion. If it is 0, the metrics that need one are None."""
    impressions: int = 0
    clicks: int = 0
    unknown_clicks: int = 0
    expected_clicks: int = 0
    spend: int = 0
    revenue: int = 0
    expected_revenue: int = 0
    undetermined: int = 0
    stop_count: Annotated[int, stored_as("stops")] = 0
    stop_fraction_total: Annotated[int, stored_as("stopped_at")] = 0
    """The sum, over early stops, of the fraction of the window that had elapsed."""
    spend_by_interval: Annotated[Histogram, stored_as("path")] = field(default_factory=Histogram)
    knapsack: Histogram = field(default_factory=Histogram)
    """An open window's prices and expected actions, summed by cost per action.

    Closing the window reduces it to `hindsight` or, under a lifetime budget, to the items that the window could buy.
    """
    hindsight: int = 0
    conversion_label_count: int = 0
    """The number of events with a conversion label."""
    pcvr_count: int = 0
    """The number of events with both pCTR and pCVR."""
    conversion_value_count: int = 0
    """The number of events whose value depends on a conversion."""
    conversions: int = 0
    expected_conversions: int = 0
    overflow_count: int = 0
    """The number of events at which a bid was withheld because the frequency table was full."""

    @classmethod
    def from_results(
        cls,
        auctions: CampaignAuctions,
        inputs: AvailableInputs,
        results: BidResults,
        window_fractions: Floats,
        knapsack: Histogram,
        overflow_count: int = 0,
    ) -> Self:
        """Summarize events of one window.

        Args:
            auctions: The events.
            inputs: The rates, values and labels that the bidder has.
            results: The bidder's results in one scenario.
            window_fractions: The elapsed fraction of the window at each event.
            knapsack: The items of the hindsight optimum, at the prices of that scenario.
            overflow_count: The number of events at which the frequency table was full.
        """
        [sums] = sum_results_by_member(auctions, results, window_fractions, np.zeros(len(results.bids), np.intp), 1)
        return cls(
            **count_events(auctions, inputs),
            **sums,
            targeted_count=count_true(auctions.is_targeted),
            knapsack=knapsack,
            overflow_count=overflow_count,
        )

    def solve_hindsight(self, campaign: Campaign) -> Self:
        """Return a copy with the most expected actions that the window's budget can buy within the campaign's goal."""
        if not self.knapsack:
            return self
        is_mixed = campaign.goal is not None and not campaign.is_goal_proportional(campaign.action)
        if campaign.flight_budget is not None:
            # Only the whole flight has an optimum. It selects among the items that each window could buy.
            items = (
                Histogram()
                if is_mixed
                else Histogram.from_weights(*select_knapsack_items(self.knapsack, campaign.budget))
            )
            return replace(self, knapsack=items)
        optimum = (solve_mixed_knapsack if is_mixed else solve_knapsack)(self.knapsack, campaign.budget)
        return self._with_hindsight(optimum, campaign)

    def compute_metrics(self, campaign: Campaign, windows: WindowTotals) -> BidderScenarioMetrics:
        """Compute totals from this accumulator, and statistics over windows from `windows`."""
        budget, spend = campaign.budget, self.spend / NANOS_PER_CURRENCY_UNIT
        expected_profit = (self.expected_revenue - self.spend) / NANOS_PER_CURRENCY_UNIT
        hindsight = self.hindsight / UNITS_PER_ACTION if self.hindsight else None
        metrics = BidderScenarioMetrics(
            budget=None if budget is None else budget / NANOS_PER_CURRENCY_UNIT,
            impressions=self.impressions,
            impression_rate=safe_divide(self.impressions, self.targeted_count),
            clicks=self.clicks if self.click_label_count else None,
            unknown_clicks=self.unknown_clicks,
            expected_clicks=self.expected_clicks / UNITS_PER_ACTION if self.pctr_count else None,
            hindsight_clicks=hindsight if campaign.action == "clicks" else None,
            spend=spend,
            revenue=self.revenue / NANOS_PER_CURRENCY_UNIT if self._has_revenue else None,
            profit=(self.revenue - self.spend) / NANOS_PER_CURRENCY_UNIT if self._has_revenue else None,
            expected_profit=expected_profit if self.has_expected_revenue else None,
            undetermined=self.undetermined,
            budget_used=safe_divide(windows.spend, windows.window_count * (budget or 0)),
            early_stop_rate=safe_divide(windows.stop_count, windows.window_count) if campaign.can_stop else None,
            ran_out_at=safe_divide(windows.stop_fraction_total, windows.stop_count * UNITS_PER_WINDOW),
        )
        if self.conversion_label_count or self.pcvr_count:
            expected_conversions = self.expected_conversions / UNITS_PER_ACTION
            metrics["conversions"] = self.conversions if self.conversion_label_count else None
            metrics["expected_conversions"] = expected_conversions if self.pcvr_count else None
            metrics["hindsight_conversions"] = hindsight if campaign.action == "conversions" else None
            metrics["cpa"] = safe_divide(spend, self.conversions)
            metrics["expected_cpa"] = safe_divide(spend, expected_conversions) if self.pcvr_count else None
        return metrics

    def compute_window_metrics(self, campaign: Campaign) -> BidderScenarioMetrics:
        """Compute the metrics of the one window that this accumulator covers."""
        return self.compute_metrics(campaign, WindowTotals(1, self.spend, self.stop_count, self.stop_fraction_total))

    def compute_cumulative_metrics(
        self, campaign: Campaign, full_windows: WindowAccumulator
    ) -> CumulativeBidderScenarioMetrics:
        """Compute the metrics of a whole run, whose statistics over windows come from `full_windows`."""
        window_count, revenue, has_revenue = full_windows.window_count, full_windows.revenue, self._has_revenue
        profit = revenue - full_windows.spend
        money_divisor = window_count * NANOS_PER_CURRENCY_UNIT
        totals = self
        if campaign.flight_budget is not None and self.knapsack:
            totals = self._with_hindsight(solve_knapsack(self.knapsack, campaign.flight_budget), campaign)
        windows = WindowTotals(
            window_count, full_windows.spend, full_windows.stop_count, full_windows.stop_fraction_total
        )
        return CumulativeBidderScenarioMetrics(
            **totals.compute_metrics(campaign, windows),
            full_windows=window_count,
            window_mean=WindowMeans(
                impressions=safe_divide(full_windows.impressions, window_count),
                clicks=safe_divide(full_windows.clicks, window_count) if self.click_label_count else None,
                spend=safe_divide(full_windows.spend, money_divisor),
                revenue=safe_divide(revenue, money_divisor) if has_revenue else None,
                profit=safe_divide(profit, money_divisor) if has_revenue else None,
            ),
            sharpe_profit=_compute_sharpe(window_count, profit, full_windows.profit_squares) if has_revenue else None,
            sharpe_revenue=_compute_sharpe(window_count, revenue, full_windows.revenue_squares)
            if has_revenue
            else None,
            cvar_profit=full_windows.compute_profit_cvar() if has_revenue else None,
        )

    @property
    def _has_revenue(self) -> bool:
        label_count = self.conversion_label_count if self.conversion_value_count else self.click_label_count
        return bool(label_count and self.click_value_count)

    @property
    def has_expected_revenue(self) -> bool:
        rate_count = self.pcvr_count if self.conversion_value_count else self.pctr_count
        return bool(rate_count and self.click_value_count)

    def _with_hindsight(self, optimum: int, campaign: Campaign) -> Self:
        # The bidder's own wins are a feasible solution, which the binned optimum could miss by up to 0.1%.
        own_actions = self.expected_clicks if campaign.action == "clicks" else self.expected_conversions
        return replace(self, knapsack=Histogram(), hindsight=max(optimum, own_actions))


@dataclass(frozen=True)
class WindowAccumulator(Accumulator):
    """Sums over whole windows, for the means and the dispersion of a bidder's window totals."""

    window_count: Annotated[int, stored_as("windows")] = 0
    impressions: int = 0
    clicks: int = 0
    spend: int = 0
    revenue: int = 0
    stop_count: Annotated[int, stored_as("stops")] = 0
    stop_fraction_total: Annotated[int, stored_as("stopped_at")] = 0
    revenue_squares: int = 0
    profit_squares: int = 0
    profits: Histogram = field(default_factory=Histogram)
    spend_by_interval: Annotated[Histogram, stored_as("path")] = field(default_factory=Histogram)

    @classmethod
    def from_window(cls, window: BidderAccumulator) -> Self:
        profit = window.revenue - window.spend
        stored_profit = max(min(profit // _NANOS_PER_STORED_UNIT, 10**18), -(10**18))
        return cls(
            window_count=1,
            impressions=window.impressions,
            clicks=window.clicks,
            spend=window.spend,
            revenue=window.revenue,
            stop_count=window.stop_count,
            stop_fraction_total=window.stop_fraction_total,
            revenue_squares=window.revenue**2,
            profit_squares=profit**2,
            profits=Histogram.from_merged(np.array([[round_significant(stored_profit)], [1]])),
            spend_by_interval=Histogram.from_merged(window.spend_by_interval.to_array() // _STORED_SPEND_DIVISORS),
        )

    def compute_spend_curve(self) -> list[float]:
        """Compute the mean cumulative spend in currency at the end of each interval of a window."""
        cumulative_spends = accumulate(self.spend_by_interval.to_array()[1].tolist())
        return [
            spend * _NANOS_PER_STORED_UNIT / NANOS_PER_CURRENCY_UNIT / self.window_count for spend in cumulative_spends
        ]

    def compute_profit_cvar(self) -> float | None:
        """Compute the mean profit of the worst 5% of windows. With under 20 windows, that is the worst one's profit."""
        if not self.profits:
            return None
        profits, counts = self.profits.to_array()
        tail_size = self.window_count * _CVAR_TAIL_SHARE
        weights = np.diff(np.minimum(counts.cumsum(), tail_size), prepend=0)
        return math.fsum(profits * (weights / tail_size)) * _NANOS_PER_STORED_UNIT / NANOS_PER_CURRENCY_UNIT


def _compute_sharpe(count: int, total: int, sum_of_squares: int) -> float | None:
    """Compute the mean divided by the sample standard deviation, or None if the values are all equal."""
    scaled_variance = count * sum_of_squares - total**2
    return total / count / math.sqrt(scaled_variance / (count * (count - 1))) if scaled_variance else None
