"""Bayesian logistic regression of clicks, with a diagonal Laplace approximation of the posterior."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.base import FitResult, PredictFunction, Weights
from bidreplay.models.dataset import TrainingContext
from bidreplay.models.evaluation import compute_log_losses
from bidreplay.models.features.encoder import FeatureEncoder, PredictorInputs
from bidreplay.models.regression import encode_with_intercept

_PRIOR_PRECISIONS = (300.0, 100.0, 30.0, 10.0, 3.0, 1.0)
_INTERCEPT_PRECISION = 0.01
_MAX_ITERATIONS = 100
_PROGRESS_TASK = "Training the click posterior"


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Fit the coefficients under successively weaker priors, until the validation loss stops decreasing."""
    id_count = context.encoder.id_count
    training, validation = context.click_data
    clicks = training.targets
    design = encode_with_intercept(training.ids, id_count)
    validation_design = encode_with_intercept(validation.ids, id_count)

    def compute_loss_and_gradient(coefficients: Array, precisions: Array) -> tuple[float, Array]:
        logits = design @ coefficients
        loss = compute_log_losses(logits, clicks).sum() + np.sum(precisions * coefficients**2) / 2
        return float(loss), (expit(logits) - clicks) @ design + precisions * coefficients

    click_rate = (clicks.sum() + 0.5) / (len(clicks) + 1)
    means = np.append(np.zeros(id_count), logit(click_rate))
    best_loss = np.inf
    best_weights: Weights = {}
    for index, precision in enumerate(_PRIOR_PRECISIONS):
        context.progress(_PROGRESS_TASK, index, len(_PRIOR_PRECISIONS))
        precisions = np.append(np.full(id_count, precision), _INTERCEPT_PRECISION)
        means = minimize(
            compute_loss_and_gradient, means, (precisions,), "L-BFGS-B", jac=True, options={"maxiter": _MAX_ITERATIONS}
        ).x
        validation_loss = float(compute_log_losses(validation_design @ means, validation.targets).mean())
        if validation_loss >= best_loss:
            break
        pctr = expit(design @ means)
        hessian_diagonal = precisions + (pctr * (1 - pctr)) @ design
        best_loss = validation_loss
        best_weights = {"means": means, "variances": 1 / hessian_diagonal}
    context.progress(_PROGRESS_TASK, 1, 1)
    return FitResult(best_weights, {"log_loss": best_loss})


def load(spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> PredictFunction:
    """Predict the mean and standard deviation of the click logit, shape (event_count, 2)."""

    def predict(inputs: PredictorInputs) -> Array:
        design = encode_with_intercept(inputs.ids, encoder.id_count)
        return np.column_stack([design @ weights["means"], np.sqrt(design @ weights["variances"])])

    return predict
