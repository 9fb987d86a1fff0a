"""Maximum a posteriori fits of linear models with Gaussian priors, including a regression on censored log prices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, softmax

from bidreplay.engine.auction.price_distribution import MIN_LIKELIHOOD, LogPriceIntervals, NoiseDistribution
from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.policy.price_model import LOG_SCALE_RANGE
from bidreplay.models.features.encoder import FeatureIds

Loss = Callable[[Sequence[Floats]], tuple[float, Sequence[Floats]]]
"""Maps the output of each linear term to the negative log likelihood and its gradient with respect to each output."""

_NORMAL_LOCATIONS = np.array([-1.05, -0.33, 0.33, 1.05])
"""The locations of an equal mixture of logistic distributions that is close to the standard normal."""
_NORMAL_LOG_SCALE = np.log(0.36)
"""The log scale of each distribution in `_NORMAL_LOCATIONS`."""
_UNIT_VARIANCE_LOG_SCALE = np.log(np.sqrt(3) / np.pi)


@dataclass(frozen=True)
class LinearTerm:
    """A design matrix, with independent Gaussian priors on its coefficients."""

    design: csr_array | Floats
    prior_means: Floats
    prior_deviations: Floats
    curvature: float = 1
    """The typical second derivative of the loss with respect to one output. It affects only the speed of the fit."""


def encode_one_hot(ids: FeatureIds, id_count: int) -> csr_array:
    """Return a matrix of shape (event_count, id_count) that counts each event's `ids`."""
    row_offsets = np.arange(len(ids) + 1) * ids.shape[1]
    return csr_array((np.ones(ids.size), ids.ravel(), row_offsets), shape=(len(ids), id_count))


def encode_with_intercept(ids: FeatureIds, id_count: int) -> csr_array:
    """One-hot encode `ids`, with a last column of ones for the intercept."""
    return encode_one_hot(np.pad(ids, ((0, 0), (0, 1)), constant_values=id_count), id_count + 1)


def create_feature_term(
    design: csr_array, deviation: float, intercept: float, intercept_deviation: float
) -> LinearTerm:
    """Return the term for a `design` from `encode_with_intercept`, whose feature weights have a prior at 0."""
    id_count = design.shape[1] - 1
    means = np.append(np.zeros(id_count), intercept)
    return LinearTerm(design, means, np.append(np.full(id_count, deviation), intercept_deviation))


def fit_linear_terms(
    terms: Sequence[LinearTerm], loss: Loss, max_iterations: int, initial: Sequence[Floats] | None = None
) -> list[Floats]:
    """Return the coefficients of each term that minimize `loss` plus the penalty of the priors."""
    from scipy.optimize import minimize  # The import is slow, and a replay with a trained model does not need it.

    means = np.concatenate([term.prior_means for term in terms])
    precisions = np.concatenate([term.prior_deviations for term in terms]) ** -2.0
    # L-BFGS converges in far fewer iterations on coefficients that are scaled by their approximate curvature.
    curvatures = np.concatenate([term.curvature * (term.design**2).sum(axis=0) for term in terms])
    scales = (curvatures + precisions) ** -0.5
    boundaries = np.cumsum([len(term.prior_means) for term in terms])[:-1]

    def compute_objective(scaled_offsets: Floats) -> tuple[float, Floats]:
        offsets = scaled_offsets * scales
        coefficients = np.split(means + offsets, boundaries)
        value, gradients = loss([term.design @ values for term, values in zip(terms, coefficients, strict=True)])
        gradient = np.concatenate([values @ term.design for term, values in zip(terms, gradients, strict=True)])
        return value + float(precisions @ offsets**2) / 2, (gradient + precisions * offsets) * scales

    start = np.zeros(len(means)) if initial is None else (np.concatenate(initial) - means) / scales
    options = {"maxiter": max_iterations, "ftol": 1e-7}
    result = minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=options)  # type: ignore[call-overload]
    return np.split(means + result.x * scales, boundaries)


def create_logistic_loss(labels: Array) -> Loss:
    return lambda outputs: (
        float(np.sum(np.logaddexp(0, outputs[0]) - labels * outputs[0])),
        [expit(outputs[0]) - labels],
    )


def create_gaussian_loss(targets: Floats, deviation: float) -> Loss:
    return lambda outputs: (
        float(np.sum((outputs[0] - targets) ** 2)) / 2 / deviation**2,
        [(outputs[0] - targets) / deviation**2],
    )


def create_noise_term(event_count: int, *, is_flexible: bool) -> LinearTerm:
    """Return the term whose output is the noise's parameters: a mixture near the normal, or one fixed logistic."""
    if not is_flexible:
        return LinearTerm(np.eye(3), np.array([0, 0, _UNIT_VARIANCE_LOG_SCALE]), np.full(3, 1e-4))
    component_count = len(_NORMAL_LOCATIONS)
    means = np.concatenate([np.zeros(component_count), _NORMAL_LOCATIONS, np.full(component_count, _NORMAL_LOG_SCALE)])
    return LinearTerm(np.eye(len(means)), means, np.repeat([0.7, 0.4, 0.4], component_count), 0.1 * event_count)


def to_noise_distribution(parameters: Floats) -> NoiseDistribution:
    weight_logits, locations, log_scales = parameters.reshape(3, -1)
    return NoiseDistribution(
        weights=softmax(weight_logits).tolist(), locations=locations.tolist(), scales=np.exp(log_scales).tolist()
    )


def create_censored_loss(intervals: LogPriceIntervals) -> Loss:
    """Return the loss of log price intervals. Its terms are location, log scale, no-bid logit and noise parameters."""
    ends = np.stack([intervals.low, intervals.high])
    end_signs = np.array([[-1.0], [1.0]])

    def compute_loss(outputs: Sequence[Floats]) -> tuple[float, Sequence[Floats]]:
        locations, log_scales, no_bid_logits, noise_parameters = outputs
        weight_logits, component_locations, component_log_scales = noise_parameters.reshape(3, -1)
        weights, component_scales = softmax(weight_logits), np.exp(np.clip(component_log_scales, -4, 2))
        scales = np.exp(np.clip(log_scales, *LOG_SCALE_RANGE))
        no_bid_probabilities = expit(no_bid_logits)

        # The arrays below have the axes (component, interval end, event).
        scores = (ends - locations) / scales
        component_scores = (scores - component_locations[:, None, None]) / component_scales[:, None, None]
        cdfs = expit(component_scores)
        component_masses = cdfs[:, 1] - cdfs[:, 0]
        masses = weights @ component_masses
        likelihoods = (
            (1 - no_bid_probabilities) * masses + no_bid_probabilities * intervals.allows_no_bid + MIN_LIKELIHOOD
        )

        mass_gradients = -(1 - no_bid_probabilities) / likelihoods
        component_gradients = cdfs * (1 - cdfs) * (end_signs * mass_gradients) * weights[:, None, None]
        score_gradients = np.tensordot(1 / component_scales, component_gradients, 1)
        noise_gradient = np.concatenate(
            [
                weights * ((component_masses - masses) @ mass_gradients),
                -component_gradients.sum(axis=(1, 2)) / component_scales,
                -np.einsum("ijk,ijk->i", component_gradients, component_scores),
            ]
        )
        return -float(np.log(likelihoods).sum()), [
            -score_gradients.sum(axis=0) / scales,
            -(score_gradients * scores).sum(axis=0),
            mass_gradients * no_bid_probabilities * (intervals.allows_no_bid - masses),
            noise_gradient,
        ]

    return compute_loss
