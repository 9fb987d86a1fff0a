"""Lower-upper bound estimation (LUBE): simulated annealing on the coverage-width criterion.

Annealing cannot optimize a million weights. The network is therefore first trained on the mean price by gradient
descent, and only its output layer is annealed. Keras is imported inside functions, because annealing does not use it.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from bidreplay.engine.core.arrays import Array, subsample_evenly
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.base import FitResult, ForwardPass, Weights
from bidreplay.models.dataset import TrainingContext
from bidreplay.models.evaluation import build_coverage_report, score_floors
from bidreplay.models.features.encoder import FeatureEncoder

_PENALTY_EXPONENT = 50.0
"""Eta in the paper."""
_MAX_ANNEALING_EVENTS = 20_000
_STEP_COUNT = 6000
_STEPS_PER_CANDIDATE = 200
_INITIAL_TEMPERATURE = 3e-3
_FINAL_TEMPERATURE = 1e-5
_MOVE_PROBABILITY = 0.2
"""The probability that a step changes a given coefficient."""
_COEFFICIENT_STEP_SIZE = 0.01
"""Divided by the standard deviation of the coefficient's activation, which is clamped to `_MIN_ACTIVATION_STD`."""
_MIN_ACTIVATION_STD = 0.05
_CONSTANT_ACTIVATION_STD = 1e-3
"""The coefficient of an activation that varies no more than this is never changed."""
_BIAS_STEP_SIZE = 0.005


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Train the network on the mean price, and replace its output layer with the best annealed one."""
    from bidreplay.models.networks.architectures import Network, apply_paper_hidden_layers, build_paper_network
    from bidreplay.models.networks.losses import compute_squared_error
    from bidreplay.models.networks.trainer import Trainer, get_paper_config

    risk = spec.settings["risk"]
    price_scale = context.price_scale
    training, validation = context.scaled_price_data
    network = build_paper_network(context.encoder, [1.0], context.create_rng())
    config = get_paper_config(max_epochs_without_improvement=2)
    Trainer(spec.key, network, compute_squared_error, training, config, context).minimize_loss(validation)
    weights = network.weights

    # Anneal on validation events, because coverage on the hidden layers' own training events would not generalize.
    indices = subsample_evenly(np.arange(len(validation.ids)), _MAX_ANNEALING_EVENTS)
    prices = validation.targets[indices, 0]
    hidden_layers = Network(weights, partial(apply_paper_hidden_layers, context.encoder))
    activations = hidden_layers.predict(validation.ids[indices])
    # With a last activation of 1, the last coefficient is the bias.
    activations = np.pad(activations, ((0, 0), (0, 1)), constant_values=1).astype(np.float64)

    # Start from the mean price, with the bias lowered until the coverage just reaches its target.
    initial = np.append(weights["output.kernel"], weights["output.bias"]).astype(np.float64)
    margins = np.log(np.expm1(np.clip(prices, 1e-6, 50))) - activations @ initial
    initial[-1] += np.quantile(margins, risk, method="lower") - 1e-6
    candidates = _anneal_coefficients(initial, activations, prices, risk, np.random.default_rng(context.seed))
    best = max(candidates, key=lambda candidate: score_floors(_compute_floors(activations, candidate), prices, risk))

    weights["output.kernel"] = best[:-1, None].astype(np.float32)
    weights["output.bias"] = best[-1:].astype(np.float32)
    weights["scale"] = np.array(price_scale)
    floors = _compute_floors(activations, best)
    return FitResult(weights, build_coverage_report(floors * price_scale, prices * price_scale))


def load(spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> ForwardPass:
    """Predict the floor as a CPM, shape (event_count,)."""
    from bidreplay.models.networks.folding import fold_floor_network

    return fold_floor_network(encoder, weights)


def compute_criterion(floors: Array, prices: Array, risk: float) -> float:
    """Return the mean width from each floor to the highest price, penalized only if coverage is below `1 - risk`."""
    shortfall = 1 - risk - float(np.mean(floors <= prices))
    mean_width = float(np.maximum(prices.max() - floors, 0).mean())
    penalty = math.exp(_PENALTY_EXPONENT * shortfall) if shortfall > 0 else 0
    return mean_width * (1 + penalty)


def _compute_floors(activations: Array, coefficients: Array) -> Array:
    return np.asarray(np.logaddexp(0, activations @ coefficients))


def _anneal_coefficients(
    coefficients: Array, activations: Array, prices: Array, risk: float, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield the output layer's coefficients every `_STEPS_PER_CANDIDATE` steps."""
    means = activations.mean(axis=0)
    stds = activations.std(axis=0)
    step_sizes = _COEFFICIENT_STEP_SIZE / np.maximum(stds, _MIN_ACTIVATION_STD)
    step_sizes[stds <= _CONSTANT_ACTIVATION_STD] = 0
    cost = compute_criterion(_compute_floors(activations, coefficients), prices, risk)
    for step, temperature in enumerate(np.geomspace(_INITIAL_TEMPERATURE, _FINAL_TEMPERATURE, _STEP_COUNT + 1)):
        if step % _STEPS_PER_CANDIDATE == 0:
            yield coefficients
        move = step_sizes * rng.standard_normal(len(coefficients))
        move *= rng.random(len(coefficients)) < _MOVE_PROBABILITY
        # The bias cancels the move's effect on the mean output, so that a move does not lose coverage immediately.
        move[-1] = _BIAS_STEP_SIZE * rng.standard_normal() - means @ move
        proposal = coefficients + move
        proposal_cost = compute_criterion(_compute_floors(activations, proposal), prices, risk)
        max_cost_increase = -temperature * math.log1p(-rng.random())  # The Metropolis acceptance rule.
        if proposal_cost - cost < max_cost_increase:
            coefficients = proposal
            cost = proposal_cost
