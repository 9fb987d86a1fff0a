"""Searches for the cells of each event's price curve that maximize a policy's objective.

The score step has the model run all of a plan's searches in the compiled function of the hazard network, so that the
curves never leave it. Tuning runs the same objectives with NumPy, on the curves that the model stores.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.core.events import Requests

CURVES_PREDICTION = "hazard"
BEST_CELLS_PREDICTION = "best_cells"
"""The key under which the score step gives a generator the result of its own search."""

_TILE_SIZE = 256
"""The number of events whose curves fit in the processor's cache together."""


class CurveObjective(Hashable, Protocol):
    """A function `intercept + weight * slope` of each cell. Searches with equal objectives share its terms."""

    def compute_terms(self, curves: Any) -> tuple[Any, Any]:
        """Return the intercepts and the slopes of `curves`. All three have one row per cell and one column per event.

        `curves` is a NumPy array or a tensor, so only slices and arithmetic operators may be applied to it.
        """


@dataclass(frozen=True)
class CurveSearch:
    """Finds, for each event and weight, the first cell that maximizes an objective."""

    objective: CurveObjective
    weights: tuple[float, ...]
    get_scales: Callable[[Requests], Floats] | None = field(default=None, compare=False)
    """Returns the factor by which each event's weights are multiplied. None leaves them unchanged."""

    def compute_scales(self, requests: Requests) -> Array:
        scales = np.ones(len(requests)) if self.get_scales is None else self.get_scales(requests)
        return scales.astype(np.float32)

    def find_cells(self, requests: Requests) -> Array:
        """Return the best cells of `requests`, shape (event_count, weight_count)."""
        if BEST_CELLS_PREDICTION in requests.predictions:
            return requests.predictions[BEST_CELLS_PREDICTION]
        return self.search_curves(requests.predictions[CURVES_PREDICTION], self.compute_scales(requests))

    def search_curves(self, curves: Array, scales: Array) -> Array:
        """Return the best cells of `curves`, which have one row per event, or one row for all events."""
        if len(curves) == 1 and self.get_scales is None and len(scales) > 1:
            return self.search_curves(curves, scales[:1]).repeat(len(scales), axis=0)
        cells = np.empty((len(self.weights), len(scales)), np.intp)
        weights = np.array(self.weights, np.float32)
        for start in range(0, len(scales), _TILE_SIZE):
            rows = slice(start, start + _TILE_SIZE)
            # In float64, the float32 result of a matrix product does not depend on how it is split among threads.
            terms = self.objective.compute_terms((curves if len(curves) == 1 else curves[rows]).astype(np.float64).T)
            intercepts, slopes = (np.ascontiguousarray(term.T, np.float32) for term in terms)
            for weight, weight_cells in zip(weights, cells, strict=True):
                scores = slopes * (weight if self.get_scales is None else weight * scales[rows, None])
                scores += intercepts
                scores.argmax(axis=1, out=weight_cells[rows])
        return np.ascontiguousarray(cells.T)
