"""The events from which a bidder's metrics are accumulated, and the amounts that each win contributes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bidreplay.engine.auction.clearing import PriceBounds
from bidreplay.engine.bidders.campaign import Action, Campaign
from bidreplay.engine.core.arrays import Array, Floats, Integers, Mask
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import MAX_MICROS, MISSING, NANOS_PER_CURRENCY_UNIT, Micros
from bidreplay.engine.core.windows import RowSelector
from bidreplay.engine.metrics.accumulators import Histogram
from bidreplay.engine.metrics.knapsack import bin_knapsack_items, bin_mixed_items

UNITS_PER_ACTION = 10**12
"""The fixed-point scale at which the probabilities of clicks and conversions are summed as integers."""

BIDDER_SEGMENT_UNITS = {
    "impressions": 1,
    "clicks": 1,
    "expected_clicks": UNITS_PER_ACTION,
    "conversions": 1,
    "expected_conversions": UNITS_PER_ACTION,
    **dict.fromkeys(("spend", "revenue", "expected_revenue"), NANOS_PER_CURRENCY_UNIT),
}
"""The divisor that converts each segment measure to the unit in which it is reported."""


class BidResults(NamedTuple):
    """The settled columns of one bidder in one scenario."""

    bids: Micros
    costs: Micros
    is_stop: Mask


class AvailableInputs(NamedTuple):
    """Which inputs of its metrics a campaign has."""

    has_pctr: bool
    has_pcvr: bool
    has_click_values: bool
    has_conversion_values: bool
    has_conversion_labels: bool

    @classmethod
    def from_campaign(cls, campaign: Campaign, requests: Requests, outcomes: Outcomes) -> Self:
        has_pctr = campaign.pctr_column is not None or requests.pctr is not None
        has_conversion_values = campaign.value_per_conversion is not None
        return cls(
            has_pctr=has_pctr,
            has_pcvr=has_pctr and (campaign.pcvr_column is not None or requests.pcvr is not None),
            has_click_values=campaign.value_per_click is not None
            or (requests.value is not None and not has_conversion_values),
            has_conversion_values=has_conversion_values,
            has_conversion_labels=outcomes.conversion is not None,
        )

    @property
    def has_values(self) -> bool:
        return self.has_click_values or self.has_conversion_values

    @property
    def has_expected_revenue(self) -> bool:
        return self.has_pcvr if self.has_conversion_values else self.has_pctr and self.has_click_values

    def list_measures(self) -> list[str]:
        """Return the keys of `BIDDER_SEGMENT_UNITS` that can be computed."""
        is_available = {
            "revenue": self.has_conversion_labels if self.has_conversion_values else self.has_click_values,
            "expected_clicks": self.has_pctr,
            "expected_revenue": self.has_expected_revenue,
            "conversions": self.has_conversion_labels,
            "expected_conversions": self.has_pcvr,
        }
        return [name for name in BIDDER_SEGMENT_UNITS if is_available.get(name, True)]


@dataclass(frozen=True)
class CampaignAuctions:
    """Auctions with the targeting, minimum winning bids, rates and values of one campaign.

    For a portfolio, each event has the rates and values of the campaign that bid on it.
    """

    outcomes: Outcomes
    is_targeted: Mask
    min_price: Micros
    max_price: Micros
    pctr: Floats | None
    click_values: Micros | None
    pcvr: Floats | None = None
    conversion_values: Micros | None = None
    allowances: Micros | None = None
    """The cost at which each impression would meet the campaign's goal exactly."""

    @classmethod
    def from_campaign(cls, campaign: Campaign, requests: Requests, outcomes: Outcomes, prices: PriceBounds) -> Self:
        rated_requests = campaign.apply_rates(requests)
        allowances = None
        if campaign.goal is not None:
            allowances = np.rint(np.minimum(campaign.compute_allowances(requests), MAX_MICROS)).astype(np.int64)
        return cls(
            outcomes=outcomes,
            is_targeted=campaign.get_target_mask(requests),
            min_price=prices.low,
            max_price=prices.high,
            pctr=rated_requests.pctr,
            click_values=campaign.get_click_values(requests),
            pcvr=rated_requests.pcvr,
            conversion_values=campaign.get_conversion_values(requests),
            allowances=allowances,
        )

    def __getitem__(self, rows: RowSelector) -> Self:
        return type(self)(*(None if column is None else column[rows] for column in vars(self).values()))  # type: ignore[arg-type]

    @property
    def has_hidden_price(self) -> Mask:
        """True for the targeted events whose minimum winning bid is not exactly known."""
        return self.is_targeted & np.not_equal(self.max_price, self.min_price)

    def compute_action_units(self, action: Action) -> Integers:
        """Return the probability of a click or of a conversion in fixed point, or 0 without the rates."""
        if self.pctr is None or (action == "conversions" and self.pcvr is None):
            return np.zeros(len(self.min_price), np.int64)
        probabilities = self.pctr if action == "clicks" or self.pcvr is None else self.pctr * self.pcvr
        return np.asarray(np.rint(probabilities * UNITS_PER_ACTION), np.int64)

    def compute_expected_revenues(self) -> Micros:
        """Return each impression's expected value, or 0 without the rates or the values."""
        revenues = np.zeros(len(self.min_price))
        if self.pctr is not None and self.click_values is not None:
            revenues += self.click_values * self.pctr
        if self.pctr is not None and self.pcvr is not None and self.conversion_values is not None:
            revenues += self.conversion_values * self.pctr * self.pcvr
        return np.rint(revenues).astype(np.int64)

    def compute_win_amounts(self) -> dict[str, Array]:
        """Return what a win of each event adds to the totals. Where its outcome is unknown, revenue is the expected."""
        outcomes = self.outcomes
        is_clicked, is_known = outcomes.click == 1, outcomes.is_shown
        is_converted = np.zeros(len(is_clicked), bool) if outcomes.conversion is None else outcomes.conversion == 1
        revenues = 0 if self.click_values is None else self.click_values * is_clicked
        if self.conversion_values is not None and outcomes.conversion is not None:
            revenues = revenues + self.conversion_values * is_converted
            is_known = np.where(self.conversion_values > 0, outcomes.conversion != MISSING, is_known)
        expected_revenues = self.compute_expected_revenues()
        return {
            "clicks": is_clicked,
            "unknown_clicks": outcomes.click == MISSING,
            "expected_clicks": self.compute_action_units("clicks"),
            "conversions": is_converted,
            "expected_conversions": self.compute_action_units("conversions"),
            "revenue": np.where(is_known, revenues, expected_revenues),
            "expected_revenue": expected_revenues,
        }

    def compute_segment_measures(self, costs: Micros, names: list[str]) -> dict[str, Array]:
        """Return the measures `names` of every event, which are 0 unless it was won."""
        is_won = costs != MISSING
        amounts = self.compute_win_amounts() | {"spend": costs}
        return {name: is_won if name == "impressions" else amounts[name] * is_won for name in names}

    def bin_hindsight_items(self, campaign: Campaign, prices: Micros) -> Histogram:
        """Return the events that `campaign` could buy at `prices`, as the items of its hindsight optimum."""
        if not campaign.has_hindsight or self.pctr is None or (campaign.action == "conversions" and self.pcvr is None):
            return Histogram()
        is_item = self.is_targeted & (prices <= MAX_MICROS)
        prices, actions = prices[is_item], self.compute_action_units(campaign.action)[is_item]
        if self.allowances is None:
            return bin_knapsack_items(prices, actions)
        bin_items = bin_knapsack_items if campaign.is_goal_proportional(campaign.action) else bin_mixed_items
        return bin_items(prices, actions, self.allowances[is_item])
