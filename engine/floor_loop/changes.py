"""Describes a step's plan with the figures that explain it. The keys are stored in the loop's history."""

from typing import TypedDict

import numpy as np

from bidreplay.engine.auction.arms import CONTROL_ARM
from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.floor_loop.step import StepPlan
from bidreplay.engine.floor_tests.analysis import BEST_ARM
from bidreplay.engine.floors.prebid.rules import WILDCARD

_CURVE_QUANTILES = np.linspace(0, 0.5, 11)


class GroupSummary(TypedDict):
    """A model group's forecast against the control. Lifts and losses are relative: 0.02 is 2%."""

    weight: int
    """In percent."""
    rules: int
    mean_floor: float
    """As a CPM."""
    lift: float
    pessimistic_lift: float
    fill_loss: float


class RuleChange(TypedDict):
    """A rule of the best floors, with means over the traffic that it matches. Floors and bids are CPMs."""

    rule: str
    traffic_share: float
    previous_floor: float
    floor: float
    median_bid: float
    """Without a floor."""
    raised_share: float | None
    """Of the top bids that would be below the floor, the share that buyers raise to meet it."""
    lift: float
    """The forecast revenue relative to that under `previous_floor`."""


class RevenueCurve(TypedDict):
    """The forecast lift over the control if every floor is at the same quantile of its segment's bids."""

    quantiles: list[float]
    lifts: list[float]
    unresponsive_lifts: list[float]
    """The lifts if buyers ignored floors."""


def summarize_groups(plan: StepPlan) -> dict[str, GroupSummary]:
    distributions = plan.forecaster.distributions
    return {
        name: GroupSummary(
            weight=group.weight,
            rules=len(group.rules.floors),
            mean_floor=float(distributions.floors[group.cells] @ distributions.traffic_shares) / MICROS_PER_CPM,
            lift=group.forecast.lift,
            pessimistic_lift=group.forecast.pessimistic_lift,
            fill_loss=0.0 if name == CONTROL_ARM else group.forecast.fill_loss,
        )
        for name, group in plan.groups.items()
    }


def list_rule_changes(plan: StepPlan) -> list[RuleChange]:
    """Return the best rules under which some segment's floor changes, in descending order of traffic."""
    forecaster, distributions = plan.forecaster, plan.forecaster.distributions
    cells, previous_cells, segment_indices = plan.best.cells, plan.previous_cells, np.arange(len(plan.segments))
    catch_all = (WILDCARD,) * len(plan.segments.fields)
    rules = [plan.best.rules.find_rule(key) if BEST_ARM in plan.groups else None for key in plan.segments.keys]
    rule_names, rule_indices = np.unique(["|".join(rule or catch_all) for rule in rules], return_inverse=True)
    traffic_shares = np.bincount(rule_indices, distributions.traffic_shares)

    def compute_means(values: Array) -> Floats:
        return np.asarray(np.bincount(rule_indices, values * distributions.traffic_shares) / traffic_shares)

    def compute_floor_means(floor_cells: Array) -> Floats:
        return compute_means(distributions.floors[floor_cells] / MICROS_PER_CPM)

    met_shares = distributions.survival[segment_indices, cells]
    missed_shares = compute_means(distributions.survival[:, 0] - met_shares)
    raised_shares = compute_means(forecaster.fills[segment_indices, cells] - met_shares)
    revenues, previous_revenues = (
        compute_means(forecaster.revenues[segment_indices, c]) for c in (cells, previous_cells)
    )
    floors, previous_floors = compute_floor_means(cells), compute_floor_means(previous_cells)
    median_bids = compute_floor_means(distributions.find_quantile_cells(0.5))
    changes = [
        RuleChange(
            rule=str(rule_names[index]),
            traffic_share=float(traffic_shares[index]),
            previous_floor=float(previous_floors[index]),
            floor=float(floors[index]),
            median_bid=float(median_bids[index]),
            raised_share=float(max(raised_shares[index], 0) / missed_shares[index]) if missed_shares[index] else None,
            lift=float(revenues[index] / previous_revenues[index] - 1) if previous_revenues[index] > 0 else 0,
        )
        for index in np.flatnonzero(compute_means(cells != previous_cells))
    ]
    return sorted(changes, key=lambda change: -change["traffic_share"])


def compute_revenue_curve(plan: StepPlan) -> RevenueCurve:
    forecaster = plan.forecaster
    cells = [forecaster.distributions.find_quantile_cells(quantile) for quantile in _CURVE_QUANTILES.tolist()]

    def compute_lifts(revenues: Floats) -> list[float]:
        control_revenue = forecaster.sum_curve(revenues, forecaster.control_cells)
        return [forecaster.sum_curve(revenues, quantile_cells) / control_revenue - 1 for quantile_cells in cells]

    return RevenueCurve(
        quantiles=_CURVE_QUANTILES.round(2).tolist(),
        lifts=compute_lifts(forecaster.revenues),
        unresponsive_lifts=compute_lifts(forecaster.unresponsive_revenues),
    )
