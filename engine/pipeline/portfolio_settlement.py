"""Settles one portfolio on one batch: builds the inputs of the compiled pass, and runs it between policy updates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.clearing import ClearingPrices
from bidreplay.engine.bidders.base import BidPolicy
from bidreplay.engine.bidders.frequency import FrequencyTable
from bidreplay.engine.bidders.pacing import schedule_update
from bidreplay.engine.bidders.portfolio import Portfolio
from bidreplay.engine.bidders.portfolio_state import PortfolioState, PortfolioWindow
from bidreplay.engine.core.arrays import Array, Integers, to_numpy
from bidreplay.engine.core.columns import PolicyId, SettledScenario
from bidreplay.engine.core.money import MISSING, UNBOUNDED
from bidreplay.engine.core.windows import TimeWindowAssigner
from bidreplay.engine.pipeline.bid_settlement import WindowedBatch
from bidreplay.engine.pipeline.settle_state import SettlementState
from bidreplay.engine.policy.feedback import BidFeedback, BudgetProgress
from bidreplay.engine.policy.stateful import PolicyInputs

_ROW_PADDING = 72
"""Rows whose length is a power of 2 would all map to the same cache lines."""
_MEMBER, _BID, _COST, _IS_STOP, _IS_OVERFLOW = range(5)


@dataclass(frozen=True)
class _StatefulMember:
    """A custom bidder with state, which decides and learns in Python."""

    index: int
    bidder: BidPolicy
    state: Any


class PortfolioSettlement:
    """The inputs of one batch, which all price scenarios share."""

    def __init__(self, portfolio: Portfolio, batch: WindowedBatch, rows: pa.RecordBatch, inputs: PolicyInputs) -> None:
        self.portfolio = portfolio
        self._batch = batch
        self._inputs = inputs
        requests = inputs.get_requests()
        self._row_count = row_count = len(rows)

        self._is_targeted = np.empty((len(portfolio.mask_campaigns), row_count + _ROW_PADDING), bool)
        for mask, campaign in zip(self._is_targeted, portfolio.mask_campaigns, strict=True):
            mask[:row_count] = campaign.get_target_mask(requests)
        self._amounts = np.empty((portfolio.amount_count, row_count + _ROW_PADDING))
        for index, campaign in enumerate(portfolio.goal_campaigns):
            self._amounts[index, :row_count] = campaign.compute_goal_units(requests)
        for name, index in portfolio.candidate_indices.items():
            candidates = np.atleast_2d(to_numpy(rows, name).T)
            self._amounts[index : index + len(candidates), :row_count] = candidates
        self._keys = np.array([to_numpy(rows, name) for name in portfolio.key_generators], np.int64, ndmin=2)
        self._auctions = np.zeros((4, row_count), np.int64)
        self._auctions[0] = 0 if requests.time is None else requests.time
        self._auctions[1] = inputs.floors

    def settle_bids(self, state: PortfolioState, policy_states: list[Any], prices: ClearingPrices) -> Integers:
        """Settle every event at one set of prices. A late event gets no bid.

        Args:
            state: The portfolio's state.
            policy_states: The state that each campaign's policy keeps for the run, or None.
            prices: The prices of one scenario.

        Returns:
            The results in the form that `iter_result_columns` reads.
        """
        self._auctions[2] = prices.min_winning_bids
        self._auctions[3] = UNBOUNDED if self.portfolio.context.auction == "first-price" else prices.second_prices
        results = np.zeros((5, self._row_count), np.int64)
        results[:_IS_STOP] = MISSING
        flight_budgets = np.array(state.flight_budgets, np.int64)
        members = [
            _StatefulMember(index, bidder, policy_state)
            for index, (bidder, policy_state) in enumerate(
                zip(self.portfolio.members.values(), policy_states, strict=True)
            )
            if bidder.generator is None
        ]
        for window, run_rows in self._batch.iter_window_runs():
            window_state = None if window is None else state.get_or_open_window(window, self.portfolio)
            if self._batch.is_ordered:
                del state.windows[:-1]
            start = run_rows.start
            while start < run_rows.stop:
                step_stops = (
                    member.bidder.selector.begin_step(member.state, self._inputs, start) for member in members
                )
                rows = slice(start, min([run_rows.stop, *step_stops]))
                self._settle_step(state, window_state, flight_budgets, members, rows, results)
                start = rows.stop
        state.flight_budgets = flight_budgets.tolist()
        return results

    def iter_result_columns(
        self, policy_id: PolicyId, scenario: SettledScenario, results: Integers
    ) -> Iterator[tuple[str, Array | pa.Array]]:
        """Yield the columns of a settled batch with their names. A portfolio has one set for all its campaigns."""
        yield policy_id.get_decision_column(scenario), results[_BID]
        yield policy_id.get_cost_column(scenario), results[_COST]
        yield policy_id.get_stop_column(scenario), results[_IS_STOP].astype(bool)
        if results[_IS_OVERFLOW].any():
            yield policy_id.get_overflow_column(scenario), results[_IS_OVERFLOW].astype(bool)
        if policy_id.is_portfolio:
            indices = pa.array(results[_MEMBER].astype(np.int16), mask=results[_MEMBER] == MISSING)
            names = pa.array([member_id.name for member_id in self.portfolio.members])
            yield policy_id.get_member_column(scenario), pa.DictionaryArray.from_arrays(indices, names)

    def clear_events(
        self,
        window_state: PortfolioWindow,
        flight_budgets: Integers,
        table: FrequencyTable,
        rows: slice,
        results: Integers,
    ) -> int:
        """Settle `rows` of one pacing step. Return their end, or the row before which `table` must be compacted."""
        return self._run_kernel(self.portfolio.settings, window_state.states, flight_budgets, table, rows, results)

    def _run_kernel(
        self,
        settings: Array,
        states: Array,
        flight_budgets: Integers,
        table: FrequencyTable,
        rows: slice,
        results: Integers,
    ) -> int:
        from bidreplay.engine.bidders import portfolio_kernels

        return portfolio_kernels.settle_events(
            rows.start,
            rows.stop,
            settings,
            self.portfolio.shading_grids,
            states,
            flight_budgets,
            table.slots,
            table.counters,
            self._is_targeted,
            self._amounts,
            self._keys,
            self._auctions,
            results,
        )

    def _settle_step(
        self,
        state: PortfolioState,
        window_state: PortfolioWindow | None,
        flight_budgets: Integers,
        members: list[_StatefulMember],
        rows: slice,
        results: Integers,
    ) -> None:
        """Settle `rows`, within which no custom bidder learns. `window_state` is None for late events."""
        for member in members:
            candidate_index = self.portfolio.settings["candidate_index"][member.index]
            self._amounts[candidate_index, rows] = member.bidder.selector.decide(member.state, self._inputs, rows)
        if window_state is not None:
            self._settle_window_rows(state, window_state, flight_budgets, rows, results)
        for member in members:
            is_member = results[_MEMBER, rows] == member.index
            bids, costs = (np.where(is_member, results[field, rows], MISSING) for field in (_BID, _COST))
            progress = BudgetProgress.create(self._inputs.get_requests()[rows])
            if window_state is not None:
                budget = min(window_state.states["remaining_budget"][member.index], flight_budgets[member.index])
                elapsed_shares = self._batch.compute_elapsed_shares(window_state.window, rows)
                final_budget = int(budget) if member.bidder.campaign.has_budget else None
                progress.record_rows(slice(None), elapsed_shares, costs, final_budget)
            stop_position = self._inputs.positions.item(rows.stop - 1) + 1
            member.bidder.selector.update(member.state, BidFeedback(stop_position, bids, costs, progress))

    def _settle_window_rows(
        self,
        state: PortfolioState,
        window_state: PortfolioWindow,
        flight_budgets: Integers,
        rows: slice,
        results: Integers,
    ) -> None:
        portfolio, table = self.portfolio, state.frequency_table
        clock_values = np.maximum.accumulate(np.maximum(self._batch.clock_values[rows], window_state.max_clock_value))
        window_state.max_clock_value = int(clock_values[-1])
        first_position = self._inputs.positions.item(0)
        start = rows.start
        while start < rows.stop:
            stop = rows.stop
            if portfolio.is_paced:
                position, clock_value = first_position + start, clock_values.item(start - rows.start)
                if position >= window_state.next_update_position or clock_value >= window_state.next_update_clock:
                    self._update_multipliers(window_state, flight_budgets, start, clock_value)
                stop_by_clock = rows.start + int(clock_values.searchsorted(window_state.next_update_clock))
                stop = min(window_state.next_update_position - first_position, stop_by_clock)
            start = self.clear_events(window_state, flight_budgets, table, slice(start, stop), results)
            if start < stop:
                table.compact()

    def _update_multipliers(
        self, window_state: PortfolioWindow, flight_budgets: Integers, row: int, clock_value: int
    ) -> None:
        from bidreplay.engine.bidders import portfolio_kernels

        portfolio, context = self.portfolio, self.portfolio.context
        window_events = float(context.forecast_remaining_events(window_state.window, clock_value))
        traffic_clock = 0.0
        if portfolio.traffic_clock is not None:
            # The clock of time windows is protected against an event whose time is wrong.
            is_timed = isinstance(context.windows, TimeWindowAssigner)
            event_time = clock_value if is_timed else self._auctions.item(0, row)
            traffic_clock = portfolio.traffic_clock.count_events_before(event_time)
        is_new_window = window_state.next_update_position == 0
        if is_new_window:
            window_state.states["share"] = portfolio.compute_shares(flight_budgets, traffic_clock, window_events)
        flight_events = portfolio_kernels.update_multipliers(
            portfolio.settings,
            portfolio.curves,
            window_state.states,
            flight_budgets,
            traffic_clock,
            window_events,
            float(context.events_per_window),
            is_new_window,
        )
        window_state.next_update_position, window_state.next_update_clock = schedule_update(
            context, window_state.window, self._inputs.positions.item(row), clock_value, flight_events
        )


def settle_portfolio(
    policy_id: PolicyId,
    settlement: PortfolioSettlement,
    state: SettlementState,
    prices_by_scenario: Mapping[SettledScenario, ClearingPrices],
) -> Iterator[tuple[str, Array | pa.Array]]:
    """Settle a portfolio at the prices of each scenario, and yield the result columns with their names."""
    portfolio = settlement.portfolio
    for scenario in prices_by_scenario:
        state.open_portfolio_scenario(policy_id, portfolio, scenario)
    for scenario, prices in prices_by_scenario.items():
        policy_states = [
            state.get_policy_state(member_id, bidder.selector, scenario)
            for member_id, bidder in portfolio.members.items()
        ]
        results = settlement.settle_bids(
            state.portfolio_states[policy_id.get_decision_column(scenario)], policy_states, prices
        )
        yield from settlement.iter_result_columns(policy_id, scenario, results)
