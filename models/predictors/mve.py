"""Mean-variance estimation (MVE): a Gaussian price distribution, fitted by maximum likelihood."""

import numpy as np
from keras import ops

from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.base import FitResult, ForwardPass, Tensor, Weights
from bidreplay.models.dataset import TrainingContext
from bidreplay.models.features.encoder import FeatureEncoder
from bidreplay.models.networks.architectures import build_paper_network, invert_softplus
from bidreplay.models.networks.folding import fold_paper_network
from bidreplay.models.networks.trainer import Trainer, get_paper_config

_MIN_STD = 0.01
"""In units of the mean price. At a point mass of prices, the likelihood would drive the standard deviation to 0."""


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Train one network, with outputs for the mean and the standard deviation, on the exact prices."""
    training, validation = context.scaled_price_data
    network = build_paper_network(
        context.encoder, [1.0, invert_softplus(float(training.targets.std()))], context.create_rng()
    )
    config = get_paper_config(max_epochs_without_improvement=3)
    log_loss = Trainer(spec.key, network, _compute_loss, training, config, context).minimize_loss(validation)
    return FitResult(network.weights | {"scale": np.array(context.price_scale)}, {"log_loss": log_loss})


def load(spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> ForwardPass:
    """Predict the mean and standard deviation of the price as CPMs, shape (event_count, 2)."""
    network = fold_paper_network(encoder, weights)
    price_scale = float(weights["scale"])
    return ForwardPass(lambda ids: ops.stack(_compute_mean_and_std(network(ids)), axis=1) * price_scale)


def _compute_mean_and_std(outputs: Tensor) -> list[Tensor]:
    return [outputs[:, 0], ops.softplus(outputs[:, 1]) + _MIN_STD]


def _compute_loss(prices: Tensor, outputs: Tensor) -> Tensor:
    """Return the mean Gaussian negative log-likelihood, without its constant term."""
    mean, std = _compute_mean_and_std(outputs)
    return ops.mean(ops.log(std) + ops.square((prices[:, 0] - mean) / std) / 2)
