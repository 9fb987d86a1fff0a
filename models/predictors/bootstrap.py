"""A Gaussian price distribution from a bootstrap ensemble for the mean, and one more network for the noise variance."""

import numpy as np
from keras import ops

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.base import FitResult, ForwardPass, Tensor, Weights
from bidreplay.models.dataset import LabeledData, TrainingContext
from bidreplay.models.features.encoder import FeatureEncoder
from bidreplay.models.networks.architectures import build_paper_network, invert_softplus
from bidreplay.models.networks.folding import fold_paper_network
from bidreplay.models.networks.losses import compute_squared_error, compute_variance_loss
from bidreplay.models.networks.trainer import Trainer, get_paper_config

_NOISE_PREFIX = "noise/"
_CONFIG = get_paper_config(max_epochs_without_improvement=2)


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Train each member on a resample of the exact prices, and then the noise network on the ensemble's residuals."""
    training, validation = context.scaled_price_data
    event_count = len(training.ids)
    rng = context.create_rng()
    weights: dict[str, Array] = {}
    training_means = []
    validation_means = []
    out_of_bag_masks = []
    for member in range(spec.settings["networks"]):
        indices = rng.integers(event_count, size=event_count)
        resample = LabeledData(training.ids[indices], training.targets[indices])
        network = build_paper_network(context.encoder, [1.0], rng)
        trainer = Trainer(f"bootstrap network {member + 1}", network, compute_squared_error, resample, _CONFIG, context)
        trainer.minimize_loss(validation)
        weights |= _add_prefix(network.weights, f"{member}/")
        training_means.append(network.predict(training.ids))
        validation_means.append(network.predict(validation.ids))
        out_of_bag_masks.append(np.bincount(indices, minlength=event_count)[:, None] == 0)

    # A member's error on its own training events understates the noise, so average the out-of-bag members only.
    # An event that is in every resample falls back to all members.
    is_averaged = np.array(out_of_bag_masks) | ~np.any(out_of_bag_masks, axis=0)
    training_noise = _compute_noise_targets(training, training_means, is_averaged)
    validation_noise = _compute_noise_targets(validation, validation_means)
    noise_network = build_paper_network(context.encoder, [invert_softplus(float(training_noise.targets.mean()))], rng)
    trainer = Trainer("the bootstrap's noise", noise_network, compute_variance_loss, training_noise, _CONFIG, context)
    trainer.minimize_loss(validation_noise)
    weights |= _add_prefix(noise_network.weights, _NOISE_PREFIX)
    return FitResult(weights | {"scale": np.array(context.price_scale)})


def load(spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> ForwardPass:
    """Predict the mean and standard deviation of the price as CPMs, shape (event_count, 2)."""
    price_scale = float(weights["scale"])
    member_count = spec.settings["networks"]
    noise_network = fold_paper_network(encoder, _select_prefix(weights, _NOISE_PREFIX))
    members = [fold_paper_network(encoder, _select_prefix(weights, f"{member}/")) for member in range(member_count)]

    def forward(ids: Tensor) -> Tensor:
        means = ops.concatenate([network(ids) for network in members], axis=1)
        model_variance = ops.var(means, axis=1) * member_count / (member_count - 1)
        variance = model_variance + ops.softplus(noise_network(ids)[:, 0])
        return ops.stack([ops.mean(means, axis=1), ops.sqrt(variance)], axis=1) * price_scale

    return ForwardPass(forward)


def _compute_noise_targets(
    price_data: LabeledData, member_means: list[Array], is_averaged: Array | None = None
) -> LabeledData:
    """Label each event with the part of its squared error that the variance among members does not explain."""
    squared_errors = (price_data.targets - np.average(member_means, axis=0, weights=is_averaged)) ** 2
    model_variance = np.var(member_means, axis=0, ddof=1)
    return LabeledData(price_data.ids, np.maximum(squared_errors - model_variance, 0))


def _add_prefix(weights: Weights, prefix: str) -> dict[str, Array]:
    return {prefix + name: array for name, array in weights.items()}


def _select_prefix(weights: Weights, prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in weights.items() if name.startswith(prefix)}
