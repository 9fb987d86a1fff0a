"""Renders a floor test, or the latest step of the floor loop, as one self-contained HTML page."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from bidreplay.engine.floor_tests.analysis import DAY_BREAKDOWN
from bidreplay.report.floor_tests.results import AnalysisResult, StepRecord
from bidreplay.report.floor_tests.sentences import (
    format_conclusion,
    format_headline,
    format_interval,
    format_lift,
    iter_step_reasons,
)
from bidreplay.report.floor_tests.tables import (
    build_arm_table,
    build_breakdown_table,
    build_change_table,
    build_group_table,
    build_history_table,
)
from bidreplay.report.formatting import format_percent
from bidreplay.report.web.charts.axes import Axis
from bidreplay.report.web.charts.base import Chart, ChartSeries, LabeledPoint
from bidreplay.report.web.render import load_environment

_TEMPLATE_NAME = "floor_test.html"


def render_test_page(result: AnalysisResult) -> str:
    return load_environment().get_template(_TEMPLATE_NAME).render(test=_build_test_context(result), step=None)


def render_step_page(steps: Sequence[StepRecord], analysis: AnalysisResult | None) -> str:
    """Render the last of `steps`, with the analysis of the test so far and the loop's history."""
    step = steps[-1]
    step_context = {
        "number": step["step"],
        "reasons": list(iter_step_reasons(step)),
        "setup": step["setup"],
        "group_table": build_group_table(step, steps[-2] if len(steps) > 1 else None),
        "change_table": build_change_table(step),
        "history_table": build_history_table(steps),
        "curve_chart": _build_curve_chart(step),
    }
    test_context = None if analysis is None else _build_test_context(analysis)
    return load_environment().get_template(_TEMPLATE_NAME).render(test=test_context, step=step_context)


def _build_test_context(result: AnalysisResult) -> dict[str, Any]:
    lifts = {name: arm["lift"] for name, arm in result["arms"].items() if name != result["control"]}
    limits = [abs(limit) for lift in lifts.values() for limit in (lift["low"], lift["high"]) if limit is not None]
    return {
        "headline": format_headline(result),
        "conclusion": format_conclusion(result),
        "is_valid": result["split"]["ok"],
        "has_winner": any(arm["verdict"] == "better" for arm in result["arms"].values()),
        "request_count": sum(arm["requests"] for arm in result["arms"].values()),
        "arm_table": build_arm_table(result),
        "intervals": [
            {
                "name": name,
                "verdict": result["arms"][name]["verdict"],
                "label": format_lift(lift["estimate"]),
                "interval_label": format_interval(lift),
                **lift,
            }
            for name, lift in lifts.items()
            if lift["low"] is not None
        ],
        "max_lift": max(limits, default=0) or 1,
        "daily_chart": _build_daily_chart(result),
        "breakdown_tables": [build_breakdown_table(name, rows) for name, rows in result["breakdowns"].items()],
    }


def _build_daily_chart(result: AnalysisResult) -> Chart:
    series = []
    for color_index, name in enumerate(name for name in result["arms"] if name != result["control"]):
        points = []
        for row in result["breakdowns"].get(DAY_BREAKDOWN, []):
            lift = row["lifts"][name]
            if row["value"] and lift["estimate"] is not None and lift["low"] is not None:
                day_start = datetime.fromisoformat(row["value"]).replace(tzinfo=UTC).timestamp()
                tooltip = f"{name}: {format_lift(lift['estimate'])} ({format_interval(lift)})"
                points.append(LabeledPoint((day_start, lift["estimate"]), tooltip))
        series.append(ChartSeries.from_labeled_points(name, color_index, points))
    caption = "One day alone is noisy. The verdict rests on all days together."
    axes = Axis("Day (UTC)", "date"), Axis("Lift (%)", "percent", includes_zero=True)
    omitted_names = [entry.label for entry in series if not entry.points]
    return Chart("Lift by day", caption, *axes, series, omitted_names, "too few requests on any day")


def _build_curve_chart(step: StepRecord) -> Chart:
    curve = step["curve"]
    points = [
        LabeledPoint((quantile, lift), f"Above {format_percent(quantile)} of bids: {format_lift(lift)}")
        for quantile, lift in zip(curve["quantiles"], curve["lifts"], strict=True)
    ]
    unresponsive_points = list(zip(curve["quantiles"], curve["unresponsive_lifts"], strict=True))
    return Chart(
        "Revenue against floor",
        "The forecast if each segment's floor is above the same share of its unfloored top bids.",
        Axis("Top bids below the floor", "percent"),
        Axis("Lift over the control (estimate)", "percent", includes_zero=True),
        [
            ChartSeries.from_labeled_points("With the measured response", 0, points),
            ChartSeries("If buyers ignored floors", None, unresponsive_points, "dashed"),
        ],
    )
