"""What `keras.ops` lacks: device set-up, compilation and gradients. Only this package uses TensorFlow or JAX."""

import importlib
import os
from collections.abc import Callable
from typing import Any, Protocol, cast

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.errors import InputError
from bidreplay.models.base import Tensor

TileLoop = Callable[[list[Array], int], Array]
"""Maps inputs, each of shape (tile_count, tile_size, ...), and the number of filled tiles to the output of each tile.

The inputs must have the same shapes in every call.
"""

_BACKEND_NAMES = ("tensorflow", "jax")


class Backend(Protocol):
    def initialize_backend(self) -> str:
        """Configure the backend for deterministic results, before its first operation. Return "CPU" or "GPU"."""

    def compile_function(self, function: Callable[..., Any], *, is_brief: bool = False) -> Callable[..., Any]:
        """Compile `function` with XLA, once for each shape of its arguments, which are arrays or nests of them.

        With `is_brief`, a backend that can run a graph without XLA does so, because it starts sooner.
        """

    def compute_gradient(self, function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
        """Return the gradient of the scalar `function` at the vector `point`."""

    def compile_tile_loop(self, forward: Callable[..., Tensor]) -> TileLoop:
        """Compile a loop that runs `forward` on one tile of each input at a time. It is thread-safe."""


def get_backend() -> Backend:
    """Import the backend that `KERAS_BACKEND` names."""
    name = os.environ["KERAS_BACKEND"]
    if name not in _BACKEND_NAMES:
        raise InputError(f'KERAS_BACKEND must be {" or ".join(_BACKEND_NAMES)}, got "{name}". Unset it.')
    return cast(Backend, importlib.import_module(f"{__name__}.{name}_backend"))
