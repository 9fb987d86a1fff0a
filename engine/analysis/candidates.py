"""Groups the policies that can be ranked against each other, and finds those that cannot be recommended."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Literal

from bidreplay.engine.analysis.evidence import get_limits
from bidreplay.engine.analysis.gains import compute_possible_gain
from bidreplay.engine.analysis.measures import Measure, MeasureName, is_determined
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.analysis.verdicts import ComparisonResult, VerdictLabel
from bidreplay.engine.core.columns import PolicyId

Results = Mapping[PolicyId, ComparisonResult]

ExclusionReason = Literal["risk", "max_fill_loss"]
"""The setting whose limit a floor policy exceeds."""
NoVerdictReason = Literal["baseline", "tested", "portfolio", "logged", "no baseline"]
"""The policy is another's baseline, was an arm of the log's test, is judged in its portfolio, or has no baseline."""

VERDICT_RANKS: dict[VerdictLabel, int] = {
    "better": 0,
    "likely better": 1,
    "needs a live test": 2,
    "not enough evidence": 3,
    "likely worse": 4,
    "worse": 5,
}
_RISK_TOLERANCE = 0.25
"""A floor may miss by this share more than its `risk`, because calibration holds that rate only on average."""
_MIN_RISK_MARGIN = 0.01
_MEASURES_BY_GOAL: dict[str, MeasureName] = {
    "max_cpa": "expected_conversions",
    "max_cpc": "expected_clicks",
    "min_roas": "expected_profit",
}
_GOAL_TOLERANCE = 0.01
_BUDGET_TOLERANCE = 0.15
"""A budget of "1/1" is the training log's spend, from which that of a later log differs a little."""


def group_comparable_policies(run_metrics: RunMetrics, results: Results) -> list[list[PolicyId]]:
    """Group the policies that have the same baseline, measure, budgets and constraints, each from best to worst.

    The groups are in the order of the experiment.
    """
    groups: dict[Hashable, list[PolicyId]] = defaultdict(list)
    for policy in results:
        measure = Measure.from_policy(run_metrics, policy)
        constraints = _get_constraints(run_metrics, policy) if policy.side == "bidders" else None
        groups[run_metrics.get_baseline(policy), measure, constraints].append(policy)
    sort_keys = {policy: _get_sort_key(run_metrics, policy, result) for policy, result in results.items()}
    return [sorted(group, key=sort_keys.__getitem__) for group in groups.values()]


def get_assured_gain(result: ComparisonResult) -> float:
    """Return the low end of a difference. Scenarios cannot rank policies, so they give minus infinity."""
    return float("-inf") if result["basis"] == "scenarios" else get_limits(result["difference"])[0]


def find_exclusions(run_metrics: RunMetrics, results: Results) -> dict[PolicyId, ExclusionReason]:
    """Return the floor policies that surely exceed their own `risk`, or a `max_fill_loss` that the experiment sets."""
    max_fill_loss = run_metrics.parse_experiment().get("optimize", {}).get("max_fill_loss")
    exclusions: dict[PolicyId, ExclusionReason] = {}
    for policy, result in results.items():
        baseline = run_metrics.get_baseline(policy)
        if policy.side != "floors" or baseline is None:
            continue
        metrics, criteria = run_metrics.get_floor_totals(policy), run_metrics.details[policy]["terms"]
        max_fill = get_limits(metrics["fill"])[1]
        baseline_fill = run_metrics.get_floor_totals(baseline)["fill"]["low"] or 0
        coverage, risk = max_fill if criteria["target"] == "fill" else metrics["picp"], criteria["risk"]
        if risk is not None and coverage is not None and 1 - coverage > risk + _get_risk_margin(risk):
            exclusions[policy] = "risk"
        # Fill with bids as logged says nothing about the loss under the buyers' response.
        elif max_fill_loss and result["basis"] != "response" and max_fill < baseline_fill * (1 - max_fill_loss):
            exclusions[policy] = "max_fill_loss"
    return exclusions


def is_goal_missed_by_baseline(run_metrics: RunMetrics, policy: PolicyId) -> bool:
    """Return whether `policy` has wins under a cost goal that its baseline, at known costs, does not meet."""
    baseline = run_metrics.get_baseline(policy)
    if policy.side != "bidders" or baseline is None:
        return False
    goal, totals = run_metrics.get_bidder_totals(policy).get("goal"), run_metrics.get_bidder_totals(baseline)
    if not goal or goal["expected"] is None or not (totals["prices"] == "exact" or is_determined(totals)):
        return False
    terms = run_metrics.details[policy]["terms"]
    measure = Measure(_MEASURES_BY_GOAL[goal["key"]], terms["value_per_click"], terms.get("value_per_conversion"))
    if not measure.is_comparable(run_metrics, policy, baseline):
        return False
    value, spend = measure.compute_value(totals), totals["spend"]
    allowed_spend = (value + spend) / goal["limit"] if measure.is_profit else value * goal["limit"]
    return bool(spend > allowed_spend * (1 + _GOAL_TOLERANCE))


def is_budget_exceeded_by_baseline(run_metrics: RunMetrics, policy: PolicyId) -> bool:
    """Return whether the baseline of `policy` spends more than its lifetime budget, or its budget in a mean window."""
    baseline = run_metrics.get_baseline(policy)
    if policy.side != "bidders" or baseline is None:
        return False
    totals, baseline_totals = run_metrics.get_bidder_totals(policy), run_metrics.get_bidder_totals(baseline)
    window_spend = baseline_totals["window_mean"]["spend"]
    limits = [
        (totals["budget"], baseline_totals["spend"] if window_spend is None else window_spend),
        (totals["flight"]["budget"] if "flight" in totals else None, baseline_totals["spend"]),
    ]
    return any(budget is not None and spend > budget * (1 + _BUDGET_TOLERANCE) for budget, spend in limits)


def classify_missing_verdicts(run_metrics: RunMetrics, results: Results) -> dict[PolicyId, NoVerdictReason]:
    """Return the reason for each of the experiment's policies that has no verdict."""
    test = run_metrics.metadata["setting"].get("test") if run_metrics.metadata else None
    baselines = set(map(run_metrics.get_baseline, results))
    bidder_tables = run_metrics.parse_experiment().get("bidders", {})
    reasons: dict[PolicyId, NoVerdictReason] = {}
    for policy in run_metrics.totals:
        if policy.is_implicit or policy in results:
            continue
        detail = run_metrics.details.get(policy)
        is_tested = policy.side == "floors" and test is not None and policy.name in test["tested_policies"]
        if detail is None or (detail["terms"]["baseline"] and not is_tested):
            continue  # A record of the policy or of its baseline has not arrived yet.
        if is_tested:
            reasons[policy] = "tested"
        elif policy in baselines:
            reasons[policy] = "baseline"
        elif is_portfolio_member(run_metrics, policy):
            reasons[policy] = "portfolio"
        elif policy.side == "bidders" and bidder_tables.get(policy.name, {}).get("policy", policy.name) == "logged":
            reasons[policy] = "logged"
        else:
            reasons[policy] = "no baseline"
    return reasons


def is_portfolio_member(run_metrics: RunMetrics, policy: PolicyId) -> bool:
    return policy.side == "bidders" and not policy.is_portfolio and "portfolio" in run_metrics.get_bidder_totals(policy)


def _get_risk_margin(risk: float) -> float:
    return max(_RISK_TOLERANCE * risk, _MIN_RISK_MARGIN)


def _get_sort_key(run_metrics: RunMetrics, policy: PolicyId, result: ComparisonResult) -> tuple[int, float]:
    gain = get_assured_gain(result)
    if result["verdict"] == "needs a live test":
        # A floor that risks the least also changes the least, and no test could measure its effect.
        gain = compute_possible_gain(run_metrics, policy, result)["amount"]["high"] or 0
    return VERDICT_RANKS[result["verdict"]], -gain


def _get_constraints(run_metrics: RunMetrics, bidder: PolicyId) -> Hashable:
    """Return a key of a bidder's budgets and constraints. A portfolio has the goals and caps of its campaigns."""
    totals = run_metrics.get_bidder_totals(bidder)
    campaigns = [totals]
    if bidder.is_portfolio:
        campaigns = [
            entry for entry in run_metrics.get_metrics("bidders").values() if entry.get("portfolio") == bidder.name
        ]
    limits: set[Hashable] = set()
    for campaign in campaigns:
        if goal := campaign.get("goal"):
            limits.add((goal["key"], goal["limit"]))
        if cap := campaign.get("frequency_cap"):
            limits.add((cap["key"], cap["impressions"], cap["period_seconds"]))
    flight = totals.get("flight")
    flight_key = (flight["start"], flight["end"], flight["budget"]) if flight else None
    return totals["budget"], flight_key, frozenset(limits), is_portfolio_member(run_metrics, bidder)
