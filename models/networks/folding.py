"""Builds forward passes for inference from stored weights, with the first dense layer folded into the embeddings.

A dense layer over concatenated embeddings is linear in each of them. Multiplying each feature's embeddings by its
block of the kernel in advance turns the layer into a sum of table lookups.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import keras
import numpy as np
from keras import ops

from bidreplay.engine.core.arrays import Array
from bidreplay.models.base import ForwardPass, Tensor, Weights
from bidreplay.models.features.encoder import FeatureEncoder
from bidreplay.models.networks.architectures import PAPER_HIDDEN_WIDTHS

TensorFunction = Callable[[Tensor], Tensor]


def fold_paper_network(encoder: FeatureEncoder, weights: Weights) -> TensorFunction:
    """Return the function of `build_paper_network` with these `weights`, at a third of its arithmetic."""
    group_layers = [
        fold_dense_layer(encoder, feature_names, weights, "embedding", group)
        for group, feature_names in encoder.groups.items()
    ]
    dense_layers = [load_dense_layer(weights, f"hidden{depth}") for depth in range(len(PAPER_HIDDEN_WIDTHS))]
    dense_layers.append(load_dense_layer(weights, "output"))

    def forward(ids: Tensor) -> Tensor:
        hidden = ops.concatenate([layer(ids) for layer in group_layers], axis=1)
        for layer in dense_layers:
            hidden = layer(ops.relu(hidden))
        return hidden

    return forward


def fold_floor_network(encoder: FeatureEncoder, weights: Weights) -> ForwardPass:
    """Return each event's floor as a CPM: the softplus of a paper network's first output, times the price scale."""
    network = fold_paper_network(encoder, weights)
    price_scale = float(weights["scale"])
    return ForwardPass(lambda ids: ops.softplus(network(ids)[:, 0]) * price_scale)


def fold_deepfm(encoder: FeatureEncoder, weights: Weights) -> TensorFunction:
    """Return the function of `build_deepfm` with these `weights`, of shape (event_count,).

    The pairwise interactions are half of the squared sum of the factors, less a term of each id, which is folded into
    its linear weight.
    """
    factors = weights["factors.embeddings"]
    width = factors.shape[1]
    linear_weights = weights["linear.embeddings"] - (factors.astype(np.float64) ** 2).sum(axis=1, keepdims=True) / 2
    # A row is padded to a whole number of vectors.
    table = _create_frozen_variable(np.pad(np.hstack([factors, linear_weights]), ((0, 0), (0, width - 1))))
    square_weights = np.repeat(np.array([[0.5], [0]], np.float32), width, axis=0)

    def compute_shallow_term(ids: Tensor) -> Tensor:
        sums = sum(ops.take(table, feature_ids, axis=0) for feature_ids in ops.unstack(ids, axis=1))
        return ops.matmul(sums * sums, square_weights)[:, 0] + ops.take(sums, width, axis=1)

    if not weights["output.kernel"].any():  # Training did not improve on the linear term.
        return lambda ids: compute_shallow_term(ids) + weights["output.bias"]
    first_layer = fold_dense_layer(encoder, encoder.features, weights, "factors", "hidden0")
    second_layer, output_layer = (load_dense_layer(weights, name) for name in ("hidden1", "output"))
    return lambda ids: (
        compute_shallow_term(ids) + output_layer(ops.relu(second_layer(ops.relu(first_layer(ids)))))[:, 0]
    )


def fold_dense_layer(
    encoder: FeatureEncoder, features: Sequence[str], weights: Weights, embedding_name: str, layer_name: str
) -> TensorFunction:
    """Return a function from feature ids to the pre-activations of a dense layer over the embeddings of `features`."""
    embeddings = weights[f"{embedding_name}.embeddings"]
    kernel_blocks = np.split(weights[f"{layer_name}.kernel"], len(features))
    # Multiply in float64, so that the float32 result does not depend on how the product is split among threads.
    id_ranges = [encoder.get_id_range(feature) for feature in features]
    blocks = [
        embeddings[id_range].astype(np.float64) @ kernel_block
        for id_range, kernel_block in zip(id_ranges, kernel_blocks, strict=True)
    ]
    # Every variable adds to the time of a call, so the features share one table.
    table = _create_frozen_variable(np.concatenate(blocks))
    block_starts = accumulate(map(len, blocks), initial=0)
    row_offsets = [start - id_range.start for id_range, start in zip(id_ranges, block_starts, strict=False)]

    def forward(ids: Tensor) -> Tensor:
        total = ops.convert_to_tensor(weights[f"{layer_name}.bias"])
        for feature, row_offset in zip(features, row_offsets, strict=True):
            total = total + ops.take(table, ids[:, encoder.features.index(feature)] + row_offset, axis=0)
        return total

    return forward


def load_dense_layer(weights: Weights, layer_name: str) -> TensorFunction:
    """Return the affine function of a dense layer, without its activation."""
    kernel = _create_frozen_variable(weights[f"{layer_name}.kernel"])
    bias = weights[f"{layer_name}.bias"]
    return lambda inputs: ops.matmul(inputs, kernel) + bias


def load_transposed_layer(weights: Weights, layer_name: str) -> TensorFunction:
    """Return the function of `load_dense_layer` with a transposed result, of shape (width, event_count)."""
    kernel = _create_frozen_variable(weights[f"{layer_name}.kernel"].T)
    bias = weights[f"{layer_name}.bias"][:, None]
    return lambda inputs: ops.matmul(kernel, ops.transpose(inputs)) + bias


def _create_frozen_variable(array: Array) -> keras.Variable:
    return keras.Variable(array.astype(np.float32), trainable=False)
