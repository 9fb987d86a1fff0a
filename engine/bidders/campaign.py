"""The budget, targeting, valuation and constraints under which a bidder bids."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from bidreplay.engine.auction.clearing import PriceBounds, compute_min_winning_bids
from bidreplay.engine.bidders.constraints import CostGoal, Flight, FrequencyCap
from bidreplay.engine.core.arrays import Floats, Mask
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import MICROS_PER_CPM, MISSING, Micros
from bidreplay.engine.errors import InputError

Action = Literal["clicks", "conversions"]
"""What a campaign buys."""


class RateColumns(NamedTuple):
    """A campaign's own columns or expressions for its rates. None selects the run's rate."""

    pctr: str | None
    pcvr: str | None


@dataclass(frozen=True)
class Campaign:
    budget: int | None
    """The budget of each window in nanos, or None for no limit."""
    value_per_click: int | None
    """In nanos. None if conversions are valued, if the log's `value` column gives it, or if it is unknown."""
    max_bid: int
    stop_when_exhausted: bool
    where: str | None
    """The targeting expression."""
    floor_policy: str | None
    """The name of the floor policy whose floors replace the logged ones."""
    value_per_conversion: int | None = None
    """In nanos."""
    action: Action = "clicks"
    """The action that the hindsight optimum maximizes."""
    pctr_column: str | None = None
    pcvr_column: str | None = None
    goal: CostGoal | None = None
    flight: Flight | None = None
    frequency_cap: FrequencyCap | None = None
    portfolio: str | None = None
    has_hindsight: bool = True
    """False if no optimum is reported, as for a campaign that competes with others for the same events."""
    can_stop: bool = True
    """False for a portfolio as a whole, in which only the campaigns stop."""

    @property
    def flight_budget(self) -> int | None:
        return None if self.flight is None else self.flight.budget

    @property
    def has_budget(self) -> bool:
        return self.budget is not None or self.flight_budget is not None

    @property
    def has_sequential_constraints(self) -> bool:
        """Whether earlier wins limit the bids in any way other than through the window's budget."""
        return any(term is not None for term in (self.goal, self.flight_budget, self.frequency_cap, self.portfolio))

    @property
    def rate_columns(self) -> RateColumns:
        return RateColumns(self.pctr_column, self.pcvr_column)

    @property
    def valuation_key(self) -> tuple[RateColumns, int | None, int | None]:
        """Campaigns with equal keys have equal impression values."""
        return self.rate_columns, self.value_per_click, self.value_per_conversion

    def is_goal_proportional(self, action: Action) -> bool:
        """Return whether the cost that the goal allows for an impression is a fixed multiple of its `action`."""
        assert self.goal is not None
        if self.goal.key == "min_roas":
            return (self.value_per_click if action == "clicks" else self.value_per_conversion) is not None
        return self.goal.key == ("max_cpc" if action == "clicks" else "max_cpa")

    def get_where_mask(self, requests: Requests) -> Mask:
        """Return a mask of the events that match `where`, at any time."""
        return np.ones(len(requests), bool) if self.where is None else requests.targeting[self.where]

    def get_target_mask(self, requests: Requests) -> Mask:
        """Return a mask of the events that match `where` and lie within the flight."""
        if self.flight is None:
            return self.get_where_mask(requests)
        assert requests.time is not None
        return self.get_where_mask(requests) & (requests.time >= self.flight.start) & (requests.time < self.flight.end)

    def apply_rates(self, requests: Requests) -> Requests:
        """Return `requests` with the campaign's own pCTR and pCVR."""
        return requests.with_rates(self.pctr_column, self.pcvr_column)

    def get_click_values(self, requests: Requests) -> Micros | None:
        """Return the value of a click on each event in nanos, or None if it is unknown or conversions are valued."""
        if self.value_per_click is not None:
            return np.full(len(requests), self.value_per_click)
        return requests.value if self.value_per_conversion is None else None

    def get_conversion_values(self, requests: Requests) -> Micros | None:
        return None if self.value_per_conversion is None else np.full(len(requests), self.value_per_conversion)

    def compute_expected_actions(self, requests: Requests, action: Action) -> Floats:
        """Compute the probability that each impression leads to a click, or to a conversion."""
        requests = self.apply_rates(requests)
        return requests.get_pctr() if action == "clicks" else requests.get_pctr() * requests.get_pcvr()

    def compute_impression_values(self, requests: Requests, pctr: Floats | None = None) -> Floats:
        """Compute each impression's expected value as a CPM (v in Fan's thesis). `pctr` overrides the campaign's."""
        requests = self.apply_rates(requests)
        pctr = requests.get_pctr() if pctr is None else pctr
        if self.value_per_conversion is not None:
            return self.value_per_conversion / MICROS_PER_CPM * pctr * requests.get_pcvr()
        click_values = self.get_click_values(requests)
        if click_values is None:
            raise InputError("the model was trained on a log with no value column. Set value_per_click.")
        return click_values / MICROS_PER_CPM * pctr

    def compute_goal_units(self, requests: Requests) -> Floats:
        """Compute each impression's expected conversions, clicks or value in nanos, whichever the goal refers to."""
        assert self.goal is not None
        if self.goal.key == "min_roas":
            return self.compute_impression_values(requests) * MICROS_PER_CPM
        return self.compute_expected_actions(requests, "clicks" if self.goal.key == "max_cpc" else "conversions")

    def compute_allowances(self, requests: Requests) -> Floats:
        """Compute the cost in micros at which each impression would meet the goal exactly."""
        assert self.goal is not None
        return self.compute_goal_units(requests) * self.goal.allowance_per_unit

    def compute_min_winning_bids(self, outcomes: Outcomes, floors: Micros) -> PriceBounds:
        """Compute the bounds of the minimum winning bid, given the `floors` that are in effect for this campaign."""
        return compute_min_winning_bids(outcomes, None if self.floor_policy is None else floors)

    def limit_bids(self, bids: Micros, is_targeted: Mask) -> Micros:
        """Cap `bids` at `max_bid`, and replace those outside the targeting with MISSING."""
        return np.where(is_targeted, np.minimum(bids, self.max_bid), MISSING)
