"""Runs bidders through the settle step before their auctions: each bid is reserved, and charged later.

A bid is limited to what remains if all pending bids win at their full amounts, so no order of outcomes can exceed a
budget, a goal or a frequency cap. Pacing observes only the costs that have been charged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.clearing import ClearingPrices
from bidreplay.engine.auction.ledger import BudgetLedger
from bidreplay.engine.bidders.frequency import FrequencyTable
from bidreplay.engine.bidders.portfolio import Portfolio
from bidreplay.engine.bidders.portfolio_state import PortfolioState, PortfolioWindow
from bidreplay.engine.core.arrays import Integers
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.core.money import MISSING, UNBOUNDED, Micros
from bidreplay.engine.core.windows import RowSelector
from bidreplay.engine.metrics.bidder_auctions import BidResults
from bidreplay.engine.pipeline.bid_settlement import BidSettlement, WindowedBatch
from bidreplay.engine.pipeline.pending import PendingBid, PendingDecision, Reservations
from bidreplay.engine.pipeline.portfolio_settlement import PortfolioSettlement
from bidreplay.engine.pipeline.settle_state import BidderWindowState
from bidreplay.engine.policy.context import PolicyContext
from bidreplay.engine.policy.stateful import PolicyInputs

_EXTENDED_RESULT_COUNT = 7
"""The rows of results with which `settle_events` also returns the uncapped bid and the allowance."""


@dataclass(frozen=True)
class ReservingBidSettlement(BidSettlement):
    """Adds the bids of the bidder `name` to `decisions`, which has one element for each row."""

    name: str
    reservations: Reservations
    decisions: Sequence[PendingDecision]

    def clear_bids(self, state: BidderWindowState, rows: RowSelector, bids: Micros, results: BidResults) -> None:
        assert isinstance(rows, slice)
        super().clear_bids(state, rows, bids, results)
        capped_bids = available_bids = results.bids[rows]
        budget, reserved_spend = state.ledger.remaining_budget, self.reservations.window_spend[self.name, state.window]
        # MISSING lowers the sum by at most 1 for each row.
        if budget is not None and int(capped_bids.sum()) + len(bids) > budget - reserved_spend:
            available_bids = (
                BudgetLedger(budget - reserved_spend)
                .charge_bids(capped_bids, np.zeros_like(bids), "first-price", stop_when_exhausted=False)
                .bids
            )
        amounts = zip(bids.tolist(), capped_bids.tolist(), available_bids.tolist(), strict=True)
        for decision, (policy_bid, capped_bid, amount) in zip(self.decisions[rows], amounts, strict=True):
            is_limited_by_reservations = amount < capped_bid
            if amount == MISSING or (is_limited_by_reservations and amount == 0):
                continue
            uncapped_amount = amount if is_limited_by_reservations else min(policy_bid, self.bidder.campaign.max_bid)
            decision.bids[self.name] = bid = PendingBid(amount, uncapped_amount)
            self.reservations.reserve_bid(self.name, state.window, bid)


class ReservingPortfolioSettlement(PortfolioSettlement):
    """Adds the bids of a portfolio's campaigns to `decisions`, which has one element for each row."""

    def __init__(
        self,
        portfolio: Portfolio,
        batch: WindowedBatch,
        rows: pa.RecordBatch,
        inputs: PolicyInputs,
        reservations: Reservations,
        decisions: Sequence[PendingDecision],
    ) -> None:
        super().__init__(portfolio, batch, rows, inputs)
        self._reservations = reservations
        self._decisions = decisions
        self._names = [member_id.name for member_id in portfolio.members]
        self._results = np.full((_EXTENDED_RESULT_COUNT, len(rows)), MISSING)

    def clear_events(
        self,
        window_state: PortfolioWindow,
        flight_budgets: Integers,
        table: FrequencyTable,
        rows: slice,
        results: Integers,
    ) -> int:
        for row in range(rows.start, rows.stop):
            if not self._reserve_row(window_state, flight_budgets, table, row):
                return row
        return int(rows.stop)

    def _reserve_row(
        self, window_state: PortfolioWindow, flight_budgets: Integers, table: FrequencyTable, row: int
    ) -> bool:
        """Run the kernel on copies from which the reservations are deducted. Return False if `table` is full."""
        reservations, window = self._reservations, window_state.window
        settings, states = self.portfolio.settings.copy(), window_state.states.copy()
        available_flight_budgets = flight_budgets.copy()
        for index, name in enumerate(self._names):
            if name in reservations.total_spend:
                state = states[index]
                state["remaining_budget"] -= reservations.window_spend[name, window]
                state["slack"] -= reservations.goal_excess[name, window]
                # The campaign then competes with its capped bid, and cannot displace one that can still pay.
                state["is_final_phase"] = True
                available_flight_budgets[index] -= reservations.total_spend[name]
        for index in np.flatnonzero(settings["max_impressions"]).tolist() if reservations.impressions else ():
            campaign = settings[index]
            campaign["max_impressions"] -= reservations.impressions[self._names[index], self._get_key(index, row)]
            if campaign["max_impressions"] <= 0:
                campaign["max_impressions"], campaign["max_bid"] = 0, MISSING

        rows = slice(row, row + 1)
        if self._run_kernel(settings, states, available_flight_budgets, table, rows, self._results) == row:
            return False
        index, amount, *_, uncapped_amount, allowance = self._results[:, row].tolist()
        if index == MISSING:
            return True
        name, campaign = self._names[index], self.portfolio.campaigns[index]
        if name in reservations.total_spend:
            if amount == 0:
                return True
            uncapped_amount = amount
        key = 0 if campaign.frequency_cap is None else self._get_key(index, row)
        bid = PendingBid(amount, uncapped_amount, None if campaign.goal is None else allowance, key)
        self._decisions[row].bids[name] = bid
        reservations.reserve_bid(name, window, bid)
        return True

    def _get_key(self, index: int, row: int) -> int:
        return int(self._keys[self.portfolio.settings["key_index"][index], row])


class Charge(NamedTuple):
    cost: int
    """In micros, or MISSING if the campaign did not win."""
    remaining_budget: int | None


def charge_bidder(
    state: BidderWindowState, bid: PendingBid | None, prices: ClearingPrices, context: PolicyContext
) -> Charge:
    """Clear the reserved bid of a bidder outside portfolios. It is charged even if the bidder has stopped since."""
    if bid is None:
        return Charge(MISSING, state.ledger.remaining_budget)
    result = state.ledger.charge_bids(
        np.array([bid.uncapped_amount]),
        prices.min_winning_bids,
        context.auction,
        stop_when_exhausted=False,
        cap_to_budget=state.pacing.is_final_phase,
        second_prices=prices.second_prices,
    )
    return Charge(result.costs.item(), state.ledger.remaining_budget)


def charge_portfolio(
    portfolio: Portfolio, state: PortfolioState, decision: PendingDecision, prices: ClearingPrices
) -> dict[PolicyId, Charge]:
    """Clear the reserved bid of a portfolio. Return the result for each campaign whose policy learns from it."""
    from bidreplay.engine.bidders import portfolio_kernels

    states, table = state.get_or_open_window(decision.window, portfolio).states, state.frequency_table
    max_cost = UNBOUNDED if portfolio.context.auction == "first-price" else prices.second_prices.item()
    charges = {}
    for index, (member_id, bidder) in enumerate(portfolio.members.items()):
        cost = MISSING
        if bid := decision.bids.get(member_id.name):
            # Other wins may have filled the table since the kernel checked it for this bid.
            is_table_full = 2 * table.counters["entry_count"].item() >= len(table.slots)
            if bid.frequency_key and is_table_full and not table.counters["retry_countdown"].item():
                table.compact()
            flight_budgets = np.array(state.flight_budgets, np.int64)
            bid_amounts = bid.amount, bid.uncapped_amount, bid.allowance or 0
            auction = prices.min_winning_bids.item(), max_cost, bid.frequency_key, decision.time
            cost = portfolio_kernels.clear_bid(
                portfolio.settings, states, flight_budgets, table.slots, table.counters, index, bid_amounts, auction
            )
            state.flight_budgets = flight_budgets.tolist()
        if bidder.generator is None:
            budget = min(int(states["remaining_budget"][index]), state.flight_budgets[index])
            charges[member_id] = Charge(cost, budget if bidder.campaign.has_budget else None)
    return charges
