"""Measures the deployed rules directly against the control, so that the guardrails do not rely on a model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bidreplay.engine.auction.arms import CONTROL_ARM
from bidreplay.engine.floor_tests.analysis import BEST_ARM, get_arm_name
from bidreplay.engine.floor_tests.arm_log import ArmLog
from bidreplay.engine.floor_tests.confidence_sequence import compute_margin
from bidreplay.engine.floor_tests.covariate import predict_revenues
from bidreplay.engine.floor_tests.lift import Comparison, Lift, estimate_lift


class MeasuredRules(NamedTuple):
    """The best rules against the control. A lift is None if the two did not run together."""

    revenue: Lift | None
    fill: Lift | None

    @property
    def is_losing(self) -> bool:
        return self._is_conclusive and self.revenue is not None and self.revenue.estimate < 0

    @property
    def is_winning(self) -> bool:
        return self._is_conclusive and self.revenue is not None and self.revenue.estimate > 0

    @property
    def _is_conclusive(self) -> bool:
        if self.revenue is None or self.revenue.standard_error is None:
            return False
        return abs(self.revenue.estimate) > compute_margin(self.revenue.standard_error, 1)


def measure_best_rules(log: ArmLog) -> MeasuredRules:
    log = replace(log, arms=log.arms.map_values(get_arm_name))
    log = log.select_rows(np.flatnonzero(log.arms.find_rows(BEST_ARM, CONTROL_ARM)))
    is_tested = log.arms.find_rows(BEST_ARM)
    if not is_tested.any():
        return MeasuredRules(None, None)
    covariates = predict_revenues(log, list(log.prebid_fields.values()))
    comparison = Comparison(is_tested, log.revenues.astype(np.float64), covariates, log.strata, log.clusters)
    return MeasuredRules(
        estimate_lift(comparison), estimate_lift(comparison._replace(outcomes=log.is_sold.astype(np.float64)))
    )
