"""Converts a policy's difference from its baseline into money."""

from dataclasses import replace
from typing import Literal, TypedDict

from bidreplay.engine.analysis.evidence import Basis, PairedPolicies, compute_bounds, get_limits
from bidreplay.engine.analysis.measures import Measure
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.analysis.verdicts import ComparisonResult
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.metrics.floors import SHADINGS
from bidreplay.engine.metrics.schema import Bounds

GainKind = Literal["revenue", "possible_revenue", "profit", "expected_profit", "saving"]

MAX_PLAUSIBLE_SHADING = 0.5
"""The bid shading at which the possible gain of a first-price floor is evaluated."""


class Gain(TypedDict):
    """What a policy earns over its baseline on the replayed events, in currency units."""

    kind: GainKind
    """A "saving" is the cost of the policy's clicks or conversions at the baseline's cost for each, minus its spend.

    "possible_revenue" ranges from buyers who ignore a floor to buyers who shade by half and raise their bids to it.
    """
    basis: Basis | None
    amount: Bounds
    interval: Bounds | None
    """The confidence interval. Null unless the verdict itself is on money."""


def compute_gain(run_metrics: RunMetrics, policy: PolicyId, result: ComparisonResult) -> Gain | None:
    """Compute the gain of `policy`, whose verdict is `result`. It is None if the log cannot value that policy."""
    measure, baseline = Measure.from_policy(run_metrics, policy), run_metrics.get_baseline(policy)
    if measure is None or baseline is None:
        return None
    if result["verdict"] == "needs a live test":
        return compute_possible_gain(run_metrics, policy, result)
    if measure.name == "revenue" or measure.name == "profit" or measure.name == "expected_profit":
        return Gain(kind=measure.name, basis=result["basis"], amount=result["difference"], interval=result["interval"])

    kind: GainKind = "expected_profit" if measure.uses_pctr else "profit"
    profit_measure = replace(measure, name="expected_profit" if measure.uses_pctr else "profit")
    if profit_measure.is_comparable(run_metrics, policy, baseline):
        # The difference in clicks can be exact where that in spend has bounds.
        bases = {"estimate"} if result["basis"] == "estimate" else {"exact", "bounds"}
        for evidence in PairedPolicies(run_metrics, policy, baseline, profit_measure, 1).iter_evidence():
            if evidence.basis in bases:
                amount = compute_bounds([evidence.low.difference, evidence.high.difference])
                return Gain(kind=kind, basis=evidence.basis, amount=amount, interval=None)
    return _compute_saving(run_metrics, policy, baseline, result)


def compute_possible_gain(run_metrics: RunMetrics, policy: PolicyId, result: ComparisonResult) -> Gain:
    """Compute the gain of a first-price floor that needs a live test, without and with the buyers' response.

    A floor below the logged one gains only on auctions whose prices are hidden, so the estimate is used if it is
    reliable. Otherwise both ends are worst cases.
    """
    baseline = run_metrics.get_baseline(policy)
    assert baseline is not None
    basis: Basis = "scenarios"
    difference = result["difference"]["low"]
    for evidence in PairedPolicies(run_metrics, policy, baseline, Measure("revenue"), 1).iter_evidence():
        if evidence.basis == "estimate" and evidence.is_reliable:
            basis, difference = "estimate", evidence.low.difference
    index = SHADINGS.index(MAX_PLAUSIBLE_SHADING)
    curves = (run_metrics.details[side]["curve"] for side in (policy, baseline))
    response, baseline_response = (curve[index] - curve[0] if curve else 0 for curve in curves)
    shaded_difference = None if difference is None else round(difference + response - baseline_response, 9)
    amount = Bounds(low=difference, high=shaded_difference)
    return Gain(kind="possible_revenue", basis=basis, amount=amount, interval=None)


def _compute_saving(
    run_metrics: RunMetrics, policy: PolicyId, baseline: PolicyId, result: ComparisonResult
) -> Gain | None:
    if result["relative"] is None:
        return None
    spend, baseline_spend = (
        get_limits(totals["bounds"]["spend"])
        if "bounds" in totals and result["basis"] != "estimate"
        else (totals["spend"], totals["spend"])
        for totals in map(run_metrics.get_bidder_totals, (policy, baseline))
    )
    low, high = get_limits(result["relative"])
    savings = [baseline_spend[0] * (1 + low) - spend[1], baseline_spend[1] * (1 + high) - spend[0]]
    basis = result["basis"] if savings[0] == savings[1] else "bounds"
    return Gain(kind="saving", basis=basis, amount=compute_bounds(savings), interval=None)
