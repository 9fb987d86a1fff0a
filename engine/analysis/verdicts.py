"""Decides whether each policy is better than its baseline, by a paired comparison on the same events."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, TypedDict

from bidreplay.engine.analysis.evidence import (
    MAX_EXTRAPOLATED_SHARE,
    MAX_RELATIVE_UNCERTAINTY,
    Basis,
    Endpoint,
    Evidence,
    PairedPolicies,
    compute_bounds,
)
from bidreplay.engine.analysis.intervals import MIN_BLOCK_COUNT
from bidreplay.engine.analysis.measures import Measure, MeasureName
from bidreplay.engine.analysis.response_evidence import compare_under_response
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.auction.response import MeasuredResponse
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.metrics.floors import SHADINGS
from bidreplay.engine.metrics.schema import Bounds

VerdictLabel = Literal["better", "likely better", "worse", "likely worse", "not enough evidence", "needs a live test"]
InconclusiveReason = Literal[
    "noise",
    "the log's range",
    "no price model",
    "extrapolation",
    "the estimate's uncertainty",
    "unequal spend",
    "no difference",
    "nothing to measure",
]


class ComparisonResult(TypedDict):
    """The comparison of a policy with its baseline. The keys are published in the summary."""

    verdict: VerdictLabel
    baseline: str
    measure: MeasureName | None
    basis: Basis | None
    """The kind of evidence from which `difference` is computed."""
    extrapolated: float | None
    """For an estimate, the greater of the two policies' extrapolated shares."""
    value: Bounds
    """The policy's measure on that basis."""
    baseline_value: Bounds
    """The baseline's measure on that basis. Its clicks and conversions have the policy's value."""
    difference: Bounds
    """The policy's measure minus the baseline's. The two ends differ for bounds and for scenarios."""
    relative: Bounds | None
    """`difference` as a share of the baseline's measure. None unless that measure is positive and finite."""
    interval: Bounds | None
    """The confidence interval of `difference`."""
    relative_interval: Bounds | None
    windows: int
    """The number of full windows in the run."""
    doubt: InconclusiveReason | None
    """The reason for the verdict "not enough evidence"."""
    more_events: int | None
    """An estimate of the number of additional events that would make the comparison conclusive."""
    revenue_at_risk: float | None
    """The worst-case loss with bids as logged, for the verdict "needs a live test"."""
    break_even_shading: float | None
    """The minimum bid shading at which the floor beats its baseline, for the verdict "needs a live test"."""


class _Difference(NamedTuple):
    amount: float
    baseline_value: float


def compute_verdicts(run_metrics: RunMetrics) -> dict[PolicyId, ComparisonResult]:
    """Compare every policy that has a baseline. The result is empty until the run's metadata has arrived."""
    if run_metrics.metadata is None:
        return {}
    run_metadata = run_metrics.metadata["setting"]
    baselines = {policy: baseline for policy in run_metrics.totals if (baseline := run_metrics.get_baseline(policy))}
    test = run_metadata.get("test")
    for name in test["tested_policies"] if test else ():
        baselines.pop(PolicyId("floors", name), None)
    response_evidence = dict(_iter_response_evidence(run_metrics, baselines, test["response"] if test else None))
    # A first-price floor gains only if buyers raise their bids, which a replay cannot observe.
    floors_need_live_test = run_metadata["auction"] == "first-price" and run_metadata["shading"] is None
    testable_policies = {policy for policy in baselines if not (floors_need_live_test and policy.side == "floors")}
    testable_policies.update(response_evidence)
    return {
        policy: _compare_policies(
            run_metrics,
            policy,
            baseline,
            len(testable_policies),
            response_evidence.get(policy),
            needs_live_test=policy not in testable_policies,
        )
        for policy, baseline in baselines.items()
    }


def _iter_response_evidence(
    run_metrics: RunMetrics, baselines: Mapping[PolicyId, PolicyId], response: MeasuredResponse | None
) -> Iterator[tuple[PolicyId, Evidence]]:
    for policy, baseline in baselines.items():
        if response is not None and policy.side == "floors":
            evidence = compare_under_response(run_metrics, policy, baseline, response, len(baselines))
            if evidence is not None:
                yield policy, evidence


def _compare_policies(
    run_metrics: RunMetrics,
    policy: PolicyId,
    baseline: PolicyId,
    comparison_count: int,
    response_evidence: Evidence | None,
    *,
    needs_live_test: bool,
) -> ComparisonResult:
    measure = Measure.from_policy(run_metrics, policy)
    series = run_metrics.series[policy]
    result = ComparisonResult(
        verdict="not enough evidence",
        baseline=baseline.name,
        measure=measure.name if measure else None,
        basis=None,
        extrapolated=None,
        value=Bounds(low=None, high=None),
        baseline_value=Bounds(low=None, high=None),
        difference=Bounds(low=None, high=None),
        relative=None,
        interval=None,
        relative_interval=None,
        windows=round(series.compute_span_sums(series.span_length)["window_count"].sum()),
        doubt="nothing to measure",
        more_events=None,
        revenue_at_risk=None,
        break_even_shading=None,
    )
    if measure is None:
        return result

    paired_policies = PairedPolicies(run_metrics, policy, baseline, measure, max(comparison_count, 1))
    if needs_live_test:
        result["verdict"], evidence = "needs a live test", next(paired_policies.iter_evidence())
    else:
        result["verdict"], evidence = decide_verdict(paired_policies, response_evidence)
    _record_evidence(result, evidence, has_interval=not needs_live_test, is_nonnegative=not measure.is_profit)
    result["value"], result["baseline_value"] = paired_policies.compute_values(evidence)

    result["doubt"] = None
    if needs_live_test:
        if math.isfinite(evidence.low.difference):
            result["revenue_at_risk"] = max(0.0, -evidence.low.difference)
        result["break_even_shading"] = _find_break_even_shading(run_metrics, policy, baseline)
    elif result["verdict"] == "not enough evidence":
        result["doubt"] = _classify_inconclusive(evidence)
        if result["doubt"] == "noise":
            result["more_events"] = _estimate_events_to_exceed_noise(evidence, run_metrics.totals[policy]["position"])
    return result


def decide_verdict(pair: PairedPolicies, response_evidence: Evidence | None) -> tuple[VerdictLabel, Evidence]:
    """Return the verdict of the most certain evidence that is conclusive, or else of the last, with that evidence."""
    unexplained_spend = _compute_unexplained_spend(pair.run_metrics, pair.policy, pair.baseline, pair.measure)
    for evidence in [response_evidence] if response_evidence else pair.iter_evidence():
        verdict = _select_verdict(evidence, unexplained_spend)
        if verdict != "not enough evidence" or evidence.basis == "exact":
            break
    return verdict, evidence


def _record_evidence(result: ComparisonResult, evidence: Evidence, *, has_interval: bool, is_nonnegative: bool) -> None:
    low, high = evidence.low, evidence.high
    differences = [_Difference(end.difference, end.baseline_value) for end in (low, high)]
    result["basis"] = evidence.basis
    result["extrapolated"] = evidence.extrapolated_share if evidence.basis == "estimate" else None
    result["difference"] = _compute_absolute_bounds(differences)
    result["relative"] = _compute_relative_bounds(differences)
    if has_interval and evidence.basis != "scenarios" and (math.isfinite(low.margin) or math.isfinite(high.margin)):
        lower_limit = low.difference - low.margin
        if is_nonnegative and math.isfinite(lower_limit):
            # A policy cannot lose more than all of its baseline's revenue or clicks.
            lower_limit = max(lower_limit, min(-low.baseline_value, low.difference))
        limits = [
            _Difference(lower_limit, low.baseline_value),
            _Difference(high.difference + high.margin, high.baseline_value),
        ]
        result["interval"] = _compute_absolute_bounds(limits)
        result["relative_interval"] = _compute_relative_bounds(limits)


def _compute_unexplained_spend(
    run_metrics: RunMetrics, policy: PolicyId, baseline: PolicyId, measure: Measure
) -> float:
    """Return the difference in spend that the policy does not cause, as a share of the baseline's spend.

    A verdict requires the relative difference in the measure to exceed it. It is the whole difference if clicks are
    compared between different budgets. Otherwise it is the difference in partial windows, which get a whole budget.
    """
    if policy.side == "floors":
        return 0
    totals = run_metrics.get_bidder_totals(policy), run_metrics.get_bidder_totals(baseline)
    if not totals[1]["spend"]:
        return 0
    if measure.is_click_count and run_metrics.details[policy]["terms"].get("equal_spend_measure"):
        return totals[0]["spend"] / totals[1]["spend"] - 1
    # A lifetime budget is not renewed, so a partial window adds nothing to it.
    if all(metrics["budget"] is None or metrics.get("flight", {}).get("budget") for metrics in totals):
        return 0
    partial_spends = [
        metrics["spend"] - (metrics["window_mean"]["spend"] or 0) * metrics["full_windows"] for metrics in totals
    ]
    return (partial_spends[0] - partial_spends[1]) / totals[1]["spend"]


def _select_verdict(evidence: Evidence, unexplained_spend: float = 0) -> VerdictLabel:
    if not evidence.is_reliable:
        return "not enough evidence"
    low, high, is_estimate = evidence.low, evidence.high, evidence.basis in {"estimate", "response"}
    if low.difference - low.margin > max(unexplained_spend, 0) * _get_baseline_magnitude(low):
        return "likely better" if is_estimate else "better"
    if high.difference + high.margin < min(unexplained_spend, 0) * _get_baseline_magnitude(high):
        return "likely worse" if is_estimate else "worse"
    return "not enough evidence"


def _get_baseline_magnitude(endpoint: Endpoint) -> float:
    return abs(endpoint.baseline_value) if math.isfinite(endpoint.baseline_value) else 0


def _classify_inconclusive(evidence: Evidence) -> InconclusiveReason:
    low, high = evidence.low, evidence.high
    if evidence.basis == "scenarios":
        return "no price model"
    if evidence.extrapolated_share > MAX_EXTRAPOLATED_SHARE:
        return "extrapolation"
    if evidence.relative_uncertainty > MAX_RELATIVE_UNCERTAINTY:
        return "the estimate's uncertainty"
    if _select_verdict(evidence) != "not enough evidence":
        return "unequal spend"
    if low.difference == high.difference == 0:
        return "no difference"
    if not (low.difference > 0 or high.difference < 0):
        return "the log's range"
    least_significant = _get_least_significant_endpoint(evidence)
    is_within_model_margin = least_significant.model_margin >= abs(least_significant.difference)
    return "the estimate's uncertainty" if is_within_model_margin else "noise"


def _get_least_significant_endpoint(evidence: Evidence) -> Endpoint:
    """Return the endpoint whose difference is nearer to 0. Both differences must have the same sign."""
    return evidence.low if evidence.low.difference > 0 else evidence.high


def _estimate_events_to_exceed_noise(evidence: Evidence, event_count: int) -> int:
    """Return how many more events of similar traffic would make the comparison conclusive."""
    least_significant = _get_least_significant_endpoint(evidence)
    margin, differing_block_count = least_significant.sampling_error
    if math.isinf(margin):
        growth_factor = max(MIN_BLOCK_COUNT / max(differing_block_count, 1), 1.1)
    else:
        # The difference and the model's margin are linear in traffic, and the sampling margin in its square root.
        growth_factor = margin**2 / (least_significant.difference**2 - least_significant.model_margin**2)
    return math.ceil(event_count * (growth_factor - 1))


def _find_break_even_shading(run_metrics: RunMetrics, policy: PolicyId, baseline: PolicyId) -> float | None:
    """Return the minimum shading at which a first-price floor's minimum revenue exceeds its baseline's."""
    policy_curve = run_metrics.details[policy]["curve"] or []
    baseline_curve = run_metrics.details[baseline]["curve"] or []
    points = zip(SHADINGS, policy_curve, baseline_curve, strict=False)
    grid_shading = next((shading for shading, revenue, baseline_revenue in points if revenue > baseline_revenue), None)
    if grid_shading == 0 or not baseline.is_implicit:
        return grid_shading
    # Against the logged floors, the totals have the same quantity at a finer resolution.
    precise_shading = run_metrics.get_floor_totals(policy)["break_even_shading"]
    return grid_shading if precise_shading is None else precise_shading


def _compute_absolute_bounds(differences: list[_Difference]) -> Bounds:
    return compute_bounds(difference.amount for difference in differences)


def _compute_relative_bounds(differences: list[_Difference]) -> Bounds | None:
    if not all(0 < difference.baseline_value < math.inf for difference in differences):
        return None
    return compute_bounds(difference.amount / difference.baseline_value for difference in differences)
