"""The model of Kalra et al.: a quality-driven (QD) lower bound on the price, with a Cox loss on unsold events."""

from functools import partial

import numpy as np
from keras import ops

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.base import FitResult, ForwardPass, Tensor, Weights
from bidreplay.models.dataset import LabeledData, TrainingContext
from bidreplay.models.evaluation import build_coverage_report, score_floors
from bidreplay.models.features.encoder import FeatureEncoder
from bidreplay.models.networks.architectures import build_paper_network, invert_softplus
from bidreplay.models.networks.folding import fold_floor_network
from bidreplay.models.networks.trainer import Trainer, get_paper_config

_SIGMOID_SLOPE = 50.0
"""The steepness of the sigmoid that replaces the indicator `floor <= price`, which has no gradient."""


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Train the network on `compute_loss`, and keep the epoch whose validation floors score best."""
    risk = spec.settings["risk"]
    price_scale = context.price_scale
    exact_training, validation = context.scaled_price_data

    outcomes = context.training.outcomes
    is_censored = outcomes.unsold & outcomes.is_untreated
    is_used = outcomes.is_exact_sale | (is_censored & (spec.settings["cox_weight"] > 0))
    prices = np.where(is_censored, outcomes.floor, outcomes.high) / MICROS_PER_CPM / price_scale
    targets = np.stack([prices, outcomes.is_exact_sale, is_censored], axis=1)
    training = LabeledData(context.training.inputs.ids[is_used], targets[is_used])

    initial_floor = float(np.quantile(exact_training.targets, risk))
    network = build_paper_network(context.encoder, [invert_softplus(initial_floor), 0.0], context.create_rng())

    def predict_floors() -> Array:
        return np.asarray(np.logaddexp(0, network.predict(validation.ids)[:, :1]))

    config = get_paper_config(max_epochs_without_improvement=4)
    trainer = Trainer(spec.key, network, partial(compute_loss, **spec.settings), training, config, context)
    trainer.maximize_score(lambda: score_floors(predict_floors(), validation.targets, risk))
    report = build_coverage_report(predict_floors() * price_scale, validation.targets * price_scale)
    return FitResult(network.weights | {"scale": np.array(price_scale)}, report)


def load(spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> ForwardPass:
    """Predict the floor as a CPM, shape (event_count,)."""
    return fold_floor_network(encoder, weights)


def compute_loss(targets: Tensor, outputs: Tensor, risk: float, coverage_weight: float, cox_weight: float) -> Tensor:
    """Return the loss of a batch, by equation 9 of Kalra et al.

    Args:
        targets: The price (or an unsold event's floor), a sold flag and an unsold flag, shape (event_count, 3).
        outputs: The floor before its softplus, and the log hazard, shape (event_count, 2).
        risk: The target share of sold events whose price is below the floor.
        coverage_weight: Lambda, the weight of the penalty for coverage below `1 - risk`.
        cox_weight: Mu, the weight of the Cox partial likelihood.
    """
    prices, is_sold, is_unsold = ops.unstack(targets, axis=1)
    floors = ops.softplus(outputs[:, 0])
    log_hazards = outputs[:, 1]
    soft_coverage = is_sold * ops.sigmoid(_SIGMOID_SLOPE * (prices - floors))
    width_loss = -ops.sum(floors * soft_coverage) / (ops.sum(soft_coverage) + 1e-3)
    sold_count = ops.sum(is_sold)
    shortfall = ops.relu(1 - risk - ops.sum(soft_coverage) / ops.maximum(sold_count, 1))
    qd_loss = width_loss + coverage_weight * sold_count / (risk * (1 - risk)) * ops.square(shortfall)
    if not cox_weight:
        return qd_loss
    # Each event is added to its own risk set. The paper omits it, which makes the loss unbounded below.
    is_sold_at_or_above = ops.cast(prices[None, :] >= prices[:, None], "float32") * is_sold[None, :]
    risk_sets = is_sold_at_or_above + ops.eye(ops.shape(prices)[0])
    log_total_hazards = ops.logsumexp(ops.where(risk_sets > 0, log_hazards[None, :], -1e9), axis=1)
    return qd_loss + cox_weight * ops.sum(is_unsold * (log_total_hazards - log_hazards))
