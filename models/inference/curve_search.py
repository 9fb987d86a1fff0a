"""Compiles the hazard network, its price curves and the policies' searches into one function that returns only cells.

Tensors have cells on the first axis and events on the last, so that each step of a loop over cells is a vector
operation. XLA's own `cumprod` and `argmax` are several times slower on a CPU.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, starmap

import numpy as np
from keras import ops

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.policy.curve_search import CurveSearch
from bidreplay.models.base import CurveNetwork, Tensor
from bidreplay.models.features.encoder import FeatureIds
from bidreplay.models.inference.tiling import DEFAULT_CHUNK_SIZE, compile_tiled

_CPU_TILE_SIZE = 128
_BLOCK_SIZE = 16
"""The number of cells that one iteration compares, which keeps the best score in a register."""

SearchFunction = Callable[[FeatureIds, Sequence[Array]], list[Array]]
"""Maps feature ids and the scales of each search to the cells of each search, shape (event_count, weight_count)."""


def compile_searches(
    network: CurveNetwork, searches: Sequence[CurveSearch], chunk_size: int = DEFAULT_CHUNK_SIZE
) -> SearchFunction:
    """Return a thread-safe function that runs `searches` on one pass of `network`."""
    indices_by_objective = {
        objective: [index for index, search in enumerate(searches) if search.objective == objective]
        for objective in dict.fromkeys(search.objective for search in searches)
    }

    def find_cells(ids: Tensor, scales: Tensor) -> Tensor:
        curves = network.compute_curves(ids)
        cells = []
        for objective, indices in indices_by_objective.items():
            weights = np.concatenate([searches[index].weights for index in indices], dtype=np.float32)
            scale_indices = np.repeat(indices, [len(searches[index].weights) for index in indices])
            scaled_weights = ops.take(ops.transpose(scales), scale_indices, axis=0) * weights[:, None]
            cells.append(_find_first_maxima(*objective.compute_terms(curves), scaled_weights))
        return ops.cast(ops.transpose(ops.concatenate(cells)), "int16")

    run_tiles = compile_tiled(find_cells, chunk_size, _CPU_TILE_SIZE)
    output_order = [index for indices in indices_by_objective.values() for index in indices]
    output_bounds = pairwise(accumulate((len(searches[index].weights) for index in output_order), initial=0))
    columns_by_index = dict(zip(output_order, starmap(slice, output_bounds), strict=True))

    def run_searches(ids: FeatureIds, scales: Sequence[Array]) -> list[Array]:
        cells = run_tiles(ids, np.array(scales).T.copy())
        return [cells[:, columns_by_index[index]] for index in range(len(searches))]

    return run_searches


def _find_first_maxima(intercepts: Tensor, slopes: Tensor, weights: Tensor) -> Tensor:
    """Return the first cell that maximizes `intercept + weight * slope`, in the shape of `weights`."""

    def split_blocks(term: Tensor, padding_value: float) -> Tensor:
        padded_term = ops.pad(term, ((0, -term.shape[0] % _BLOCK_SIZE), (0, 0)), constant_values=padding_value)
        return ops.reshape(padded_term, (-1, _BLOCK_SIZE, term.shape[1]))

    intercept_blocks, slope_blocks = split_blocks(intercepts, -np.inf), split_blocks(slopes, 0)

    def compare_block(block: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        best_scores, best_cells = state
        terms = zip(ops.unstack(intercept_blocks[block]), ops.unstack(slope_blocks[block]), strict=True)
        for offset, (intercept, slope) in enumerate(terms):
            scores = intercept + weights * slope
            is_better = scores > best_scores
            best_scores = ops.where(is_better, scores, best_scores)
            best_cells = ops.where(is_better, block * _BLOCK_SIZE + offset, best_cells)
        return best_scores, best_cells

    initial_state = ops.full(weights.shape, -np.inf, "float32"), ops.zeros(weights.shape, "int32")
    return ops.fori_loop(0, slope_blocks.shape[0], compare_block, initial_state)[1]
