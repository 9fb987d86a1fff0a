"""Fits the price model of `engine.policy.price_model`, in two stages.

The first stage fits a weight for each feature value, once for each fold of a cross-validation. The second stage fits
a factor for each feature's out-of-fold term, the covariates and the shape of the noise. The spread of prices is
therefore measured on events that the feature weights have not seen.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, hstack
from scipy.special import logit

from bidreplay.engine.auction.price_distribution import LogPriceIntervals, NoiseDistribution, to_log_cpm
from bidreplay.engine.core.arrays import Array, Floats, select_rows, subsample_evenly
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import UNBOUNDED
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.engine.policy.price_model import (
    PCTR_KNOTS,
    STRATUM_COUNT,
    CovariateScaler,
    Output,
    PriceModel,
    assign_strata,
    compute_bid_residuals,
    to_log_pctr,
)
from bidreplay.models.base import FitResult, PredictFunction, Weights
from bidreplay.models.dataset import TrainingContext
from bidreplay.models.features.encoder import FeatureEncoder, FeatureIds, PredictorInputs
from bidreplay.models.regression import (
    LinearTerm,
    create_censored_loss,
    create_gaussian_loss,
    create_logistic_loss,
    create_noise_term,
    encode_one_hot,
    fit_linear_terms,
    to_noise_distribution,
)

MIN_INFORMATIVE_EVENTS = 40

_TASK_NAME = "Training the price model"
_MAX_EVENTS = 60_000
_FOLD_COUNT = 3
_MIN_EXACT_PRICES_FOR_BID_TERM = 100
"""Wins and losses alone cannot separate the effect of the logged bid on the price from the spread of prices."""
_MIN_POINTS_BEYOND_SUPPORT = 15
_MIN_SHARE_BEYOND_SUPPORT = 0.01
_CURVATURES = (3.0, 1.0, 0.02)
"""The `LinearTerm.curvature` of the location, the log scale and the no-bid logit."""
_EMPTY_RANGE = (1.0, -1.0)
_SECOND_BID_RATIO_COUNT = 32
_MISSPECIFICATION_MARGIN = 0.22
"""The constant part of the logit margin, for errors in the model's form."""
_SAMPLING_MARGIN_FACTOR = 6.0
"""The sampling part of the logit margin is this factor divided by the square root of the event count."""
_SELECTION_DEVIATIONS = 3.0
"""The maximum shift of the buyer's private signal on requests with no bid, in standard deviations of bid residuals."""


@dataclass(frozen=True)
class _Sample:
    ids: FeatureIds
    requests: Requests
    outcomes: Outcomes
    covariates: Floats
    one_hot: csr_array

    @classmethod
    def from_rows(
        cls, events: pa.RecordBatch, ids: FeatureIds, rows: Array, scaler: CovariateScaler, id_count: int
    ) -> Self:
        rows = subsample_evenly(rows, _MAX_EVENTS)
        events, ids = events.take(rows), ids[rows]
        requests = Requests.from_batch(events, {})
        one_hot = encode_one_hot(ids, id_count)
        return cls(ids, requests, Outcomes.from_batch(events), scaler.compute_covariates(requests), one_hot)

    def create_term(
        self, rows: Array, intercept: float, weight_deviation: float, covariate_deviations: Floats
    ) -> LinearTerm:
        """Return a term whose coefficients are the weights of feature values, followed by those of the covariates."""
        id_count = self.one_hot.shape[1]
        means = np.zeros(id_count + len(covariate_deviations))
        means[id_count] = intercept
        design = hstack([self.one_hot[rows], csr_array(self.covariates[rows])], format="csr")
        return LinearTerm(design, means, np.append(np.full(id_count, weight_deviation), covariate_deviations))

    def compute_output(self, coefficients: Floats) -> Floats:
        id_count = self.one_hot.shape[1]
        return np.asarray(self.one_hot @ coefficients[:id_count] + self.covariates @ coefficients[id_count:])


def find_informative_events(outcomes: Outcomes) -> Array:
    """Return a mask of the events whose interval excludes some price."""
    return (outcomes.low > 0) | (outcomes.high < UNBOUNDED)


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Fit the model on both splits, because the second stage already measures it out of sample."""
    events = pa.concat_batches([context.training.events, context.validation.events])
    ids = np.vstack([context.training.inputs.ids, context.validation.inputs.ids])
    id_count, outcomes = context.encoder.id_count, Outcomes.from_batch(events)
    is_informative = find_informative_events(outcomes)
    scaler = _fit_scaler(Requests.from_batch(events, {}))
    sample = _Sample.from_rows(events, ids, np.flatnonzero(is_informative), scaler, id_count)
    context.progress(_TASK_NAME, 0, 3)

    # Each column of `coefficients` is one output: the weights of feature values, followed by those of the covariates.
    coefficients = np.zeros((id_count + sample.covariates.shape[1], len(Output)))
    if not is_informative.all():
        population = _Sample.from_rows(events, ids, np.arange(len(events)), scaler, id_count)
        coefficients[:, Output.PROPENSITY_LOGIT] = _fit_propensity(population)
    threshold_coefficients = _fit_thresholds(sample)
    bid_residuals = np.zeros(len(sample.ids))
    if threshold_coefficients is not None and sample.outcomes.is_exact.sum() >= _MIN_EXACT_PRICES_FOR_BID_TERM:
        bid_residuals = compute_bid_residuals(sample.requests, sample.compute_output(threshold_coefficients))
    context.progress(_TASK_NAME, 1, 3)

    coefficients[:, : Output.NO_BID_LOGIT + 1], bid_coefficient, noise = _fit_prices(
        sample, bid_residuals, context.encoder
    )
    has_thresholds = threshold_coefficients is not None
    coefficients[:, Output.LOG_THRESHOLD] = (
        threshold_coefficients if has_thresholds else coefficients[:, Output.LOCATION]
    )
    context.progress(_TASK_NAME, 3, 3)

    mean_propensity = 0.5 if is_informative.all() else float(is_informative.mean())
    logit_margin = float(np.hypot(_MISSPECIFICATION_MARGIN, _SAMPLING_MARGIN_FACTOR / np.sqrt(len(sample.ids))))
    typical_scale = float(np.exp(np.median(sample.compute_output(coefficients[:, Output.LOG_SCALE]))))
    selection_shift = _SELECTION_DEVIATIONS * abs(bid_coefficient) * float(bid_residuals.std())
    model = PriceModel(
        scaler=scaler,
        coefficients=coefficients[id_count:].tolist(),
        bid_coefficient=bid_coefficient,
        noise=noise,
        mean_propensity=mean_propensity,
        supported_ranges=_find_supported_ranges(sample, coefficients, mean_propensity),
        logit_margin=logit_margin,
        no_bid_logit_margin=float(np.hypot(logit_margin, 1.7 * selection_shift / typical_scale)),
        second_bid_ratios=sample.outcomes.compute_second_bid_ratios(_SECOND_BID_RATIO_COUNT),
        has_hidden_prices=bool((outcomes.low != outcomes.high).any()),
    )
    weights = {"feature_weights": coefficients[:id_count].astype(np.float32), **model.to_weights()}
    return FitResult(
        weights, {"informative_share": float(is_informative.mean()), "exact_share": float(outcomes.is_exact.mean())}
    )


def load(spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> PredictFunction:
    """Return a function that sums the terms of each event's features, shape (event_count, output_count)."""
    # NumPy gathers rows of 32 bytes faster than rows of other sizes.
    feature_weights = np.pad(weights["feature_weights"], ((0, 0), (0, 8 - len(Output))))

    def predict(inputs: PredictorInputs) -> Array:
        outputs = np.zeros((len(inputs.ids), feature_weights.shape[1]), np.float32)
        for feature_ids in inputs.ids.T:
            outputs += feature_weights.take(feature_ids, axis=0, mode="clip")
        return outputs[:, : len(Output)]

    return predict


def _fit_scaler(requests: Requests) -> CovariateScaler:
    log_pctr = None if requests.pctr is None else to_log_pctr(requests.pctr)
    floors = requests.floor[requests.floor > 0]
    return CovariateScaler(
        mean_log_pctr=None if log_pctr is None else float(log_pctr.mean()),
        log_pctr_deviation=1 if log_pctr is None else max(float(log_pctr.std()), 1e-3),
        mean_log_floor=float(to_log_cpm(floors).mean()) if len(floors) else 0,
    )


def _get_covariate_deviations(intercept: float, pctr: float, hinge: float, floor: float) -> Floats:
    return np.array([intercept, pctr, *[hinge] * len(PCTR_KNOTS), floor, floor])


def _fit_propensity(population: _Sample) -> Floats:
    labels = find_informative_events(population.outcomes)
    intercept = float(logit((labels.sum() + 0.5) / (len(labels) + 1)))
    term = population.create_term(np.arange(len(labels)), intercept, 0.5, _get_covariate_deviations(10, 10, 3, 3))
    return fit_linear_terms([term], create_logistic_loss(labels), max_iterations=40)[0]


def _fit_thresholds(sample: _Sample) -> Floats | None:
    """Regress the logarithm of the logged bid, or else of the logged floor. Return None without either."""
    bids = sample.requests.bid
    has_bids = bids is not None and np.count_nonzero(bids > 0) >= MIN_INFORMATIVE_EVENTS
    thresholds = bids if bids is not None and has_bids else sample.requests.floor
    rows = np.flatnonzero(thresholds > 0)
    if len(rows) < MIN_INFORMATIVE_EVENTS:
        return None
    targets = to_log_cpm(thresholds[rows])
    deviations = _get_covariate_deviations(10, 2, 1, floor=1 if has_bids else 1e-6)
    term = sample.create_term(rows, float(targets.mean()), 0.1, deviations)
    return fit_linear_terms([term], create_gaussian_loss(targets, deviation=0.4), max_iterations=40)[0]


def _fit_prices(
    sample: _Sample, bid_residuals: Floats, encoder: FeatureEncoder
) -> tuple[Floats, float, NoiseDistribution]:
    """Return the coefficients of location, log scale and no-bid logit, the bid's coefficient, and the noise."""
    intervals = LogPriceIntervals.from_outcomes(sample.outcomes)
    observed_prices = _get_observed_prices(sample.outcomes)
    observed_prices = observed_prices[np.isfinite(observed_prices)]
    intercepts = (float(np.median(observed_prices)) if len(observed_prices) else 0.0, np.log(0.6), -3.0)
    weight_deviations = (0.2, 0.08, 0.4)
    covariate_deviations = (
        _get_covariate_deviations(3, 1, 0.05, 0.5),
        _get_covariate_deviations(0.7, 0.05, 0.01, 0.05),
        _get_covariate_deviations(2, 0.5, 0.05, 0.3),
    )
    priors = list(zip(intercepts, weight_deviations, covariate_deviations, strict=True))

    id_count, feature_count = encoder.id_count, sample.ids.shape[1]
    folds = np.arange(len(sample.ids)) % _FOLD_COUNT
    mean_weights = np.zeros((len(priors), id_count))
    out_of_fold_terms = np.zeros((len(priors), *sample.ids.shape))
    for fold in range(_FOLD_COUNT if feature_count else 0):
        rows, held_out_rows = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        terms = _set_curvatures([sample.create_term(rows, *prior) for prior in priors])
        terms.append(create_noise_term(len(rows), is_flexible=False))
        loss = create_censored_loss(select_rows(intervals, rows))
        weights = np.array([values[:id_count] for values in fit_linear_terms(terms, loss, max_iterations=30)[:-1]])
        mean_weights += weights / _FOLD_COUNT
        out_of_fold_terms[:, held_out_rows] = weights[:, sample.ids[held_out_rows]]

    # The second stage fits the features' factors, the covariates' coefficients and the bid coefficient.
    terms = []
    for output, (intercept, _, deviations) in enumerate(priors):
        design = np.column_stack(
            [out_of_fold_terms[output], sample.covariates, bid_residuals * (output == Output.LOCATION)]
        )
        means = np.concatenate([np.full(feature_count, 0.8), [intercept], np.zeros(len(deviations))])
        terms.append(LinearTerm(design, means, np.concatenate([np.full(feature_count, 0.5), deviations, [0.3]])))
    terms = [*_set_curvatures(terms), create_noise_term(len(sample.ids), is_flexible=True)]
    *stacked, noise_parameters = fit_linear_terms(terms, create_censored_loss(intervals), max_iterations=50)

    coefficients = np.zeros((id_count + sample.covariates.shape[1], len(priors)))
    for output, values in enumerate(stacked):
        for feature, factor in zip(encoder.features, values[:feature_count], strict=True):
            id_range = encoder.get_id_range(feature)
            coefficients[id_range, output] = mean_weights[output, id_range] * factor
        coefficients[id_count:, output] = values[feature_count:-1]
    return coefficients, float(stacked[Output.LOCATION][-1]), to_noise_distribution(noise_parameters)


def _set_curvatures(terms: list[LinearTerm]) -> list[LinearTerm]:
    return [replace(term, curvature=curvature) for term, curvature in zip(terms, _CURVATURES, strict=True)]


def _get_observed_prices(outcomes: Outcomes) -> Floats:
    """Return the log price at which each event was observed: its exact price or a finite bound. -inf is no bid."""
    prices = np.where(outcomes.high < UNBOUNDED, outcomes.high, outcomes.low)
    return np.where(prices > 0, to_log_cpm(prices), -np.inf)


def _find_supported_ranges(sample: _Sample, coefficients: Floats, mean_propensity: float) -> list[tuple[float, float]]:
    offsets = _get_observed_prices(sample.outcomes) - sample.compute_output(coefficients[:, Output.LOG_THRESHOLD])
    # An observed absence of bids supports every price down to 0, which a large negative offset represents.
    offsets = np.maximum(offsets, -100)
    strata = assign_strata(sample.compute_output(coefficients[:, Output.PROPENSITY_LOGIT]), mean_propensity)
    ranges = [_EMPTY_RANGE]
    for stratum in range(1, STRATUM_COUNT):
        values = np.sort(offsets[strata == stratum])
        trimmed_count = max(_MIN_POINTS_BEYOND_SUPPORT, round(_MIN_SHARE_BEYOND_SUPPORT * len(values)))
        has_range = len(values) > 2 * trimmed_count
        ranges.append((float(values[trimmed_count]), float(values[-1 - trimmed_count])) if has_range else _EMPTY_RANGE)
    return ranges
