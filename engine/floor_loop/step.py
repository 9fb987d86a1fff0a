"""Plans one step of the floor loop: the model groups of the next floors file, and their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from bidreplay.engine.auction.arms import CONTROL_ARM, MAX_FLOORED_SHARE, find_effective_floors
from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.money import MICROS_PER_CPM, to_micros
from bidreplay.engine.core.windows import MICROSECONDS_PER_DAY
from bidreplay.engine.experiment.guardrails import OptimizeConfig
from bidreplay.engine.floor_loop.allocation import allocate_weights
from bidreplay.engine.floor_loop.forecast import Forecaster, RuleForecast
from bidreplay.engine.floor_loop.monitoring import measure_best_rules
from bidreplay.engine.floor_loop.response_fit import LEARNING_DAYS, fit_response
from bidreplay.engine.floor_loop.rule_planning import RulePlanner
from bidreplay.engine.floor_loop.segments import Segments
from bidreplay.engine.floor_tests.analysis import BEST_ARM, HIGHER_ARM, LOWER_ARM, UNFLOORED_ARM
from bidreplay.engine.floor_tests.arm_log import ArmLog
from bidreplay.engine.floors.prebid.rule_selection import RuleLimits, RuleSelector, SelectedRules
from bidreplay.engine.floors.prebid.rules import WILDCARD, PrebidRuleSet

MONITORING_DAYS = 7

_MIN_LIFT = 0.0005
"""Rules that promise less than this are not worth a test."""
_EXPLORATION_QUANTILE = 0.15
"""Exploration is centered on at least the floor that this share of a segment's bids fails to meet."""
_EXPLORATION_MULTIPLES = {LOWER_ARM: 0.7, HIGHER_ARM: 1.4}

StepReason = Literal[
    "no unfloored traffic",
    "no test",
    "no gain",
    "rules lost",
    "no rules within the limits",
    "learned",
    "fill limit",
    "change limit",
]
"""Why the best rules are what they are. With the first five reasons they are the control."""


class PlannedGroup(NamedTuple):
    rules: PrebidRuleSet
    weight: int
    """In percent. It is 0 for best rules that get no traffic."""
    cells: Array
    forecast: RuleForecast


@dataclass(frozen=True)
class StepPlan:
    groups: Mapping[str, PlannedGroup]
    """By arm. The control is first, and `BEST_ARM` is absent if the best rules are the control."""
    reason: StepReason
    is_proven: bool
    """True if the recent best rules have conclusively beaten the control."""
    previous_cells: Array
    segments: Segments
    forecaster: Forecaster
    config: OptimizeConfig

    @property
    def best(self) -> PlannedGroup:
        return self.groups.get(BEST_ARM, self.groups[CONTROL_ARM])


def plan_step(
    log: ArmLog,
    fields: Sequence[str],
    control: PrebidRuleSet,
    previous_best: PrebidRuleSet,
    limits: RuleLimits,
    config: OptimizeConfig,
) -> StepPlan:
    """Learn revenue against floor from the last `LEARNING_DAYS` of `log`, and plan the next test.

    Args:
        log: The requests so far, without the days whose split is invalid.
        fields: The Prebid fields of the rules.
        control: The floors against which every guardrail is measured.
        previous_best: The best rules of the previous step, or `control` in the first.
        limits: The limits of each model group.
        config: The guardrails.
    """
    log = log.select_recent_days(LEARNING_DAYS)
    segments = Segments.from_log(log, fields)
    control_floors, previous_floors = (to_micros(segments.match_floors(rules)) for rules in (control, previous_best))
    distributions, response = fit_response(log, segments, control_floors)
    forecaster = Forecaster(distributions, response, distributions.find_nearest_cells(control_floors))
    planner = RulePlanner(RuleSelector(segments.keys, limits), forecaster)
    previous_cells = distributions.find_nearest_cells(previous_floors)

    monitored_log = log.select_recent_days(MONITORING_DAYS)
    if response.change_day is not None:
        monitored_log = monitored_log.select_after(response.change_day * MICROSECONDS_PER_DAY - 1)
    measured = measure_best_rules(monitored_log)
    previous_forecast = forecaster.compare_with_control(previous_cells)
    reason: StepReason
    if measured.is_losing or previous_forecast.lift + 3 * previous_forecast.standard_error < -_MIN_LIFT:
        best_rules, reason = None, "rules lost"
    else:
        max_fill_loss = config.max_fill_loss - _measure_fill_error(log, previous_forecast)
        best_rules, reason = _select_best_rules(planner, previous_cells, max_fill_loss, config)

    best_cells = forecaster.control_cells if best_rules is None else best_rules.segment_cells
    selections = _select_exploring_rules(planner, best_cells) | ({} if best_rules is None else {BEST_ARM: best_rules})
    forecasts = {name: forecaster.compare_with_control(rules.segment_cells) for name, rules in selections.items()}
    is_proven = best_rules is not None and measured.is_winning and forecasts[BEST_ARM].pessimistic_lift > 0
    weights = allocate_weights(forecasts, config, is_proven=is_proven)

    control_forecast = forecaster.compare_with_control(forecaster.control_cells)
    groups = {CONTROL_ARM: PlannedGroup(control, weights[CONTROL_ARM], forecaster.control_cells, control_forecast)}
    for name in (BEST_ARM, LOWER_ARM, HIGHER_ARM, UNFLOORED_ARM):
        if name in weights or (name == BEST_ARM and name in selections):
            rule_cells, cells = selections[name]
            floors = {key: int(distributions.floors[cell]) / MICROS_PER_CPM for key, cell in rule_cells.items()}
            rules = PrebidRuleSet(list(fields), floors)
            groups[name] = PlannedGroup(rules, weights.get(name, 0), cells, forecasts[name])
    return StepPlan(groups, reason, is_proven, previous_cells, segments, forecaster, config)


def _select_best_rules(
    planner: RulePlanner, previous_cells: Array, max_fill_loss: float, config: OptimizeConfig
) -> tuple[SelectedRules | None, StepReason]:
    if planner.forecaster.distributions.is_censored:
        return None, "no unfloored traffic"
    best = planner.select_best_rules(previous_cells, max(max_fill_loss, 0), config.max_floor_change)
    if best is None:
        return None, "no rules within the limits"
    if planner.forecaster.compare_with_control(best.rules.segment_cells).lift < _MIN_LIFT:
        return None, "no gain" if planner.forecaster.response.request_count else "no test"
    if best.is_limited_by_change:
        return best.rules, "change limit"
    return best.rules, "fill limit" if best.is_limited_by_fill else "learned"


def _measure_fill_error(log: ArmLog, previous_forecast: RuleForecast) -> float:
    """Return the fill that the best rules lost on the last day beyond their forecast and beyond noise."""
    fill = measure_best_rules(log.select_recent_days(1)).fill
    if fill is None or fill.standard_error is None:
        return 0
    return max(-fill.estimate - 2 * fill.standard_error - previous_forecast.fill_loss, 0)


def _select_exploring_rules(planner: RulePlanner, best_cells: Array) -> dict[str, SelectedRules]:
    distributions, control_cells = planner.forecaster.distributions, planner.forecaster.control_cells
    center_floors = distributions.floors[
        np.maximum(best_cells, distributions.find_quantile_cells(_EXPLORATION_QUANTILE))
    ]
    selections = {
        name: planner.approximate_floors(center_floors * multiple) for name, multiple in _EXPLORATION_MULTIPLES.items()
    }
    # The response is measured against unfloored traffic, so a control that has floors needs such a group beside it.
    if find_effective_floors(distributions.floors[control_cells]) @ distributions.traffic_shares > MAX_FLOORED_SHARE:
        catch_all = (WILDCARD,) * len(planner.selector.segments[0])
        selections[UNFLOORED_ARM] = SelectedRules({catch_all: 0}, np.zeros_like(control_cells))
    return selections
