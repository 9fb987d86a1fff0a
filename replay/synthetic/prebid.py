"""Plays a Prebid floors file against the header-bidding market, and records it as a Prebid analytics export."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array, Floats, Mask, count_true
from bidreplay.engine.floors.prebid.rules import DEFAULT_CURRENCY, PrebidRuleSet
from bidreplay.replay.synthetic.header_bidding import (
    AD_UNITS,
    BIDDER_NAMES,
    CPM_DECIMALS,
    AuctionResults,
    BidRequests,
    HeaderBiddingMarket,
)

_REQUESTS_PER_CHUNK = 100_000
"""The chunk size determines the random draws, so changing it changes the generated logs."""
_DAILY_CYCLE = 0.5
"""The amplitude of the daily cycle in the time between requests, which is longest at midnight."""
_MILLISECONDS_PER_DAY = 86_400_000
_SIZES = pa.array([size for unit in AD_UNITS for size in unit.sizes])
_FIRST_SIZE_INDICES = np.cumsum([0, *(len(unit.sizes) for unit in AD_UNITS[:-1])])
_SINGLE_SIZES = pa.array([unit.sizes[0] if len(unit.sizes) == 1 else None for unit in AD_UNITS])
_STATUSES = pa.array(["noBid", "timeout", "bidRejected", "rendered", "bid"])
_ATTRIBUTES_BY_FIELD = {"gptSlot": "adUnitCode", "siteDomain": "domain"}


class Deployment(NamedTuple):
    """The results of a floors file on a set of requests."""

    group_indices: Array
    is_skipped: Mask
    results: AuctionResults
    """The auctions as they ran, each under the group that it drew."""
    group_results: list[AuctionResults]
    """For each model group, the auctions as they would have run if all had drawn that group."""


class TrueResult(TypedDict):
    revenue_per_thousand: float
    fill: float
    lift: float
    """The revenue relative to that of the same requests without floors: 0.02 is 2% more."""


class GroundTruth(TypedDict):
    """What a generated Prebid log's requests earn, with fallback revenue."""

    requests: int
    no_floors: TrueResult
    deployed: TrueResult
    """The result of the logged auctions."""
    groups: dict[str, TrueResult]
    """The result if every request had been given one model group, by `modelVersion`."""


def deploy_rules(requests: BidRequests, rule_sets: Sequence[PrebidRuleSet]) -> Deployment:
    """Run the auctions as Prebid.js does: each auction draws one model group, and may be skipped."""
    shares = np.array([rule_set.weight for rule_set in rule_sets]) / sum(rule_set.weight for rule_set in rule_sets)
    group_indices = np.minimum(shares.cumsum().searchsorted(requests.group_draws, "right"), len(shares) - 1)
    draws_within_group = (shares.cumsum()[group_indices] - requests.group_draws) / shares[group_indices]
    is_skipped = draws_within_group <= np.array([rule_set.skip_rate for rule_set in rule_sets])[group_indices]

    sent_floors = np.zeros(len(requests))
    enforced_floors = np.zeros(requests.values.shape)
    group_results = []
    for index, rule_set in enumerate(rule_sets):
        group_sent_floors, group_enforced_floors = _match_floors(requests, rule_set)
        group_results.append(requests.clear_auctions(group_sent_floors, group_enforced_floors))
        is_applied = (group_indices == index) & ~is_skipped
        sent_floors[is_applied] = group_sent_floors[is_applied]
        enforced_floors[is_applied] = group_enforced_floors[is_applied]
    return Deployment(group_indices, is_skipped, requests.clear_auctions(sent_floors, enforced_floors), group_results)


def _match_floors(requests: BidRequests, rule_set: PrebidRuleSet) -> tuple[Floats, Floats]:
    """Return the floor that buyers are sent, and the floor that each bid must meet.

    For an ad unit with several sizes, buyers are sent the floor of the wildcard, and a bid's own size is enforced.
    """

    def match_size(sizes: pa.Array) -> Floats:
        attributes = requests.attributes | {"size": sizes}
        absent_values = pa.nulls(len(requests), pa.string())
        columns = [attributes.get(_ATTRIBUTES_BY_FIELD.get(name, name), absent_values) for name in rule_set.fields]
        floors = rule_set.match_columns(columns, len(requests)).floors
        # Prebid.js rounds a floor up. The inner rounding removes floating-point error.
        return np.asarray(np.ceil((floors * 10**CPM_DECIMALS).round(6)) / 10**CPM_DECIMALS)

    sent_floors = match_size(_SINGLE_SIZES.take(requests.unit_indices))
    if "size" not in rule_set.fields:
        return sent_floors, np.broadcast_to(sent_floors[:, None], requests.values.shape)
    size_indices = _FIRST_SIZE_INDICES[requests.unit_indices, None] + requests.size_indices
    return sent_floors, np.column_stack([match_size(_SIZES.take(indices)) for indices in size_indices.T])


def _build_analytics_table(
    requests: BidRequests,
    deployment: Deployment,
    rule_sets: Sequence[PrebidRuleSet],
    auction_ids: pa.Array,
    auction_times_ms: Array,
) -> pa.Table:
    """Build one row for each bidder on each request. `auction_ids` and `auction_times_ms` have a row per auction."""
    results = deployment.results
    request_indices = np.repeat(np.arange(len(requests)), len(BIDDER_NAMES))
    bidder_indices = np.tile(np.arange(len(BIDDER_NAMES)), len(requests))
    auction_indices = requests.auction_indices[request_indices]
    bids, floors, is_late = results.bids.ravel(), results.floors.ravel(), requests.is_late.ravel()
    is_sold = results.prices[request_indices] > 0
    is_winner = is_sold & (results.winner_indices[request_indices] == bidder_indices)
    status_indices = np.select([bids == 0, is_late, bids < floors, is_winner], range(4), 4)
    has_no_bid = status_indices < 2
    size_indices = (_FIRST_SIZE_INDICES[requests.unit_indices, None] + requests.size_indices).ravel()
    group_indices = deployment.group_indices[request_indices]
    columns = {
        "timestamp": pa.array(auction_times_ms[auction_indices], pa.timestamp("ms", "UTC")),
        "auctionId": auction_ids.take(auction_indices),
        **{name: values.take(request_indices) for name, values in requests.attributes.items()},
        "bidder": pa.array(BIDDER_NAMES).take(bidder_indices),
        "status": _STATUSES.take(status_indices),
        "cpm": pa.array(bids, mask=has_no_bid),
        "currency": pa.repeat(rule_sets[0].currency or DEFAULT_CURRENCY, len(bids)),
        "size": _SIZES.take(pa.array(size_indices, mask=has_no_bid)),
        "floorValue": pa.array(floors, mask=floors == 0),
        "modelVersion": pa.array([rule_set.version for rule_set in rule_sets], pa.string()).take(group_indices),
        "skipped": deployment.is_skipped[request_indices],
        "fallback": pa.array(requests.fallbacks[request_indices], mask=is_sold),
    }
    return pa.table(columns)


@dataclass
class GroundTruthAccumulator:
    rule_sets: Sequence[PrebidRuleSet]
    _request_count: int = 0
    _sums: defaultdict[str | int, Floats] = field(default_factory=lambda: defaultdict(lambda: np.zeros(2)))
    """The revenue and the number of sales, by key of `GroundTruth` or by group index."""

    def add_requests(self, requests: BidRequests, deployment: Deployment) -> None:
        self._request_count += len(requests)
        scenarios: dict[str | int, AuctionResults] = dict(enumerate(deployment.group_results))
        scenarios |= {"no_floors": requests.clear_auctions(np.zeros(len(requests))), "deployed": deployment.results}
        for key, results in scenarios.items():
            self._sums[key] += results.revenues.sum(), count_true(results.prices > 0)

    def get_ground_truth(self) -> GroundTruth:
        return GroundTruth(
            requests=self._request_count,
            no_floors=self._get_result("no_floors"),
            deployed=self._get_result("deployed"),
            groups={
                rule_set.version or f"group {index + 1}": self._get_result(index)
                for index, rule_set in enumerate(self.rule_sets)
                if rule_set.floors
            },
        )

    def _get_result(self, key: str | int) -> TrueResult:
        revenue, sold_count = self._sums[key].tolist()
        return TrueResult(
            revenue_per_thousand=revenue / self._request_count,
            fill=sold_count / self._request_count,
            lift=revenue / float(self._sums["no_floors"][0]) - 1,
        )


@dataclass(frozen=True)
class PrebidLogGenerator:
    market: HeaderBiddingMarket
    rule_sets: Sequence[PrebidRuleSet]
    ground_truth: GroundTruthAccumulator

    def generate_day(
        self, day_index: int, day_start_ms: int, request_ids: range
    ) -> Iterator[tuple[int, dict[str, pa.Table]]]:
        """Yield the id of each chunk's last request, and its rows by file name pattern."""
        for chunk_index, start in enumerate(range(0, len(request_ids), _REQUESTS_PER_CHUNK)):
            chunk_ids = request_ids[start : start + _REQUESTS_PER_CHUNK]
            requests = self.market.draw_requests(day_index, chunk_index, len(chunk_ids))
            deployment = deploy_rules(requests, self.rule_sets)
            self.ground_truth.add_requests(requests, deployment)

            first_indices = start + np.flatnonzero(np.diff(requests.auction_indices, prepend=-1))
            id_suffixes = pa.array(first_indices).cast(pa.string())
            auction_ids = pc.binary_join_element_wise(f"d{day_index + 1}", id_suffixes, "-")
            traffic_shares = first_indices / len(request_ids)
            day_fractions = traffic_shares + _DAILY_CYCLE * np.sin(2 * np.pi * traffic_shares) / (2 * np.pi)
            times_ms = day_start_ms + (day_fractions * _MILLISECONDS_PER_DAY).astype(np.int64)
            table = _build_analytics_table(requests, deployment, self.rule_sets, auction_ids, times_ms)
            yield chunk_ids[-1], {"day-{day}.{format}": table}
