"""A discrete-time survival model of the price: for each event, the probability that the price reaches each cell.

It is trained on interval-censored prices, so sold, unsold and lost auctions all contribute. A log without features
gets one marginal curve instead of a network. Keras is imported inside functions, so that such a curve is served
without it.
"""

import numpy as np
from scipy.special import expit

from bidreplay.engine.core.arrays import Array, subsample_evenly
from bidreplay.engine.errors import InputError
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.engine.policy.tuning_data import ValidationPredictions
from bidreplay.models.backends import get_backend
from bidreplay.models.base import CurveNetwork, FitResult, MarginalCurve, Tensor, Weights
from bidreplay.models.dataset import MIN_TRAINING_PRICES, LabeledData, TrainingContext
from bidreplay.models.features.encoder import FeatureEncoder
from bidreplay.models.predictors.price_cells import build_price_cells, estimate_marginal_logits, label_cell_intervals

_SMALL_LOG_EVENTS = 50_000
_RECENT_EVENT_WEIGHT = 3
_FINAL_EPOCH_COUNT = 3
_MAX_VALIDATION_CURVES = 20_000
"""Limits both the validation events for early stopping and the curves that the model directory stores."""


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Train the network. The `axis` of its validation predictions stacks the two arrays of `build_price_cells`."""
    from bidreplay.models.networks.architectures import build_hazard_network
    from bidreplay.models.networks.optimizer import AdamConfig
    from bidreplay.models.networks.trainer import Trainer, TrainerConfig

    cell_starts, cell_max_prices = build_price_cells(context.training.outcomes)
    axis = np.stack([cell_starts, cell_max_prices])
    training = label_cell_intervals(context.training, cell_starts)
    validation = label_cell_intervals(context.validation, cell_starts)
    if len(training.ids) < MIN_TRAINING_PRICES or not len(validation.ids):
        raise InputError(
            f"the log has too few events with a price or a bound on it: {len(training.ids)} for training "
            f"(minimum {MIN_TRAINING_PRICES}) and {len(validation.ids)} for validation (minimum 1). Use a longer log."
        )
    marginal_logits = estimate_marginal_logits(training.targets, len(cell_starts))
    stored_indices = subsample_evenly(np.arange(len(context.validation.inputs.ids)), _MAX_VALIDATION_CURVES)
    if not context.encoder.features:
        curve = _compute_survival_curves(marginal_logits[None].astype(np.float32))
        curves = curve.repeat(len(stored_indices), axis=0)
        return FitResult({"curve": curve}, {}, ValidationPredictions(stored_indices, curves, axis))

    network = build_hazard_network(context.encoder, marginal_logits.tolist(), context.create_rng())
    adam = AdamConfig(
        learning_rate=1e-2,
        batch_size=256 if len(training.ids) < _SMALL_LOG_EVENTS else 1024,
        kernel_decay=0.15,
        embedding_decay=0.5,
        half_rate_count=30,
        ema_momentum=0.99,
    )
    config = TrainerConfig(
        adam, max_epochs=40, max_epochs_without_improvement=1, min_improvement=0.003, max_epoch_events=65_536
    )
    trainer = Trainer("the hazard network", network, compute_loss, training, config, context)
    validation_sample = LabeledData(*(subsample_evenly(array, _MAX_VALIDATION_CURVES) for array in validation))
    log_loss = trainer.minimize_loss(validation_sample)
    curves = _compute_survival_curves(network.predict(context.validation.inputs.ids[stored_indices]))

    # The latest events predict future prices best, so train on them too, now that their curves have been computed.
    splits = [training, *[validation] * _RECENT_EVENT_WEIGHT]
    all_data = LabeledData(np.vstack([split.ids for split in splits]), np.vstack([split.targets for split in splits]))
    trainer.continue_training(all_data, _FINAL_EPOCH_COUNT)
    return FitResult(network.weights, {"log_loss": log_loss}, ValidationPredictions(stored_indices, curves, axis))


def load(spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> CurveNetwork | MarginalCurve:
    """Predict the probability that the price is at least the start of each cell."""
    if "curve" in weights:
        return MarginalCurve(weights["curve"])

    from keras import ops

    from bidreplay.models.networks.folding import fold_dense_layer, load_transposed_layer

    # A model in format 1 may be an ensemble.
    members = range(sum(name.startswith("embedding") for name in weights))
    hidden_layers = [
        fold_dense_layer(encoder, encoder.features, weights, f"embedding{member}", f"hidden{member}")
        for member in members
    ]
    output_layers = [load_transposed_layer(weights, f"output{member}") for member in members]

    # On a GPU, launching a step takes longer than computing it.
    cells_per_step = 16 if get_backend().initialize_backend() == "GPU" else 1

    def multiply_cell(survival: Tensor, conditional_survival: Tensor) -> tuple[Tensor, Tensor]:
        survival = survival * conditional_survival
        return survival, survival

    def compute_curves(ids: Tensor) -> Tensor:
        logits = [output_layers[member](ops.relu(hidden_layers[member](ids))) for member in members]
        # The probability of reaching each cell from the previous one. The members are side by side.
        conditional_survival = 1 / (1 + ops.exp(ops.concatenate(logits, axis=1)))
        initial_survival = ops.ones_like(conditional_survival[0])
        _, survival = ops.scan(multiply_cell, initial_survival, conditional_survival, unroll=cells_per_step)
        member_curves = ops.split(survival, len(members), axis=1)
        mean_survival = sum(member_curves) / len(members)
        return ops.pad(mean_survival, ((1, 0), (0, 0)), constant_values=1)

    return CurveNetwork(compute_curves)


def compute_loss(cell_intervals: Tensor, logits: Tensor) -> Tensor:
    """Return the mean negative log-probability that each price is within its interval of cells.

    Args:
        cell_intervals: The first and last cell of each event, inclusive, shape (event_count, 2).
        logits: Hazard logits, shape (event_count, cell_count - 1).
    """
    from keras import ops

    first_cells = cell_intervals[:, :1]
    last_cells = cell_intervals[:, 1:]
    top_cell = logits.shape[1]
    cells = ops.arange(top_cell, dtype="float32")
    hazard_increments = ops.softplus(logits)  # -log(1 - hazard)
    hazard_before = ops.sum(ops.where(cells < first_cells, hazard_increments, 0), axis=1)
    hazard_within = ops.sum(ops.where((cells >= first_cells) & (cells <= last_cells), hazard_increments, 0), axis=1)
    # The top cell has no logit, because a price that reaches it is in it with probability 1.
    log_probability_within = ops.where(last_cells[:, 0] < top_cell, ops.log(1e-12 - ops.expm1(-hazard_within)), 0)
    return ops.mean(hazard_before - log_probability_within)


def _compute_survival_curves(logits: Array) -> Array:
    return np.pad(expit(-logits).cumprod(axis=1), ((0, 0), (1, 0)), constant_values=1)
