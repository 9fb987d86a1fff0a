"""Builds the tables of a floor test and of a step, which both the terminal and the HTML report display."""

from collections.abc import Sequence

from bidreplay.engine.auction.arms import CONTROL_ARM
from bidreplay.engine.floor_loop.log_checks import format_time
from bidreplay.engine.floor_tests.analysis import BEST_ARM, DAY_BREAKDOWN, BreakdownRow, LiftInterval
from bidreplay.report.floor_tests.results import AnalysisResult, StepRecord
from bidreplay.report.floor_tests.sentences import (
    INTERVAL_LABEL,
    format_interval,
    format_lift,
    format_needed_traffic,
    iter_test_notes,
)
from bidreplay.report.formatting import MISSING_VALUE, VerdictBadge, format_amount, format_percent, mark_figure
from bidreplay.report.tables import TableData


def build_arm_table(result: AnalysisResult) -> TableData:
    headers = ["Arm", "Verdict", "Revenue per\n1,000 requests", "Lift", INTERVAL_LABEL, "Fill", "Requests"]
    rows = []
    for name, arm in result["arms"].items():
        is_control = name == result["control"]
        lift_cells = ["", ""] if is_control else [format_lift(arm["lift"]["estimate"]), format_interval(arm["lift"])]
        revenue, traffic_cells = (
            f"{arm['revenue_per_thousand']:,.3f}",
            [format_percent(arm["fill"]), f"{arm['requests']:,}"],
        )
        rows.append([name, VerdictBadge(arm["verdict"]), revenue, *lift_cells, *traffic_cells])
    needed_cells = list(map(format_needed_traffic, result["arms"].values()))
    if set(needed_cells) != {MISSING_VALUE}:
        headers.append("More requests\nneeded")
        rows = [[*row, cell] for row, cell in zip(rows, needed_cells, strict=True)]
    return TableData(headers, rows, list(iter_test_notes(result)))


def build_breakdown_table(name: str, rows: Sequence[BreakdownRow]) -> TableData:
    def format_cell(lift: LiftInterval) -> str:
        return MISSING_VALUE if lift["low"] is None else f"{format_lift(lift['estimate'])} ({format_interval(lift)})"

    if name != DAY_BREAKDOWN:
        rows = sorted(rows, key=lambda row: (not row["value"], -row["requests"]))
    cells = [
        [row["value"] or "(other)", f"{row['requests']:,}", *map(format_cell, row["lifts"].values())] for row in rows
    ]
    return TableData([name, "Requests", *rows[0]["lifts"]], cells, [])


def build_group_table(step: StepRecord, previous_step: StepRecord | None) -> TableData:
    headers = ["Model group", "Weight", "Previous\nweight", "Rules", "Mean\nfloor"]
    headers += ["Forecast\nlift", "Pessimistic\nlift", "Forecast\nfill change"]
    previous_groups = previous_step["groups"] if previous_step else {}
    rows = []
    for name, group in step["groups"].items():
        previous_weight = f"{previous_groups[name]['weight']}%" if name in previous_groups else MISSING_VALUE
        forecasts = group["lift"], group["pessimistic_lift"], -group["fill_loss"]
        forecast_cells = ["" if name == CONTROL_ARM else _format_forecast(forecast) for forecast in forecasts]
        rule_cells = [str(group["rules"]), format_amount(group["mean_floor"])]
        rows.append([name, f"{group['weight']}%", previous_weight, *rule_cells, *forecast_cells])
    if previous_step is None:
        headers, *rows = [[*row[:2], *row[3:]] for row in (headers, *rows)]
    return TableData(headers, rows, ["Forecasts are estimates against the control. Floors are CPMs."])


def build_change_table(step: StepRecord) -> TableData:
    headers = ["|".join(step["fields"]), "Traffic", "Median bid", "Previous floor", "New floor"]
    headers += ["Low bids raised", "Forecast gain"]
    rows = [
        [
            change["rule"],
            format_percent(change["traffic_share"]),
            *map(format_amount, (change["median_bid"], change["previous_floor"], change["floor"])),
            mark_figure(format_percent(change["raised_share"]), "estimate"),
            _format_forecast(change["lift"]),
        ]
        for change in step["changes"]
    ]
    notes = [
        'The median bid is the top bid without a floor. "Low bids raised" is the estimated share of the top bids below '
        "the new floor that buyers raise to meet it. The gain is against the previous floor, which is a mean where "
        "several rules applied. A negative gain buys fill, or frees a rule for a better use."
    ]
    return TableData(headers, rows, notes)


def build_history_table(steps: Sequence[StepRecord]) -> TableData:
    rows = []
    for step in reversed(steps):
        best = step["groups"].get(BEST_ARM)
        weights = [f"{group['weight']}%" if group else MISSING_VALUE for group in (step["groups"][CONTROL_ARM], best)]
        forecast = _format_forecast(best["lift"] if best else None)
        rows.append([f"Step {step['step']}", format_time(step["log_end"]), *weights, forecast, step["reason"]])
    return TableData(["Step", "Logs up to", "Control", "Best rules", "Forecast lift", "Outcome"], rows, [])


def _format_forecast(lift: float | None) -> str:
    return mark_figure(format_lift(lift), "estimate")
