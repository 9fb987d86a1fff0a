"""Searches for a bidder's parameters by simulating its campaign on the model's validation events."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np

from bidreplay.engine.auction.clearing import compute_win_costs
from bidreplay.engine.auction.ledger import BudgetLedger
from bidreplay.engine.bidders.base import BidPolicy
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.core.arrays import Array, Floats, Mask
from bidreplay.engine.core.columns import CLICK_PREDICTION, CONVERSION_PREDICTION
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import MAX_MICROS, MICROS_PER_CPM, MISSING, Micros, to_micros
from bidreplay.engine.errors import InputError
from bidreplay.engine.policy.context import PolicyContext, TuningContext

Objective = Literal["profit", "revenue"]

_TARGET_COMPLETION_RATE = 0.95
"""The share of simulated windows that must end without an early stop."""
_MIN_WINDOWS = 20
_MAX_WINDOWS = 1000
_RESAMPLED_WINDOW_COUNT = 40
_MAX_WINDOW_EVENTS = 50_000
_VALUE_BINS_PER_LOG_UNIT = 500


def compute_event_budget(campaign: Campaign, context: PolicyContext) -> float:
    """Compute the budget for one event as a CPM (B in Fan's thesis): the lower of the window's and the flight's."""
    event_budget = math.inf if campaign.budget is None else campaign.budget / MICROS_PER_CPM / context.events_per_window
    if (flight := campaign.flight) is not None and flight.budget is not None:
        clock = context.create_traffic_clock(flight.end)
        flight_events = clock.count_events_before(flight.end) - clock.count_events_before(flight.start)
        event_budget = min(event_budget, flight.budget / MICROS_PER_CPM / max(flight_events, 1))
    return event_budget


@dataclass(frozen=True)
class BidTuner:
    """Simulates one campaign on the validation events."""

    campaign: Campaign
    context: PolicyContext
    requests: Requests
    outcomes: Outcomes
    floors: Micros
    min_winning_bids: Micros
    high_price: float
    """The 99.9th percentile of the minimum winning bids that have an upper bound, in micros."""
    mean_price: float
    """The mean payment for an impression in the training log, as a CPM."""
    events_key: tuple[str, ...]
    """The predictions that selected the events. Tuners with equal keys have the same events."""

    @classmethod
    def from_campaign(cls, campaign: Campaign, tuning: TuningContext, *prediction_keys: str, uses_pcvr: bool) -> Self:
        """Select the validation events that have pCTR, the predictions `prediction_keys`, and pCVR if it is used."""
        floor_generator = None if campaign.floor_policy is None else tuning.initial_floors[campaign.floor_policy]
        click_keys = () if tuning.data.has_logged_pctr or campaign.pctr_column else (CLICK_PREDICTION,)
        has_pcvr = tuning.data.has_logged_pcvr or campaign.pcvr_column
        conversion_keys = (CONVERSION_PREDICTION,) if uses_pcvr and not has_pcvr else ()
        floor_keys = floor_generator.prediction_keys if floor_generator else ()
        keys = (*click_keys, *conversion_keys, *prediction_keys, *floor_keys)
        requests, outcomes = tuning.get_or_compute(
            f"validation events {keys}", lambda: tuning.data.estimate_validation_events(*keys)
        )
        if campaign.where is not None and campaign.where not in requests.targeting:
            raise InputError(f'the model was trained without the targeting "{campaign.where}". Train again.')
        if not campaign.get_where_mask(requests).any():
            raise InputError(f'no held-out event matches where = "{campaign.where}", so the bidder cannot be tuned.')

        def compute_prices() -> tuple[Micros, Micros, float]:
            floors = floor_generator.generate(requests) if floor_generator else requests.floor
            prices = campaign.compute_min_winning_bids(outcomes, floors).high
            bounded_prices = prices[prices <= MAX_MICROS]
            return floors, prices, float(np.quantile(bounded_prices, 0.999)) if len(bounded_prices) else 0

        prices = tuning.get_or_compute(f"validation prices {keys} {campaign.floor_policy!r}", compute_prices)
        totals = tuning.data.totals
        mean_price = max(totals.spend / max(totals.impressions, 1), 1) / MICROS_PER_CPM
        return cls(campaign, tuning.policy_context, requests, outcomes, *prices, mean_price, keys)

    @cached_property
    def is_targeted(self) -> Mask:
        return self.campaign.get_where_mask(self.requests)

    @cached_property
    def event_budget(self) -> float:
        return compute_event_budget(self.campaign, self.context)

    def find_min_multiplier(self, formula: Callable[[Floats, float], Floats], aversion: float = 0) -> float:
        """Find the lowest log multiplier at which the bids `formula(values, log_multiplier)` stay within budget."""
        bin_values, bin_indices = self._value_bins

        def exceeds_budget(log_multiplier: float) -> bool:
            bids = to_micros(formula(bin_values, log_multiplier))[bin_indices]
            return self.estimate_spend(self.campaign.limit_bids(bids, self.is_targeted), aversion) > self.event_budget

        low, high = aversion * self.event_budget - 60, aversion * self.event_budget + 60
        # Extend the bracket downward, which a high `aversion` with a large budget requires.
        for _ in range(4):
            if exceeds_budget(low):
                break
            low, high = low - 150, low
        else:
            return high
        while high - low > max(1e-4, 1e-12 * abs(high)):
            middle = (low + high) / 2
            low, high = (middle, high) if exceeds_budget(middle) else (low, middle)
        return high

    def compute_costs(self, bids: Micros) -> Micros:
        """Compute each bid's cost without a budget, which is 0 where it loses."""
        return np.maximum(compute_win_costs(bids, self.min_winning_bids, self.context.auction), 0)

    def estimate_spend(self, bids: Micros, aversion: float = 0) -> float:
        """Return the mean cost per event as a CPM or, given an `aversion`, its entropic certainty equivalent."""
        costs = self.compute_costs(bids) / MICROS_PER_CPM
        if not aversion:
            return float(costs.mean())
        max_cost = costs.max()
        return float(max_cost + np.log(np.exp(aversion * (costs - max_cost)).mean()) / aversion)

    def select_best_candidate[T](
        self, candidates: Iterable[T], create_policy: Callable[[T], BidPolicy], objective: Objective
    ) -> T:
        """Return the candidate with the best Sharpe ratio among those that rarely stop early.

        If no candidate reaches `_TARGET_COMPLETION_RATE`, return the one with the fewest early stops.
        """

        def score_candidate(candidate: T) -> tuple[float, float]:
            generator = create_policy(candidate).generator
            assert generator is not None
            bids = self.campaign.limit_bids(generator.generate(self.requests), self.is_targeted)
            is_completed, gains = np.array(list(self._simulate_windows(bids, objective))).T
            sharpe_ratio = gains.mean() / gains.std(ddof=1) if gains.std() else 0.0
            return min(is_completed.mean(), _TARGET_COMPLETION_RATE), sharpe_ratio

        return max(candidates, key=score_candidate)

    def _simulate_windows(self, bids: Micros, objective: Objective) -> Iterator[tuple[bool, float]]:
        """Yield, for each window, whether it ended without an early stop, and its profit or revenue."""
        for rows in self._window_rows:
            ledger = BudgetLedger(round(self.event_budget * MICROS_PER_CPM * len(rows)))
            result = ledger.charge_bids(
                bids[rows],
                self.min_winning_bids[rows],
                self.context.auction,
                stop_when_exhausted=self.campaign.stop_when_exhausted,
            )
            is_won = result.costs != MISSING
            spend = result.costs[is_won].sum() if objective == "profit" else 0
            yield not ledger.is_exhausted, float(self._win_revenues[rows[is_won]].sum() - spend)

    @cached_property
    def _impression_values(self) -> Floats:
        return self.campaign.compute_impression_values(self.requests)

    @cached_property
    def _win_revenues(self) -> Floats:
        """The revenue of winning each event in nanos. Where its outcome is unknown, it is the expected value."""
        expected_revenues = self._impression_values * MICROS_PER_CPM
        values, labels = self.campaign.get_click_values(self.requests), self.outcomes.click
        if values is None:
            if self.outcomes.conversion is None:
                return expected_revenues
            values, labels = self.campaign.get_conversion_values(self.requests), self.outcomes.conversion
        assert values is not None
        return np.where(labels != MISSING, labels * values, expected_revenues)

    @cached_property
    def _window_rows(self) -> Array:
        """The row indices of each simulated window. A block bootstrap is used if there are too few windows."""
        event_count = len(self.requests)
        # Spend varies more in a shorter window, so truncating a long one is conservative.
        window_size = min(max(round(self.context.events_per_window), 1), _MAX_WINDOW_EVENTS)
        if event_count // window_size >= _MIN_WINDOWS:
            return np.arange(min(event_count // window_size, _MAX_WINDOWS) * window_size).reshape(-1, window_size)
        block_size = max(min(window_size // 4, event_count // 10), 1)
        shape = (_RESAMPLED_WINDOW_COUNT, -(-window_size // block_size), 1)
        block_starts = np.random.default_rng(0).integers(0, event_count - block_size + 1, shape)
        return (block_starts + np.arange(block_size)).reshape(_RESAMPLED_WINDOW_COUNT, -1)[:, :window_size]

    @cached_property
    def _value_bins(self) -> tuple[Floats, Array]:
        """The distinct impression values rounded to 0.1%, and each event's index among them, to speed up a search."""
        log_values = np.round(np.log(self._impression_values + 1e-12) * _VALUE_BINS_PER_LOG_UNIT)
        distinct_log_values, bin_indices = np.unique(log_values, return_inverse=True)
        return np.exp(distinct_log_values / _VALUE_BINS_PER_LOG_UNIT), bin_indices
