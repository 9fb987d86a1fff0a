"""The `Backend` for JAX, which `KERAS_BACKEND=jax` selects."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from bidreplay.models.backends import TileLoop
from bidreplay.models.base import Tensor

# JAX reads these before its first operation.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several workers may share the GPU.


@cache
def initialize_backend() -> str:
    jax.config.update("jax_default_matmul_precision", "highest")
    # Asynchronous calls share one queue, so batches on different threads would not run in parallel.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return "CPU" if jax.default_backend() == "cpu" else "GPU"


def compile_function(function: Callable[..., Any], *, is_brief: bool = False) -> Any:
    return jax.jit(function)


def compute_gradient(function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    return jax.grad(function)(point)


def compile_tile_loop(forward: Callable[..., Tensor]) -> TileLoop:
    def run_tiles(inputs: list[Tensor], filled_count: Tensor) -> Tensor:
        tile_count = len(inputs[0])
        if tile_count == 1:  # A GPU would wait for the host to evaluate the loop's condition.
            return forward(*(tiles[0] for tiles in inputs))[None]

        def run_tile(index: Tensor, outputs: Tensor) -> Tensor:
            return outputs.at[index].set(forward(*(tiles[index] for tiles in inputs)))

        output = jax.eval_shape(forward, *(tiles[0] for tiles in inputs))
        return jax.lax.fori_loop(0, filled_count, run_tile, jax.numpy.zeros((tile_count, *output.shape), output.dtype))

    function = jax.jit(run_tiles)
    return lambda inputs, filled_count: np.asarray(function(inputs, filled_count))
