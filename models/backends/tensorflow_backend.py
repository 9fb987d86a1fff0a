"""The `Backend` for TensorFlow, which is the default."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context as eager_context
from tensorflow.python.framework.constant_op import convert_to_eager_tensor

from bidreplay.engine.core.arrays import Array
from bidreplay.models.backends import TileLoop
from bidreplay.models.base import Tensor

_TRACING_LOCK = threading.Lock()


@cache
def initialize_backend() -> str:
    # A sum that is split among threads depends on the core count. These networks are too small to gain much from
    # that, so whole batches run in parallel instead. A caller who has already used TensorFlow keeps their settings.
    with suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(1)
    gpus = tf.config.list_physical_devices("GPU")
    tf.get_logger().setLevel("ERROR")
    if not gpus:
        return "CPU"
    for gpu in gpus:
        with suppress(RuntimeError):
            tf.config.experimental.set_memory_growth(gpu, True)  # Several workers may share the GPU.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    tf.config.experimental.enable_op_determinism()
    return "GPU"


def compile_function(function: Callable[..., Any], *, is_brief: bool = False) -> Any:
    return tf.function(function, jit_compile=not is_brief, autograph=False)


def compute_gradient(function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    with tf.GradientTape() as tape:
        tape.watch(point)
        value = function(point)
    return tape.gradient(value, point)


def compile_tile_loop(forward: Callable[..., Tensor]) -> TileLoop:
    def run_tiles(filled_count: Tensor, *inputs: Tensor) -> Tensor:
        tile_count = inputs[0].shape[0]
        run_tile = tf.function(forward, autograph=False).get_concrete_function(*(tiles[0] for tiles in inputs))
        output = run_tile.structured_outputs

        def write_tile(index: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
            return index + 1, outputs.write(index, run_tile(*(tiles[index] for tiles in inputs)))

        initial_state = tf.constant(0), tf.TensorArray(output.dtype, tile_count, element_shape=output.shape)
        _, outputs = tf.while_loop(
            lambda index, _: index < filled_count, write_tile, initial_state, maximum_iterations=tile_count
        )
        return outputs.stack()

    function = None

    def call_function(inputs: list[Array], filled_count: int) -> Array:
        nonlocal function
        context = eager_context.context()
        tensors = [_get_count_tensor(filled_count), *(convert_to_eager_tensor(array, context) for array in inputs)]
        if function is None:
            with _TRACING_LOCK:
                function = function or compile_function(run_tiles).get_concrete_function(*tensors)
        # For one tile, `tf.constant` and a call of `function` itself would take several times as long as the network.
        [outputs] = context.call_function(function.inference_fn.name, [*tensors, *function.captured_inputs], 1)
        return np.asarray(memoryview(outputs))  # The view avoids a copy.

    return call_function


@cache
def _get_count_tensor(count: int) -> Tensor:
    return tf.constant(count)
