"""Charging wins to a budget, against hand calculations."""

import numpy as np

from bidreplay.engine.auction.ledger import BudgetLedger
from bidreplay.engine.core.money import MISSING


def charge_bids(bids, prices, budget, auction="second-price", stop_when_exhausted=True):
    ledger = BudgetLedger(budget)
    return ledger.charge_bids(np.array(bids), np.array(prices), auction, stop_when_exhausted=stop_when_exhausted)


def test_ledger_stops_at_first_unaffordable_win():
    result = charge_bids(bids=[60, 60, 10], prices=[50, 55, 5], budget=100)
    assert result.costs.tolist() == [50, MISSING, MISSING]
    assert result.bids.tolist() == [60, 50, MISSING]
    assert result.stop_index == 1


def test_ledger_continues_after_unaffordable_win_without_stop_when_exhausted():
    result = charge_bids(bids=[60, 60, 10], prices=[50, 55, 5], budget=100, stop_when_exhausted=False)
    assert result.costs.tolist() == [50, MISSING, 5]
    assert result.stop_index == 1


def test_ledger_reports_no_stop_when_bid_above_budget_would_lose():
    result = charge_bids(bids=[500, 500], prices=[30, 501], budget=100)
    assert result.costs.tolist() == [30, MISSING]
    assert result.bids.tolist() == [100, 70]
    assert result.stop_index is None


def test_ledger_charges_remaining_budget_for_capped_first_price_bid():
    result = charge_bids(bids=[60, 60, 60], prices=[10, 10, 10], budget=100, auction="first-price")
    assert result.costs.tolist() == [60, 40, MISSING]
    assert result.stop_index == 2
