"""Derives each auction's price interval from the columns of a log."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray

from bidreplay.engine.core.arrays import Mask, select_first
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.money import MISSING, UNBOUNDED, Micros
from bidreplay.engine.core.stored import stored_as

AuctionType = Literal["first-price", "second-price"]


@dataclass(frozen=True)
class LogSchema:
    """The properties of a log that the steps need in addition to its events."""

    auction: AuctionType
    roles: frozenset[str]
    has_buyer_bids: Annotated[bool, stored_as("own_bids")] = False
    """True if the log records a buyer's real bids, which then serve as the baseline of bidders."""
    has_only_exact_prices: bool = False
    """True if the log's format gives every event a price, although the log has the role `sold`."""

    @classmethod
    def from_roles(cls, auction: AuctionType, roles: Set[str]) -> LogSchema:
        return cls(auction, frozenset(roles), has_buyer_bids={"bid", "won"} <= roles)


@dataclass(frozen=True)
class LoggedAuctions:
    """The role columns of a log. Flags are 1 or 0, and any absent value is MISSING."""

    price: Micros
    floor: Micros
    bid: Micros
    second: Micros
    sold: NDArray[np.int8]
    won: NDArray[np.int8]
    click: NDArray[np.int8]
    conversion: NDArray[np.int8] | None = None

    def to_outcomes(self, auction: AuctionType) -> Outcomes:
        """Compute the interval in which each auction's top bid must lie."""
        price, bid, floor = self.price, self.bid, self.floor
        is_unsold = (self.sold == 0) & (floor != MISSING)
        is_lost = (self.won == 0) & (bid != MISSING)
        # A first-price winner pays its own bid, so that payment only bounds the competing bid from above.
        is_bounded_by_bid = (self.won == 1) & (bid != MISSING) & ((price == MISSING) | (price >= bid))
        if auction == "second-price":
            is_bounded_by_bid &= price == MISSING
        # Each case is a condition, a lower bound and an upper bound. The first case that matches applies.
        cases: list[tuple[Mask, Micros | int, Micros | int]] = [
            (is_unsold & (price > 0) & (price < floor), price, price),
            # There may have been no bid. Under a floor of 0 that is certain, and both bounds are MISSING.
            (is_unsold, MISSING, floor - 1),
            (self.sold == 0, MISSING, UNBOUNDED),
            # A bid below the floor loses whatever the competition bids.
            (is_lost & (price <= 0) & (bid < floor), MISSING, UNBOUNDED),
            (is_lost & (price <= 0), bid + 1, UNBOUNDED),
            # A loss to a lower bid was not decided by price.
            (is_lost & (price <= bid), 0, UNBOUNDED),
            ((self.won == 0) & (price <= 0), MISSING, UNBOUNDED),
            (is_bounded_by_bid, 0, bid),
            (price != MISSING, price, price),
        ]
        return Outcomes(
            low=select_first([(condition, low) for condition, low, _ in cases], np.full(len(price), MISSING)),
            high=select_first([(condition, high) for condition, _, high in cases], np.full(len(price), UNBOUNDED)),
            unsold=is_unsold,
            second=self.second,
            click=np.where(self._has_no_impression, np.int8(MISSING), self.click),
            floor=np.maximum(floor, 0),
            conversion=self._credit_conversions(),
        )

    def compute_paid_amounts(self, auction: AuctionType) -> Micros:
        """Compute the amount that was paid in each logged auction, which is 0 if no ad was shown."""
        pays_bid = (self.won == 1) & (self.bid != MISSING) & (auction == "first-price")
        return np.where(self._has_no_impression, 0, np.where(pays_bid, self.bid, np.maximum(self.price, 0)))

    def compute_effective_bids(self, auction: AuctionType) -> Micros:
        """Return the logged bids. A second-price win that was charged more than its bid is raised to that price."""
        pays_price = (self.won == 1) & (self.bid != MISSING) & (auction == "second-price")
        return np.where(pays_price, np.maximum(self.bid, self.price), self.bid)

    def find_waived_floors(self, outcomes: Outcomes) -> Mask:
        """Return a mask of the auctions that sold for less than their logged floor."""
        has_sale = (self.sold == 1) | (self.won == 1)
        return np.asarray(has_sale & (outcomes.high < self.floor))

    def _credit_conversions(self) -> NDArray[np.int8] | None:
        """Return the conversions that can be credited to a click. One that follows only a view is not counted."""
        if self.conversion is None:
            return None
        return np.select([self._has_no_impression, self.click == 0], [np.int8(MISSING), np.int8(0)], self.conversion)

    @property
    def _has_no_impression(self) -> Mask:
        return np.equal(self.sold, 0) | np.equal(self.won, 0)
