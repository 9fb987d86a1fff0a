"""The floor policies of Kalra et al.: their QD-Cox model, and the four interval estimators they compare it with."""

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.floors.base import LearnedFloorConfig
from bidreplay.engine.policy.base import PredictorSpec


class QdFloorConfig(LearnedFloorConfig):
    """Uses a network's lower bound on the price, trained with the quality-driven loss."""

    coverage_weight: float = Field(10.0, gt=0, le=1e6)
    """The paper's lambda."""

    def get_predictor_spec(self) -> PredictorSpec:
        return PredictorSpec("qd-cox", {"risk": self.risk, "coverage_weight": self.coverage_weight, "cox_weight": 0.0})


class QdCoxFloorConfig(QdFloorConfig):
    """Adds a Cox loss, so that the network also learns from unsold events."""

    cox_weight: float = Field(0.01, ge=0, le=1e6)
    """The paper's mu."""

    def get_predictor_spec(self) -> PredictorSpec:
        return PredictorSpec("qd-cox", {**super().get_predictor_spec().settings, "cox_weight": self.cox_weight})


class LubeFloorConfig(LearnedFloorConfig):
    """Uses a lower bound from lower-upper bound estimation."""

    def get_predictor_spec(self) -> PredictorSpec:
        return PredictorSpec("lube", {"risk": self.risk})


class MveFloorConfig(LearnedFloorConfig):
    """Uses the `risk` quantile of a Gaussian price from mean-variance estimation."""

    def get_predictor_spec(self) -> PredictorSpec:
        return PredictorSpec("mve")

    def compute_floors(self, predictions: Array) -> Array:
        mean, standard_deviation = predictions.T
        return np.asarray(mean + ndtri(self.risk) * standard_deviation)


class BootstrapFloorConfig(MveFloorConfig):
    """Uses the `risk` quantile of a Gaussian price from a bootstrap ensemble and a network for the noise."""

    networks: int = Field(5, ge=2, le=50)
    """The size of the ensemble."""

    def get_predictor_spec(self) -> PredictorSpec:
        return PredictorSpec("bootstrap", {"networks": self.networks})
