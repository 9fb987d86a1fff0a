"""Builds the charts of floor policies."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.core.columns import LOGGED_FLOORS, PolicyId
from bidreplay.engine.metrics.floors import SHADINGS
from bidreplay.engine.metrics.records import is_floor_metrics
from bidreplay.report.formatting import format_amount, format_percent, format_range
from bidreplay.report.summary import Verdicts
from bidreplay.report.web.charts.axes import Axis
from bidreplay.report.web.charts.base import (
    Chart,
    ChartGroup,
    ChartSeries,
    LabeledPoint,
    get_sweep_name,
    split_chart_groups,
)

_LOGGED_FLOORS_LABEL = "logged floors"
_MAX_COVERAGE_POINT_COUNT = 64
_MIN_SHADING_AXIS_LIMIT = 0.3
_SHADING_AXIS_HEADROOM = 1.3
"""The shading axis extends to this multiple of the largest break-even shading."""


def build_frontier_chart(run_metrics: RunMetrics) -> Chart:
    """Plot each floor policy's captured floor against its minimum fill, with one line for each sweep."""
    points_by_sweep: dict[str | None, list[LabeledPoint]] = defaultdict(list)
    for policy, record in run_metrics.totals.items():
        metrics = record["figures"]
        if not is_floor_metrics(metrics) or metrics["captured"] is None:
            continue
        fill, captured = metrics["fill"], metrics["captured"]
        tooltip = f"{policy.name}: fill {format_range(fill, format_percent)}, captured {format_amount(captured)}"
        sweep_name = None if policy.is_implicit else get_sweep_name(policy.name)
        points_by_sweep[sweep_name].append(LabeledPoint((fill["low"] or 0, captured), tooltip))

    series = [
        ChartSeries.from_labeled_points(sweep_name or _LOGGED_FLOORS_LABEL, color_index if sweep_name else None, points)
        for color_index, (sweep_name, points) in enumerate(points_by_sweep.items())
    ]
    return Chart(
        "Fill against captured floor",
        "Up and to the right is better. A line connects the policies of one sweep.",
        Axis("Minimum fill (% of all events)", "percent"),
        Axis("Captured floor (CPM)", includes_zero=True),
        series,
        [name for name, metrics in run_metrics.get_metrics("floors").items() if metrics["captured"] is None],
        "no sale with an exact price",
    )


def build_floor_chart_groups(
    run_metrics: RunMetrics, verdicts: Verdicts, timezone: str, currency: str
) -> list[ChartGroup]:
    """Build the coverage and shading charts for each group of the experiment's floor policies."""
    groups = []
    for policies in split_chart_groups([PolicyId("floors", name) for name in run_metrics.get_metrics("floors")]):
        plotted_policies = [policy for policy in policies if policy in run_metrics.details]
        coverage_chart = _build_coverage_chart(run_metrics, plotted_policies, timezone)
        shading_chart = Chart(
            "Revenue against buyer shading",
            "The minimum revenue if buyers shade by this much and raise their bids to the floor. A dot is break-even.",
            Axis("Assumed shading (% off a buyer's value)", "percent"),
            Axis(f"Revenue ({currency})"),
            list(_iter_shading_series(run_metrics, verdicts, plotted_policies)),
            [policy.name for policy in plotted_policies if not run_metrics.details[policy]["curve"]],
        )
        groups.append(ChartGroup(policies, [coverage_chart, shading_chart]))
    return groups


def _build_coverage_chart(run_metrics: RunMetrics, policies: Sequence[PolicyId], timezone: str) -> Chart:
    if any(run_metrics.series[policy].has_time_windows for policy in policies):
        x_axis = Axis(f"Time ({timezone})", "time", timezone=timezone)
    else:
        x_axis = Axis("Events replayed (count)", includes_zero=True)
    series: list[ChartSeries] = []
    for color_index, policy in enumerate(policies):
        series.extend(_iter_coverage_series(run_metrics, policy, color_index))
    return Chart(
        "Coverage over time",
        "PICP, or fill where that is the target. A dashed line is the target: 1 - risk.",
        x_axis,
        Axis("Covered (% of events)", "percent"),
        series,
        [entry.label for entry in series if not entry.points],
        "no exact price in a full window",
    )


def _iter_coverage_series(run_metrics: RunMetrics, policy: PolicyId, color_index: int) -> Iterator[ChartSeries]:
    window_series = run_metrics.series[policy]
    span_length = window_series.span_length
    spans = window_series.compute_span_sums(span_length)
    while np.count_nonzero(spans["window_count"]) > _MAX_COVERAGE_POINT_COUNT:
        span_length *= 2
        spans = window_series.compute_span_sums(span_length)

    criteria = run_metrics.details[policy]["terms"]
    if criteria["target"] == "fill":
        numerators, denominators = spans["sold_count"], spans["events"]
    else:
        numerators, denominators = spans["covered_count"], spans["evaluated_count"]
    has_events = denominators > 0
    midpoints = spans["midpoint"][has_events] / spans["window_count"][has_events]
    coverages = numerators[has_events] / denominators[has_events]
    points = list(zip(midpoints, coverages, strict=True))
    yield ChartSeries(policy.name, color_index, points, "line" if len(points) > 1 else "dots")

    if criteria["risk"] is not None and points:
        target = 1 - criteria["risk"]
        target_line = [(midpoints[0], target), (midpoints[-1], target)]
        yield ChartSeries(f"Target of {policy.name}", color_index, target_line, "dashed", is_in_legend=False)


def _iter_shading_series(
    run_metrics: RunMetrics, verdicts: Verdicts, policies: Sequence[PolicyId]
) -> Iterator[ChartSeries]:
    break_even_shadings = {policy: _get_break_even_shading(run_metrics, verdicts, policy) for policy in policies}
    shadings = _select_shadings(max((shading or 0 for shading in break_even_shadings.values()), default=0))

    if LOGGED_FLOORS in run_metrics.details and (logged_curve := run_metrics.details[LOGGED_FLOORS]["curve"]):
        yield ChartSeries(_LOGGED_FLOORS_LABEL, None, list(zip(shadings, logged_curve, strict=False)), "dashed")
    for color_index, policy in enumerate(policies):
        curve = run_metrics.details[policy]["curve"]
        if not curve:
            continue
        yield ChartSeries(policy.name, color_index, list(zip(shadings, curve, strict=False)))

        shading = break_even_shadings[policy]
        if shading is not None and shading <= shadings[-1]:
            baseline_curve = run_metrics.details[run_metrics.get_baseline(policy) or LOGGED_FLOORS]["curve"] or curve
            point = shading, float(np.interp(shading, SHADINGS, baseline_curve))
            tooltip = f"{policy.name} breaks even at {format_percent(shading)}"
            yield ChartSeries("Break-even", color_index, [point], "dots", [tooltip], is_in_legend=False)


def _get_break_even_shading(run_metrics: RunMetrics, verdicts: Verdicts, policy: PolicyId) -> float | None:
    """Prefer the verdict's value, which is relative to the policy's baseline and not to the logged prices."""
    verdict = verdicts["floors"].get(policy.name)
    if verdict and verdict["break_even_shading"] is not None:
        return verdict["break_even_shading"]
    return run_metrics.get_floor_totals(policy)["break_even_shading"]


def _select_shadings(max_break_even_shading: float) -> list[float]:
    """Return the leading part of `SHADINGS` to plot, which ends at a multiple of 10%."""
    axis_limit = max(_MIN_SHADING_AXIS_LIMIT, _SHADING_AXIS_HEADROOM * max_break_even_shading)
    rounded_limit = math.ceil(axis_limit * 10) / 10
    return [shading for shading in SHADINGS if shading <= rounded_limit]
