"""The price model, from which hidden prices are drawn: a censored regression of the log top bid.

The model has several linear outputs. Its predictor sums the terms of the features, and this module adds the terms of
pCTR, the logged floor and the logged bid. Its outputs are used for settlement only, and never reach a policy.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import Self

import numpy as np
from pydantic import BaseModel
from scipy.special import expit, logit

from bidreplay.engine.auction.imputation import PriceImputer
from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.auction.price_distribution import NoiseDistribution, PriceDistributions, to_log_cpm
from bidreplay.engine.core.arrays import Array, Floats, Integers
from bidreplay.engine.core.events import Requests
from bidreplay.engine.policy.base import PredictorSpec

PRICE_MODEL_PREDICTOR = PredictorSpec("price-distribution")

PCTR_KNOTS = (-0.7, 0.3, 1.2)
"""The standard scores of log pCTR at which its slope may change."""
LOG_SCALE_RANGE = (-4, 2)
_MIN_PCTR = 1e-7
_MAX_PCTR_SCORE = 5
_MAX_NO_BID_PROBABILITY = 0.999
_RELATIVE_PROPENSITY_EDGES = (0.02, 0.2, 0.7)
STRATUM_COUNT = len(_RELATIVE_PROPENSITY_EDGES) + 1


class Output(IntEnum):
    """The linear outputs of the model."""

    LOCATION = 0
    LOG_SCALE = 1
    NO_BID_LOGIT = 2
    PROPENSITY_LOGIT = 3
    """The probability that the log says anything about the price of such a request."""
    LOG_THRESHOLD = 4
    """The typical logged bid or floor for such a request, at which its price is censored."""


class CovariateScaler(BaseModel, extra="forbid"):
    """Converts pCTR and the logged floor to centered covariates."""

    mean_log_pctr: float | None
    """None if the training log had no pCTR."""
    log_pctr_deviation: float
    mean_log_floor: float

    def compute_covariates(self, requests: Requests) -> Floats:
        """Return an intercept, the pCTR score and its hinges, and two floor terms, shape (event_count, 7)."""
        covariates = np.zeros((4 + len(PCTR_KNOTS), len(requests)))
        intercepts, scores, *hinges, has_floor, log_floors = covariates
        intercepts[:] = 1
        if self.mean_log_pctr is not None and requests.pctr is not None:
            unclipped_scores = (to_log_pctr(requests.pctr) - self.mean_log_pctr) / self.log_pctr_deviation
            np.clip(unclipped_scores, -_MAX_PCTR_SCORE, _MAX_PCTR_SCORE, out=scores)
            for hinge, knot in zip(hinges, PCTR_KNOTS, strict=True):
                hinge[:] = np.maximum(scores - knot, 0) - max(-knot, 0)
        has_floor[:] = requests.floor > 0
        log_floors[:] = has_floor * (to_log_cpm(requests.floor) - self.mean_log_floor)
        return covariates.T


class PriceModel(BaseModel, extra="forbid"):
    """The parameters of the price model, other than the weights of feature values."""

    scaler: CovariateScaler
    coefficients: list[list[float]]
    """For each covariate, its coefficient in each `Output`."""
    bid_coefficient: float
    """The change in location for each unit by which the log of the logged bid exceeds `Output.LOG_THRESHOLD`."""
    noise: NoiseDistribution
    mean_propensity: float
    supported_ranges: list[tuple[float, float]]
    """For each stratum, the range of observed log prices relative to `Output.LOG_THRESHOLD`. It can be empty."""
    logit_margin: float
    no_bid_logit_margin: float
    """The margin for requests without a logged bid. It is wider if bids reveal something that the features do not."""
    second_bid_ratios: list[float]
    has_hidden_prices: bool
    """Whether the training log hid any price."""

    @classmethod
    def from_weights(cls, weights: Mapping[str, Array]) -> Self:
        return cls.model_validate_json(weights["model"].item())

    def to_weights(self) -> dict[str, Array]:
        """Return the parameters as an array, to be stored beside the weights of feature values."""
        return {"model": np.array(self.model_dump_json())}

    def applies_to(self, schema: LogSchema) -> bool:
        """Return whether a replay of a log with `schema` runs this model. One without hidden prices need not."""
        can_hide_prices = not (schema.has_only_exact_prices or schema.roles.isdisjoint({"won", "sold"}))
        return self.has_hidden_prices or can_hide_prices

    def compute_distributions(self, requests: Requests) -> PriceDistributions:
        """Compute each request's price distribution. `requests` must have the predictor's output."""
        # Each output is contiguous, and in the precision in which distributions are stored.
        outputs = requests.predictions[PRICE_MODEL_PREDICTOR.key].T.astype(np.float32, order="C")
        covariates = self.scaler.compute_covariates(requests).T.astype(np.float32)
        all_coefficients = np.array(self.coefficients, np.float32)[:, :, None]
        # A matrix product would round differently for different batch sizes.
        for index in np.flatnonzero(covariates.any(axis=1)):
            outputs += all_coefficients[index] * covariates[index]
        log_thresholds = outputs[Output.LOG_THRESHOLD].astype(np.float64)
        strata = assign_strata(outputs[Output.PROPENSITY_LOGIT], self.mean_propensity)
        min_offsets, max_offsets = np.array(self.supported_ranges).T
        has_bid = np.zeros(len(requests), bool) if requests.bid is None else requests.bid > 0
        no_bid_probabilities = expit(outputs[Output.NO_BID_LOGIT]).astype(np.float64)
        return PriceDistributions(
            location=outputs[Output.LOCATION] + self.bid_coefficient * compute_bid_residuals(requests, log_thresholds),
            scale=np.exp(np.clip(outputs[Output.LOG_SCALE], *LOG_SCALE_RANGE)).astype(np.float64),
            no_bid_probability=np.minimum(no_bid_probabilities, _MAX_NO_BID_PROBABILITY),
            min_supported_price=log_thresholds + min_offsets.take(strata),
            max_supported_price=log_thresholds + max_offsets.take(strata),
            logit_margin=np.where(has_bid, self.logit_margin, self.no_bid_logit_margin),
        )

    def create_imputer(self) -> PriceImputer:
        return PriceImputer(self.noise, np.array(self.second_bid_ratios))


def to_log_pctr(pctr: Floats) -> Floats:
    return np.log(np.maximum(pctr, _MIN_PCTR))


def compute_bid_residuals(requests: Requests, log_thresholds: Array) -> Floats:
    """Compute the log of each logged bid relative to its prediction, or 0 where there is no bid."""
    if requests.bid is None:
        return np.zeros(len(requests))
    return np.where(requests.bid > 0, to_log_cpm(requests.bid) - log_thresholds, 0)


def assign_strata(propensity_logits: Array, mean_propensity: float) -> Integers:
    """Group requests by how often the log observed similar ones. Stratum 0 was almost never observed."""
    edge_logits = logit(np.multiply(_RELATIVE_PROPENSITY_EDGES, mean_propensity))
    return np.asarray((propensity_logits > edge_logits[:, None]).sum(axis=0, dtype=np.int8), np.int64)
