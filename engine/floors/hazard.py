"""The default floor policy, which selects the best point on each event's predicted price curve."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from bidreplay.engine.auction.fallbacks import compute_mean_fallback
from bidreplay.engine.auction.outcomes import AuctionType, LogSchema
from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import MICROS_PER_CPM, Micros
from bidreplay.engine.floors.base import FloorConfig, FloorPolicy, create_learned_generator
from bidreplay.engine.floors.calibration import CalibrationGrid, CalibrationParameters, create_calibrated_stages
from bidreplay.engine.policy.base import PolicyParameters, PredictorSpec
from bidreplay.engine.policy.context import PolicyContext, TuningContext
from bidreplay.engine.policy.curve_search import CurveObjective, CurveSearch
from bidreplay.engine.policy.feedback import CoverageTarget, MissEvaluator
from bidreplay.engine.policy.price_curves import HAZARD_PREDICTOR, PriceGrid, to_cpm_float32

DEFAULT_RISK = 0.1

_RELATIVE_KAPPAS = np.sinh(np.linspace(0, 2.9, 72) ** 2) / 5 + np.linspace(0, 1, 72)
"""The values of kappa to evaluate, as multiples of the median price, from 0 to 450."""
_PAYMENT_RATIO_COUNT = 6


class HazardObjective(PolicyParameters):
    """Defines the function of a price curve that the floor maximizes."""

    cell_starts: list[int]
    payment_ratios: list[float] | None
    """Equally likely ratios of payment to top bid without a floor. None selects the captured floor as the objective."""
    fallback: float = 0
    """The mean CPM of an unsold event."""


class HazardParameters(PolicyParameters):
    objective: HazardObjective
    kappa: float
    """The value that meets the risk on the validation events. It is used if `calibration` is None."""
    calibration: CalibrationParameters | None


class HazardFloorConfig(FloorConfig):
    """Selects the floor r that maximizes (r + kappa) S(r), where S(r) is the probability that the price is at least r.

    Kappa is the value of a sale in addition to its floor, and is tuned to meet `risk`. With `maximize = "revenue"`,
    the expected revenue under r replaces r S(r), and `risk` is optional. A sale forgoes the mean fallback.
    """

    risk: float | None = Field(None, ge=1e-4, lt=1)
    calibrate: bool = True
    target: CoverageTarget = "picp"
    maximize: Literal["captured", "revenue"] = "captured"

    parameters_type: ClassVar[type[PolicyParameters]] = HazardParameters

    @property
    def is_adaptive(self) -> bool:
        return self.calibrate and self.target == "fill"

    def get_required_predictors(self, schema: LogSchema) -> list[PredictorSpec]:
        return [HAZARD_PREDICTOR]

    def get_coverage_target(self) -> tuple[CoverageTarget, float] | None:
        risk = self._effective_risk
        return None if risk is None else (self.target, risk)

    def tune_parameters(self, tuning: TuningContext) -> HazardParameters:
        objective, grid = tuning.get_or_compute(self._shared_key, lambda: self._evaluate_kappas(tuning))
        risk = self._effective_risk
        [kappa] = grid.settings[grid.find_settings_for_risks(np.array([risk or 1.0]))]
        calibration = grid.select_candidates() if risk and self.calibrate else None
        return HazardParameters(objective=objective, kappa=kappa, calibration=calibration)

    def create_policy(self, context: PolicyContext, parameters: HazardParameters) -> FloorPolicy:
        key = HAZARD_PREDICTOR.key
        starts = np.array(parameters.objective.cell_starts)
        cell_starts = starts if self.maximize == "captured" else None
        kappas = [parameters.kappa] if parameters.calibration is None else parameters.calibration.settings
        search = create_floor_search(parameters.objective, context.shading, kappas)

        def compute_floors(requests: Requests) -> Micros:
            return starts.take(search.find_cells(requests))

        if parameters.calibration is None:
            generator = create_learned_generator(lambda requests: compute_floors(requests)[:, 0], key, search=search)
            return FloorPolicy(generator, cell_starts=cell_starts)
        risk = self.risk or DEFAULT_RISK
        generate, calibrator = create_calibrated_stages(compute_floors, parameters.calibration, self.target, risk)
        return FloorPolicy(create_learned_generator(generate, key, self._shared_key, search), calibrator, cell_starts)

    @property
    def _effective_risk(self) -> float | None:
        return self.risk or (DEFAULT_RISK if self.maximize == "captured" else None)

    @property
    def _shared_key(self) -> str:
        """Policies that differ only in `risk` have the same candidates."""
        return f"hazard:{self.maximize}:{self.target}"

    def _evaluate_kappas(self, tuning: TuningContext) -> tuple[HazardObjective, CalibrationGrid]:
        context = tuning.policy_context
        starts = PriceGrid.from_tuning_data(tuning.data).starts
        requests, outcomes = tuning.data.get_coverage_events(self.target, HAZARD_PREDICTOR.key)
        payment_ratios = _estimate_payment_ratios(context.auction, outcomes) if self.maximize == "revenue" else None
        fallback = compute_mean_fallback(tuning.data.sample) / MICROS_PER_CPM
        objective = HazardObjective(cell_starts=starts.tolist(), payment_ratios=payment_ratios, fallback=fallback)

        mean_curve = requests.predictions[HAZARD_PREDICTOR.key].mean(axis=0)
        median_price = starts[np.count_nonzero(mean_curve >= 0.5) - 1]
        kappas = _RELATIVE_KAPPAS * max(median_price, starts[1]) / MICROS_PER_CPM
        floors = starts.take(create_floor_search(objective, context.shading, kappas).find_cells(requests))
        evaluator = MissEvaluator(self.target, context.shading)
        return objective, CalibrationGrid.from_floors(kappas, floors, outcomes, evaluator)


@dataclass(frozen=True)
class _CapturedFloor:
    """The expected captured floor less the fallback, plus kappa for a sale."""

    cell_starts: tuple[int, ...]
    fallback: float

    def compute_terms(self, curves: Any) -> tuple[Any, Any]:
        return curves * self._gains[:, None], curves

    @cached_property
    def _gains(self) -> Array:
        return to_cpm_float32(np.array(self.cell_starts)) - np.float32(self.fallback)


@dataclass(frozen=True)
class _ExpectedRevenue:
    """The expected revenue less the fallback, plus kappa for a covered floor.

    A sale earns the greater of the floor and the top bid times a payment ratio.
    """

    cell_starts: tuple[int, ...]
    fallback: float
    payment_ratios: tuple[float, ...]
    shading: float

    def compute_terms(self, curves: Any) -> tuple[Any, Any]:
        return self._revenue_matrix @ curves, curves

    @cached_property
    def _revenue_matrix(self) -> Array:
        """The revenue is linear in the curve, so its matrix is the revenue of each unit vector."""
        starts = np.array(self.cell_starts)
        floors = to_cpm_float32(starts)[:, None]
        survival = np.eye(len(starts) + 1, len(starts))
        cell_expectations = -np.diff(survival, axis=0) * floors
        tail_expectations = np.pad(cell_expectations[::-1].cumsum(axis=0)[::-1], ((0, 1), (0, 0)))
        revenue = (floors - self.fallback) * survival[starts.searchsorted(starts * (1 - self.shading))]
        for ratio in self.payment_ratios:
            with np.errstate(divide="ignore", invalid="ignore"):
                min_cells = starts.searchsorted(starts / ratio)
            revenue += (ratio * tail_expectations[min_cells] - floors * survival[min_cells]) / len(self.payment_ratios)
        return np.asarray(revenue, np.float32)


def create_floor_search(objective: HazardObjective, shading: float, kappas: Iterable[float]) -> CurveSearch:
    """Return the search for the best floor at each of `kappas`."""
    starts = tuple(objective.cell_starts)
    curve_objective: CurveObjective = _CapturedFloor(starts, objective.fallback)
    if objective.payment_ratios is not None:
        curve_objective = _ExpectedRevenue(starts, objective.fallback, tuple(objective.payment_ratios), shading)
    return CurveSearch(curve_objective, tuple(kappas))


def _estimate_payment_ratios(auction: AuctionType, outcomes: Outcomes) -> list[float]:
    """Return quantiles of payment over top bid without a floor. If the log has no second bids, they count as 0."""
    if auction == "first-price":
        return [1.0]
    return outcomes.compute_second_bid_ratios(_PAYMENT_RATIO_COUNT) or [0.0]
