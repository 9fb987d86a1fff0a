"""Renders a run's metrics as one self-contained HTML page, which needs no network."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache, partial
from importlib.resources import files
from typing import Any

import jinja2

from bidreplay.engine.analysis.breakdowns import Breakdown, compute_breakdowns
from bidreplay.engine.analysis.candidates import VERDICT_RANKS, group_comparable_policies
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.core.columns import PolicyId
from bidreplay.report import formatting
from bidreplay.report.explanations import MAX_RELATIVE_DIFFERENCE, format_baseline_name, index_verdicts
from bidreplay.report.price_basis import format_basis_suffix
from bidreplay.report.results import RunResults
from bidreplay.report.row_counts import format_row_counts
from bidreplay.report.summary import Verdict
from bidreplay.report.tables import IN_SAMPLE_WARNING, build_tables
from bidreplay.report.verdict_tables import build_verdict_tables
from bidreplay.report.web.charts.base import COLOR_COUNT
from bidreplay.report.web.charts.bidders import build_bidder_chart_groups, build_budget_chart, find_large_portfolios
from bidreplay.report.web.charts.calibration import build_calibration_chart
from bidreplay.report.web.charts.floors import build_floor_chart_groups, build_frontier_chart


def render_report(run_metrics: RunMetrics) -> str:
    """Return the HTML of a finished run's report."""
    return load_environment().get_template("page.html").render(build_run_context(run_metrics))


def build_run_context(run_metrics: RunMetrics) -> dict[str, Any]:
    """Return the variables of run.html. The run's metadata must have arrived."""
    assert run_metrics.metadata is not None
    run_metadata, diagnostics = run_metrics.metadata["setting"], run_metrics.metadata["trust"]
    results = RunResults.from_run_metrics(run_metrics)
    currency_name = formatting.format_currency_name(results.currency)
    verdicts = _rank_verdicts(run_metrics, results)
    row_counts = run_metrics.progress["events"] if run_metrics.progress else None
    undetermined_shares = {
        name: (metrics["fill"]["high"] or 0.0) - (metrics["fill"]["low"] or 0.0)
        for name, metrics in results.floors.items()
    }
    budget_shares = {
        name + format_basis_suffix(metrics): share
        for name, metrics in results.bidders.items()
        # The window's budget is only a cap on a flight that has its own.
        if (share := metrics["budget_used"]) is not None and not metrics.get("flight", {}).get("budget")
    }
    return {
        "run": run_metrics,
        "run_metadata": run_metadata,
        "diagnostics": diagnostics,
        "currency": results.currency,
        "row_counts": row_counts
        and format_row_counts(row_counts, run_metrics.parse_experiment(), run_metadata["trained_on"]),
        "recommendations": results.recommendations,
        "verdicts_by_section": results.verdicts,
        "verdicts": verdicts,
        "verdict_tables": build_verdict_tables(run_metrics, verdicts),
        "tables": build_tables(results),
        "frontier_chart": build_frontier_chart(run_metrics),
        "floor_chart_groups": build_floor_chart_groups(
            run_metrics, results.verdicts, run_metadata["timezone"], currency_name
        ),
        "undetermined_shares": undetermined_shares,
        "budget_shares": budget_shares,
        "budget_chart": build_budget_chart(run_metrics, currency_name),
        "bidder_chart_groups": build_bidder_chart_groups(run_metrics, results.currency),
        "large_portfolios": find_large_portfolios(run_metrics),
        "breakdowns": _select_breakdowns(run_metrics, list(verdicts)),
        "calibration_chart": build_calibration_chart(diagnostics["clicks"]),
    }


def _rank_verdicts(run_metrics: RunMetrics, results: RunResults) -> dict[PolicyId, Verdict]:
    """Order the policies by side, then by comparable group with the recommended one first, then from best to worst."""
    verdicts = index_verdicts(results.verdicts)
    recommended_policies = {
        PolicyId.from_record(entry["section"], name)
        for entry in results.recommendations.values()
        for name in entry["candidates"]
    }
    groups = group_comparable_policies(run_metrics, verdicts)
    groups.sort(key=lambda group: (group[0].side != "floors", group[0] not in recommended_policies))
    return {policy: verdicts[policy] for group in groups for policy in group}


def _select_breakdowns(run_metrics: RunMetrics, ranked_policies: Sequence[PolicyId]) -> list[Breakdown]:
    """Order breakdowns like `ranked_policies`. One without a baseline is included only if its side has no verdicts."""
    ranks = {policy: rank for rank, policy in enumerate(ranked_policies)}
    judged_sections = {policy.record_side for policy in ranked_policies}
    breakdowns = [
        breakdown
        for breakdown in compute_breakdowns(run_metrics)
        if breakdown.baseline or breakdown.policy.record_side not in judged_sections
    ]
    return sorted(breakdowns, key=lambda breakdown: ranks.get(breakdown.policy, len(ranks)))


@cache
def load_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bidreplay.report.web"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "capitalize_first": formatting.capitalize_first,
        "format_amount": formatting.format_amount,
        "format_names": formatting.format_names,
        "mark_figure": formatting.mark_figure,
        "format_baseline_name": format_baseline_name,
        "format_metric_name": formatting.format_metric_name,
        "format_percent": formatting.format_percent,
        "format_signed_amount": partial(formatting.format_signed, formatter=formatting.format_amount),
        "format_signed_percent": partial(formatting.format_signed, formatter=formatting.format_percent),
        "format_signed_range": partial(formatting.format_signed_range, formatter=formatting.format_amount),
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.tests["verdict_badge"] = lambda cell: isinstance(cell, formatting.VerdictBadge)
    script = (files("bidreplay.report.web") / "templates/page.js").read_text("utf-8")
    script_digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {
        "PAGE_SCRIPT": script,
        "PAGE_SCRIPT_HASH": f"sha256-{script_digest}",
        "COLOR_COUNT": COLOR_COUNT,
        "IN_SAMPLE_WARNING": IN_SAMPLE_WARNING,
        "MAX_RELATIVE_DIFFERENCE": MAX_RELATIVE_DIFFERENCE,
        "VERDICT_RANKS": VERDICT_RANKS,
    }
    return environment
