"""Campaigns that compete for each request, in the form in which `portfolio_kernels` settles them.

A campaign outside any portfolio is a portfolio of one if it has a goal, a lifetime budget or a frequency cap.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bidreplay.engine.bidders.base import BidPolicy
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.bidders.constraints import Flight
from bidreplay.engine.bidders.frequency import hash_keys
from bidreplay.engine.bidders.pacing import PacingController
from bidreplay.engine.bidders.pacing_rules import NO_LIMIT
from bidreplay.engine.core.arrays import Floats, Integers, Mask
from bidreplay.engine.core.columns import ColumnGroup, PolicyId
from bidreplay.engine.core.events import Requests
from bidreplay.engine.core.money import MICROS_PER_CPM, ROUNDING_TOLERANCE
from bidreplay.engine.policy.base import CandidateGenerator
from bidreplay.engine.policy.context import PolicyContext
from bidreplay.engine.policy.traffic import TrafficClock
from bidreplay.engine.policy.tuning_data import TuningData

Overlaps = list[list[float]]
"""For each pair of campaigns, the share of the second one's targeted events that the first one also targets."""

SETTINGS_TYPE = np.dtype(
    [
        ("mask_index", "u4"),  # Unsigned indices spare the kernel a check for negative ones.
        ("candidate_index", "u4"),
        ("micros_per_unit", "f8"),  # Converts a candidate to a bid in micros.
        ("max_bid", "f8"),
        ("stop_when_exhausted", "?"),
        ("is_paced", "?"),
        ("has_flight_budget", "?"),
        ("allowance_per_unit", "f8"),  # 0 without a goal.
        ("goal_index", "i8"),
        ("max_impressions", "i8"),  # 0 without a frequency cap.
        ("key_index", "i8"),
        ("period", "i8"),  # 0 if impressions never expire.
        ("grid_size", "i8"),  # 0 if bids are not shaded.
        ("typical_cost", "f8"),
        ("reserve", "f8"),
        ("flight_start_clock", "f8"),
        ("flight_end_clock", "f8"),
    ],
    align=True,
)


class Portfolio:
    """The constant inputs of the compiled pass.

    Campaigns with the same targeting, candidates, goal units or frequency key share one row of that input.

    Attributes:
        members: The campaigns, in the order in which ties are broken.
        mask_campaigns: A campaign for each row of targeting masks.
        goal_campaigns: A campaign for each row of goal units. Those rows come first among the amounts.
        candidate_indices: The first row among the amounts of each column of candidates.
        amount_count: The number of rows of amounts.
        key_generators: The generator of each row of frequency keys, by the name of its column.
        settings: Each campaign's `SETTINGS_TYPE` record.
    """

    def __init__(
        self, members: Mapping[PolicyId, BidPolicy], context: PolicyContext, overlaps: Overlaps | None
    ) -> None:
        self.members = members
        self.campaigns = campaigns = [bidder.campaign for bidder in members.values()]
        self.context = context
        self.settings = settings = np.zeros(len(members), SETTINGS_TYPE)
        settings["max_bid"] = [campaign.max_bid for campaign in campaigns]
        settings["stop_when_exhausted"] = [campaign.stop_when_exhausted for campaign in campaigns]
        self.window_budgets = _list_budgets(campaign.budget for campaign in campaigns)
        self.flight_budgets = _list_budgets(campaign.flight_budget for campaign in campaigns)
        settings["has_flight_budget"] = self.flight_budgets < NO_LIMIT
        self.mask_campaigns, settings["mask_index"] = index_distinct(
            campaigns,
            [(campaign.where, campaign.flight and replace(campaign.flight, budget=None)) for campaign in campaigns],
        )
        self._overlaps = np.eye(len(members)) if overlaps is None else np.array(overlaps)
        self._set_goals()
        self._set_candidates()
        self._set_frequency_caps()
        self._set_pacing()

    def compute_shares(self, flight_budgets: Integers, traffic_clock: float, window_events: float) -> Floats:
        """Estimate each campaign's share of the portfolio's spend on its targeted events, in the rest of a window."""
        start_clocks = np.maximum(self.settings["flight_start_clock"], traffic_clock)
        flight_events = np.maximum(self.settings["flight_end_clock"] - start_clocks, 0)
        active_events = np.clip(window_events - (start_clocks - traffic_clock), 0, flight_events)
        flight_parts = flight_budgets * active_events / np.maximum(flight_events, 1)
        budgets = np.minimum(self.window_budgets, np.where(self.settings["has_flight_budget"], flight_parts, NO_LIMIT))
        planned_spends = np.where((budgets < NO_LIMIT) & (active_events > 0), budgets, 0)
        competing_spends = (self._overlaps * planned_spends).sum(axis=1)
        return np.where(
            planned_spends > 0, planned_spends / np.maximum(competing_spends, np.maximum(planned_spends, 1e-9)), 1
        )

    def _set_goals(self) -> None:
        indices = [index for index, campaign in enumerate(self.campaigns) if campaign.goal]
        campaigns = [self.campaigns[index] for index in indices]
        goals = [campaign.goal for campaign in campaigns if campaign.goal]
        unit_keys = [
            (goal.key, campaign.valuation_key if goal.key == "min_roas" else campaign.rate_columns)
            for campaign, goal in zip(campaigns, goals, strict=True)
        ]
        self.goal_campaigns, self.settings["goal_index"][indices] = index_distinct(campaigns, unit_keys)
        self.settings["allowance_per_unit"][indices] = [goal.allowance_per_unit for goal in goals]

    def _set_candidates(self) -> None:
        self.candidate_indices: dict[str, int] = {}
        self.amount_count = len(self.goal_campaigns)
        grids = []
        for settings, (policy_id, bidder) in zip(self.settings, self.members.items(), strict=True):
            controller = bidder.selector if isinstance(bidder.selector, PacingController) else None
            grids.append(controller.shading_grid if controller else [])
            settings["grid_size"] = len(grids[-1])
            settings["micros_per_unit"] = MICROS_PER_CPM * ROUNDING_TOLERANCE if controller else 1
            if bidder.generator is None:
                settings["candidate_index"] = self.amount_count
                self.amount_count += 1
                continue
            column_name = policy_id.get_candidates_column(bidder.generator.shared_key)
            if column_name not in self.candidate_indices:
                self.candidate_indices[column_name] = self.amount_count
                self.amount_count += 1 + len(grids[-1])
            settings["candidate_index"] = self.candidate_indices[column_name]
        self.shading_grids = np.zeros((len(grids), max(map(len, grids))))
        for row, grid in zip(self.shading_grids, grids, strict=True):
            row[: len(grid)] = grid

    def _set_frequency_caps(self) -> None:
        self.key_generators: dict[str, CandidateGenerator] = {}
        for settings, campaign in zip(self.settings, self.campaigns, strict=True):
            if (cap := campaign.frequency_cap) is not None:
                column_name = ColumnGroup.CANDIDATES.format_name(f"key:{cap.key}")
                self.key_generators[column_name] = CandidateGenerator(partial(_hash_key_column, cap.key))
                settings["key_index"] = list(self.key_generators).index(column_name)
                settings["max_impressions"], settings["period"] = cap.impressions, cap.period_us or 0

    def _set_pacing(self) -> None:
        curves = {
            index: bidder.selector.curve
            for index, bidder in enumerate(self.members.values())
            if isinstance(bidder.selector, PacingController) and bidder.selector.curve
        }
        self.is_paced = bool(curves)
        flights = [flight for index in curves if (flight := self.campaigns[index].flight)]
        self.traffic_clock: TrafficClock | None = self.context.create_traffic_clock(flights[0].end) if flights else None
        self.settings["flight_start_clock"], self.settings["flight_end_clock"] = -math.inf, math.inf
        grid_size = max((len(curve.log_multipliers) for curve in curves.values()), default=0)
        self.curves = np.zeros((len(self.members), 3, grid_size))
        for index, curve in curves.items():
            self.curves[index] = curve.log_multipliers, curve.spend_rates, curve.allowance_rates or [0] * grid_size
            settings = self.settings[index]
            settings["is_paced"], settings["typical_cost"], settings["reserve"] = (
                True,
                curve.typical_cost,
                curve.reserve,
            )
            if self.traffic_clock and (flight := self.campaigns[index].flight):
                settings["flight_start_clock"] = self.traffic_clock.count_events_before(flight.start)
                settings["flight_end_clock"] = self.traffic_clock.count_events_before(flight.end)


def create_portfolios(
    bidders: Mapping[PolicyId, BidPolicy], context: PolicyContext, overlaps: Mapping[str, Overlaps]
) -> dict[PolicyId, Portfolio]:
    """Group the bidders that the compiled pass settles. A portfolio of one that has no name takes its bidder's id."""
    groups: dict[PolicyId, dict[PolicyId, BidPolicy]] = {}
    for policy_id, bidder in bidders.items():
        if (name := bidder.campaign.portfolio) is not None:
            groups.setdefault(PolicyId("bidders", name, is_portfolio=True), {})[policy_id] = bidder
        elif bidder.campaign.has_sequential_constraints or (bidder.campaign.flight and bidder.is_paced):
            groups[policy_id] = {policy_id: bidder}
    return {
        group_id: Portfolio(members, context, overlaps.get(group_id.name) if group_id.is_portfolio else None)
        for group_id, members in groups.items()
    }


def estimate_overlaps(campaigns: Iterable[Campaign], data: TuningData) -> dict[str, Overlaps]:
    """Measure the overlap of targeting within each portfolio, on the model's sample."""
    expressions_by_portfolio: dict[str, list[str | None]] = {}
    for campaign in campaigns:
        if campaign.portfolio is not None:
            expressions_by_portfolio.setdefault(campaign.portfolio, []).append(campaign.where)
    if not expressions_by_portfolio:
        return {}
    requests = Requests.from_batch(data.sample, {})
    masks_by_expression: dict[str | None, Mask] = {None: np.ones(len(requests), bool)}
    masks_by_expression.update(requests.targeting.items())
    overlaps = {}
    for name, expressions in expressions_by_portfolio.items():
        distinct_expressions, indices = index_distinct(expressions, expressions)
        # A bidder that is not tuned may have a targeting that the model does not know.
        masks = [
            masks_by_expression.get(expression, np.zeros(len(requests), bool)) for expression in distinct_expressions
        ]
        bits = np.packbits(masks, axis=1)
        counts = np.array([np.bitwise_count(bits & row).sum(axis=1) for row in bits])
        overlaps[name] = (counts / np.maximum(counts.diagonal(), 1))[np.ix_(indices, indices)].tolist()
    return overlaps


def combine_campaigns(campaigns: Sequence[Campaign]) -> Campaign:
    """Return the terms under which a portfolio is reported as a whole: pooled budgets, and what its campaigns share."""
    first = campaigns[0]
    budget = _sum_budgets(campaign.budget for campaign in campaigns)
    flight_budget = _sum_budgets(campaign.flight_budget for campaign in campaigns)
    flights = [campaign.flight for campaign in campaigns if campaign.flight]
    flight = None
    if len(flights) == len(campaigns):
        flight = Flight(min(entry.start for entry in flights), max(entry.end for entry in flights), flight_budget)
    has_one_rate = len({campaign.rate_columns for campaign in campaigns}) == 1
    has_one_valuation = len({campaign.valuation_key for campaign in campaigns}) == 1
    return Campaign(
        budget=budget,
        value_per_click=first.value_per_click if has_one_valuation else None,
        value_per_conversion=first.value_per_conversion if has_one_valuation else None,
        action="conversions" if all(campaign.action == "conversions" for campaign in campaigns) else "clicks",
        max_bid=max(campaign.max_bid for campaign in campaigns),
        stop_when_exhausted=False,
        where=None,
        floor_policy=first.floor_policy,
        pctr_column=first.pctr_column if has_one_rate else None,
        pcvr_column=first.pcvr_column if has_one_rate else None,
        flight=flight,
        can_stop=False,
        has_hindsight=has_one_rate and (budget is not None or flight_budget is not None),
    )


def index_distinct[T](items: Sequence[T], keys: Sequence[Hashable]) -> tuple[list[T], list[int]]:
    """Return the first item for each distinct key, and each item's index among those."""
    first_items: dict[Hashable, T] = {}
    for item, key in zip(items, keys, strict=True):
        first_items.setdefault(key, item)
    indices = {key: index for index, key in enumerate(first_items)}
    return list(first_items.values()), [indices[key] for key in keys]


def _sum_budgets(budgets: Iterable[int | None]) -> int | None:
    amounts = list(budgets)
    return None if None in amounts else sum(filter(None, amounts))


def _list_budgets(budgets: Iterable[int | None]) -> Integers:
    return np.array([NO_LIMIT if budget is None else min(budget, NO_LIMIT - 1) for budget in budgets], np.int64)


def _hash_key_column(expression: str, requests: Requests) -> Integers:
    return hash_keys(requests.get_text(expression))
