"""The click model: DeepFM with Platt scaling, trained on the events that showed an ad."""

import numpy as np
from keras import ops
from scipy.optimize import brentq, minimize
from scipy.special import expit, logit

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.base import FitReport, FitResult, ForwardPass, Tensor, Weights, predict_eagerly
from bidreplay.models.dataset import LabeledData, TrainingContext
from bidreplay.models.evaluation import compute_auc, compute_log_losses
from bidreplay.models.features.encoder import FeatureEncoder
from bidreplay.models.networks.architectures import build_deepfm
from bidreplay.models.networks.folding import fold_deepfm
from bidreplay.models.networks.optimizer import AdamConfig
from bidreplay.models.networks.trainer import Trainer, TrainerConfig
from bidreplay.models.regression import (
    create_feature_term,
    create_logistic_loss,
    encode_with_intercept,
    fit_linear_terms,
)

_MIN_RELIABLE_CLICKS = 200
"""With fewer clicks, the report includes a warning."""
_MIN_CLICKS_FOR_EARLY_STOPPING = 50
"""Fewer validation clicks cannot show when the network starts to overfit, so only its linear term is fitted."""
_WEIGHT_DEVIATION = 0.2
_CONFIG = TrainerConfig(
    AdamConfig(learning_rate=3e-3, batch_size=1024, half_rate_count=300),
    max_epochs=30,
    max_epochs_without_improvement=2,
    max_epoch_events=65_536,
)
_SLOPE_PRIOR_WEIGHT = 2
_SLOPE_BOUNDS = (0, 3)
_INTERCEPT_BOUNDS = (-30, 30)


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Fit the network's linear term, train all of it from there, and then calibrate its logits."""
    training, validation = context.click_data
    click_count = int(training.targets.sum() + validation.targets.sum())
    click_rate = (click_count + 0.5) / (len(training.ids) + len(validation.ids) + 1)

    network = build_deepfm(context.encoder, float(logit(click_rate)), context.create_rng())
    linear_weights = _fit_linear_weights(training, context.encoder.id_count, click_rate)
    network.weights["linear.embeddings"] = linear_weights[:-1, None].astype(np.float32)
    network.weights["output.bias"] = linear_weights[-1:].astype(np.float32)
    if validation.targets.sum() >= _MIN_CLICKS_FOR_EARLY_STOPPING:
        trainer = Trainer("the click model", network, _compute_loss, training, _CONFIG, context)
        trainer.minimize_loss(LabeledData(validation.ids, validation.targets[:, None]))

    # Bids are proportional to pCTR, so it must be calibrated. The slope is fitted on the validation split, which the
    # network cannot have overfitted. The intercept is fitted on both splits, so that it uses every click.
    compute_logits = fold_deepfm(context.encoder, network.weights)
    validation_logits = predict_eagerly(compute_logits, validation.ids).astype(np.float64)
    slope = _fit_slope(validation_logits - validation_logits.mean(), validation.targets, click_rate)
    scaled_logits = slope * np.append(predict_eagerly(compute_logits, training.ids), validation_logits)
    intercept = brentq(lambda shift: expit(scaled_logits + shift).mean() - click_rate, -100, 100)

    report = _build_report(slope * validation_logits + intercept, validation.targets)
    report["clicks"] = click_count
    if click_count < _MIN_RELIABLE_CLICKS:
        report["warning"] = f"{click_count} clicks are too few to learn from; pCTR is close to the mean click rate"
    return FitResult(network.weights | {"calibration": np.array([slope, intercept])}, report)


def load(spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> ForwardPass:
    """Predict the calibrated pCTR, shape (event_count,)."""
    compute_logits = fold_deepfm(encoder, weights)
    slope, intercept = weights["calibration"].tolist()
    return ForwardPass(lambda ids: ops.sigmoid(slope * compute_logits(ids) + intercept))


def _fit_linear_weights(training: LabeledData, id_count: int, click_rate: float) -> Array:
    """Return the weights of a Bayesian logistic regression, followed by its intercept."""
    design = encode_with_intercept(training.ids, id_count)
    term = create_feature_term(design, _WEIGHT_DEVIATION, float(logit(click_rate)), intercept_deviation=3)
    return fit_linear_terms([term], create_logistic_loss(training.targets), max_iterations=30)[0]


def _compute_loss(clicks: Tensor, logits: Tensor) -> Tensor:
    return ops.mean(ops.softplus(logits) - clicks * logits)


def _fit_slope(logits: Array, clicks: Array, click_rate: float) -> float:
    """Fit the slope of Platt scaling, with a prior at 1 because the validation split may have few clicks."""

    def compute_objective(parameters: Array) -> float:
        slope, intercept = parameters
        mean_loss = float(compute_log_losses(slope * logits + intercept, clicks).mean())
        return len(clicks) * mean_loss + _SLOPE_PRIOR_WEIGHT * float(slope - 1) ** 2

    result = minimize(compute_objective, [1.0, float(logit(click_rate))], bounds=[_SLOPE_BOUNDS, _INTERCEPT_BOUNDS])
    return float(result.x[0])


def _build_report(logits: Array, clicks: Array) -> FitReport:
    click_count = np.count_nonzero(clicks)
    return {
        "auc": compute_auc(logits, clicks),
        "log_loss": float(compute_log_losses(logits, clicks).mean()),
        "calibration": float(expit(logits).sum() / click_count) if click_count else None,
    }
