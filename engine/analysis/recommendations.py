"""Selects what to ship or test next on each side, from the verdicts. docs/report.md states the rules."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from bidreplay.engine.analysis.candidates import (
    ExclusionReason,
    Results,
    find_exclusions,
    get_assured_gain,
    group_comparable_policies,
    is_budget_exceeded_by_baseline,
    is_goal_missed_by_baseline,
    is_portfolio_member,
)
from bidreplay.engine.analysis.evidence import PairedPolicies, get_limits
from bidreplay.engine.analysis.gains import Gain, compute_gain, compute_possible_gain
from bidreplay.engine.analysis.measures import Measure
from bidreplay.engine.analysis.response_evidence import compare_under_response
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.analysis.verdicts import ComparisonResult, VerdictLabel, decide_verdict
from bidreplay.engine.core.columns import PolicyId, RecordSide

Side = Literal["floors", "bidders"]
Action = Literal["ship", "test", "replay", "keep", "compare"]
"""Ship a policy, test it live, replay it out of sample, keep the baseline, or first get a comparison."""
Caveat = Literal[
    "in-sample", "estimate", "untested response", "assumed shading", "worse baseline", "missed goal", "over budget"
]
"""A reason not to ship a promising policy. "over budget" is the reason not to keep a baseline."""

_ACTION_RANKS: dict[Action, int] = {"ship": 0, "test": 1, "replay": 2, "keep": 3, "compare": 4}
_BETTER_VERDICTS = {"better", "likely better"}
_WORSE_VERDICTS = {"worse", "likely worse"}


class Choice(TypedDict):
    """The decision among policies that can be ranked against each other. The keys are published in the summary."""

    action: Action
    policy: str | None
    """Null if the action is "keep" or "compare"."""
    baseline: str | None
    """Null if the action is "compare"."""
    section: RecordSide
    """The key under which the summary has the candidates' metrics and verdicts."""
    candidates: list[str]
    """The policies that were ranked, from the most promising to the least."""
    budget: float | None
    """The candidates' budget for each window."""
    gain: Gain | None
    caveats: list[Caveat]
    runner_up: str | None
    """The candidate that comes closest to `policy`, or to the baseline if that is kept."""
    runner_up_verdict: VerdictLabel | None
    """The runner-up's verdict against `policy`, or against the baseline if that is kept."""
    excluded: dict[str, ExclusionReason]
    """The candidates that were passed over, because they exceed a limit."""


def compute_choices(run_metrics: RunMetrics, results: Results) -> dict[Side, list[Choice]]:
    """Decide within each group of comparable policies. The first choice of a side is its recommendation.

    Gains are never ranked between groups. Those are ordered by the strength of their action, and then as in the
    experiment. A side without policies is absent.
    """
    exclusions = find_exclusions(run_metrics, results)
    # A campaign's results depend on the others in its portfolio, so only the whole portfolio can be shipped.
    portfolios = {policy.name for policy in results if policy.is_portfolio}
    groups = [
        group
        for group in group_comparable_policies(run_metrics, results)
        if not (portfolios and is_portfolio_member(run_metrics, group[0]))
    ]
    choices: dict[Side, list[Choice]] = {}
    for side in ("floors", "bidders"):
        side_choices = [_choose(run_metrics, results, group, exclusions) for group in groups if group[0].side == side]
        if side_choices:
            choices[side] = _order_choices(side_choices)
        elif run_metrics.get_metrics(side):
            choices[side] = [_create_choice("compare", side)]
    return choices


def _order_choices(choices: Sequence[Choice]) -> list[Choice]:
    beaten_policies = {(choice["section"], choice["baseline"]) for choice in choices if choice["action"] == "ship"}

    def get_sort_key(choice: Choice) -> tuple[bool, int, bool]:
        is_beaten = (choice["section"], choice["policy"]) in beaten_policies
        return "worse baseline" in choice["caveats"], _ACTION_RANKS[choice["action"]], is_beaten

    return sorted(choices, key=get_sort_key)


def _create_choice(action: Action, section: RecordSide) -> Choice:
    return Choice(
        action=action,
        policy=None,
        baseline=None,
        section=section,
        candidates=[],
        budget=None,
        gain=None,
        caveats=[],
        runner_up=None,
        runner_up_verdict=None,
        excluded={},
    )


def _choose(
    run_metrics: RunMetrics, results: Results, group: Sequence[PolicyId], exclusions: Mapping[PolicyId, ExclusionReason]
) -> Choice:
    promising_policies = {policy for policy in group if _is_promising(run_metrics, policy, results[policy])}
    choice = _create_choice("keep", group[0].record_side)
    choice["baseline"] = results[group[0]]["baseline"]
    choice["candidates"] = [policy.name for policy in group]
    choice["excluded"] = {
        policy.name: exclusions[policy] for policy in group if policy in exclusions and policy in promising_policies
    }
    if group[0].side == "bidders":
        choice["budget"] = run_metrics.get_bidder_totals(group[0])["budget"]

    eligible_policies = [policy for policy in group if policy not in exclusions]
    leader = next((policy for policy in eligible_policies if policy in promising_policies), None)
    if leader is None:
        if is_budget_exceeded_by_baseline(run_metrics, group[0]):
            choice["caveats"] = ["over budget"]
        if eligible_policies:
            choice["runner_up"] = eligible_policies[0].name
            choice["runner_up_verdict"] = results[eligible_policies[0]]["verdict"]
        return choice

    choice["policy"] = leader.name
    choice["gain"] = compute_gain(run_metrics, leader, results[leader])
    choice["caveats"] = caveats = _find_caveats(run_metrics, results, leader)
    choice["action"] = "replay" if "in-sample" in caveats else "test" if caveats else "ship"
    rivals = [
        policy for policy in eligible_policies if policy != leader and results[policy]["verdict"] not in _WORSE_VERDICTS
    ]
    if results[leader]["verdict"] == "needs a live test":
        if runner_up := next((policy for policy in rivals if policy in promising_policies), None):
            choice["runner_up"], choice["runner_up_verdict"] = runner_up.name, "needs a live test"
    elif rivals:
        runner_up = max(rivals, key=lambda policy: get_assured_gain(results[policy]))
        choice["runner_up"] = runner_up.name
        choice["runner_up_verdict"] = _compare_rivals(run_metrics, results, runner_up, leader, len(group))
    return choice


def _is_promising(run_metrics: RunMetrics, policy: PolicyId, result: ComparisonResult) -> bool:
    if result["verdict"] != "needs a live test":
        return result["verdict"] in _BETTER_VERDICTS or is_goal_missed_by_baseline(run_metrics, policy)
    low, high = get_limits(result["difference"])
    can_only_gain = low >= 0 and high > 0
    return can_only_gain or (compute_possible_gain(run_metrics, policy, result)["amount"]["high"] or 0) > 0


def _find_caveats(run_metrics: RunMetrics, results: Results, policy: PolicyId) -> list[Caveat]:
    assert run_metrics.metadata is not None
    verdict, baseline = results[policy]["verdict"], run_metrics.get_baseline(policy)
    conditions: dict[Caveat, bool] = {
        "in-sample": run_metrics.in_sample,
        "estimate": verdict == "likely better",
        "missed goal": policy.side == "bidders" and verdict not in _BETTER_VERDICTS,
        "untested response": verdict == "needs a live test",
        "assumed shading": policy.side == "floors" and bool(run_metrics.metadata["setting"]["shading"]),
        "worse baseline": baseline is not None
        and baseline in results
        and results[baseline]["verdict"] in _WORSE_VERDICTS,
    }
    return [caveat for caveat, applies in conditions.items() if applies]


def _compare_rivals(
    run_metrics: RunMetrics, results: Results, runner_up: PolicyId, leader: PolicyId, candidate_count: int
) -> VerdictLabel:
    """Return the verdict of `runner_up` against `leader`, from a paired comparison of the two."""
    assert run_metrics.metadata is not None
    measure = Measure.from_policy(run_metrics, leader)
    assert measure is not None
    # The pair was selected by its results, so the interval has to hold for every pair.
    pair_count = math.comb(candidate_count, 2)
    test = run_metrics.metadata["setting"].get("test")
    response_evidence = None
    if results[leader]["basis"] == "response" and test and test["response"]:
        response_evidence = compare_under_response(run_metrics, runner_up, leader, test["response"], pair_count)
    verdict, _ = decide_verdict(PairedPolicies(run_metrics, runner_up, leader, measure, pair_count), response_evidence)

    # Unknown amounts that cancel only against the baseline can hide a lead that the two intervals show.
    interval, leader_interval = results[runner_up]["interval"], results[leader]["interval"]
    is_bounded = {results[runner_up]["basis"], results[leader]["basis"]} <= {"exact", "bounds"}
    if leader.side == "floors" and is_bounded and interval and leader_interval:
        return "worse" if get_limits(interval)[1] < get_limits(leader_interval)[0] else verdict
    return verdict
