"""The interface that every predictor implements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.engine.policy.tuning_data import ValidationPredictions
from bidreplay.models.dataset import TrainingContext
from bidreplay.models.features.encoder import FeatureEncoder, FeatureIds, PredictorInputs

Weights = Mapping[str, Array]
"""The fitted parameters of a predictor. The keys are stored in the model directory, so they must not change."""
FitReport = dict[str, float | int | str | None]
"""Validation metrics by name, and optionally a `warning` for the user."""
PredictFunction = Callable[[PredictorInputs], Array]
"""Returns one row of predictions for each event."""
Tensor = Any
"""A tensor of the active Keras backend."""

_EAGER_BATCH_SIZE = 16_384


@dataclass(frozen=True)
class FitResult:
    weights: Weights
    report: FitReport = field(default_factory=dict)
    validation_predictions: ValidationPredictions | None = None
    """Predictions for rows of the validation split. If None, the loaded predictor is run on every validation event."""


@dataclass(frozen=True)
class ForwardPass:
    """A network in `keras.ops`, which the inference backend compiles into a `PredictFunction`."""

    forward: Callable[[Tensor], Tensor]
    """Maps feature ids, shape (event_count, feature_count), to outputs."""


@dataclass(frozen=True)
class CurveNetwork:
    """A network of price curves in `keras.ops`, which is compiled together with the policies' searches."""

    compute_curves: Callable[[Tensor], Tensor]
    """Maps feature ids, shape (event_count, feature_count), to curves, shape (cell_count, event_count)."""


@dataclass(frozen=True)
class MarginalCurve:
    """The price curve of every event, for a model without features."""

    values: Array
    """Shape (1, cell_count)."""


LoadedPredictor = ForwardPass | PredictFunction | CurveNetwork | MarginalCurve


def predict_eagerly(forward: Callable[[Tensor], Tensor], ids: FeatureIds) -> Array:
    """Run `forward` in batches without compiling it, which would take longer than training's few predictions do."""
    batches = np.split(ids, range(_EAGER_BATCH_SIZE, len(ids), _EAGER_BATCH_SIZE))
    return np.concatenate([forward(batch) for batch in batches])


class Predictor(Protocol):
    def fit(self, spec: PredictorSpec, context: TrainingContext) -> FitResult:
        """Fit the predictor on `context`. Raise `InputError` if the data is insufficient."""

    def load(self, spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> LoadedPredictor:
        """Prepare the `weights` that `fit` returned for inference. A predictor that is never served omits this."""
