"""The NumPy search of price curves, against objectives that are evaluated from their definitions."""

import numpy as np
import pytest

from bidreplay.engine.floors.hazard import HazardObjective, create_floor_search

CELL_STARTS = np.array([0, 0.5, 1, 1.5, 2.5, 4, 7])
KAPPAS = [0, 0.7, 3, 20]


def create_curves(event_count):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(len(CELL_STARTS)), event_count)
    return probabilities, probabilities[:, ::-1].cumsum(axis=1)[:, ::-1].astype(np.float32)


def create_search(payment_ratios=None, fallback=0.0, shading=0.0):
    starts = (CELL_STARTS * 10**6).astype(int).tolist()
    objective = HazardObjective(cell_starts=starts, payment_ratios=payment_ratios, fallback=fallback)
    return create_floor_search(objective, shading, KAPPAS)


@pytest.mark.parametrize(("payment_ratios", "shading"), [(None, 0), ([0.2, 0.7], 0), ([1.0], 0.4)])
def test_floor_search_selects_the_cell_with_the_highest_expected_gain(payment_ratios, shading):
    fallback = 0.3
    probabilities, curves = create_curves(300)
    prices, floors = CELL_STARTS[:, None], CELL_STARTS
    payments = floors
    if payment_ratios is not None:
        payments = np.mean([np.maximum(floors, ratio * prices) for ratio in payment_ratios], axis=0)
    gains = probabilities @ np.where(prices >= floors * (1 - shading), payments - fallback, 0)

    cells = create_search(payment_ratios, fallback, shading).search_curves(curves, np.ones(len(curves)))
    for kappa, kappa_cells in zip(KAPPAS, cells.T, strict=True):
        scores = gains + kappa * curves
        assert scores[np.arange(len(curves)), kappa_cells] == pytest.approx(scores.max(axis=1), rel=1e-5)


def test_floor_search_applies_a_single_curve_to_every_event():
    _, curve = create_curves(1)
    search, scales = create_search(), np.ones(300)
    assert np.array_equal(search.search_curves(curve, scales), search.search_curves(curve.repeat(300, axis=0), scales))
