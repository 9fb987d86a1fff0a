"""The settle step runs the policies in event order, clears each auction and charges the budgets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.clearing import ClearingPrices
from bidreplay.engine.auction.imputation import PriceDraws
from bidreplay.engine.auction.ledger import BudgetLedger
from bidreplay.engine.auction.price_distribution import PriceDistributions
from bidreplay.engine.core.arrays import Array, Integers, get_optional_column, to_arrow, to_numpy
from bidreplay.engine.core.columns import (
    PRICE_DISTRIBUTION_COLUMN,
    ColumnGroup,
    PolicyId,
    PublishedScenario,
    Scenario,
    SettledScenario,
    exclude_groups,
)
from bidreplay.engine.core.events import EventBatch, Outcomes, Requests
from bidreplay.engine.core.money import Micros
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.pipeline.bid_settlement import BidSettlement, WindowedBatch
from bidreplay.engine.pipeline.migrations import migrate_bidder_keys, migrate_columns
from bidreplay.engine.pipeline.portfolio_settlement import PortfolioSettlement, settle_portfolio
from bidreplay.engine.pipeline.settle_state import SettlementState
from bidreplay.engine.policy.feedback import CoverageObserver, FloorFeedback
from bidreplay.engine.policy.stateful import PolicyInputs, run_policy

LearningErrorHandler = Callable[[str], None]
"""Receives the message of each failed call of a custom policy's `learn`."""


def raise_learning_error(message: str) -> None:
    raise InputError(message)


@dataclass
class SettlementProcessor:
    plan: ExecutionPlan
    state: SettlementState = field(default_factory=SettlementState)
    on_learning_error: LearningErrorHandler = raise_learning_error

    def __post_init__(self) -> None:
        for window_states in (self.state.window_states, self.state.best_case_window_states):
            for name in migrate_bidder_keys(self.plan, window_states):
                for window_state in window_states[name]:
                    window_state.ledger = BudgetLedger(None)

    def settle_batch(self, batch: EventBatch) -> EventBatch:
        """Return the events of `batch` with their candidates replaced by floors, bids, costs and early stops."""
        rows = migrate_columns(self.plan, batch.rows)
        requests, outcomes = Requests.from_batch(rows, {}), Outcomes.from_batch(rows)
        positions = np.arange(batch.start, batch.stop)

        draws = self._draw_prices(batch, outcomes)
        estimated_outcomes = None if draws is None else draws.to_outcomes(outcomes)
        results: dict[str, Array | pa.Array] = {} if draws is None else draws.to_columns()
        observer = CoverageObserver(outcomes, estimated_outcomes or outcomes, self.plan.context.shading)
        for policy_id in self.plan.floors:
            inputs = self._create_inputs(policy_id, rows, positions, requests.floor, requests)
            results[policy_id.get_decision_column()] = self._settle_floors(policy_id, inputs, observer)
            if (matches := get_optional_column(rows, policy_id.get_match_candidates_column())) is not None:
                selector, match_inputs = self.plan.floors[policy_id].selector, replace(inputs, candidates=matches)
                results[policy_id.get_match_column()] = selector.decide(None, match_inputs, slice(None))

        windowed_batch = WindowedBatch(batch, self.plan.context.windows)
        for policy_id in self.plan.settlement_order:
            campaign = self.plan.reported_bidders[policy_id].campaign
            floor_name = campaign.floor_policy
            floors = results[PolicyId("floors", floor_name).get_decision_column()] if floor_name else requests.floor
            prices = self.select_prices(policy_id, floors, outcomes, estimated_outcomes)
            if portfolio := self.plan.portfolios.get(policy_id):
                inputs = PolicyInputs(positions, np.empty(0), floors, requests)
                settlement = PortfolioSettlement(portfolio, windowed_batch, rows, inputs)
                results.update(settle_portfolio(policy_id, settlement, self.state, prices))
            else:
                inputs = self._create_inputs(policy_id, rows, positions, floors, requests)
                results.update(self._settle_bidder(policy_id, windowed_batch, inputs, prices))

        for message in self.state.pop_learning_errors():
            self.on_learning_error(message)

        retained_names = exclude_groups(rows.schema.names, [ColumnGroup.CANDIDATES, ColumnGroup.TEXT])
        columns = {name: rows.column(name) for name in retained_names if name != PRICE_DISTRIBUTION_COLUMN}
        columns |= {
            name: values if isinstance(values, pa.Array) else to_arrow(values) for name, values in results.items()
        }
        return EventBatch(batch.start, pa.RecordBatch.from_pydict(columns))

    def _create_inputs(
        self, policy_id: PolicyId, rows: pa.RecordBatch, positions: Integers, floors: Micros, requests: Requests
    ) -> PolicyInputs:
        """Return the inputs of a policy's selector, with its candidates from the scored `rows`."""
        generator = self.plan.policies[policy_id].generator
        if generator is None:
            return PolicyInputs(positions, np.empty(0), floors, requests)
        candidates = to_numpy(rows, policy_id.get_candidates_column(generator.shared_key))
        return PolicyInputs(positions, candidates, floors, requests)

    def evict_closed_windows(self, closed_before: int) -> None:
        """Release the state of live windows that end at or before the event time `closed_before`."""
        self.state.evict_closed_windows(closed_before)

    def _draw_prices(self, batch: EventBatch, outcomes: Outcomes) -> PriceDraws | None:
        if self.plan.price_model is None:
            return None
        distributions = PriceDistributions.from_matrix(to_numpy(batch.rows, PRICE_DISTRIBUTION_COLUMN))
        imputer = self.plan.price_model.create_imputer()
        return imputer.draw_prices(distributions, outcomes, batch.start, self.state.price_drift)

    def _settle_floors(self, policy_id: PolicyId, inputs: PolicyInputs, observer: CoverageObserver) -> Micros:
        selector = self.plan.floors[policy_id].selector
        floors = np.empty(len(inputs.positions), np.int64)

        def clear_auctions(rows: slice, step_floors: Micros) -> FloorFeedback:
            floors[rows] = step_floors
            return FloorFeedback(inputs.positions.item(rows.stop - 1) + 1, step_floors, rows, observer)

        run_policy(selector, self.state.get_policy_state(policy_id, selector), inputs, clear_auctions)
        return floors

    def select_prices(
        self, policy_id: PolicyId, floors: Micros, outcomes: Outcomes, estimated_outcomes: Outcomes | None
    ) -> dict[SettledScenario, ClearingPrices]:
        """Return the prices of each scenario. There is only one until a price has been hidden."""
        bidder = self.plan.reported_bidders[policy_id]
        campaign = bidder.campaign
        bounds = campaign.compute_min_winning_bids(outcomes, floors)
        prices: dict[SettledScenario, ClearingPrices] = {Scenario.WORST_CASE: ClearingPrices.from_exact(bounds.high)}
        has_scenarios = self.state.has_scenario(policy_id, Scenario.BEST_CASE)
        if not has_scenarios and np.array_equal(bounds.low, bounds.high):
            return prices
        prices[Scenario.BEST_CASE] = ClearingPrices.from_exact(bounds.low)
        if estimated_outcomes is not None:
            estimated_bounds = campaign.compute_min_winning_bids(estimated_outcomes, floors)
            prices[Scenario.ESTIMATE] = ClearingPrices.from_exact(estimated_bounds.high)
            return prices
        # In the worst case an adaptive bidder loses, and raises its bids far above what its budget allows.
        can_overspend = bidder.is_adaptive and (campaign.has_budget or policy_id in self.plan.portfolios)
        is_from_format_1 = has_scenarios and not self.state.has_scenario(policy_id, PublishedScenario.MAX_SPEND)
        if can_overspend and not is_from_format_1:
            prices[PublishedScenario.MAX_SPEND] = ClearingPrices(bounds.low, bounds.high)
        return prices

    def _settle_bidder(
        self,
        policy_id: PolicyId,
        batch: WindowedBatch,
        inputs: PolicyInputs,
        prices_by_scenario: dict[SettledScenario, ClearingPrices],
    ) -> Iterator[tuple[str, Array]]:
        """Settle a bidder in each of its scenarios, and yield the result columns with their names."""
        bidder = self.plan.bidders[policy_id]
        is_targeted = bidder.campaign.get_target_mask(inputs.get_requests())
        if Scenario.BEST_CASE in prices_by_scenario:
            for scenario in prices_by_scenario:
                if not self.state.has_scenario(policy_id, scenario):
                    self.state.fork_scenario(policy_id, scenario)
            floor_name = bidder.campaign.floor_policy
            # Bounds need bids that do not depend on hidden prices, so neither the bidder nor its floor may be adaptive.
            if not (bidder.is_adaptive or (floor_name and self.plan.experiment.floors[floor_name].is_adaptive)):
                bids = bidder.selector.decide(bidder.selector.create_state(), inputs, slice(None))
                yield policy_id.get_uncapped_bid_column(), bidder.campaign.limit_bids(bids, is_targeted)

        for scenario, prices in prices_by_scenario.items():
            window_states = self.state.get_window_states(policy_id, scenario)
            settlement = BidSettlement(
                bidder, self.plan.context.auction, batch, inputs, is_targeted, prices, window_states
            )
            results = settlement.settle_bids(self.state.get_policy_state(policy_id, bidder.selector, scenario))
            yield policy_id.get_decision_column(scenario), results.bids
            yield policy_id.get_cost_column(scenario), results.costs
            yield policy_id.get_stop_column(scenario), results.is_stop
