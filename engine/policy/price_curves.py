"""The grid of the hazard network's survival curves.

Prices are discretized into the cells of a grid. An event's curve gives, for each cell, the probability that its price
is at least that cell's lowest price.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.money import MICROS_PER_CPM, Micros
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.engine.policy.curve_search import CURVES_PREDICTION
from bidreplay.engine.policy.tuning_data import TuningData

HAZARD_PREDICTOR = PredictorSpec(CURVES_PREDICTION)


@dataclass(frozen=True)
class PriceGrid:
    starts: Micros
    """The lowest price of each cell, increasing from 0."""
    max_prices: Micros
    """The highest price that the training log had in each cell."""

    @classmethod
    def from_tuning_data(cls, data: TuningData) -> Self:
        axis = data.predictions[HAZARD_PREDICTOR.key].axis
        assert axis is not None
        return cls(*axis)


def to_cpm_float32(amounts: Micros) -> Array:
    """Convert micros to CPMs in the precision of the curves."""
    return (amounts / MICROS_PER_CPM).astype(np.float32)
