"""Reads a settled batch for the aggregate step: accumulators for sets of its rows, and per-event measures."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.auction.fallbacks import Fallbacks
from bidreplay.engine.auction.imputation import PriceDraws
from bidreplay.engine.core.arrays import Floats, get_optional_column, select_rows, to_numpy
from bidreplay.engine.core.columns import (
    HOUR_COLUMN,
    LOGGED_FLOORS,
    TIME_COLUMN,
    UNFLOORED_COLUMN,
    UNSEEN_COLUMN,
    WAIVED_COLUMN,
    ColumnGroup,
    PolicyId,
)
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import Micros
from bidreplay.engine.core.windows import RowSelector
from bidreplay.engine.experiment.baselines import get_floor_baseline
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.metrics.bidder_scenarios import ScenarioAccumulators
from bidreplay.engine.metrics.diagnostics import DiagnosticsAccumulator
from bidreplay.engine.metrics.floor_estimates import EstimatedSales, FloorEstimateAccumulator
from bidreplay.engine.metrics.floor_response import compute_response_measures
from bidreplay.engine.metrics.floors import FloorAccumulator, SaleBounds
from bidreplay.engine.metrics.segments import Measures, MeasureSplit
from bidreplay.engine.pipeline.settled_bidder import SettledBidder, WinAmounts
from bidreplay.engine.pipeline.settled_portfolio import SettledPortfolio

_MICROSECONDS_PER_MINUTE = 60 * 10**6
_HOUR_LABELS = pa.array([f"{hour:02}:00" for hour in range(24)])


@dataclass(frozen=True)
class PolicyAccumulators:
    """The accumulators of every policy over the same events."""

    floors: dict[str, FloorAccumulator] = field(default_factory=dict)
    """Each floor policy's accumulator, by decision column."""
    bidders: dict[str, ScenarioAccumulators] = field(default_factory=dict)
    """Each bidder's accumulators, by `PolicyId.stored_name`."""
    floor_estimates: dict[str, FloorEstimateAccumulator] = field(default_factory=dict)
    """Each floor policy's estimate accumulator, by decision column. Empty if there is no price model."""

    def __add__(self, other: PolicyAccumulators) -> PolicyAccumulators:
        if not (self.floors or self.bidders):
            return other
        floors = {column: accumulator + other.floors[column] for column, accumulator in self.floors.items()}
        bidders = {name: accumulators.merge(other.bidders[name]) for name, accumulators in self.bidders.items()}
        estimates = {
            column: estimate + other.floor_estimates[column] for column, estimate in self.floor_estimates.items()
        }
        return PolicyAccumulators(floors, bidders, estimates)

    def iter_floors(self, plan: ExecutionPlan) -> Iterator[tuple[PolicyId, FloorAccumulator]]:
        for policy_id in _list_reported_floors(plan) if self.floors else ():
            yield policy_id, self.floors[policy_id.get_decision_column()]

    def iter_bidders(self, plan: ExecutionPlan) -> Iterator[tuple[PolicyId, ScenarioAccumulators]]:
        for policy_id in plan.reported_bidders if self.bidders else ():
            yield policy_id, self.bidders[policy_id.stored_name]


def _list_reported_floors(plan: ExecutionPlan) -> list[PolicyId]:
    """Return the plan's floor policies, followed by the logged floors if there are any such policies."""
    return [*plan.floors, LOGGED_FLOORS] if plan.floors else []


class SettledBatch:
    def __init__(self, plan: ExecutionPlan, rows: pa.RecordBatch) -> None:
        self._plan = plan
        self._rows = rows
        self._requests = Requests.from_batch(rows, {})
        self._outcomes = Outcomes.from_batch(rows)
        self._fallbacks = Fallbacks.from_batch(rows)
        self._sales = {
            policy_id: self._compute_sales(self._read_floors(policy_id), self._outcomes)
            for policy_id in _list_reported_floors(plan)
        }
        self._shared_ranges = {
            policy_id: sales.compute_shared_range(self._sales[get_floor_baseline(plan.experiment, policy_id)])
            for policy_id, sales in self._sales.items()
        }
        self._matches = {
            policy_id: get_optional_column(rows, policy_id.get_match_column()) for policy_id in plan.floors
        }
        draws = PriceDraws.from_batch(rows)
        self._estimated_sales = {} if draws is None else self._estimate_sales(draws)
        self._bidders = {
            policy_id: SettledBidder(plan, policy_id, rows, self._requests, self._outcomes, draws)
            for policy_id, bidder in plan.bidders.items()
            if bidder.campaign.portfolio is None
        }
        self._portfolios = {
            policy_id: SettledPortfolio(plan, policy_id, rows, self._requests, self._outcomes, draws)
            for policy_id in plan.portfolios
            if policy_id.is_portfolio
        }

    def accumulate_rows(
        self, rows: RowSelector, window_fractions: Floats, earlier: PolicyAccumulators, *, is_late: bool = False
    ) -> PolicyAccumulators:
        """Summarize `rows` of one window.

        Args:
            rows: The rows to summarize.
            window_fractions: The elapsed fraction of the window at each row.
            earlier: The accumulators of the window's previous events.
            is_late: Whether the rows are late events, which belong to no window and get no bids.
        """
        accumulators = PolicyAccumulators()
        outcomes = self._outcomes[rows]
        for policy_id, batch_sales in self._sales.items():
            column, sales = policy_id.get_decision_column(), batch_sales[rows]
            shared_range = self._shared_ranges[policy_id][rows]
            accumulators.floors[column] = FloorAccumulator.from_sales(
                sales, shared_range, outcomes, self._plan.context.auction
            )
            if not policy_id.is_implicit and (is_matched := self._matches[policy_id]) is not None:
                accumulators.floors[column] = accumulators.floors[column].with_matches(is_matched[rows])
            if policy_id in self._estimated_sales:
                estimated_sales = select_rows(self._estimated_sales[policy_id], rows)
                has_hidden_price = outcomes.low != outcomes.high
                accumulators.floor_estimates[column] = FloorEstimateAccumulator.from_sales(
                    estimated_sales, sales, has_hidden_price
                )
        for policy_id, bidder in self._bidders.items():
            name = policy_id.stored_name
            accumulators.bidders[name] = bidder.accumulate_rows(
                rows, window_fractions, earlier.bidders.get(name), is_late=is_late
            )
        for portfolio in self._portfolios.values():
            accumulators.bidders.update(portfolio.accumulate_rows(rows, window_fractions))
        return accumulators

    def iter_win_amounts(self) -> Iterator[WinAmounts]:
        for bidder in self._bidders.values():
            yield from bidder.iter_win_amounts()
        for portfolio in self._portfolios.values():
            yield from portfolio.iter_win_amounts()

    def accumulate_diagnostics(self) -> DiagnosticsAccumulator:
        unseen_bits = get_optional_column(self._rows, UNSEEN_COLUMN)
        return DiagnosticsAccumulator.from_events(self._outcomes, self._requests.pctr, unseen_bits)

    def iter_segment_columns(self) -> Iterator[tuple[str, pa.Array]]:
        """Yield each breakdown's name and values. A log with times is always broken down by local hour."""
        columns = ColumnGroup.SEGMENT.find_columns(self._rows.schema.names)
        yield from ((key, self._rows.column(name)) for key, name in columns.items())
        if TIME_COLUMN in self._rows.schema.names and HOUR_COLUMN not in columns:
            # A time zone conversion is slow, so it is applied to the distinct minutes.
            minutes = pa.array(to_numpy(self._rows, TIME_COLUMN) // _MICROSECONDS_PER_MINUTE).dictionary_encode()
            local_type = pa.timestamp("us", self._plan.experiment.window.timezone)
            local_times = pc.multiply(minutes.dictionary, _MICROSECONDS_PER_MINUTE).cast(local_type)
            yield HOUR_COLUMN, pa.DictionaryArray.from_arrays(minutes.indices, _HOUR_LABELS.take(pc.hour(local_times)))

    def list_measure_splits(self) -> list[MeasureSplit]:
        """Return the division of each portfolio's segment measures among its campaigns."""
        return [portfolio.get_measure_split() for portfolio in self._portfolios.values()]

    def compute_segment_measures(self) -> Measures:
        buyers = self._bidders | self._portfolios
        by_policy = {policy_id: buyer.compute_segment_measures() for policy_id, buyer in buyers.items()}
        for policy_id, sales in self._sales.items():
            by_policy[policy_id] = {
                "sold": sales.sold_low,
                "revenue": sales.revenue_low,
                "revenue_high": sales.revenue_high,
                "shared_range": self._shared_ranges[policy_id],
            }
        if (is_unfloored := get_optional_column(self._rows, UNFLOORED_COLUMN)) is not None:
            fallbacks = np.zeros_like(self._outcomes.low) if self._fallbacks is None else self._fallbacks.expected
            for policy_id, sales in self._sales.items():
                by_policy[policy_id] |= compute_response_measures(sales.floors, self._outcomes, fallbacks, is_unfloored)
        for policy_id, estimated_sales in self._estimated_sales.items():
            by_policy[policy_id]["estimated_revenue"] = estimated_sales.drawn.revenue_low
        return {
            policy_id.get_segment_measure(name): values
            for policy_id, measures in by_policy.items()
            for name, values in measures.items()
        }

    def _compute_sales(self, floors: Micros, outcomes: Outcomes) -> SaleBounds:
        return SaleBounds.from_floors(floors, outcomes, self._plan.context, self._fallbacks)

    def _read_floors(self, policy_id: PolicyId) -> Micros:
        floors = to_numpy(self._rows, policy_id.get_decision_column())
        is_waived = get_optional_column(self._rows, WAIVED_COLUMN)
        is_logged = policy_id.is_implicit or self._plan.experiment.floors[policy_id.name].policy == "logged"
        # A logged floor that did not prevent a lower sale counts as met.
        return np.where(is_waived, self._outcomes.low, floors) if is_logged and is_waived is not None else floors

    def _estimate_sales(self, draws: PriceDraws) -> dict[PolicyId, EstimatedSales]:
        drawn_outcomes, plausible_outcomes = (
            draws.to_outcomes(self._outcomes),
            draws.to_plausible_outcomes(self._outcomes),
        )
        plausible_sales = {
            policy_id: self._compute_sales(sales.floors, plausible_outcomes) for policy_id, sales in self._sales.items()
        }
        return {
            policy_id: EstimatedSales(
                drawn=self._compute_sales(sales.floors, drawn_outcomes),
                plausible=sales,
                shared_range=sales.compute_shared_range(
                    plausible_sales[get_floor_baseline(self._plan.experiment, policy_id)]
                ),
                is_extrapolated=draws.find_extrapolated(sales.floors),
            )
            for policy_id, sales in plausible_sales.items()
        }
