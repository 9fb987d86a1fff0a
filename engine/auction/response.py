"""A model of how buyers respond to a first-price floor.

Let b be an auction's top bid without a floor, and f its floor. The response changes the probability of a sale, and the
amount by which the price exceeds f. Each change is a linear combination of terms in b and f, whose coefficients a
randomized test measures. If all coefficients are 0, buyers bid as they do without a floor.
"""

from typing import TypedDict

import numpy as np

from bidreplay.engine.core.arrays import Array, Floats

SALE_TERM_SCALES = np.array([0.3, 0.5, 0.5, 0.03])
"""The typical size of the coefficient of each of `compute_sale_terms`."""
PRICE_TERM_SCALES = np.array([0.1, 0.1, 0.1, 0.05, 0.01])
"""The typical size of the coefficient of each of `compute_price_terms`."""
TERM_COUNT = len(SALE_TERM_SCALES) + len(PRICE_TERM_SCALES)


class MeasuredResponse(TypedDict):
    """How buyers responded to the floors of a randomized test."""

    coefficients: list[float]
    """The coefficients of the terms for a sale, followed by those for the price."""
    covariance: list[list[float]]
    requests: int
    """The number of floored requests on which the response was measured."""


def compute_sale_terms(bids: Array, floors: Array) -> Floats:
    """Return the terms of the change in the probability of a sale, stacked on a new first axis.

    A bid below the floor is more likely to be raised the closer it is. A bid just above the floor may be withdrawn.
    """
    ratios, is_below, is_above = _compare_with_floors(bids, floors)
    low_ratios = ratios * is_below
    cubes = low_ratios**3
    return np.stack([low_ratios, cubes, cubes**3, ratios * is_above])


def compute_price_terms(bids: Array, floors: Array) -> Floats:
    """Return the terms of the change in the price's excess over the floor, in the unit of the arguments.

    A raised bid may exceed the floor. A bid above the floor may rise by an amount that falls, stays or grows with it.
    """
    ratios, is_below, is_above = _compare_with_floors(bids, floors)
    met_floors, met_bids = floors * is_above, bids * is_above
    return np.stack(
        [floors * ratios**3 * is_below, met_floors * ratios, met_floors, np.sqrt(1.0 * met_floors * bids), met_bids]
    )


def compute_revenue_terms(bids: Array, floors: Array, fallbacks: Array) -> Floats:
    """Return the terms of the change in revenue, shape (TERM_COUNT, ...). An added sale replaces its fallback."""
    return np.concatenate([compute_sale_terms(bids, floors) * (floors - fallbacks), compute_price_terms(bids, floors)])


def _compare_with_floors(bids: Array, floors: Array) -> tuple[Floats, Array, Array]:
    """Return the lower amount over the higher, and masks of the bids below and of those at or above a floor."""
    ratios = np.minimum(bids, floors) / np.maximum(np.maximum(bids, floors), 1e-12)
    return ratios, bids < floors, (bids >= floors) & (floors > 0)
