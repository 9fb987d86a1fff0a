"""Loads the predictors of a model, and runs them together on batches of features."""

import threading
from collections.abc import Container, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.columns import UNSEEN_COLUMN
from bidreplay.engine.core.events import Requests
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.engine.policy.curve_search import CURVES_PREDICTION, CurveSearch
from bidreplay.models.backends import get_backend
from bidreplay.models.base import CurveNetwork, ForwardPass, MarginalCurve, PredictFunction, predict_eagerly
from bidreplay.models.features.encoder import FeatureEncoder, PredictorInputs
from bidreplay.models.inference.tiling import DEFAULT_CHUNK_SIZE, compile_tiled
from bidreplay.models.registry import get_predictor, is_network
from bidreplay.models.storage import Model

if TYPE_CHECKING:
    from bidreplay.models.inference.curve_search import SearchFunction

_FEATURE_IDS = "feature_ids"
"""The key under which the predictions carry the encoded features to `search_curves`."""
_SEARCH_CACHE_LOCK = threading.Lock()
_MAX_CACHED_PREDICTORS = 6


def initialize_device(*, needs_backend: bool) -> str:
    """Return "CPU" or "GPU". If `needs_backend`, also initialize the backend, which must precede using a network."""
    return get_backend().initialize_backend() if needs_backend else "CPU"


class PredictorSet:
    """The engine's `Predictors`, for one model."""

    def __init__(
        self,
        encoder: FeatureEncoder,
        predictors: Mapping[str, PredictFunction | CurveNetwork | MarginalCurve],
        device: str,
        chunk_size: int = DEFAULT_CHUNK_SIZE,
    ) -> None:
        self._chunk_size = chunk_size
        self.device = device
        self._predictors = predictors
        self._encoder = encoder

    @classmethod
    def from_model(
        cls, model: Model | None, specs: Iterable[PredictorSpec], chunk_size: int = DEFAULT_CHUNK_SIZE
    ) -> Self:
        """Load those of `specs` that are served. The set is empty if `model` is None.

        The networks are compiled to be fastest on batches of `chunk_size` events. It does not affect the results.
        """
        if model is None:
            return cls(FeatureEncoder({}, {}), {}, "CPU")
        served_specs = [spec for spec in specs if spec.is_served]
        # A model without features has no network: its hazard predictor is one stored curve.
        device = initialize_device(needs_backend=bool(model.encoder.features) and any(map(is_network, served_specs)))
        predictors = {
            spec.key: _load_predictor(_StoredPredictor(model.manifest.id, spec.key, model, spec), chunk_size)
            for spec in served_specs
        }
        return cls(model.encoder, predictors, device, chunk_size)

    @property
    def predict_functions(self) -> dict[str, PredictFunction]:
        """The predictors by key, except that of the price curves."""
        return {key: predictor for key, predictor in self._predictors.items() if callable(predictor)}

    def select_keys(self, keys: Container[str]) -> Self:
        """Return the subset of predictors that are in `keys`. It shares their compiled networks."""
        subset = copy(self)
        subset._predictors = {key: predictor for key, predictor in self._predictors.items() if key in keys}
        return subset

    def warm_up(self, *, searches: Sequence[CurveSearch] = ()) -> None:
        """Compile the networks, and `searches`. Otherwise the first batch does so."""
        null_columns = {name: pa.nulls(1, pa.string()) for name in self._encoder.input_columns}
        predictions = self(pa.RecordBatch.from_pydict(null_columns))
        if searches:
            self._search_curves(searches, predictions, [np.ones(1, np.float32)] * len(searches))

    def __call__(self, features: pa.RecordBatch) -> dict[str, Array]:
        """Return the output of each of `predict_functions`, plus `UNSEEN_COLUMN` if any predictor reads features."""
        inputs = PredictorInputs(features, self._encoder)
        predictions = {key: predict(inputs) for key, predict in self.predict_functions.items()}
        if self._predictors and self._encoder.features:
            predictions[UNSEEN_COLUMN] = self._encoder.compute_unseen_bits(inputs.ids)
            predictions[_FEATURE_IDS] = inputs.ids
        return predictions

    def search_curves(self, searches: Sequence[CurveSearch], requests: Requests) -> list[Array]:
        """Return the best cells of each search. `requests` must have the predictions that this set returned."""
        return self._search_curves(
            searches, requests.predictions, [search.compute_scales(requests) for search in searches]
        )

    def predict_with_curves(self, features: pa.RecordBatch) -> dict[str, Array]:
        """Return the predictions, including any price curves, of shape (event_count, cell_count)."""
        predictions = self(features)
        match self._predictors.get(CURVES_PREDICTION):
            case MarginalCurve(values):
                predictions[CURVES_PREDICTION] = values.repeat(len(features), axis=0)
            case CurveNetwork(compute_curves):
                ids = predictions[_FEATURE_IDS]
                predictions[CURVES_PREDICTION] = predict_eagerly(lambda rows: np.asarray(compute_curves(rows)).T, ids)
        return predictions

    def _search_curves(
        self, searches: Sequence[CurveSearch], predictions: Mapping[str, Array], scales: Sequence[Array]
    ) -> list[Array]:
        predictor = self._predictors[CURVES_PREDICTION]
        if isinstance(predictor, MarginalCurve):
            return [search.search_curves(predictor.values, rows) for search, rows in zip(searches, scales, strict=True)]
        with _SEARCH_CACHE_LOCK:
            run_searches = _compile_searches(predictor, tuple(searches), self._chunk_size)
        return run_searches(predictions[_FEATURE_IDS], scales)


@dataclass(frozen=True)
class _StoredPredictor:
    model_id: str
    key: str
    model: Model = field(compare=False)
    spec: PredictorSpec = field(compare=False)


@lru_cache(_MAX_CACHED_PREDICTORS)
def _load_predictor(stored: _StoredPredictor, chunk_size: int) -> PredictFunction | CurveNetwork | MarginalCurve:
    """Load a predictor. It is cached, because compiling a network takes longer than a short replay."""
    model, spec = stored.model, stored.spec
    predictor = get_predictor(spec).load(spec, model.encoder, model.load_weights(spec))
    if not isinstance(predictor, ForwardPass):
        return predictor
    run_network = compile_tiled(predictor.forward, chunk_size)
    return lambda inputs: run_network(inputs.ids)


@lru_cache(_MAX_CACHED_PREDICTORS)
def _compile_searches(network: CurveNetwork, searches: tuple[CurveSearch, ...], chunk_size: int) -> SearchFunction:
    from bidreplay.models.inference.curve_search import compile_searches  # It imports Keras.

    return compile_searches(network, searches, chunk_size)
