"""Chooses the best rules within the guardrails, and rules that approximate given floors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.floor_loop.forecast import Forecaster
from bidreplay.engine.floors.prebid.rule_selection import RuleSelector, SelectedRules

_CAUTION = 0.5
"""The number of standard errors that are subtracted from a forecast, so that untested floors must promise more."""
_SEARCH_STEPS = 12
_LOG_MULTIPLIER_RANGE = (-7.0, 7.0)


class BestRules(NamedTuple):
    rules: SelectedRules
    is_limited_by_fill: bool
    is_limited_by_change: bool


@dataclass(frozen=True)
class RulePlanner:
    selector: RuleSelector
    forecaster: Forecaster

    def select_best_rules(self, previous_cells: Array, max_fill_loss: float, max_change: float) -> BestRules | None:
        """Maximize revenue, with a Lagrange multiplier for each limit. The result is None if no rules meet both."""
        forecaster, distributions = self.forecaster, self.forecaster.distributions
        revenues = forecaster.revenues - _CAUTION * forecaster.revenue_errors
        sale_values = forecaster.fills * forecaster.control_revenue
        # A squared penalty, relative to the segment's prices, moves every floor by a similar fraction of its way.
        price_scales = distributions.floors[np.maximum(distributions.find_quantile_cells(0.5), 1), None]
        change_costs = (distributions.floors - distributions.floors[previous_cells, None]) ** 2.0 / price_scales

        def select_rules(fill_multiplier: float, change_multiplier: float) -> SelectedRules:
            return self._maximize_values(revenues + fill_multiplier * sale_values - change_multiplier * change_costs)

        def meets_fill_limit(rules: SelectedRules) -> bool:
            return forecaster.compare_with_control(rules.segment_cells).pessimistic_fill_loss <= max_fill_loss

        def meets_change_limit(rules: SelectedRules) -> bool:
            return self.compute_change(previous_cells, rules.segment_cells) <= max_change

        fill_multiplier = _find_multiplier(lambda value: meets_fill_limit(select_rules(value, 0)))
        change_multiplier = _find_multiplier(lambda value: meets_change_limit(select_rules(fill_multiplier, value)))
        if change_multiplier:
            fill_multiplier += _find_multiplier(
                lambda value: meets_fill_limit(select_rules(fill_multiplier + value, change_multiplier))
            )
        rules = select_rules(fill_multiplier, change_multiplier)
        if not meets_fill_limit(rules) or not (meets_change_limit(rules) or self._is_retreat(previous_cells, rules)):
            return None
        return BestRules(rules, fill_multiplier > 0, change_multiplier > 0)

    def approximate_floors(self, target_floors: Array) -> SelectedRules:
        """Return the rules that are closest to one floor for each segment."""
        return self._maximize_values(-np.abs(self.forecaster.distributions.floors - target_floors[:, None]))

    def compute_change(self, previous_cells: Array, cells: Array) -> float:
        """Return the mean absolute change of a request's floor, as a share of the control's revenue per request."""
        distributions = self.forecaster.distributions
        changes = np.abs(distributions.floors[cells] - distributions.floors[previous_cells])
        return float(changes @ distributions.traffic_shares) / self.forecaster.control_revenue

    def _is_retreat(self, previous_cells: Array, rules: SelectedRules) -> bool:
        """Return whether `rules` are closer to the control. The fill limit may force such a move, however large."""
        control_cells = self.forecaster.control_cells
        return self.compute_change(control_cells, rules.segment_cells) < self.compute_change(
            control_cells, previous_cells
        )

    def _maximize_values(self, values: Floats) -> SelectedRules:
        traffic_shares = self.forecaster.distributions.traffic_shares
        return self.selector.select_rules(self.selector.sum_by_rule(values * traffic_shares[:, None]))


def _find_multiplier(is_sufficient: Callable[[float], bool]) -> float:
    """Return about the lowest multiplier that is sufficient, by bisection on its logarithm."""
    if is_sufficient(0):
        return 0
    low, high = _LOG_MULTIPLIER_RANGE
    for _ in range(_SEARCH_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_sufficient(float(np.exp(middle))) else (middle, high)
    return float(np.exp(high))
