"""Adam as a pure function, so that many steps compile into one loop on either backend.

Keras's `fit` cannot do that: it returns to Python after every step, and turns XLA off on a deterministic GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np
from keras import ops

from bidreplay.engine.core.arrays import Array
from bidreplay.models.backends import get_backend
from bidreplay.models.base import Tensor
from bidreplay.models.dataset import LabeledData
from bidreplay.models.features.encoder import FeatureIds
from bidreplay.models.networks.architectures import Network

_FIRST_MOMENT_DECAY = 0.9
_SECOND_MOMENT_DECAY = 0.999
_EPSILON = 1e-7
_NOISE_LEVELS = 256
_MIN_XLA_EVENTS = 20_000
"""On fewer training events, compiling with XLA takes longer than it saves."""


@dataclass(frozen=True)
class AdamConfig:
    learning_rate: float
    batch_size: int = 256
    kernel_decay: float = 0
    """The decoupled weight decay of dense layers, relative to `learning_rate`."""
    embedding_decay: float = 0
    half_rate_count: int = 0
    """The embedding of a value that occurs n times learns at n / (n + half_rate_count) of the rate. Adam would
    otherwise take its largest steps on the rarest values, and overfit them first."""
    max_gradient_norm: float | None = None
    ema_momentum: float | None = None
    """If set, the result of training is the exponential moving average of the weights with this momentum."""


class _Vectors(NamedTuple):
    """Each field covers all weights, because XLA would compile the update of each separate tensor again."""

    weights: Tensor
    first_moments: Tensor
    second_moments: Tensor
    averages: Tensor
    """Empty without `ema_momentum`."""


class AdamState(NamedTuple):
    step_count: int
    vectors: _Vectors


class AdamOptimizer:
    """Updates the weights of one network. An earlier value of `state` can be assigned to return to it."""

    def __init__(
        self, network: Network, loss: Callable[[Tensor, Tensor], Tensor], config: AdamConfig, training_ids: FeatureIds
    ) -> None:
        self._network = network
        self._loss = loss
        self._config = config
        weights = np.concatenate([array.ravel() for array in network.weights.values()])
        zeros = np.zeros_like(weights)
        self.state = AdamState(0, _Vectors(weights, zeros, zeros, zeros if config.ema_momentum else zeros[:0]))
        self.set_training_ids(training_ids)
        self._run_steps = get_backend().compile_function(
            self._trace_steps, is_brief=len(training_ids) < _MIN_XLA_EVENTS
        )

    def set_training_ids(self, training_ids: FeatureIds) -> None:
        """Count the feature values of the data that the next steps are drawn from."""
        self._factors = self._compute_factors(training_ids)

    def run_steps(self, data: LabeledData, rng: np.random.Generator) -> None:
        """Take one step for each batch of `data`. Every call should have the same size, or it is compiled again."""
        shape = len(data.ids) // self._config.batch_size, self._config.batch_size
        step_numbers = self.state.step_count + np.arange(1, shape[0] + 1)
        corrections = np.sqrt(1 - _SECOND_MOMENT_DECAY**step_numbers) / (1 - _FIRST_MOMENT_DECAY**step_numbers)
        step_sizes = (self._config.learning_rate * corrections).astype(np.float32)
        # On a CPU, XLA's random generators take longer than the rest of a step.
        noise = [
            np.frombuffer(rng.bytes(len(data.ids) * width), np.uint8).reshape(*shape, width)
            for width, _ in self._network.dropout_rates
        ]
        batches = LabeledData(data.ids.reshape(*shape, -1), data.targets.astype(np.float32).reshape(*shape, -1))
        vectors = self._run_steps(self.state.vectors, batches, noise, step_sizes, self._factors)
        self.state = AdamState(int(step_numbers[-1]), vectors)

    def get_weights(self) -> dict[str, Array]:
        """Return the result of the steps so far."""
        step_count, vectors = self.state
        if step_count and (momentum := self._config.ema_momentum):
            return self._unflatten(np.asarray(vectors.averages) / (1 - momentum**step_count), np)
        return self._unflatten(np.asarray(vectors.weights), np)

    def _compute_factors(self, training_ids: FeatureIds) -> list[Tensor]:
        """Return the factors of each weight and of its change in a step, or none if they are all 1."""
        config = self._config
        if not (config.kernel_decay or config.embedding_decay or config.half_rate_count):
            return []
        decays = {"embeddings": config.embedding_decay, "kernel": config.kernel_decay, "bias": 0}
        weight_factors, change_factors = [], []
        for name, array in self._network.weights.items():
            kind = name.rpartition(".")[2]
            weight_factors.append(np.full(array.size, 1 - decays[kind] * config.learning_rate))
            if kind == "embeddings":
                counts = np.maximum(np.bincount(training_ids.ravel(), minlength=len(array)), 1)
                change_factors.append((counts / (counts + config.half_rate_count)).repeat(array.shape[1]))
            else:
                change_factors.append(np.ones(array.size))
        return [ops.convert_to_tensor(np.concatenate(parts), "float32") for parts in (weight_factors, change_factors)]

    def _unflatten(self, vector: Tensor, library: ModuleType) -> dict[str, Tensor]:
        templates = self._network.weights
        parts = library.split(vector, np.cumsum([array.size for array in templates.values()]).tolist()[:-1])
        return {name: library.reshape(part, templates[name].shape) for name, part in zip(templates, parts, strict=True)}

    def _trace_steps(
        self, vectors: _Vectors, batches: LabeledData, noise: list[Tensor], step_sizes: Tensor, factors: list[Tensor]
    ) -> Tensor:
        def run_step(step: Tensor, vectors: _Vectors) -> _Vectors:
            rates = [rate for _, rate in self._network.dropout_rates]
            masks = [_to_dropout_mask(values[step], rate) for values, rate in zip(noise, rates, strict=True)]

            def compute_loss(weights: Tensor) -> Tensor:
                outputs = self._network.forward(self._unflatten(weights, ops), batches.ids[step], *masks)
                return self._loss(batches.targets[step], outputs)

            gradient = get_backend().compute_gradient(compute_loss, vectors.weights)
            return self._apply_gradient(vectors, gradient, step_sizes[step], factors)

        return ops.fori_loop(0, step_sizes.shape[0], run_step, vectors)

    def _apply_gradient(
        self, vectors: _Vectors, gradient: Tensor, step_size: Tensor, factors: list[Tensor]
    ) -> _Vectors:
        if (max_norm := self._config.max_gradient_norm) is not None:
            gradient = gradient * (max_norm / ops.maximum(ops.sqrt(ops.sum(gradient * gradient)), max_norm))
        first_moments = _blend(vectors.first_moments, gradient, _FIRST_MOMENT_DECAY)
        second_moments = _blend(vectors.second_moments, gradient * gradient, _SECOND_MOMENT_DECAY)
        changes = step_size * first_moments / (ops.sqrt(second_moments) + _EPSILON)
        weights = vectors.weights * factors[0] - changes * factors[1] if factors else vectors.weights - changes
        momentum = self._config.ema_momentum
        averages = _blend(vectors.averages, weights, momentum) if momentum else vectors.averages
        return _Vectors(weights, first_moments, second_moments, averages)


def _blend(average: Tensor, value: Tensor, momentum: float) -> Tensor:
    return average * momentum + value * (1 - momentum)


def _to_dropout_mask(noise: Tensor, rate: float) -> Tensor:
    """Convert uniform bytes to a mask whose mean is 1."""
    threshold = round(rate * _NOISE_LEVELS)
    return ops.cast(ops.cast(noise, "float32") >= threshold, "float32") * (_NOISE_LEVELS / (_NOISE_LEVELS - threshold))
