"""Charges one bidder's wins to one window's budget, in event order."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from bidreplay.engine.auction.clearing import compute_win_costs
from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.core.money import MISSING, Micros
from bidreplay.engine.core.stored import stored_as

_MAX_BATCH_BUDGET = 2**62
"""Keeps the arithmetic within int64. No batch can spend this much."""


class ChargeResult(NamedTuple):
    bids: Micros
    """The submitted bids. Each is capped at the remaining budget, and is MISSING after the bidder has stopped."""
    costs: Micros
    """The cost of each win, or MISSING where the bid lost."""
    stop_index: int | None
    """The index of the window's first unaffordable win, if it is among these auctions."""


@dataclass
class BudgetLedger:
    remaining_budget: Annotated[int | None, stored_as("left")]
    """In nanos, or None for no limit."""
    is_exhausted: Annotated[bool, stored_as("exhausted")] = False

    def charge_bids(
        self,
        bids: Micros,
        min_winning_bids: Micros,
        auction: AuctionType,
        *,
        stop_when_exhausted: bool,
        cap_to_budget: bool = False,
        second_prices: Micros | None = None,
    ) -> ChargeResult:
        """Clear consecutive auctions, and deduct the cost of each win from the budget.

        Args:
            bids: The bids in micros, or MISSING for no bid, shape (event_count,).
            min_winning_bids: The lowest bid that wins each auction, shape (event_count,).
            auction: Determines what a winner pays.
            stop_when_exhausted: Whether the bidder submits no more bids after its first unaffordable win.
            cap_to_budget: Whether the bidder itself caps bids at the remaining budget, so that no win is unaffordable.
            second_prices: The most that each win costs at second price, if that can exceed its minimum winning bid.
        """
        if self.is_exhausted and stop_when_exhausted:
            return ChargeResult(np.full_like(bids, MISSING), np.full_like(bids, MISSING), None)
        costs = compute_win_costs(bids, min_winning_bids, auction)
        if second_prices is not None and auction == "second-price":
            costs = np.where(costs == MISSING, MISSING, np.minimum(bids, second_prices))
        if self.remaining_budget is None or not len(bids):
            return ChargeResult(bids, costs, None)

        initial_budget = min(self.remaining_budget, _MAX_BATCH_BUDGET)
        payments = np.maximum(costs, 0)
        cumulative_spend = payments.cumsum()
        stop_index = None
        if cumulative_spend[-1] > initial_budget:
            overdraft_index = int(cumulative_spend.searchsorted(initial_budget, "right"))
            budget = initial_budget - int(cumulative_spend[overdraft_index] - payments[overdraft_index])
            stops_early = stop_when_exhausted and not cap_to_budget
            unaffordable_index = _charge_sequentially(costs, min_winning_bids, overdraft_index, budget, stops_early)
            if unaffordable_index is not None and not self.is_exhausted and not cap_to_budget:
                stop_index = unaffordable_index
                self.is_exhausted = True
            payments = np.maximum(costs, 0)
            cumulative_spend = payments.cumsum()

        self.remaining_budget -= int(cumulative_spend[-1])
        submitted_bids = np.minimum(bids, initial_budget - cumulative_spend + payments)
        if stop_when_exhausted and stop_index is not None:
            submitted_bids[stop_index + 1 :] = MISSING
        return ChargeResult(submitted_bids, costs, stop_index)


def _charge_sequentially(
    costs: Micros, min_winning_bids: Micros, start: int, budget: int, stops_early: bool
) -> int | None:
    """Overwrite `costs[start:]` with what `budget` can pay, and return the index of the first unaffordable win."""
    win_indices = start + np.flatnonzero(costs[start:] != MISSING)
    wins = zip(win_indices.tolist(), min_winning_bids[win_indices].tolist(), costs[win_indices].tolist(), strict=True)
    costs[start:] = MISSING
    unaffordable_index = None
    for index, min_winning_bid, cost in wins:
        if min_winning_bid <= budget:
            # At first price, a bid that is capped at the remaining budget can still win, and pays the capped amount.
            costs[index] = min(cost, budget)
            budget -= min(cost, budget)
        elif unaffordable_index is None:
            unaffordable_index = index
            if stops_early:
                break
    return unaffordable_index
