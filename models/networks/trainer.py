"""Trains a network with Adam and early stopping, and keeps the weights with the best validation score."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bidreplay.models.base import Tensor
from bidreplay.models.dataset import LabeledData, TrainingContext
from bidreplay.models.networks.architectures import Network
from bidreplay.models.networks.optimizer import AdamConfig, AdamOptimizer

_CHUNK_EVENTS = 8192
"""The events in one compiled call. An epoch is a whole number of chunks, so a small set is repeated within it."""


@dataclass(frozen=True)
class TrainerConfig:
    adam: AdamConfig
    max_epochs: int = 10
    max_epochs_without_improvement: int = 3
    min_improvement: float = 0
    """A smaller gain in the score is kept, but counts as an epoch without improvement."""
    max_epoch_events: int = 131_072
    """A larger training set is split across epochs."""


class Trainer:
    """Trains `network` in place on `training`. `loss` maps a batch's targets and outputs to a scalar."""

    def __init__(
        self,
        name: str,
        network: Network,
        loss: Callable[[Tensor, Tensor], Tensor],
        training: LabeledData,
        config: TrainerConfig,
        context: TrainingContext,
    ) -> None:
        self._name = name
        self._network = network
        self._loss = loss
        self._training = training
        self._config = config
        self._progress = context.progress
        self._rng = np.random.default_rng(context.seed)
        self._optimizer = AdamOptimizer(network, loss, config.adam, training.ids)

    def maximize_score(self, compute_score: Callable[[], float]) -> float:
        """Train until `compute_score` stops increasing, restore the best weights, and return their score."""
        config = self._config
        improved_epoch = 0
        best_score = compute_score()
        best_state = self._optimizer.state
        for epoch in self._run_epochs(self._training, config.max_epochs):
            score = compute_score()
            if score > best_score + config.min_improvement:
                improved_epoch = epoch
            if score > best_score:
                best_score = score
                best_state = self._optimizer.state
            if epoch - improved_epoch >= config.max_epochs_without_improvement:
                break
        self._report_progress(1, 1)
        self._optimizer.state = best_state
        self._network.weights = self._optimizer.get_weights()
        return best_score

    def minimize_loss(self, validation: LabeledData) -> float:
        """Train until the loss on `validation` stops decreasing, restore the best weights, and return their loss."""
        targets = validation.targets.astype(np.float32)
        return -self.maximize_score(lambda: -float(self._loss(targets, self._network.predict(validation.ids))))

    def continue_training(self, training: LabeledData, epoch_count: int) -> None:
        """Run `epoch_count` more epochs on other `training` data, without validation."""
        self._optimizer.set_training_ids(training.ids)
        for _ in self._run_epochs(training, epoch_count):
            pass
        self._report_progress(1, 1)

    def _run_epochs(self, training: LabeledData, epoch_count: int) -> Iterator[int]:
        """Yield the number of completed epochs after each one."""
        event_count = len(training.ids)
        chunk_count = max(round(min(event_count, self._config.max_epoch_events) / _CHUNK_EVENTS), 1)
        pending_indices = np.empty(0, np.int64)
        for epoch in range(epoch_count):
            self._report_progress(epoch, epoch_count)
            for _ in range(chunk_count):
                while len(pending_indices) < _CHUNK_EVENTS:
                    pending_indices = np.append(pending_indices, self._rng.permutation(event_count))
                indices, pending_indices = np.split(pending_indices, [_CHUNK_EVENTS])
                self._optimizer.run_steps(LabeledData(training.ids[indices], training.targets[indices]), self._rng)
            self._network.weights = self._optimizer.get_weights()
            yield epoch + 1

    def _report_progress(self, completed_count: int, epoch_count: int) -> None:
        self._progress(f"Training {self._name}", completed_count, epoch_count)


def get_paper_config(*, max_epochs_without_improvement: int) -> TrainerConfig:
    """Return the hyperparameters that suit `build_paper_network`."""
    # Under the QD loss, a batch that misses its coverage target has a gradient thousands of times larger than usual.
    # Unclipped, those batches dominate Adam's moving averages, and the floors stay low or collapse to 0.
    adam = AdamConfig(learning_rate=3e-4, max_gradient_norm=1.0)
    return TrainerConfig(adam, max_epochs_without_improvement=max_epochs_without_improvement)
