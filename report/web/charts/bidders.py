"""Builds the charts of bidders."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.core.arrays import subsample_evenly
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.metrics.bidder_sums import SPEND_INTERVAL_COUNT
from bidreplay.engine.metrics.records import get_price_basis
from bidreplay.engine.metrics.schema import CumulativeBidderMetrics
from bidreplay.report.formatting import (
    format_amount,
    format_currency_name,
    format_metric_name,
    format_money,
    format_percent,
)
from bidreplay.report.price_basis import format_basis_suffix, get_scenarios, select_display_basis
from bidreplay.report.web.charts.axes import Axis
from bidreplay.report.web.charts.base import (
    Chart,
    ChartGroup,
    ChartSeries,
    LabeledPoint,
    Point,
    split_chart_groups,
)

_MAX_EARLY_STOP_MARKER_COUNT = 30
_MAX_DISTRIBUTION_STEP_COUNT = 40
_DISTRIBUTION_CHARTS = (
    ("revenue", "Revenue", "Clicks or conversions times their value. Further right is better."),
    ("spend", "Spend", "A steeper line means steadier spend."),
    ("profit", "Profit", "The lower left end shows the profit of the worst windows."),
)
"""The `WindowSample` field, title and caption of each distribution chart."""
_MAX_CHARTED_CAMPAIGNS = 8
"""A portfolio with more campaigns has charts only as a whole."""

_ValueKey = Literal["clicks", "expected_clicks", "expected_conversions"]


def build_budget_chart(run_metrics: RunMetrics, currency: str) -> Chart:
    """Plot each budgeted bidder's clicks or conversions against its budget, with one line for each sweep."""
    all_bidders = [*run_metrics.get_metrics("bidders").items(), *run_metrics.get_metrics("portfolios").items()]
    bidders = [(name, metrics) for name, metrics in all_bidders if _has_own_budget(metrics)]
    has_pctr = all(metrics["expected_clicks"] is not None for _, metrics in bidders)
    key: _ValueKey = "expected_clicks" if has_pctr else "clicks"
    if bidders and all(metrics.get("hindsight_conversions") for _, metrics in bidders):
        key = "expected_conversions"
    points_by_line: dict[tuple[str, str], list[LabeledPoint]] = defaultdict(list)
    hindsight_by_budget: dict[float, float] = defaultdict(float)
    plotted_names = set()
    for name, metrics in bidders:
        budget = metrics["budget"] or 0
        for suffix, clicks in _select_click_values(metrics, key).items():
            if clicks is not None:
                tooltip = f"{name}{suffix}: {format_amount(clicks)} {format_metric_name(key)}"
                points_by_line[_remove_budget_parameter(name), suffix].append(LabeledPoint((budget, clicks), tooltip))
                plotted_names.add(name)
        if get_price_basis(metrics) != "highest":
            hindsight = metrics["hindsight_conversions" if key == "expected_conversions" else "hindsight_clicks"]
            hindsight_by_budget[budget] = max(hindsight_by_budget[budget], hindsight or 0)

    is_estimated = any(get_price_basis(metrics) == "estimated" for _, metrics in bidders)
    hindsight_label = "hindsight (estimate)" if is_estimated else "hindsight"
    hindsight_points = [
        LabeledPoint((budget, clicks), f"{hindsight_label}: {format_amount(clicks)} {format_metric_name(key)}")
        for budget, clicks in hindsight_by_budget.items()
        if clicks
    ]
    series = [ChartSeries.from_labeled_points(hindsight_label, None, hindsight_points)]
    sweep_names = list(dict.fromkeys(sweep_name for sweep_name, _ in points_by_line))
    for (sweep_name, suffix), points in points_by_line.items():
        series.append(ChartSeries.from_labeled_points(sweep_name + suffix, sweep_names.index(sweep_name), points))
    return Chart(
        "Value against budget",
        "Hindsight knows in advance the prices that the bidders face, and pays no more than those prices."
        if hindsight_points
        else "A line connects bidders that differ only in their budget.",
        Axis(f"Budget per window ({currency})", includes_zero=True),
        Axis(f"{format_metric_name(key).capitalize()} (count)", includes_zero=True),
        # At one budget the chart would be a stack of dots that repeats the table.
        series if len({metrics["budget"] for _, metrics in bidders}) > 1 else [],
        [name for name, _ in all_bidders if name not in plotted_names],
        "no window budget of their own, or no such count",
    )


def _remove_budget_parameter(policy_name: str) -> str:
    """Convert "a[budget=1,scale=2]" to "a[scale=2]"."""
    return re.sub(r"\[budget=[^,\]]*\]|(?<=\[)budget=[^,\]]*,|,budget=[^,\]]*", "", policy_name)


def _has_own_budget(metrics: CumulativeBidderMetrics) -> bool:
    """Return whether a bidder's result is a function of its window's budget, and not of its portfolio or flight."""
    return metrics["budget"] is not None and "portfolio" not in metrics and not metrics.get("flight", {}).get("budget")


def _select_click_values(metrics: CumulativeBidderMetrics, key: _ValueKey) -> dict[str, float | None]:
    """Return the values of `key` to plot, by label suffix. Without an estimate, hidden prices give two values."""
    basis = select_display_basis(metrics)
    if basis == "bounds" and key != "clicks":
        bounds = metrics["bounds"][key]
        return {" (lower bound)": bounds["low"], " (upper bound)": bounds["high"]}
    if basis in {"bounds", "scenarios"}:
        return {f" ({label})": scenario[key] for label, scenario in get_scenarios(metrics).items()}
    return {format_basis_suffix(metrics): metrics[key]}


def _format_series_label(run_metrics: RunMetrics, policy: PolicyId) -> str:
    return policy.name + format_basis_suffix(run_metrics.get_bidder_totals(policy))


def find_large_portfolios(run_metrics: RunMetrics) -> list[str]:
    """Return the portfolios whose campaigns have no charts of their own."""
    bidders = run_metrics.get_metrics("bidders").values()
    campaign_counts = Counter(metrics["portfolio"] for metrics in bidders if "portfolio" in metrics)
    return [name for name, count in campaign_counts.items() if count > _MAX_CHARTED_CAMPAIGNS]


def build_bidder_chart_groups(run_metrics: RunMetrics, currency: str | None) -> list[ChartGroup]:
    """Build the per-window charts. Bidders share a group only if they have the same budget."""
    bidders_by_budget: dict[float | None, list[PolicyId]] = defaultdict(list)
    large_portfolios = find_large_portfolios(run_metrics)
    for policy in sorted(run_metrics.totals, key=lambda policy: not policy.is_portfolio):
        if policy.side == "bidders" and policy in run_metrics.details:
            metrics = run_metrics.get_bidder_totals(policy)
            if metrics.get("portfolio") not in large_portfolios:
                bidders_by_budget[metrics["budget"]].append(policy)

    groups = []
    for budget, bidders in bidders_by_budget.items():
        title = "No budget" if budget is None else f"A budget of {format_money(budget, currency)} per window"
        for policies in split_chart_groups(bidders):
            spend_chart = _build_spend_chart(run_metrics, policies, format_currency_name(currency))
            distribution_charts = _iter_distribution_charts(run_metrics, policies, format_currency_name(currency))
            groups.append(ChartGroup(policies, [spend_chart, *distribution_charts], title))
    return groups


def _build_spend_chart(run_metrics: RunMetrics, policies: Sequence[PolicyId], currency: str) -> Chart:
    series = []
    for color_index, policy in enumerate(policies):
        cumulative_spend = run_metrics.details[policy]["curve"]
        if not cumulative_spend:
            continue
        metrics = run_metrics.get_bidder_totals(policy)
        if color_index == 0 and (budget := metrics["budget"]) is not None:
            series.append(
                ChartSeries(
                    "window budget" if "flight" in metrics else "even pace", None, [(0, 0), (1, budget)], "dashed"
                )
            )
        points = [(index / SPEND_INTERVAL_COUNT, spend) for index, spend in enumerate([0, *cumulative_spend])]
        series.append(ChartSeries(_format_series_label(run_metrics, policy), color_index, points))
        series.append(_build_early_stop_series(run_metrics, policy, color_index))
    return Chart(
        "Spend through the window",
        f"The mean of full windows. Crosses mark up to {_MAX_EARLY_STOP_MARKER_COUNT} windows whose budget ran out.",
        Axis("Elapsed part of the window (%)", "percent"),
        Axis(f"Cumulative spend ({currency})", includes_zero=True),
        series,
        [policy.name for policy in policies if not run_metrics.details[policy]["curve"]],
        "no full window",
    )


def _build_early_stop_series(run_metrics: RunMetrics, policy: PolicyId, color_index: int) -> ChartSeries:
    samples = run_metrics.series[policy].samples
    early_stops = [(sample.ran_out_at, sample.spend) for sample in samples if sample.ran_out_at is not None]
    indices = subsample_evenly(np.arange(len(early_stops)), _MAX_EARLY_STOP_MARKER_COUNT)
    points = [early_stops[index] for index in indices]
    tooltips = [
        f"{policy.name} ran out at {format_percent(elapsed_share)}, after {format_amount(spend)}"
        for elapsed_share, spend in points
    ]
    return ChartSeries(policy.name, color_index, points, "crosses", tooltips, is_in_legend=False)


def _iter_distribution_charts(run_metrics: RunMetrics, policies: Sequence[PolicyId], currency: str) -> Iterator[Chart]:
    if all(len(run_metrics.series[policy].samples) < 2 for policy in policies):
        return
    for field_name, title, caption in _DISTRIBUTION_CHARTS:
        series = []
        for color_index, policy in enumerate(policies):
            amounts = [getattr(sample, field_name) for sample in run_metrics.series[policy].samples]
            points = _compute_cdf_points([amount for amount in amounts if amount is not None])
            series.append(ChartSeries(_format_series_label(run_metrics, policy), color_index, points, "steps"))
        yield Chart(
            f"{title} by window",
            caption,
            Axis(f"{title} in a window ({currency})"),
            Axis("Windows at or below (%)", "percent", includes_zero=True),
            series,
            [entry.label for entry in series if not entry.points],
            f"no {field_name} in a full window",
        )


def _compute_cdf_points(amounts: list[float]) -> list[Point]:
    """Return the corners of a step function that approximates the empirical distribution function of `amounts`."""
    if not amounts:
        return []
    sorted_amounts = sorted(amounts)
    ranks = np.unique(np.linspace(0, len(amounts) - 1, _MAX_DISTRIBUTION_STEP_COUNT).round().astype(int))
    points: list[Point] = []
    previous_share = 0.0
    for rank in ranks.tolist():
        share = (rank + 1) / len(amounts)
        points += [(sorted_amounts[rank], previous_share), (sorted_amounts[rank], share)]
        previous_share = share
    return points
