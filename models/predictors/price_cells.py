"""Discretizes prices into cells for the hazard predictor, and estimates their marginal distribution."""

import numpy as np

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.money import UNBOUNDED, Micros
from bidreplay.models.dataset import DatasetSplit, LabeledData

_TARGET_CELL_COUNT = 128
_POINT_MASS_COUNT = _TARGET_CELL_COUNT // 4
"""The number of most frequent prices that always start a cell."""
_QUANTILE_EXPONENT = 1.3
"""Spaces the low quantiles more closely, because low-risk floors lie among them."""
_TURNBULL_ITERATIONS = 20
_PSEUDO_COUNT = 0.5


def build_price_cells(outcomes: Outcomes) -> tuple[Micros, Micros]:
    """Divide the price axis into cells that start at quantiles and point masses of the logged prices and bounds.

    Returns:
        The lowest price of each cell, and the highest logged price or upper bound in it, both in micros. If a cell
        contains neither, the second value is the cell's upper limit, or its start for the last cell.
    """
    is_bounded = outcomes.high < UNBOUNDED
    exclusive_upper_bounds = outcomes.high[is_bounded & ~outcomes.is_exact] + 1
    bounds = np.append(outcomes.low, exclusive_upper_bounds)
    boundaries, counts = np.unique(bounds[(bounds > 0) & (bounds < UNBOUNDED)], return_counts=True)
    if len(boundaries) >= _TARGET_CELL_COUNT:
        boundaries = boundaries[_select_boundary_indices(counts)]
    # One more cell starts above every upper bound, so that the cell of the highest price is bounded.
    overflow_start = min(outcomes.high[is_bounded].max(initial=0) + 1, UNBOUNDED - 1)
    starts = np.union1d([0, overflow_start], boundaries)

    upper_bounds = outcomes.high[is_bounded & (outcomes.high >= 0)]
    max_prices = np.full(len(starts), -1)
    np.maximum.at(max_prices, starts.searchsorted(upper_bounds, "right") - 1, upper_bounds)
    upper_limits = np.append(starts[1:] - 1, starts[-1])
    return starts, np.where(max_prices < 0, upper_limits, max_prices)


def label_cell_intervals(split: DatasetSplit, cell_starts: Micros) -> LabeledData:
    """Label each event with the first and last cell that its price may be in, dropping those that allow every cell."""
    price_intervals = np.stack([split.outcomes.low, split.outcomes.high], axis=1)
    cell_intervals = np.maximum(cell_starts.searchsorted(price_intervals, "right") - 1, 0)
    is_informative = (cell_intervals[:, 0] > 0) | (cell_intervals[:, 1] < len(cell_starts) - 1)
    return LabeledData(split.inputs.ids[is_informative], cell_intervals[is_informative])


def estimate_marginal_logits(cell_intervals: Array, cell_count: int) -> Array:
    """Estimate the hazard logits of all events together, shape (cell_count - 1,), with Turnbull's EM algorithm."""
    first_cells, last_cells = cell_intervals.T
    probabilities = np.full(cell_count, 1 / cell_count)
    for _ in range(_TURNBULL_ITERATIONS):
        cumulative = np.append(0, probabilities.cumsum())
        event_weights = 1 / (cumulative[last_cells + 1] - cumulative[first_cells])
        # A difference array gives each cell the total weight of the intervals that contain it.
        opening_weights = np.bincount(first_cells, event_weights, cell_count + 1)
        closing_weights = np.bincount(last_cells + 1, event_weights, cell_count + 1)
        expected_counts = probabilities * (opening_weights - closing_weights).cumsum()[:-1]
        probabilities = (expected_counts + _PSEUDO_COUNT) / (len(cell_intervals) + _PSEUDO_COUNT * cell_count)
    survival = probabilities[::-1].cumsum()[::-1]
    return np.asarray(np.log(probabilities[:-1] / survival[1:]))


def _select_boundary_indices(counts: Array) -> Array:
    """Return the indices of the most frequent prices and of quantiles, given the `counts` of ascending prices."""
    point_mass_indices = np.argsort(-counts, kind="stable")[:_POINT_MASS_COUNT]
    # Cap each weight, so that a point mass takes one cell and leaves the other quantiles to other prices.
    weights = np.minimum(counts, counts.sum() / _TARGET_CELL_COUNT / 2)
    levels = np.linspace(0, 1, _TARGET_CELL_COUNT - _POINT_MASS_COUNT, endpoint=False)[1:] ** _QUANTILE_EXPONENT
    quantile_indices = weights.cumsum().searchsorted(levels * weights.sum())
    return np.union1d(point_mass_indices, quantile_indices)
