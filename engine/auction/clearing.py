"""Clears logged auctions against new bids and floors."""

from typing import NamedTuple, Self

import numpy as np

from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.money import MAX_MICROS, MISSING, ROUNDING_TOLERANCE, Micros


class PriceBounds(NamedTuple):
    """Inclusive bounds of an amount in micros, each of shape (event_count,)."""

    low: Micros
    high: Micros


class ClearingPrices(NamedTuple):
    """The prices at which bids are cleared in one scenario."""

    min_winning_bids: Micros
    second_prices: Micros
    """The most that a win costs in a second-price auction. With known prices, it is the minimum winning bid."""

    @classmethod
    def from_exact(cls, min_winning_bids: Micros) -> Self:
        return cls(min_winning_bids, min_winning_bids)


def compute_min_winning_bids(outcomes: Outcomes, floors: Micros | None) -> PriceBounds:
    """Compute the bounds of the minimum winning bid for each auction.

    Args:
        outcomes: Logged price intervals.
        floors: Floors in micros that override the logged floors, or None.
    """
    effective_floors = outcomes.floor if floors is None else floors
    return PriceBounds(np.maximum(outcomes.low, effective_floors), np.maximum(outcomes.high, effective_floors))


def compute_win_costs(bids: Micros, min_winning_bids: Micros, auction: AuctionType) -> Micros:
    """Compute the cost of each bid without a budget, or MISSING where it loses."""
    # A loss has all bits set, as MISSING does. `np.where` is several times slower on unpredictable conditions.
    loss_bits = (bids - min_winning_bids) >> 63
    return np.asarray((bids if auction == "first-price" else min_winning_bids) | loss_bits)


def compute_max_selling_floors(outcomes: Outcomes, shading: float) -> PriceBounds:
    """Compute the bounds of the highest floor under which each auction still sells.

    Args:
        outcomes: Logged price intervals.
        shading: The assumed bid shading. A buyer who bid b meets any floor up to b / (1 - shading).
    """
    if not shading:
        return PriceBounds(outcomes.low, outcomes.high)

    # The buyers in an unsold auction have already declined to meet its floor.
    limits = np.where(outcomes.unsold, outcomes.floor - 1, MAX_MICROS)

    def unshade_bids(bids: Micros) -> Micros:
        return np.maximum(bids, np.minimum(bids / (1 - shading) * ROUNDING_TOLERANCE, limits).astype(np.int64))

    return PriceBounds(unshade_bids(outcomes.low), unshade_bids(outcomes.high))


def compute_sale_prices(floors: Micros, outcomes: Outcomes, auction: AuctionType) -> PriceBounds:
    """Compute the bounds of the publisher's revenue from each auction, given that it sells under `floors`."""
    if auction == "first-price":
        return PriceBounds(np.maximum(floors, outcomes.low), np.maximum(floors, outcomes.high))
    max_second_bids = np.where(outcomes.second == MISSING, outcomes.high, outcomes.second)
    return PriceBounds(np.maximum(floors, outcomes.second), np.maximum(floors, max_second_bids))
