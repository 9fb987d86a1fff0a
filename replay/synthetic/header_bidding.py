"""A header-bidding market whose buyers react to floors.

Every random draw is made before a floor is known, so the same seed gives the same requests, values and reactions under
any floors, and the difference in revenue between two sets of floors is exact.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Array, Floats, Mask

BIDDER_NAMES = ("alpha", "bravo", "charlie", "delta", "echo", "foxtrot")
DEFAULT_RESPONSIVENESS = 0.6
CPM_DECIMALS = 4


class AdUnit(NamedTuple):
    code: str
    media_type: str
    sizes: tuple[str, ...]
    median_value: float
    """The median of a buyer's value as a CPM, before the effects of the site and the user."""


AD_UNITS = (
    AdUnit("masthead", "banner", ("970x250", "728x90"), 1.5),
    AdUnit("leaderboard", "banner", ("728x90",), 0.7),
    AdUnit("sidebar-top", "banner", ("300x250", "300x600"), 1.0),
    AdUnit("sidebar-bottom", "banner", ("300x250",), 0.45),
    AdUnit("article-1", "banner", ("300x250", "336x280"), 0.9),
    AdUnit("article-2", "banner", ("300x250",), 0.6),
    AdUnit("article-3", "banner", ("300x250",), 0.4),
    AdUnit("sticky", "banner", ("320x50", "320x100"), 0.8),
    AdUnit("footer", "banner", ("728x90",), 0.25),
    AdUnit("feed", "native", ("1x1",), 0.55),
    AdUnit("related", "native", ("1x1",), 0.3),
    AdUnit("player", "video", ("640x360",), 4.0),
)
_TOPICS = ("news", "sport", "money", "travel", "food", "games", "tech", "cars", "health", "style", "music", "film")
_DOMAINS = tuple(f"{topic}.example" for topic in (*_TOPICS, "homes", "weather", "jobs"))
_USER_ATTRIBUTES = {
    "country": {"US": (0.45, 1.5), "GB": (0.15, 1.1), "DE": (0.12, 0.9), "BR": (0.13, 0.45), "IN": (0.15, 0.3)},
    "deviceType": {"phone": (0.6, 0.85), "desktop": (0.32, 1.3), "tablet": (0.08, 1.0)},
    "browser": {"chrome": (0.6, 1.25), "safari": (0.3, 0.65), "firefox": (0.1, 0.7)},
}
"""For each attribute and value, the share of traffic and the factor on buyers' values."""
_MAX_UNITS_PER_AUCTION = 4
_TIMEOUT_RATE = 0.04
_NO_DEMAND_RATE = 0.08
"""The share of requests on which no buyer bids, in addition to those that each buyer skips independently."""


class Reaction(IntEnum):
    """What a buyer does when it is sent a floor."""

    IGNORE = 0
    """It bids as without a floor, and the bid is rejected if it is too low."""
    DROP_OUT = 1
    """It bids as without a floor, or not at all if that bid is too low."""
    MEET = 2
    """It raises a bid that is too low to the floor, if its value allows."""
    SHADE_LESS = 3
    """It shades only the part of its value that is above the floor."""


@dataclass(frozen=True)
class BidRequests:
    """One row for each ad unit of each auction. Arrays of bids have shape (request_count, bidder_count)."""

    auction_indices: Array
    unit_indices: Array
    attributes: dict[str, pa.Array]
    """The columns that are known before the auction, by Prebid field name."""
    group_draws: Floats
    """A uniform draw that the requests of one auction share. It selects the model group."""
    values: Floats
    """Each buyer's private value as a CPM, or 0 where it does not bid."""
    bid_factors: Floats
    """The share of its value that a buyer bids without a floor."""
    reactions: Array
    is_late: Mask
    size_indices: Array
    """The index of each bid's size among the sizes of its ad unit."""
    fallbacks: Floats
    """The CPM that the ad server earns if the request does not sell."""

    def __len__(self) -> int:
        return len(self.auction_indices)

    def compute_bids(self, sent_floors: Floats) -> Floats:
        """Return every buyer's bid, or 0 for no bid, given each request's floor."""
        floors = sent_floors[:, None]
        unfloored_bids = self.values * self.bid_factors
        is_affordable = self.values >= floors
        bids = np.select(
            [
                self.reactions == Reaction.DROP_OUT,
                self.reactions == Reaction.MEET,
                self.reactions == Reaction.SHADE_LESS,
            ],
            [
                unfloored_bids * (unfloored_bids >= floors),
                np.maximum(unfloored_bids, floors) * is_affordable,
                (floors + (self.values - floors) * self.bid_factors) * is_affordable,
            ],
            unfloored_bids,
        )
        return np.asarray(bids.round(CPM_DECIMALS) * (self.values > 0))

    def clear_auctions(self, sent_floors: Floats, enforced_floors: Floats | None = None) -> AuctionResults:
        """Run every auction. `enforced_floors` has a floor for each bid, and defaults to the floors that were sent."""
        bids = self.compute_bids(sent_floors)
        floors = np.broadcast_to(sent_floors[:, None], bids.shape) if enforced_floors is None else enforced_floors
        valid_bids = bids * (~self.is_late & (bids >= floors))
        prices = valid_bids.max(axis=1)
        return AuctionResults(bids, floors, valid_bids.argmax(axis=1), prices, np.where(prices, prices, self.fallbacks))


class AuctionResults(NamedTuple):
    bids: Floats
    floors: Floats
    """The floor that each bid had to meet."""
    winner_indices: Array
    prices: Floats
    """The winning bid, or 0 where the request did not sell."""
    revenues: Floats
    """The winning bid or the fallback, as a CPM."""


@dataclass(frozen=True)
class HeaderBiddingMarket:
    """The sites and the buyers, which depend only on the seed."""

    seed: int
    responsiveness: float = DEFAULT_RESPONSIVENESS
    """The mean probability that a buyer raises its bid in response to a floor."""

    def draw_requests(self, day_index: int, chunk_index: int, request_count: int) -> BidRequests:
        """Draw `request_count` requests of one day."""
        rng = np.random.default_rng([self.seed, 1, day_index, chunk_index])
        unit_counts = rng.integers(1, _MAX_UNITS_PER_AUCTION + 1, request_count)
        auction_indices = np.repeat(np.arange(request_count), unit_counts)[:request_count]
        auction_count = int(auction_indices[-1]) + 1

        # The ad units of an auction are consecutive in a cyclic order, so that none repeats.
        unit_offsets = np.arange(request_count) - auction_indices.searchsorted(auction_indices)
        unit_indices = (rng.integers(len(AD_UNITS), size=auction_count)[auction_indices] + unit_offsets) % len(AD_UNITS)
        domain_indices = rng.choice(len(_DOMAINS), auction_count, p=self._sites.traffic_shares)[auction_indices]
        attributes = {
            "domain": pa.array(_DOMAINS).take(domain_indices),
            "adUnitCode": pa.array([unit.code for unit in AD_UNITS]).take(unit_indices),
            "mediaType": pa.array([unit.media_type for unit in AD_UNITS]).take(unit_indices),
        }
        user_factors = rng.lognormal(0, 0.4, auction_count)
        for name, options in _USER_ATTRIBUTES.items():
            shares, factors = np.array(list(options.values())).T
            indices = rng.choice(len(options), auction_count, p=shares)
            attributes[name] = pa.array(list(options)).take(indices[auction_indices])
            user_factors *= factors[indices]

        segment_values = self._sites.median_values[domain_indices, unit_indices] * self._get_price_level(day_index)
        shape = request_count, len(BIDDER_NAMES)
        values = (segment_values * user_factors[auction_indices])[:, None] * rng.lognormal(0, 0.5, shape)
        has_demand = rng.random((request_count, 1)) >= _NO_DEMAND_RATE
        is_bidding = has_demand & (rng.random(shape) < self._sites.bid_rates[domain_indices])
        is_responsive = rng.random(shape) < self._get_response_rates()[domain_indices]
        is_odd_buyer = np.arange(len(BIDDER_NAMES)) % 2 == 1
        reactions = np.where(
            is_responsive,
            np.where(is_odd_buyer, Reaction.SHADE_LESS, Reaction.MEET),
            np.where(is_odd_buyer, Reaction.DROP_OUT, Reaction.IGNORE),
        )
        size_counts = np.array([len(unit.sizes) for unit in AD_UNITS])[unit_indices]
        fallbacks = segment_values * self._sites.fallback_ratios[domain_indices] * rng.lognormal(0, 0.3, request_count)
        return BidRequests(
            auction_indices=auction_indices,
            unit_indices=unit_indices,
            attributes=attributes,
            group_draws=rng.random(auction_count)[auction_indices],
            values=values * is_bidding,
            bid_factors=self._sites.bid_factors * rng.uniform(0.9, 1.1, shape),
            reactions=reactions.astype(np.int8),
            is_late=rng.random(shape) < _TIMEOUT_RATE,
            size_indices=rng.integers(size_counts[:, None], size=shape),
            fallbacks=fallbacks.round(CPM_DECIMALS),
        )

    def _get_price_level(self, day_index: int) -> float:
        weekly_factor = 1 + 0.06 * np.sin(2 * np.pi * day_index / 7)
        return float(weekly_factor * np.random.default_rng([self.seed, 2, day_index]).lognormal(0, 0.03))

    def _get_response_rates(self) -> Floats:
        """Return the rate of each buyer on each site. The rates differ, except where all are 0 or all are 1."""
        spread = min(self.responsiveness, 1 - self.responsiveness)
        return self.responsiveness + spread * self._sites.response_offsets

    @cached_property
    def _sites(self) -> _Sites:
        rng = np.random.default_rng([self.seed, 0])
        site_count, buyer_count = len(_DOMAINS), len(BIDDER_NAMES)
        traffic = 1 / np.arange(2, site_count + 2)
        unit_values = np.array([unit.median_value for unit in AD_UNITS])
        site_factors = rng.lognormal(0, 0.45, (site_count, 1)) * rng.lognormal(0, 0.2, (site_count, len(AD_UNITS)))
        return _Sites(
            traffic_shares=traffic / traffic.sum(),
            median_values=unit_values * site_factors,
            bid_rates=rng.uniform(0.2, 0.65, (site_count, buyer_count)),
            bid_factors=rng.uniform(0.45, 0.75, buyer_count),
            response_offsets=rng.uniform(-0.5, 0.5, (site_count, 1)) + rng.uniform(-0.4, 0.4, buyer_count),
            fallback_ratios=rng.uniform(0.03, 0.15, site_count),
        )


class _Sites(NamedTuple):
    traffic_shares: Floats
    median_values: Floats
    bid_rates: Floats
    bid_factors: Floats
    response_offsets: Floats
    fallback_ratios: Floats
