"""Measures how the spend of a paced bidder depends on its multiplier, on the model's validation events."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bidreplay.engine.auction.clearing import compute_win_costs
from bidreplay.engine.bidders.pacing import SpendCurve
from bidreplay.engine.bidders.pacing_rules import find_goal_position, find_grid_position, interpolate_grid
from bidreplay.engine.bidders.shading import BidFunction
from bidreplay.engine.bidders.tuning import BidTuner
from bidreplay.engine.core.arrays import Array, Floats, Mask
from bidreplay.engine.core.money import MAX_MICROS, MICROS_PER_CPM, MISSING, Micros

_SPEND_CURVE_POINTS = 80
_MAX_RESERVE_WINS = 6
"""The limit of the reserve, in typical wins. Where prices have a heavy tail, the bidder never pays the highest."""
_GOAL_SHARES = (0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)
"""The shares of the goal's units in a bidder's value that tuning evaluates."""


def build_multiplier_grid(tuner: BidTuner, values: Floats, is_targeted: Mask, max_log_multiplier: float) -> Floats:
    """Return log multipliers that range from winning almost no auction to winning almost all."""
    prices, values = tuner.min_winning_bids[is_targeted], values[is_targeted]
    is_usable = (values > 0) & (prices > 0) & (prices <= MAX_MICROS)
    winning_log_multipliers = np.log(prices[is_usable] / MICROS_PER_CPM / values[is_usable])
    low, high = np.quantile(winning_log_multipliers if is_usable.any() else [0.0], [0.0005, 0.999])
    # A shaded bid is below its value, so first price needs a wider margin.
    high = min(high + (3 if tuner.context.auction == "first-price" else 1), max_log_multiplier)
    low = min(low, high - 1)
    return np.append(low - 5, np.linspace(low, high, _SPEND_CURVE_POINTS))


def tune_goal_weight(tuner: BidTuner, actions: Floats) -> float:
    """Find the weight w for which bids in proportion to `actions + w * goal units` buy the most actions.

    With a goal that is not proportional to the actions, the optimal bid has this form, and w is a ratio of the two
    constraints' Lagrange multipliers.
    """
    campaign = tuner.campaign
    assert campaign.goal is not None
    is_item = tuner.is_targeted & (tuner.min_winning_bids <= MAX_MICROS)
    prices, actions = tuner.min_winning_bids[is_item], actions[is_item]
    units = campaign.compute_goal_units(tuner.requests)[is_item]
    if not (actions.any() and units.any()):
        return 0
    budget = tuner.event_budget * MICROS_PER_CPM * len(tuner.requests)
    excess_costs = prices - units * campaign.goal.allowance_per_unit

    def count_actions(weight: float) -> float:
        order = np.argsort(prices / (actions + weight * units + 1e-30), kind="stable")
        is_feasible = (prices[order].cumsum() <= budget) & (excess_costs[order].cumsum() <= 0)
        return float(actions[order].cumsum()[is_feasible].max(initial=0))

    return max(
        (share / (1 - share) * float(actions.mean() / units.mean()) for share in _GOAL_SHARES), key=count_actions
    )


@dataclass(frozen=True)
class SpendSimulator:
    """Simulates a campaign without its budget and goal, so that campaigns that differ only in those can share it."""

    tuner: BidTuner
    log_multipliers: Floats
    candidates: Array
    """The candidates of the targeted events."""
    compute_bids: BidFunction
    _weighted_mean_costs: dict[float, float] = field(default_factory=dict, init=False)

    def create_curve(self, tuner: BidTuner) -> tuple[SpendCurve, float]:
        """Return the curve of `tuner`'s campaign, and the log multiplier that holds its budget and its goal."""
        spends, goal_units = self._rates
        event_budget = tuner.event_budget * MICROS_PER_CPM
        # A small ramp makes the curve strictly increasing, so that it can be inverted.
        ramp_height = event_budget if np.isfinite(event_budget) else max(spends.max(), 1) / 1000
        spend_rates = np.maximum.accumulate(spends) + np.linspace(0, 1e-3, len(spends)) * ramp_height
        position = find_grid_position(spend_rates, event_budget)
        allowance_rates = None
        if (goal := tuner.campaign.goal) is not None:
            allowance_rates = goal_units * goal.allowance_per_unit
            position = min(position, find_goal_position(spend_rates, allowance_rates, 1, 0))
        log_multiplier = float(interpolate_grid(self.log_multipliers, position))

        # The campaigns of a portfolio share the costs at the points of the grid.
        is_member = tuner.campaign.portfolio is not None
        weighted_mean_cost = self._get_weighted_mean_cost(
            self.log_multipliers[round(position)] if is_member else log_multiplier
        )
        spend_rate = event_budget if goal is None else interpolate_grid(spend_rates, position)
        typical_cost = max(weighted_mean_cost, spend_rate, 1e-9)
        reserve = min(tuner.high_price, tuner.campaign.max_bid)
        # A campaign that version 0.1.0 could run keeps its reserve, so that a stored model reproduces its runs.
        if tuner.campaign.action == "conversions" or tuner.campaign.has_sequential_constraints:
            reserve = min(reserve, _MAX_RESERVE_WINS * typical_cost)
        curve = SpendCurve(
            log_multipliers=self.log_multipliers.tolist(),
            spend_rates=spend_rates.tolist(),
            allowance_rates=None if allowance_rates is None else allowance_rates.tolist(),
            typical_cost=typical_cost,
            reserve=reserve,
        )
        return curve, log_multiplier

    @cached_property
    def _prices(self) -> Micros:
        return self.tuner.min_winning_bids[self.tuner.is_targeted]

    @cached_property
    def _floors(self) -> Micros:
        return self.tuner.floors[self.tuner.is_targeted]

    @cached_property
    def _rates(self) -> tuple[Floats, Floats]:
        """The spend in micros and the goal's units that are won, per event, at each multiplier."""
        tuner, prices = self.tuner, self._prices
        units = np.zeros(len(prices))
        if tuner.campaign.goal is not None:
            units = tuner.campaign.compute_goal_units(tuner.requests)[tuner.is_targeted]
        grid_size = len(self.log_multipliers)
        if tuner.context.auction == "second-price":
            # The cost of a win does not depend on the bid, so one pass finds the first multiplier that wins each event.
            winning_multipliers = prices / MICROS_PER_CPM / np.maximum(self.candidates, 1e-200)
            first_indices = np.exp(self.log_multipliers).searchsorted(winning_multipliers)
            first_indices[prices > tuner.campaign.max_bid] = grid_size
            sums = np.array([np.bincount(first_indices, weights, grid_size + 1) for weights in (prices, units)])
            totals = sums[:, :grid_size].cumsum(axis=1)
        else:
            all_costs = map(self._compute_costs, self.log_multipliers.tolist())
            totals = np.array([(np.maximum(costs, 0).sum(), units[costs != MISSING].sum()) for costs in all_costs]).T
        spend_rates, unit_rates = totals / len(tuner.requests)
        return spend_rates, unit_rates

    def _get_weighted_mean_cost(self, log_multiplier: float) -> float:
        """Return the mean cost of a win. It is weighted by cost, as the variance of spend is."""
        if log_multiplier not in self._weighted_mean_costs:
            costs = np.maximum(self._compute_costs(log_multiplier), 0)
            self._weighted_mean_costs[log_multiplier] = float(costs @ costs.astype(np.float64)) / max(
                int(costs.sum()), 1
            )
        return self._weighted_mean_costs[log_multiplier]

    def _compute_costs(self, log_multiplier: float) -> Micros:
        bids = np.minimum(self.compute_bids(self.candidates, log_multiplier, self._floors), self.tuner.campaign.max_bid)
        return compute_win_costs(bids, self._prices, self.tuner.context.auction)
