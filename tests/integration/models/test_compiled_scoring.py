"""The compiled networks and searches on random weights, against NumPy and the networks' training forms."""

import numpy as np
import pytest
from scipy.special import expit

from bidreplay.engine.bidders.shading import create_stages
from bidreplay.engine.floors.hazard import HazardObjective, create_floor_search
from bidreplay.models.features.encoder import FeatureEncoder
from bidreplay.models.inference.predictor_set import initialize_device
from bidreplay.models.predictors import hazard

pytestmark = pytest.mark.training

ENCODER = FeatureEncoder({"page": ["url", "referrer", "slot"]}, {"page": list("abcdefg"), "slot": list("xyz")})
CELL_STARTS = (np.arange(21) * 250_000).tolist()
MEMBER_COUNT = 2
EVENT_COUNT = 5000
"""More events than one compiled call has room for."""


@pytest.fixture(scope="module")
def ids():
    initialize_device(needs_backend=True)
    rng = np.random.default_rng(0)
    id_ranges = map(ENCODER.get_id_range, ENCODER.features)
    return np.column_stack([rng.integers(rows.start, rows.stop, EVENT_COUNT, np.int32) for rows in id_ranges])


@pytest.fixture(scope="module")
def hazard_weights():
    rng = np.random.default_rng(1)
    shapes = {
        "embedding{}.embeddings": (ENCODER.id_count, 4),
        "hidden{}.kernel": (12, 8),
        "hidden{}.bias": 8,
        "output{}.kernel": (8, len(CELL_STARTS) - 1),
        "output{}.bias": len(CELL_STARTS) - 1,
    }
    return {
        name.format(member): rng.normal(-2 * (name == "output{}.bias"), 0.5, shape).astype(np.float32)
        for member in range(MEMBER_COUNT)
        for name, shape in shapes.items()
    }


@pytest.fixture(scope="module")
def searches():
    def create_shading_search(log_multipliers):
        return create_stages(lambda _: np.ones(1), CELL_STARTS[1:], np.array(log_multipliers), 2)[0].search

    captured, revenue = (HazardObjective(cell_starts=CELL_STARTS, payment_ratios=ratios) for ratios in (None, [0.4]))
    # The two shading searches share an objective and are not adjacent, so the results must be put back in order.
    return [
        create_shading_search([0.0, 1.0]),
        create_floor_search(captured, 0, [0, 1, 10]),
        create_shading_search([-1.0, 0.5, 2.0]),
        create_floor_search(revenue, 0, [0.5]),
    ]


@pytest.fixture(scope="module")
def scales(searches):
    rng = np.random.default_rng(2)
    return [
        (rng.uniform(0.5, 4, EVENT_COUNT) if search.get_scales else np.ones(EVENT_COUNT)).astype(np.float32)
        for search in searches
    ]


@pytest.fixture(scope="module")
def run_searches(ids, hazard_weights, searches):
    from bidreplay.models.inference.curve_search import compile_searches

    return compile_searches(hazard.load(None, ENCODER, hazard_weights), searches)


def compute_reference_curves(weights, ids):
    curves = []
    for member in range(MEMBER_COUNT):
        embeddings = weights[f"embedding{member}.embeddings"][ids].reshape(len(ids), -1).astype(np.float64)
        hidden = np.maximum(embeddings @ weights[f"hidden{member}.kernel"] + weights[f"hidden{member}.bias"], 0)
        logits = hidden @ weights[f"output{member}.kernel"] + weights[f"output{member}.bias"]
        curves.append(np.column_stack([np.ones(len(ids)), expit(-logits).cumprod(axis=1)]))
    return np.mean(curves, axis=0)


def test_compiled_searches_match_numpy_on_the_curves_of_an_ensemble(
    ids, hazard_weights, searches, scales, run_searches
):
    curves = compute_reference_curves(hazard_weights, ids)
    for search, search_scales, cells in zip(searches, scales, run_searches(ids, scales), strict=True):
        expected_cells = search.search_curves(curves, search_scales)
        assert len(np.unique(expected_cells)) > 3
        assert np.mean(cells == expected_cells) > 0.999  # Rounding can decide a near tie.


@pytest.mark.parametrize("rows", [slice(0, 1), slice(4999, 5000), slice(37, 100), slice(777, 4901)])
def test_compiled_searches_do_not_depend_on_the_batch(ids, scales, run_searches, rows):
    batch_cells = run_searches(ids[rows], [values[rows] for values in scales])
    for cells, all_cells in zip(batch_cells, run_searches(ids, scales), strict=True):
        assert np.array_equal(cells, all_cells[rows])


@pytest.mark.parametrize("output_scale", [0, 1], ids=["without a deep term", "with a deep term"])
def test_served_click_network_matches_its_training_form_at_any_batch_size(ids, output_scale):
    from bidreplay.models.inference.tiling import compile_tiled
    from bidreplay.models.networks.architectures import build_deepfm
    from bidreplay.models.networks.folding import fold_deepfm

    rng = np.random.default_rng(3)
    network = build_deepfm(ENCODER, 0, rng)
    network.weights = {name: rng.normal(0, 0.3, array.shape).astype("f4") for name, array in network.weights.items()}
    network.weights["output.kernel"] *= output_scale
    compute_logits = compile_tiled(fold_deepfm(ENCODER, network.weights))
    logits = compute_logits(ids)
    assert logits == pytest.approx(network.predict(ids)[:, 0], abs=1e-5)
    assert np.array_equal(compute_logits(ids[777:900]), logits[777:900])
