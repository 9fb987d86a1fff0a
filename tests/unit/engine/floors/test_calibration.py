"""The online calibrator of floors."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.money import MISSING
from bidreplay.engine.floors.calibration import OnlineCalibrator
from bidreplay.engine.policy.feedback import CoverageObserver, FloorFeedback
from bidreplay.engine.policy.stateful import PolicyInputs, run_policy

EVENT_COUNT = 1000


def run_calibrator(calibrator, candidates, prices, cut_positions=()):
    """Return the floors that `calibrator` selects against exact `prices`, in batches that end at `cut_positions`."""
    missing = np.full(EVENT_COUNT, MISSING)
    outcomes = Outcomes(
        low=prices, high=prices, unsold=np.zeros(EVENT_COUNT, bool), second=missing, click=missing, floor=0 * prices
    )
    observer = CoverageObserver(outcomes, outcomes, shading=0)
    floors = []

    def clear_auctions(_batch_rows, step_floors):
        rows = slice(len(floors), len(floors) + len(step_floors))
        floors.extend(step_floors)
        return FloorFeedback(rows.stop, step_floors, rows, observer)

    state = calibrator.create_state()
    for start, stop in pairwise(sorted({0, *cut_positions, EVENT_COUNT})):
        inputs = PolicyInputs(np.arange(start, stop), candidates[start:stop], np.zeros(stop - start, np.int64))
        run_policy(calibrator, state, inputs, clear_auctions)
    return np.array(floors)


@given(
    seed=st.integers(0, 2**32),
    cut_positions=st.lists(st.integers(1, EVENT_COUNT - 1), max_size=6),
    risk=st.sampled_from([0.02, 0.3]),
)
def test_calibrator_depends_only_on_coverage_and_not_on_prices_or_batch_boundaries(seed, cut_positions, risk):
    rng = np.random.default_rng(seed)
    candidates = np.outer(rng.integers(1, 9, EVENT_COUNT), [40, 20, 10, 0])
    prices = rng.integers(0, 300, EVENT_COUNT)
    calibrator = OnlineCalibrator(risk, "picp", coverage_logits=[0.0, 1.0, 2.5, 5.0])

    expected_floors = run_calibrator(calibrator, candidates, prices)
    prices_with_same_coverage = np.where(expected_floors <= prices, expected_floors, 0)
    floors = run_calibrator(calibrator, candidates, prices_with_same_coverage, cut_positions)
    assert np.array_equal(floors, expected_floors)
