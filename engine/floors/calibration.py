"""Online calibration of floors: adaptive conformal inference (Gibbs and Candès, 2021) on the logit of coverage.

The score step computes several candidate floors for each event, ordered from aggressive to conservative. The
calibrator selects one candidate index at a time, so that the observed miss rate tracks the policy's risk.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated, ClassVar, Self

import numpy as np
from scipy.special import expit, logit

from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import Micros
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.policy.base import PolicyParameters
from bidreplay.engine.policy.feedback import CoverageTarget, FloorFeedback, MissEvaluator
from bidreplay.engine.policy.stateful import PolicyInputs, StatefulPolicy, StateSlot, find_fixed_step_stop

_STEP_SIZE = 100
"""The number of events between updates of the selected candidate."""
_ADAPTATION_EVENTS = 400
"""The number of evaluated events over which the calibrator adapts to a change in the market."""
_CANDIDATE_COUNT = 14
_MIN_MISS_RATE = 0.004
"""The lower end of the range of validation miss rates over which candidates are spread."""
_MAX_MISS_RATE = 0.7
"""The upper end of the range of validation miss rates over which candidates are spread."""
_MIN_LOGIT_SPACING = 0.15


class CalibrationParameters(PolicyParameters):
    """The settings that generate a policy's candidates, from aggressive to conservative."""

    settings: list[float]
    miss_rates: list[float]
    """The miss rate of each setting on the validation events."""


@dataclass(frozen=True)
class CalibrationGrid:
    """The validation miss rate of a policy at each value of a setting, such as a scale factor."""

    settings: Floats
    """Ordered from aggressive to conservative."""
    miss_rates: Floats
    """Non-increasing."""

    @classmethod
    def from_floors(cls, settings: Floats, floors: Micros, outcomes: Outcomes, evaluator: MissEvaluator) -> Self:
        """Evaluate `floors`, which have shape (event_count, setting_count), against `outcomes`."""
        evaluated_count, miss_counts = evaluator.count_misses(floors, outcomes)
        return cls(settings, np.minimum.accumulate((miss_counts + 0.5) / (evaluated_count + 1)))

    def find_settings_for_risks(self, risks: Floats) -> Array:
        """Return, for each risk, the index of the most aggressive setting within it, or else the last index."""
        return np.minimum((-self.miss_rates).searchsorted(-risks), len(self.settings) - 1)

    def select_candidates(self) -> CalibrationParameters:
        """Select settings whose miss rates are evenly spaced in logits."""
        max_rate, min_rate = np.clip(self.miss_rates[[0, -1]], _MIN_MISS_RATE, _MAX_MISS_RATE)
        rates = expit(np.linspace(logit(max_rate), logit(min_rate), _CANDIDATE_COUNT))
        indices = np.unique([*self.find_settings_for_risks(rates + 1e-12), len(self.settings) - 1])
        return CalibrationParameters(
            settings=self.settings[indices].tolist(), miss_rates=self.miss_rates[indices].tolist()
        )


@dataclass
class CalibratorState:
    """The coverage logit, and the event and miss counts since its last update."""

    coverage_logit: Annotated[float, stored_as("level")]
    evaluated_count: Annotated[int, stored_as("judged")] = 0
    miss_count: Annotated[int, stored_as("missed")] = 0


@dataclass(frozen=True)
class OnlineCalibrator(StatefulPolicy[CalibratorState, FloorFeedback]):
    """Selects the candidate whose validation coverage logit is nearest to the logit in its state."""

    risk: float
    target: CoverageTarget
    coverage_logits: list[float]
    """The logit of each candidate's validation coverage, increasing."""

    state_slot: ClassVar[StateSlot] = "calibrator"

    @property
    def initial_miss_rate(self) -> float:
        """The validation miss rate of the candidate that the initial state selects."""
        return float(expit(-self.coverage_logits[self._select_candidate(self.create_state())]))

    def create_state(self) -> CalibratorState:
        return CalibratorState(self._clamp_logit(_to_coverage_logit(self.risk)))

    def begin_step(self, state: CalibratorState, inputs: PolicyInputs, start: int) -> int:
        return find_fixed_step_stop(inputs, start, _STEP_SIZE)

    def decide(self, state: CalibratorState, inputs: PolicyInputs, rows: slice) -> Micros:
        return inputs.candidates[rows, self._select_candidate(state)]

    def update(self, state: CalibratorState, feedback: FloorFeedback) -> None:
        evaluated_count, miss_count = feedback.count_misses(self.target)
        state.evaluated_count += evaluated_count
        state.miss_count += miss_count
        if feedback.stop_position % _STEP_SIZE == 0:
            excess_misses = state.miss_count - self.risk * state.evaluated_count
            state.coverage_logit = self._clamp_logit(state.coverage_logit + self._gain * excess_misses)
            state.evaluated_count = state.miss_count = 0

    def _select_candidate(self, state: CalibratorState) -> int:
        return bisect_left(self._midpoints, state.coverage_logit)

    def _clamp_logit(self, coverage_logit: float) -> float:
        # Clamp the logit to prevent integrator windup while the miss rate stays on one side of `risk`.
        return min(max(coverage_logit, self.coverage_logits[0] - 1), self.coverage_logits[-1] + 1)

    @cached_property
    def _gain(self) -> float:
        return 1 / (_ADAPTATION_EVENTS * max(self.risk * (1 - self.risk), 0.01))

    @cached_property
    def _midpoints(self) -> list[float]:
        return [(lower + upper) / 2 for lower, upper in pairwise(self.coverage_logits)]


def create_calibrated_stages(
    compute_floors: Callable[[Requests], Micros],
    parameters: CalibrationParameters,
    target: CoverageTarget,
    risk: float,
) -> tuple[Callable[[Requests], Micros], OnlineCalibrator]:
    """Return the candidate function and the calibrator of a policy.

    A floor of 0 is appended as the last candidate, so that any risk can be met however the market changes.

    Args:
        compute_floors: Returns the floors at `parameters.settings`, shape (event_count, setting_count).
        parameters: The settings of the candidates.
        target: The metric to hold at 1 - `risk`.
        risk: The miss rate to track.
    """

    def generate_candidates(requests: Requests) -> Micros:
        candidates = np.zeros((len(requests), len(parameters.settings) + 1), np.int64)
        candidates[:, :-1] = compute_floors(requests)
        return candidates

    coverage_logits: list[float] = []
    for miss_rate in [*parameters.miss_rates, min(risk, _MIN_MISS_RATE) / 2]:
        min_logit = coverage_logits[-1] + _MIN_LOGIT_SPACING if coverage_logits else -math.inf
        coverage_logits.append(max(_to_coverage_logit(miss_rate), min_logit))
    return generate_candidates, OnlineCalibrator(risk, target, coverage_logits)


def _to_coverage_logit(miss_rate: float) -> float:
    return math.log((1 - miss_rate) / miss_rate)
