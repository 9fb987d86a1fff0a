"""Compares each policy with its baseline in the segments of each breakdown column."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from bidreplay.engine.analysis.measures import Measure, is_determined
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.analysis.verdicts import ComparisonResult, compute_verdicts
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.metrics.records import SegmentRow, get_price_basis

BreakdownBasis = Literal["exact", "estimate", "lower bound", "lower scenario", "highest-price scenario"]


@dataclass(frozen=True)
class Segment:
    """The measure of a policy and of its baseline over the events that share one value of a column."""

    value: str
    event_count: int
    policy_value: float
    baseline_value: float | None

    @property
    def difference(self) -> float:
        """The policy's gain over its baseline, or its total if it has no baseline."""
        return self.policy_value - (self.baseline_value or 0)


@dataclass(frozen=True)
class Breakdown:
    """All segments of one policy."""

    policy: PolicyId
    baseline: PolicyId | None
    measure: Measure
    basis: BreakdownBasis
    columns: dict[str, list[Segment]]
    """The segments of each breakdown column, ordered from worst to best."""


def compute_breakdowns(run_metrics: RunMetrics) -> Iterator[Breakdown]:
    """Yield a breakdown for each policy of the experiment, whose segments sum to the difference of its verdict.

    That is the estimate if the verdict rests on one. Otherwise a floor has the lower bound of its difference, and a
    bidder has its top-level metrics.
    """
    results = compute_verdicts(run_metrics)
    for policy, detail in run_metrics.details.items():
        if policy.is_implicit or policy not in run_metrics.totals:
            continue
        measure = Measure.from_policy(run_metrics, policy)
        if measure is None:
            continue
        baseline = run_metrics.get_baseline(policy)
        baseline_detail = run_metrics.details[baseline] if baseline else None
        if baseline_detail and baseline_detail["position"] != detail["position"]:
            continue  # One of the two records for the latest position has not arrived yet.
        if baseline and (policy not in results or results[policy]["difference"]["low"] is None):
            continue  # An unbounded difference cannot be broken down.
        if baseline and results[policy]["basis"] == "response":
            continue  # The response is measured for the whole market, and not for a breakdown's segments.
        columns = {}
        for column_name, rows in detail["segments"].items():
            baseline_rows = baseline_detail["segments"][column_name] if baseline_detail else None
            if policy.side == "floors" and baseline_rows is not None:
                rows, baseline_rows = _select_revenues(
                    rows, baseline_rows, is_estimate=results[policy]["basis"] == "estimate"
                )
            columns[column_name] = _rank_segments(measure, rows, baseline_rows)
        if columns:
            yield Breakdown(policy, baseline, measure, _get_basis(run_metrics, policy, results.get(policy)), columns)


def _get_basis(run_metrics: RunMetrics, policy: PolicyId, result: ComparisonResult | None) -> BreakdownBasis:
    if policy.side == "bidders":
        bidders = filter(None, (policy, run_metrics.get_baseline(policy)))
        all_totals = [totals for totals in map(run_metrics.get_bidder_totals, bidders) if not is_determined(totals)]
        price_bases = set(map(get_price_basis, all_totals))
        if "highest" in price_bases:
            return "highest-price scenario"
        return "estimate" if "estimated" in price_bases else "exact"
    basis = result["basis"] if result else "bounds"
    if basis == "exact" or basis == "estimate":
        return basis
    return "lower scenario" if basis == "scenarios" else "lower bound"


def _select_revenues(
    rows: list[SegmentRow], baseline_rows: list[SegmentRow], *, is_estimate: bool
) -> tuple[list[SegmentRow], list[SegmentRow]]:
    """Return two floors' rows with `revenue` replaced by the amounts that their verdict compares."""
    selected_rows, selected_baseline_rows = [], []
    for row, baseline_row in zip(rows, baseline_rows, strict=True):
        revenues = row["revenue"], baseline_row["revenue"]
        if is_estimate:
            revenues = row["estimated_revenue"], baseline_row["estimated_revenue"]
        elif "revenue_high" in baseline_row:
            revenues = row["revenue"] + row["shared_range"], baseline_row["revenue_high"]
        selected_rows.append({**row, "revenue": revenues[0]})
        selected_baseline_rows.append({**baseline_row, "revenue": revenues[1]})
    return selected_rows, selected_baseline_rows


def _rank_segments(measure: Measure, rows: list[SegmentRow], baseline_rows: list[SegmentRow] | None) -> list[Segment]:
    """Order segments by their difference from the baseline, or without a baseline by their value per event."""
    if baseline_rows is None:
        segments = [_build_segment(measure, row, None) for row in rows]
        return sorted(segments, key=lambda segment: segment.policy_value / segment.event_count)
    segments = [
        _build_segment(measure, row, measure.compute_value(baseline_row))
        for row, baseline_row in zip(rows, baseline_rows, strict=True)
    ]
    return sorted(segments, key=lambda segment: segment.difference)


def _build_segment(measure: Measure, row: SegmentRow, baseline_value: float | None) -> Segment:
    label = "(all others)" if row["value"] is None else row["value"] or "(none)"
    return Segment(label, row["events"], measure.compute_value(row), baseline_value)
