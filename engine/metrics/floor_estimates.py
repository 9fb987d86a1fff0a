"""Accumulates a floor policy's fill and revenue at drawn prices, with their uncertainty."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from bidreplay.engine.core.arrays import Mask, count_true
from bidreplay.engine.core.money import NANOS_PER_CURRENCY_UNIT, Micros
from bidreplay.engine.metrics.accumulators import Accumulator, compute_estimate_interval, safe_divide, sum_squares
from bidreplay.engine.metrics.floors import SaleBounds
from bidreplay.engine.metrics.schema import Bounds, FloorEstimate


class EstimatedSales(NamedTuple):
    drawn: SaleBounds
    """The sales at the drawn prices. Their revenue is still a range where a second bid is unknown."""
    plausible: SaleBounds
    shared_range: Micros
    """The part of the plausible revenue range that is common to the policy and its baseline."""
    is_extrapolated: Mask


@dataclass(frozen=True)
class FloorEstimateAccumulator(Accumulator):
    hidden_price_count: int = 0
    sold_count: int = 0
    sold_low: int = 0
    sold_high: int = 0
    undetermined_sale_count: int = 0
    """The number of sales that a draw decided."""
    extrapolated_sale_count: int = 0
    revenue: int = 0
    revenue_low: int = 0
    revenue_high: int = 0
    shared_range: int = 0
    revenue_squares: int = 0
    """The sum of squares of the revenues that a draw decided."""
    unknown_revenue_count: int = 0

    @classmethod
    def from_sales(cls, sales: EstimatedSales, logged: SaleBounds, has_hidden_price: Mask) -> Self:
        drawn, plausible = sales.drawn, sales.plausible
        is_undetermined_sale = drawn.sold_low & ~logged.sold_low
        return cls(
            hidden_price_count=count_true(has_hidden_price),
            sold_count=count_true(drawn.sold_low),
            sold_low=count_true(plausible.sold_low),
            sold_high=count_true(plausible.sold_high),
            undetermined_sale_count=count_true(is_undetermined_sale),
            extrapolated_sale_count=count_true(is_undetermined_sale & sales.is_extrapolated),
            revenue=int(drawn.revenue_low.sum()),
            revenue_low=int(plausible.revenue_low.sum()),
            revenue_high=int(plausible.revenue_high.sum()),
            shared_range=int(sales.shared_range.sum()),
            revenue_squares=sum_squares(drawn.revenue_low[logged.revenue_low != logged.revenue_high]),
            unknown_revenue_count=count_true(drawn.revenue_low != drawn.revenue_high),
        )

    def compute_estimate(self, event_count: int) -> FloorEstimate:
        sold, revenue = self.sold_count, self.revenue
        sold_low, sold_high = compute_estimate_interval(
            sold, sold - self.sold_low, self.sold_high - sold, self.undetermined_sale_count
        )
        revenue_low, revenue_high = compute_estimate_interval(
            revenue, revenue - self.revenue_low, self.revenue_high - revenue, self.revenue_squares
        )
        return FloorEstimate(
            fill=sold / event_count,
            revenue=None if self.unknown_revenue_count else revenue / NANOS_PER_CURRENCY_UNIT,
            fill_interval=Bounds(low=max(sold_low / event_count, 0.0), high=min(sold_high / event_count, 1.0)),
            revenue_interval=Bounds(
                low=max(revenue_low, 0) / NANOS_PER_CURRENCY_UNIT, high=revenue_high / NANOS_PER_CURRENCY_UNIT
            ),
            shared_range=self.shared_range / NANOS_PER_CURRENCY_UNIT,
            extrapolated=safe_divide(self.extrapolated_sale_count, sold) or 0.0,
        )
