"""The fractional knapsack: the most expected actions that a budget can buy at given prices, within a cost goal."""

import math
from fractions import Fraction

import numpy as np

from bidreplay.engine.core.arrays import Floats, Integers
from bidreplay.engine.core.money import Micros
from bidreplay.engine.metrics.accumulators import Histogram, sum_exactly

_FINE_BIN_SHIFT = 13
"""Gives bins that are 0.1% wide."""
_COARSE_BIN_SHIFT = 18
"""Gives bins that are 3% wide. The error of the optimum is of the order of that width squared."""


def bin_knapsack_items(prices: Micros, actions: Integers, *other_weights: Integers) -> Histogram:
    """Sum prices, expected actions and any other weights by cost per action."""
    return Histogram.from_weights(
        _bin_ratios(prices / (actions + 0.5), _FINE_BIN_SHIFT), prices, actions, *other_weights
    )


def bin_mixed_items(prices: Micros, actions: Integers, allowances: Micros) -> Histogram:
    """Sum items whose allowances are not proportional to their actions, by both cost and allowance per action."""
    cost_bins, allowance_bins = (
        _bin_ratios(amounts / (actions + 0.5), _COARSE_BIN_SHIFT) for amounts in (prices, allowances)
    )
    return Histogram.from_weights(cost_bins << 32 | allowance_bins, prices, actions, allowances)


def select_knapsack_items(items: Histogram, budget: int | None, *, is_upper_bound: bool = False) -> Integers:
    """Return the keys, prices and actions of the bins that the optimum buys, shape (3, bin_count).

    If `items` has a third weight, it is the cost that a goal allows, and the total price stays within its total. The
    last bin is bought in part. With `is_upper_bound` it counts in full, so that binning cannot lower the result.
    """
    if not items:
        return np.zeros((3, 0), np.int64)
    entries = items.to_array()
    prices = entries[1]
    limits = [] if budget is None else [(prices, budget)]
    limits += [(prices - allowances, 0) for allowances in entries[3:]]
    selected = entries[:3]
    cuts = []
    for weights, limit in limits:
        is_over_limit = weights.cumsum(dtype=np.float64) > limit
        # A sum can exceed a goal and then return below it only by rounding, so the last crossing counts.
        if is_over_limit[-1]:
            index = len(weights) - int(is_over_limit[::-1].argmin()) if not is_over_limit.all() else 0
            cuts.append((index, Fraction(limit - sum_exactly(weights[:index]), int(weights[index]))))
    if cuts:
        index, fraction = min(cuts)
        selected = entries[:3, : index + 1].copy()
        if not is_upper_bound:
            selected[1:, index] = [int(weight * fraction) for weight in selected[1:, index].tolist()]
    return selected


def solve_knapsack(items: Histogram, budget: int | None, *, is_upper_bound: bool = False) -> int:
    """Return the expected actions of the items that `select_knapsack_items` selects."""
    return sum_exactly(select_knapsack_items(items, budget, is_upper_bound=is_upper_bound)[2])


def solve_mixed_knapsack(items: Histogram, budget: int | None) -> int:
    """Return the expected actions that `budget` buys among the result of `bin_mixed_items`, by linear programming."""
    from scipy.optimize import linprog

    _, prices, actions, allowances = items.to_array().astype(np.float64) if items else np.zeros((4, 0))
    if not actions.any():
        return 0
    price_scale = max(prices.mean(), 1)
    constraints = np.array([prices - allowances, prices]) / price_scale
    limits = [0, (prices.sum() if budget is None else budget) / price_scale]
    solution = linprog(-actions / actions.mean(), constraints, limits, bounds=(0, 1), options={"presolve": False})
    return round(math.fsum(actions * solution.x))


def _bin_ratios(ratios: Floats, shift: int) -> Integers:
    # The top bits of a float32 approximate its logarithm, and are the same on every machine.
    return (ratios.astype(np.float32).view(np.int32) >> shift).astype(np.int64)
