"""Builds the tables in which each verdict stands beside the figures that it compares."""

from collections import defaultdict

from bidreplay.engine.analysis.intervals import CONFIDENCE_LEVEL
from bidreplay.engine.analysis.measures import MeasureName
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.metrics.schema import Bounds
from bidreplay.report.explanations import format_compared_baseline, select_effect_size
from bidreplay.report.formatting import (
    MISSING_VALUE,
    Formatter,
    VerdictBadge,
    format_amount,
    format_metric_name,
    format_percent,
    format_range,
    format_signed_range,
    mark_figure,
)
from bidreplay.report.price_basis import format_basis_suffix
from bidreplay.report.summary import Verdict
from bidreplay.report.tables import Row, TableData, build_table

_NAME_HEADERS = {"floors": "Floor", "bidders": "Bidder", "portfolios": "Portfolio"}
_TITLE_PHRASES = {"Baseline": ", against {}", "Window\nbudget": ", at a budget of {} per window"}


def build_verdict_tables(run_metrics: RunMetrics, verdicts: dict[PolicyId, Verdict]) -> dict[str, TableData]:
    """Return a table for each kind of policy and measure, by id, so that no column mixes money with clicks."""
    rows: dict[tuple[str, MeasureName | None], list[Row]] = defaultdict(list)
    for policy, verdict in verdicts.items():
        rows[policy.record_side, verdict["measure"]].append((policy.name, _format_cells(run_metrics, policy, verdict)))
    return {
        f"{section}-{measure}-{number}": _build_verdict_table(section, measure, table_rows)
        for (section, measure), measure_rows in rows.items()
        for number, table_rows in enumerate(_split_by_title(measure_rows), 1)
    }


def _split_by_title(rows: list[Row]) -> list[list[Row]]:
    """Split `rows` by baseline and budget, unless that would leave about one row in each table."""
    groups = defaultdict(list)
    for name, cells in rows:
        groups[tuple(cells[header] for header in _TITLE_PHRASES)].append((name, cells))
    return list(groups.values()) if 2 * len(groups) <= len(rows) else [rows]


def _build_verdict_table(section: str, measure: MeasureName | None, rows: list[Row]) -> TableData:
    """Build a table whose one note is its title. The title replaces the columns that have one value in all rows."""
    title = f"{section.capitalize()} by {format_metric_name(measure)}" if measure else section.capitalize()
    common_headers = []
    for header, template in _TITLE_PHRASES.items():
        values = {cells[header] for _, cells in rows}
        if len(values) == 1 and values != {MISSING_VALUE}:
            title += template.format(*values)
            common_headers.append(header)
    return build_table(_NAME_HEADERS[section], rows, [title], common_headers)


def _format_cells(run_metrics: RunMetrics, policy: PolicyId, verdict: Verdict) -> dict[str, str]:
    def format_figure(bounds: Bounds | None, formatter: Formatter, *, is_signed: bool = False) -> str:
        if bounds is None or (bounds["low"] is None and bounds["high"] is None):
            return MISSING_VALUE
        text = (format_signed_range if is_signed else format_range)(bounds, formatter)
        if verdict["basis"] in {"exact", "bounds"} and not is_signed:
            # A total can have bounds although its unknown part cancels in the difference, and conversely.
            return mark_figure(text, "exact" if bounds["low"] == bounds["high"] else "bounds")
        return mark_figure(text, verdict["basis"])

    baseline = run_metrics.get_baseline(policy)
    assert baseline is not None
    effect = select_effect_size(verdict)
    measure_name = format_metric_name(verdict["measure"] or "result")
    budget = run_metrics.get_bidder_totals(policy)["budget"] if policy.side == "bidders" else None
    interval = format_figure(effect.interval, effect.formatter, is_signed=True)
    baseline_value = format_figure(verdict["baseline_value"], format_amount)
    is_baseline_measured = policy.side == "bidders" and not format_basis_suffix(run_metrics.get_bidder_totals(baseline))
    return {
        "Verdict": VerdictBadge(verdict["verdict"]),
        "Change": format_figure(effect.difference if effect.is_relative else None, format_percent, is_signed=True),
        "Difference": format_figure(verdict["difference"], format_amount, is_signed=True),
        f"{CONFIDENCE_LEVEL:.0%} interval": str(interval) if verdict["basis"] == "bounds" else interval,
        measure_name.capitalize().replace(" ", "\n"): format_figure(verdict["value"], format_amount),
        f"Baseline's\n{measure_name.split()[-1]}": str(baseline_value) if is_baseline_measured else baseline_value,
        "Break-even\nshading": format_percent(verdict["break_even_shading"]),
        "Baseline": format_compared_baseline(baseline, verdict),
        "Window\nbudget": format_amount(budget),
    }
