"""A quantile of the exact prices in each segment. A segment with too few prices falls back to its parent.

The segments form a tree: depth 0 is the whole log, and each further depth splits by one feature of `by`. The weights
hold the sorted `keys{depth}` and their `floors{depth}`, where a key is `parent_index * id_count + feature_id`.
"""

import numpy as np

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.engine.policy.tuning_data import ValidationPredictions
from bidreplay.models.base import FitResult, PredictFunction, Weights
from bidreplay.models.dataset import TrainingContext
from bidreplay.models.evaluation import build_coverage_report
from bidreplay.models.features.encoder import FeatureEncoder, FeatureIds

_MIN_SEGMENT_PRICES = 20


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Validate a tree that is built from the training split, and return one that is built from both splits."""
    risk = spec.settings["risk"]
    id_count = context.encoder.id_count
    columns = _find_segment_columns(spec, context.encoder)
    training, validation = context.price_data

    training_tree = _build_tree(training.ids[:, columns], training.targets, risk, id_count)
    floors = _look_up_floors(training_tree, context.validation.inputs.ids[:, columns], id_count)
    report = build_coverage_report(floors[context.validation.outcomes.is_exact_sale], validation.targets)

    all_ids = np.vstack([training.ids, validation.ids])
    all_prices = np.append(training.targets, validation.targets)
    tree = _build_tree(all_ids[:, columns], all_prices, risk, id_count)
    return FitResult(tree, report, ValidationPredictions(np.arange(len(floors)), floors))


def load(spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> PredictFunction:
    """Predict the floor as a CPM, shape (event_count,)."""
    columns = _find_segment_columns(spec, encoder)
    return lambda inputs: _look_up_floors(weights, inputs.ids[:, columns], encoder.id_count)


def _find_segment_columns(spec: PredictorSpec, encoder: FeatureEncoder) -> list[int]:
    """Return the column indices of the features in `by`, which defaults to the placement group."""
    feature_names = spec.settings.get("by", encoder.groups.get("placement", []))
    for name in feature_names:
        if name not in encoder.features:
            raise InputError(
                f'"{name}" is none of the features ({", ".join(encoder.features)}). Name it in [log.features].'
                + format_suggestion(name, encoder.features)
            )
    return [encoder.features.index(name) for name in feature_names]


def _build_tree(ids: FeatureIds, prices: Array, risk: float, id_count: int) -> dict[str, Array]:
    price_order = prices.argsort(kind="stable")
    ids = ids[price_order]
    prices = prices[price_order]
    event_keys = np.zeros(len(prices), np.int64)
    max_depth = ids.shape[1]
    tree = {}
    for depth in range(max_depth + 1):
        segment_keys, event_segments, counts = np.unique(event_keys, return_inverse=True, return_counts=True)
        # With a probability of at least 1 - risk, a new price is at or above this order statistic.
        ranks = np.floor(risk * (counts + 1)).astype(np.int64) - 1
        prices_by_segment = prices[event_segments.argsort(kind="stable")]
        segment_starts = counts.cumsum() - counts
        floors = prices_by_segment[segment_starts + np.maximum(ranks, 0)]
        is_stored = ((counts >= _MIN_SEGMENT_PRICES) & (ranks >= 0)) | (depth == 0)
        tree[f"keys{depth}"] = segment_keys[is_stored]
        tree[f"floors{depth}"] = floors[is_stored]
        if depth < max_depth:
            has_parent = is_stored[event_segments]
            ids = ids[has_parent]
            prices = prices[has_parent]
            parent_indices = (is_stored.cumsum() - 1)[event_segments[has_parent]]
            event_keys = parent_indices * id_count + ids[:, depth]
    return tree


def _look_up_floors(tree: Weights, ids: FeatureIds, id_count: int) -> Array:
    """Return the floor of the deepest stored segment that contains each event."""
    floors = np.full(len(ids), tree["floors0"][0])
    event_indices = np.arange(len(ids))
    segment_indices = np.zeros(len(ids), np.int64)
    for depth in range(1, ids.shape[1] + 1):
        segment_keys = tree[f"keys{depth}"]
        event_keys = segment_indices * id_count + ids[event_indices, depth - 1]
        segment_indices = segment_keys.searchsorted(event_keys)
        is_match = np.append(segment_keys, -1)[segment_indices] == event_keys  # -1 pads the index past the end.
        event_indices = event_indices[is_match]
        segment_indices = segment_indices[is_match]
        floors[event_indices] = tree[f"floors{depth}"][segment_indices]
    return floors
