"""Turns an event's paced value into a bid: the whole value at second price, and a shaded one at first price."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import UNBOUNDED, Micros, to_micros
from bidreplay.engine.policy.base import CandidateGenerator
from bidreplay.engine.policy.curve_search import CurveSearch
from bidreplay.engine.policy.price_curves import HAZARD_PREDICTOR, PriceGrid, to_cpm_float32
from bidreplay.engine.policy.tuning_data import TuningData

SHADING_PREDICTOR = HAZARD_PREDICTOR
"""The predictor from which shading takes the probability of a win."""

ValueFunction = Callable[[Requests], Floats]
BidFunction = Callable[[Array, float, Micros], Micros]
"""Maps candidates, a log multiplier and floors to bids."""


def list_shading_bids(data: TuningData) -> list[int]:
    """Return the bids among which shading selects, in micros."""
    # The last cell has no upper bound, so no bid is certain to win it.
    return list(PriceGrid.from_tuning_data(data).max_prices[:-1].tolist())


def select_win_rate_exponent(data: TuningData) -> int:
    """Return the power of the win rate that shading uses: 1 if the training log shows every price, and 3 if none.

    Wins and losses alone give curves that are too flat, because the logged buyer bid more where prices were higher.
    A flat curve shades too much, which costs far more than shading too little. A power makes it steeper, and the
    pacing multiplier restores the level of the bids.
    """
    if data.price_model is None:
        return 1
    outcomes = Outcomes.from_batch(data.sample)
    informative_count = np.count_nonzero((outcomes.low > 0) | (outcomes.high < UNBOUNDED))
    return round(3 - 2 * int(outcomes.is_exact.sum()) / max(int(informative_count), 1))


def create_stages(
    get_values: ValueFunction, shading_bids: list[int] | None, log_multipliers: Floats, win_rate_exponent: int = 1
) -> tuple[CandidateGenerator, BidFunction]:
    """Return the score stage, and the function that turns its candidates into bids."""
    if shading_bids is None:
        return CandidateGenerator(get_values), compute_truthful_bids
    objective = _ExpectedSurplus(tuple(shading_bids), win_rate_exponent)
    search = CurveSearch(objective, tuple(np.exp(log_multipliers).tolist()), get_values)
    shading = ShadedBidding(get_values, np.array(shading_bids), log_multipliers.tolist(), search)
    generator = CandidateGenerator(shading.generate_candidates, (SHADING_PREDICTOR.key,), search=search)
    return generator, shading.interpolate_bids


def compute_truthful_bids(values: Array, log_multiplier: float, floors: Micros) -> Micros:
    """Bid the whole paced value, which is optimal at second price."""
    return to_micros(values * np.exp(log_multiplier))


@dataclass(frozen=True)
class _ExpectedSurplus:
    """`(weight - bid) * P(price <= bid) ** win_rate_exponent`, where the weight is an event's paced value."""

    possible_bids: tuple[int, ...]
    win_rate_exponent: int

    def compute_terms(self, curves: Any) -> tuple[Any, Any]:
        win_rates = math.prod([1 - curves[1:]] * self.win_rate_exponent)
        return win_rates * -self._costs[:, None], win_rates

    @cached_property
    def _costs(self) -> Array:
        return to_cpm_float32(np.array(self.possible_bids))


@dataclass(frozen=True)
class ShadedBidding:
    """Selects the bid that maximizes the expected surplus."""

    get_values: ValueFunction
    possible_bids: Micros
    log_multipliers: list[float]
    search: CurveSearch

    def generate_candidates(self, requests: Requests) -> Floats:
        """Return a row for each event: its value, followed by its best bid at each of `log_multipliers`."""
        return np.column_stack([self.get_values(requests), self.possible_bids.take(self.search.find_cells(requests))])

    def interpolate_bids(self, candidates: Array, log_multiplier: float, floors: Micros) -> Micros:
        """Interpolate between the candidates of the two nearest multipliers."""
        grid = self.log_multipliers
        upper_index = min(max(bisect_right(grid, log_multiplier), 1), len(grid) - 1)
        lower, upper = grid[upper_index - 1], grid[upper_index]
        weight = min(max((log_multiplier - lower) / (upper - lower), 0), 1)
        values, grid_bids = candidates[:, 0], candidates[:, 1:]
        bids = np.rint(grid_bids[:, upper_index - 1] * (1 - weight) + grid_bids[:, upper_index] * weight)
        # A bid below the floor cannot win, and a bid above the paced value has a negative surplus.
        return np.minimum(
            np.maximum(bids.astype(np.int64), floors), compute_truthful_bids(values, log_multiplier, floors)
        )
