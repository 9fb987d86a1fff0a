"""The base classes of floor policies."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.core.columns import FLOOR_LIMIT_COLUMN
from bidreplay.engine.core.events import Requests
from bidreplay.engine.core.money import MAX_MICROS, MISSING, Micros, to_micros
from bidreplay.engine.floors.calibration import CalibrationGrid, CalibrationParameters, create_calibrated_stages
from bidreplay.engine.policy.base import CandidateGenerator, PolicyConfig, PolicyParameters, PredictorSpec
from bidreplay.engine.policy.context import PolicyContext, TuningContext
from bidreplay.engine.policy.curve_search import CurveSearch
from bidreplay.engine.policy.feedback import CoverageTarget, MissEvaluator
from bidreplay.engine.policy.stateful import PolicyInputs, StatefulPolicy

_CALIBRATION_SCALES = np.exp(-np.sinh(np.arange(-30, 55) / 20) / 2)
"""The factors by which calibration may scale a floor, from 2.9 to 0.02. Exactly 1 is included for tied prices."""
_MAX_CALIBRATION_EVENTS = 20_000


@dataclass(frozen=True)
class FloorPolicy:
    generator: CandidateGenerator | None
    """The score stage, or None if the whole policy runs in the settle step."""
    selector: StatefulPolicy[Any, Any] = field(default_factory=StatefulPolicy)
    """The settle stage."""
    cell_starts: Micros | None = None
    """The lowest price of each cell of the hazard network's curves, which Prebid rule distillation reads.

    It is None unless the policy maximizes the captured floor on those curves.
    """
    match_generator: CandidateGenerator | None = None
    """Marks the candidates that come from a specific Prebid rule. If it is set, `selector` must be stateless."""

    def compute_initial_floors(self, requests: Requests) -> Micros:
        """Compute the floors that the policy would set in its initial state."""
        candidates = self.generator.generate(requests) if self.generator else np.empty(0)
        inputs = PolicyInputs(np.arange(len(requests)), candidates, requests.floor, requests)
        return self.selector.decide(self.selector.create_state(), inputs, slice(0, len(requests)))


def create_learned_generator(
    compute_floors: Callable[[Requests], Micros],
    prediction_key: str,
    shared_key: str | None = None,
    search: CurveSearch | None = None,
) -> CandidateGenerator:
    """Return a generator whose floors never exceed bidreplay's own logged floors where those ran with no control.

    Such a log lacks the sales that its floors have lost, so each retraining would otherwise spend `risk` again.
    """

    def generate_floors(requests: Requests) -> Micros:
        floors = compute_floors(requests)
        if FLOOR_LIMIT_COLUMN not in requests.columns:
            return floors
        limits = np.asarray(requests.columns[FLOOR_LIMIT_COLUMN])
        return np.asarray(np.minimum(floors.T, np.where(limits == MISSING, MAX_MICROS, limits)).T, order="C")

    return CandidateGenerator(generate_floors, (prediction_key,), shared_key, search)


class FloorConfig(PolicyConfig):
    def get_coverage_target(self) -> tuple[CoverageTarget, float] | None:
        """Return the metric that the policy holds at 1 - risk together with that risk, or None if it has no target."""
        return None

    def tune_parameters(self, tuning: TuningContext) -> PolicyParameters:
        """Compute the policy's parameters from the model's validation sample."""
        return PolicyParameters()

    @abstractmethod
    def create_policy(self, context: PolicyContext, parameters: Any) -> FloorPolicy:
        """Create the runnable policy. `parameters` is an instance of `parameters_type`."""


class LearnedFloorParameters(PolicyParameters):
    calibration: CalibrationParameters | None = None


class LearnedFloorConfig(FloorConfig):
    """A floor that is computed from the output of one predictor."""

    risk: float = Field(0.3, ge=1e-4, lt=1)
    """The share of events that the floor may miss: alpha in Kalra et al."""
    calibrate: bool = False
    target: CoverageTarget = "picp"

    parameters_type: ClassVar[type[PolicyParameters]] = LearnedFloorParameters

    @abstractmethod
    def get_predictor_spec(self) -> PredictorSpec: ...

    def compute_floors(self, predictions: Array) -> Array:
        """Convert the predictor's output to floors as CPMs."""
        return predictions

    @property
    def is_adaptive(self) -> bool:
        return self.calibrate and self.target == "fill"

    def get_required_predictors(self, schema: LogSchema) -> list[PredictorSpec]:
        return [self.get_predictor_spec()]

    def get_coverage_target(self) -> tuple[CoverageTarget, float]:
        return self.target if self.calibrate else "picp", self.risk

    def tune_parameters(self, tuning: TuningContext) -> LearnedFloorParameters:
        if not self.calibrate:
            return LearnedFloorParameters()
        key = self.get_predictor_spec().key
        requests, outcomes = tuning.data.get_coverage_events(self.target, key, max_count=_MAX_CALIBRATION_EVENTS)
        floors = self._compute_scaled_floors(requests, _CALIBRATION_SCALES)
        evaluator = MissEvaluator(self.target, tuning.policy_context.shading)
        grid = CalibrationGrid.from_floors(_CALIBRATION_SCALES, floors, outcomes, evaluator)
        return LearnedFloorParameters(calibration=grid.select_candidates())

    def create_policy(self, context: PolicyContext, parameters: LearnedFloorParameters) -> FloorPolicy:
        key = self.get_predictor_spec().key
        if parameters.calibration is not None:
            compute_floors = partial(self._compute_scaled_floors, scales=np.array(parameters.calibration.settings))
            generate, calibrator = create_calibrated_stages(
                compute_floors, parameters.calibration, self.target, self.risk
            )
            return FloorPolicy(create_learned_generator(generate, key), calibrator)

        def generate_floors(requests: Requests) -> Micros:
            return to_micros(self.compute_floors(requests.predictions[key]))

        return FloorPolicy(create_learned_generator(generate_floors, key))

    def _compute_scaled_floors(self, requests: Requests, scales: Floats) -> Micros:
        floors = self.compute_floors(requests.predictions[self.get_predictor_spec().key])
        return to_micros(np.outer(floors, scales))
