"""The networks, as functions of their weights in `keras.ops`, so that they run on any of its backends.

The names of the weights are stored in model directories, so they must not change.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from keras import ops

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.errors import InputError
from bidreplay.models.base import Tensor, predict_eagerly
from bidreplay.models.features.encoder import FeatureEncoder, FeatureIds

PAPER_HIDDEN_WIDTHS = (256, 128, 64)
_PAPER_EMBEDDING_WIDTH = 128
_DEEPFM_FACTOR_WIDTH = 8
_DEEPFM_FACTOR_STD = 0.01
_DEEPFM_HIDDEN_WIDTHS = (64, 32)
_HAZARD_EMBEDDING_WIDTH = 16
_HAZARD_HIDDEN_WIDTH = 64
_HAZARD_FEATURE_DROPOUT = 0.15
_HAZARD_HIDDEN_DROPOUT = 0.2
_EMBEDDING_LIMIT = 0.05
_MIN_INITIAL_SOFTPLUS = 0.01

TensorWeights = Mapping[str, Tensor]


@dataclass
class Network:
    """A function and its current weights, which training replaces."""

    weights: dict[str, Array]
    forward: Callable[..., Tensor]
    """Maps weights and feature ids to outputs. In training, a third argument has a dropout mask for each rate."""
    dropout_rates: Sequence[tuple[int, float]] = ()
    """The width and the rate of each dropout mask."""

    def predict(self, ids: FeatureIds) -> Array:
        """Return the outputs without dropout."""
        return predict_eagerly(partial(self.forward, to_tensors(self.weights)), ids)


def build_paper_network(encoder: FeatureEncoder, initial_outputs: list[float], rng: np.random.Generator) -> Network:
    """Build the network of Kalra et al. (figure 2), with one linear output for each of `initial_outputs`."""
    width = _PAPER_EMBEDDING_WIDTH
    weights = _create_embedding("embedding", encoder, width, rng)
    for group, feature_names in encoder.groups.items():
        weights |= _create_dense_layer(group, len(feature_names) * width, width, rng)
    weights |= _create_hidden_layers([len(encoder.groups) * width, *PAPER_HIDDEN_WIDTHS], rng)
    weights |= _create_output_layer("output", PAPER_HIDDEN_WIDTHS[-1], initial_outputs)
    return Network(weights, partial(apply_paper_network, encoder))


def apply_paper_network(encoder: FeatureEncoder, weights: TensorWeights, ids: Tensor) -> Tensor:
    return _apply_dense_layer(weights, "output", apply_paper_hidden_layers(encoder, weights, ids))


def apply_paper_hidden_layers(encoder: FeatureEncoder, weights: TensorWeights, ids: Tensor) -> Tensor:
    """Return the activations of the paper network's last hidden layer."""
    embeddings = _flatten(_look_up(weights, "embedding", ids))
    group_ends = np.cumsum([len(names) * _PAPER_EMBEDDING_WIDTH for names in encoder.groups.values()]).tolist()
    group_inputs = ops.split(embeddings, group_ends[:-1], axis=1) if len(group_ends) > 1 else [embeddings]
    group_outputs = [
        _apply_dense_layer(weights, group, inputs) for group, inputs in zip(encoder.groups, group_inputs, strict=True)
    ]
    return _apply_hidden_layers(weights, ops.relu(ops.concatenate(group_outputs, axis=1)), len(PAPER_HIDDEN_WIDTHS))


def build_deepfm(encoder: FeatureEncoder, initial_output: float, rng: np.random.Generator) -> Network:
    """Build DeepFM (Guo et al., 2017), whose one output sums a linear term, pairwise interactions and a small MLP."""
    _check_has_features(encoder)
    factors = rng.normal(0, _DEEPFM_FACTOR_STD, (encoder.id_count, _DEEPFM_FACTOR_WIDTH))
    weights = {
        "linear.embeddings": np.zeros((encoder.id_count, 1), np.float32),
        "factors.embeddings": factors.astype(np.float32),
        **_create_hidden_layers([len(encoder.features) * _DEEPFM_FACTOR_WIDTH, *_DEEPFM_HIDDEN_WIDTHS], rng),
        **_create_output_layer("output", _DEEPFM_HIDDEN_WIDTHS[-1], [initial_output]),
    }
    return Network(weights, apply_deepfm)


def apply_deepfm(weights: TensorWeights, ids: Tensor) -> Tensor:
    factors = _look_up(weights, "factors", ids)
    doubled_interactions = ops.square(ops.sum(factors, axis=1)) - ops.sum(ops.square(factors), axis=1)
    hidden = _apply_hidden_layers(weights, _flatten(factors), len(_DEEPFM_HIDDEN_WIDTHS))
    linear_term = ops.sum(_look_up(weights, "linear", ids), axis=1)
    deep_term = _apply_dense_layer(weights, "output", hidden)
    return deep_term + linear_term + ops.sum(doubled_interactions, axis=1, keepdims=True) / 2


def build_hazard_network(encoder: FeatureEncoder, initial_logits: list[float], rng: np.random.Generator) -> Network:
    """Build a network whose outputs are logits of the probability that the price is in a cell, if in no lower one."""
    feature_count = len(encoder.features)
    weights = {
        **_create_embedding("embedding0", encoder, _HAZARD_EMBEDDING_WIDTH, rng),
        **_create_hidden_layers([feature_count * _HAZARD_EMBEDDING_WIDTH, _HAZARD_HIDDEN_WIDTH], rng),
        **_create_output_layer("output0", _HAZARD_HIDDEN_WIDTH, initial_logits),
    }
    # Whole features are dropped, so that no prediction depends on a single value.
    dropout_rates = [(feature_count, _HAZARD_FEATURE_DROPOUT), (_HAZARD_HIDDEN_WIDTH, _HAZARD_HIDDEN_DROPOUT)]
    return Network(weights, apply_hazard_network, dropout_rates)


def apply_hazard_network(weights: TensorWeights, ids: Tensor, *masks: Tensor) -> Tensor:
    embeddings = _look_up(weights, "embedding0", ids)
    if masks:
        embeddings = embeddings * ops.expand_dims(masks[0], 2)
    hidden = _apply_hidden_layers(weights, _flatten(embeddings), 1)
    return _apply_dense_layer(weights, "output0", hidden * masks[1] if masks else hidden)


def invert_softplus(value: float) -> float:
    """Return the input for which softplus gives `value`, clamped away from 0, where the gradient vanishes."""
    value = max(value, _MIN_INITIAL_SOFTPLUS)
    return value + float(np.log(-np.expm1(-value)))


def to_tensors(weights: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: ops.convert_to_tensor(array, "float32") for name, array in weights.items()}


def _look_up(weights: TensorWeights, name: str, ids: Tensor) -> Tensor:
    return ops.take(weights[f"{name}.embeddings"], ids, axis=0)


def _flatten(embeddings: Tensor) -> Tensor:
    return ops.reshape(embeddings, (-1, embeddings.shape[1] * embeddings.shape[2]))


def _apply_dense_layer(weights: TensorWeights, name: str, inputs: Tensor) -> Tensor:
    return ops.matmul(inputs, weights[f"{name}.kernel"]) + weights[f"{name}.bias"]


def _apply_hidden_layers(weights: TensorWeights, hidden: Tensor, layer_count: int) -> Tensor:
    for depth in range(layer_count):
        hidden = ops.relu(_apply_dense_layer(weights, f"hidden{depth}", hidden))
    return hidden


def _check_has_features(encoder: FeatureEncoder) -> None:
    if not encoder.features:
        raise InputError("the log has no features for a network to learn from. Name some in [log.features].")


def _create_embedding(name: str, encoder: FeatureEncoder, width: int, rng: np.random.Generator) -> dict[str, Array]:
    _check_has_features(encoder)
    embeddings = rng.uniform(-_EMBEDDING_LIMIT, _EMBEDDING_LIMIT, (encoder.id_count, width))
    return {f"{name}.embeddings": embeddings.astype(np.float32)}


def _create_dense_layer(name: str, input_width: int, width: int, rng: np.random.Generator) -> dict[str, Array]:
    limit = np.sqrt(6 / (input_width + width))  # Glorot's uniform initialization.
    kernel = rng.uniform(-limit, limit, (input_width, width))
    return {f"{name}.kernel": kernel.astype(np.float32), f"{name}.bias": np.zeros(width, np.float32)}


def _create_hidden_layers(widths: Sequence[int], rng: np.random.Generator) -> dict[str, Array]:
    """Create a layer between each pair of `widths`, of which the first is the input's."""
    weights: dict[str, Array] = {}
    for depth, (input_width, width) in enumerate(pairwise(widths)):
        weights |= _create_dense_layer(f"hidden{depth}", input_width, width, rng)
    return weights


def _create_output_layer(name: str, input_width: int, initial_outputs: list[float]) -> dict[str, Array]:
    """Create a linear layer that returns `initial_outputs` for every event until it is trained."""
    kernel = np.zeros((input_width, len(initial_outputs)), np.float32)
    return {f"{name}.kernel": kernel, f"{name}.bias": np.array(initial_outputs, np.float32)}
