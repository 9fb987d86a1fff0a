"""Accumulates the metrics of a floor policy. docs/metrics.md defines them."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Self

import numpy as np

from bidreplay.engine.auction.clearing import compute_max_selling_floors, compute_sale_prices
from bidreplay.engine.auction.fallbacks import Fallbacks
from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.core.arrays import Mask, count_true
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.money import MICROS_PER_CPM, NANOS_PER_CURRENCY_UNIT, UNBOUNDED, Micros
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.core.windows import RowSelector
from bidreplay.engine.metrics.accumulators import Accumulator, Histogram, round_significant, safe_divide
from bidreplay.engine.metrics.schema import Bounds, FloorMetrics
from bidreplay.engine.policy.context import PolicyContext

SHADINGS = [percent / 100 for percent in range(91)]
"""The shadings at which the revenue curve of a first-price floor is evaluated."""
FLOOR_SEGMENT_UNITS = {
    "sold": 1,
    **dict.fromkeys(("revenue", "revenue_high", "shared_range", "estimated_revenue"), NANOS_PER_CURRENCY_UNIT),
}
"""The divisor that converts each segment measure to the unit in which it is reported."""
_SHADING_RESOLUTION = 1000


@dataclass(frozen=True)
class SaleBounds:
    """For each event, the bounds of whether it sells under its floor and of the revenue from it."""

    floors: Micros
    sold_low: Mask
    sold_high: Mask
    revenue_low: Micros
    revenue_high: Micros
    fallback_low: Micros
    """The lower bound of the revenue if the event does not sell."""

    @classmethod
    def from_floors(
        cls, floors: Micros, outcomes: Outcomes, context: PolicyContext, fallbacks: Fallbacks | None = None
    ) -> Self:
        max_floors = compute_max_selling_floors(outcomes, context.shading)
        prices = compute_sale_prices(floors, outcomes, context.auction)
        sold_low, sold_high = floors <= max_floors.low, floors <= max_floors.high
        if fallbacks is None:
            no_fallbacks = np.zeros(len(floors), np.int64)
            return cls(floors, sold_low, sold_high, prices.low * sold_low, prices.high * sold_high, no_fallbacks)
        cases = [sold_low, sold_high]
        revenue_low = np.select(cases, [prices.low, np.minimum(prices.low, fallbacks.low)], fallbacks.low)
        revenue_high = np.select(cases, [prices.high, np.maximum(prices.high, fallbacks.high)], fallbacks.high)
        return cls(floors, sold_low, sold_high, revenue_low, revenue_high, fallbacks.low)

    def __getitem__(self, rows: RowSelector) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def compute_shared_range(self, other: Self) -> Micros:
        """Compute the part of each event's revenue range that is common to both floors, and cancels between them."""
        has_same_result = (self.sold_low & other.sold_low) | ~(self.sold_high | other.sold_high)
        has_same_unknown = (self.floors == other.floors) | has_same_result
        is_bounded = np.maximum(self.revenue_high, other.revenue_high) < UNBOUNDED
        common_range = np.minimum(self.revenue_high - self.revenue_low, other.revenue_high - other.revenue_low)
        return np.where(has_same_unknown & is_bounded, common_range, 0)


@dataclass(frozen=True)
class FloorAccumulator(Accumulator):
    """Amounts are in micros. A floor is covered if the price is exact and at least that floor."""

    event_count: Annotated[int, stored_as("events")] = 0
    exact_count: Annotated[int, stored_as("exact")] = 0
    covered_count: Annotated[int, stored_as("covered")] = 0
    covered_floor_total: Annotated[int, stored_as("captured")] = 0
    sold_low: int = 0
    sold_high: int = 0
    revenue_low: int = 0
    revenue_high: int = 0
    shared_range: int = 0
    unbounded_count: Annotated[int, stored_as("unbounded")] = 0
    """The number of possible sales whose price has no upper bound."""
    unraised_bid_total: Annotated[int, stored_as("as_bid")] = 0
    """The sum of the bids that meet the floor without being raised, and of the fallbacks of the other events."""
    missed_price_total: Annotated[int, stored_as("lost")] = 0
    """The sum of the exact first-price bids that are below the floor, less their fallbacks."""
    covered_floors: Histogram = field(default_factory=Histogram)
    floors_by_shading: Annotated[Histogram, stored_as("raised")] = field(default_factory=Histogram)
    """The sum of the floors that exceed an exact first-price bid, keyed by `1 - bid / floor` in thousandths.

    The key is the minimum bid shading at which the buyer can raise its bid to the floor. Each floor is reduced by the
    fallback that the sale replaces.
    """
    matched_count: int = 0
    match_checked_count: int = 0
    """The number of events for which it is known whether they met a specific rule."""

    @classmethod
    def from_sales(cls, sales: SaleBounds, shared_range: Micros, outcomes: Outcomes, auction: AuctionType) -> Self:
        floors, is_exact = sales.floors, outcomes.is_exact_sale
        is_met = floors <= outcomes.low
        is_covered = is_exact & is_met
        is_missed = outcomes.is_exact & ~outcomes.unsold & ~is_met & (auction == "first-price")
        missed_fallbacks = sales.fallback_low[is_missed]
        missed_prices, missed_floors = outcomes.low[is_missed], floors[is_missed]
        required_shadings = _SHADING_RESOLUTION - _SHADING_RESOLUTION * missed_prices // missed_floors
        distinct_floors, floor_counts = np.unique(floors[is_covered], return_counts=True)
        return cls(
            event_count=len(floors),
            exact_count=count_true(is_exact),
            covered_count=count_true(is_covered),
            covered_floor_total=int(floors @ is_covered),
            sold_low=count_true(sales.sold_low),
            sold_high=count_true(sales.sold_high),
            revenue_low=int(sales.revenue_low.sum()),
            revenue_high=int(sales.revenue_high.sum()),
            shared_range=int(shared_range.sum()),
            unbounded_count=count_true(sales.revenue_high >= UNBOUNDED),
            unraised_bid_total=int(np.where(is_met, outcomes.low, sales.fallback_low).sum()),
            missed_price_total=int((missed_prices - missed_fallbacks).sum()),
            covered_floors=Histogram.from_weights(round_significant(distinct_floors), floor_counts),
            floors_by_shading=Histogram.from_weights(required_shadings, missed_floors - missed_fallbacks),
        )

    def with_matches(self, is_matched: Mask) -> Self:
        """Return a copy that also counts the events that met a specific rule."""
        return replace(self, matched_count=count_true(is_matched), match_checked_count=len(is_matched))

    def compute_revenue_by_shading(self) -> list[float]:
        """Compute the minimum first-price revenue at each of SHADINGS, assuming that only exact bids are raised."""
        shadings, floor_sums = (
            self.floors_by_shading.to_array() if self.floors_by_shading else np.zeros((2, 0), np.int64)
        )
        cumulative_revenue = np.append(0, floor_sums.cumsum(dtype=np.float64))
        indices = shadings.searchsorted(np.rint(np.array(SHADINGS) * _SHADING_RESOLUTION), "right")
        return [
            (self.unraised_bid_total + revenue) / NANOS_PER_CURRENCY_UNIT
            for revenue in cumulative_revenue[indices].tolist()
        ]

    def compute_metrics(self) -> FloorMetrics:
        picp = safe_divide(self.covered_count, self.exact_count)
        morp = self._compute_median_covered_floor()
        revenue_high = None if self.unbounded_count else self.revenue_high / NANOS_PER_CURRENCY_UNIT
        metrics = FloorMetrics(
            picp=picp,
            morp=morp,
            corp=None if picp is None or morp is None else picp * morp,
            captured=safe_divide(self.covered_floor_total, self.exact_count * MICROS_PER_CPM),
            fill=Bounds(
                low=safe_divide(self.sold_low, self.event_count), high=safe_divide(self.sold_high, self.event_count)
            ),
            revenue=Bounds(low=self.revenue_low / NANOS_PER_CURRENCY_UNIT, high=revenue_high),
            shared_range=self.shared_range / NANOS_PER_CURRENCY_UNIT,
            undetermined=self.sold_high - self.sold_low,
            break_even_shading=self._compute_break_even_shading(),
        )
        if self.match_checked_count:
            metrics["matched"] = self.matched_count / self.match_checked_count
        return metrics

    def _compute_median_covered_floor(self) -> float | None:
        if not self.covered_floors:
            return None
        floors, counts = self.covered_floors.to_array()
        middle_indices = counts.cumsum().searchsorted([(self.covered_count - 1) // 2, self.covered_count // 2], "right")
        return int(floors[middle_indices].sum()) / (2 * MICROS_PER_CPM)

    def _compute_break_even_shading(self) -> float | None:
        """Return the lowest shading at which raised bids earn more than the missed events lose."""
        if not self.floors_by_shading:
            return None
        shadings, floor_sums = self.floors_by_shading.to_array()
        is_profitable = floor_sums.cumsum(dtype=np.float64) > float(self.missed_price_total)
        profitable_shadings = shadings[is_profitable & (shadings < _SHADING_RESOLUTION)]
        return int(profitable_shadings[0]) / _SHADING_RESOLUTION if len(profitable_shadings) else None
