"""States the result of a floor test, and the reasons for a step of the floor loop, in sentences."""

from collections.abc import Iterator
from typing import assert_never

from bidreplay.engine.auction.arms import CONTROL_ARM
from bidreplay.engine.floor_tests.analysis import BEST_ARM, ArmResult, LiftInterval
from bidreplay.engine.floor_tests.confidence_sequence import ERROR_RATE
from bidreplay.engine.metrics.schema import Bounds
from bidreplay.report.floor_tests.results import AnalysisResult, StepRecord
from bidreplay.report.formatting import (
    MISSING_VALUE,
    format_amount,
    format_approximate,
    format_names,
    format_percent,
    format_signed,
    format_signed_range,
)

INTERVAL_LABEL = f"{1 - ERROR_RATE:.0%} interval"


def format_lift(lift: float | None) -> str:
    return MISSING_VALUE if lift is None else format_signed(round(lift, 4) or 0.0, format_percent)


def format_interval(lift: LiftInterval) -> str:
    if lift["low"] is None:
        return MISSING_VALUE
    return format_signed_range(Bounds(low=lift["low"], high=lift["high"]), format_percent)


def format_headline(result: AnalysisResult) -> str:
    """Return what to do about a test."""
    if not result["split"]["ok"]:
        return "Fix the test, and start it again."
    if (winner := _select_winner(result)) is not None:
        # The loop's exploring arms are not candidates, because they ignore its guardrails.
        is_exploring = BEST_ARM in result["arms"] and winner != BEST_ARM
        return "Keep the test running." if is_exploring else f'Ship "{winner}".'
    has_open_arms = any(arm["verdict"] == "not enough evidence" for arm in result["arms"].values())
    return "Keep the test running." if has_open_arms else f'Keep "{result["control"]}".'


def _select_winner(result: AnalysisResult) -> str | None:
    """Return the better arm with the highest assured lift, or the floor loop's best rules."""
    winners = {name: arm for name, arm in result["arms"].items() if arm["verdict"] == "better"}
    if BEST_ARM in winners:
        return BEST_ARM
    return max(winners, key=lambda name: winners[name]["lift"]["low"] or 0, default=None)


def _format_runner_up_clause(result: AnalysisResult, winner: str) -> str:
    min_lift = result["arms"][winner]["lift"]["low"] or 0
    rivals = [
        f'"{name}"'
        for name, arm in result["arms"].items()
        if name not in {winner, result["control"]} and (arm["lift"]["high"] or 0) >= min_lift
    ]
    return f" Its interval overlaps that of {format_names(rivals)}." if rivals and winner != BEST_ARM else ""


def format_conclusion(result: AnalysisResult) -> str:
    """Return the one finding that a reader should act on."""
    if not result["split"]["ok"]:
        return f"The test is invalid. {result['split']['problem']}"
    tested_arms = {name: arm for name, arm in result["arms"].items() if name != result["control"]}
    if (name := _select_winner(result)) is not None:
        lift = tested_arms[name]["lift"]
        gain = (lift["estimate"] or 0) * result["arms"][result["control"]]["revenue_per_thousand"] * 1000
        return (
            f'"{name}" earns {format_percent(lift["estimate"])} more than "{result["control"]}" ({INTERVAL_LABEL}: '
            f"{format_interval(lift)}). That is about {format_amount(gain)}{_format_currency_suffix(result)} more for "
            f"each million requests.{_format_runner_up_clause(result, name)}"
        )
    if all(arm["verdict"] == "worse" for arm in tested_arms.values()):
        return f'Every tested arm earns less than "{result["control"]}".'
    return f'No arm is yet shown to earn more than "{result["control"]}".'


def iter_test_notes(result: AnalysisResult) -> Iterator[str]:
    fallback_clause = "includes fallback revenue" if result["has_fallback"] else "counts an unsold request as 0"
    yield f"Revenue is per thousand requests{_format_currency_suffix(result, ', in')}, and {fallback_clause}."
    yield (
        "A lift compares an arm with the control in the same hours, and adjusts for the mix of traffic. Its interval "
        "stays valid however often you look."
    )
    split = result["split"]
    if split["ok"] and split["checked_weights"]:
        yield f"The split matches the deployed weights (p = {split['p_value']:.2g})."
    elif split["ok"]:
        yield "The arms have the same mix of traffic. To check their weights too, pass the deployed file with --floors."
    if result["unassigned_requests"]:
        yield f"{result['unassigned_requests']:,} requests have no arm, and are left out."


def format_needed_traffic(arm: ArmResult) -> str:
    if arm["verdict"] != "not enough evidence":
        return MISSING_VALUE
    return "unknown" if arm["more_requests"] is None else f"about {format_approximate(arm['more_requests'])}"


def iter_step_reasons(step: StepRecord) -> Iterator[str]:
    """Yield why the step's rules and weights are what they are."""
    if mean_floor := step["groups"][CONTROL_ARM]["mean_floor"]:
        yield f"The control has your earlier floors, whose mean is a CPM of {format_amount(mean_floor)}."
    else:
        yield "The control has no floors."
    if step["change_day"]:
        yield f"The buyers' response changed on {step['change_day']}, so earlier days are not used."
    if step["invalid_days"]:
        yield f"The split was invalid on {', '.join(step['invalid_days'])}, so those days are left out."
    yield _explain_best_rules(step)
    if best := step["groups"].get(BEST_ARM):
        if step["is_proven"]:
            yield f"The test has shown that they beat the control, so they get {best['weight']}% of auctions."
        else:
            yield f"They get {best['weight']}% of auctions until the test shows that they beat the control."
    worst_lift = sum(group["weight"] / 100 * group["pessimistic_lift"] for group in step["groups"].values())
    expected_lift = sum(group["weight"] / 100 * group["lift"] for group in step["groups"].values())
    yield (
        f"With its exploring groups, the whole file is forecast at {format_lift(expected_lift)} against the control, "
        f"and at {format_lift(worst_lift)} in the pessimistic case."
    )


def _explain_best_rules(step: StepRecord) -> str:
    guardrails = step["guardrails"]
    match reason := step["reason"]:
        case "no unfloored traffic":
            return "The best rules are the control until a group without floors has shown what buyers would bid."
        case "no test":
            return "The best rules are the control until a test has shown how buyers respond to floors."
        case "no gain":
            return "The best rules are the control, because buyers respond too little for other floors to earn more."
        case "rules lost":
            return "The previous rules earned less than the control, so the best rules return to the control."
        case "no rules within the limits":
            return "The best rules are the control, because no other rules meet the guardrails."
        case "learned":
            limit_clause = ""
        case "fill limit":
            limit_clause = f" The limit of {format_percent(guardrails['max_fill_loss'])} on lost fill holds them down."
        case "change limit":
            limit_clause = " They have moved as far as one step may."
        case _:
            assert_never(reason)
    best = step["groups"][BEST_ARM]
    return (
        f"The best rules are forecast to earn {format_percent(best['lift'])} more than the control, and to change fill "
        f"by {format_lift(-best['fill_loss'])}.{limit_clause}"
    )


def _format_currency_suffix(result: AnalysisResult, prefix: str = "") -> str:
    return f"{prefix} {result['currency']}" if result["currency"] else ""
