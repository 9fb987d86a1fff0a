"""Finds the module that implements each kind of predictor."""

import importlib
from typing import cast

from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.base import Predictor

PREDICTOR_MODULES = {
    "click": "click",
    "click-posterior": "click_posterior",
    "conversion": "conversion",
    "price": "price",
    "price-distribution": "price_distribution",
    "hazard": "hazard",
    "quantile": "quantile",
    "qd-cox": "qd_cox",
    "mve": "mve",
    "bootstrap": "bootstrap",
    "lube": "lube",
}
"""The module in `bidreplay.models.predictors` for each `PredictorSpec.kind`."""
_KINDS_WITHOUT_NETWORK = {"quantile", "click-posterior", "conversion", "price-distribution"}


def get_predictor(spec: PredictorSpec) -> Predictor:
    """Import the module that implements `spec`. The import is deferred because most predictors import Keras."""
    return cast(Predictor, importlib.import_module(f"bidreplay.models.predictors.{PREDICTOR_MODULES[spec.kind]}"))


def is_network(spec: PredictorSpec) -> bool:
    """Return whether fitting `spec` requires Keras."""
    return spec.kind not in _KINDS_WITHOUT_NETWORK
