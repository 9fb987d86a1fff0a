"""Runs a compiled function on tiles of one shape, so that an event's output does not depend on its batch."""

import math
from collections.abc import Callable

import numpy as np

from bidreplay.engine.core.arrays import Array
from bidreplay.models.backends import get_backend
from bidreplay.models.base import Tensor

DEFAULT_CHUNK_SIZE = 4096
_GPU_TILE_SIZE = 32_768


def compile_tiled(
    forward: Callable[..., Tensor], min_chunk_size: int = DEFAULT_CHUNK_SIZE, cpu_tile_size: int = 64
) -> Callable[..., Array]:
    """Return a thread-safe function that runs `forward` on a non-empty batch of any size.

    Args:
        forward: Its arguments and its result have one row for each event. It is compiled once, by the first call.
        min_chunk_size: The number of events for which a compiled call has room. A call skips the unfilled tiles, but
            still copies them, and each call has to acquire the GIL. It does not affect the results.
        cpu_tile_size: The number of events at which `forward` is fastest on a CPU.
    """
    backend = get_backend()
    tile_size = _GPU_TILE_SIZE if backend.initialize_backend() == "GPU" else cpu_tile_size
    tile_count = math.ceil(min_chunk_size / tile_size)
    chunk_size = tile_size * tile_count
    run_tiles = backend.compile_tile_loop(forward)

    def split_tiles(rows: Array) -> Array:
        if len(rows) < chunk_size:
            padded_rows = np.zeros((chunk_size, *rows.shape[1:]), rows.dtype)
            padded_rows[: len(rows)] = rows
            rows = padded_rows
        return rows.reshape(tile_count, tile_size, *rows.shape[1:])

    def run_chunk(inputs: list[Array]) -> Array:
        event_count = len(inputs[0])
        outputs = run_tiles([split_tiles(rows) for rows in inputs], math.ceil(event_count / tile_size))
        return outputs.reshape(chunk_size, *outputs.shape[2:])[:event_count]

    def run_batch(*inputs: Array) -> Array:
        if len(inputs[0]) <= chunk_size:
            return run_chunk(list(inputs)).copy()
        starts = range(0, len(inputs[0]), chunk_size)
        return np.concatenate([run_chunk([rows[start : start + chunk_size] for rows in inputs]) for start in starts])

    return run_batch
