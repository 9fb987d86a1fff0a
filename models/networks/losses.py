"""Loss functions that several predictors share. Each maps a batch's targets and outputs to a scalar."""

from keras import ops

from bidreplay.models.base import Tensor

MIN_VARIANCE = 1e-4


def compute_squared_error(targets: Tensor, outputs: Tensor) -> Tensor:
    """Return the mean squared error."""
    return ops.mean(ops.square(targets - outputs))


def compute_variance_loss(squared_errors: Tensor, outputs: Tensor) -> Tensor:
    """Return twice the Gaussian negative log-likelihood, less a constant, for the variance `softplus(outputs)`."""
    variance = ops.softplus(outputs) + MIN_VARIANCE
    return ops.mean(ops.log(variance) + squared_errors / variance)
