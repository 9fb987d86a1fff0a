"""Selects the step that follows from a recommendation, with its command. Words in capitals stand for files."""

import shlex
from typing import NamedTuple

from bidreplay.engine.analysis.recommendations import Choice
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.analysis.verdicts import ComparisonResult
from bidreplay.engine.core.columns import LOGGED_FLOORS, PolicyId
from bidreplay.engine.metrics.records import RunMetadata
from bidreplay.report.advice import iter_doubt_advice

_TEST_SHARE_PERCENT = 10


class NextStep(NamedTuple):
    text: str
    command: str | None = None


def select_next_step(run_metrics: RunMetrics, choice: Choice, policy: PolicyId, result: ComparisonResult) -> NextStep:
    """Return the step for the recommended `policy`, or for the closest candidate if the baseline is kept."""
    assert run_metrics.metadata is not None
    run_metadata = run_metrics.metadata["setting"]
    action = choice["action"]
    if "over budget" in choice["caveats"]:
        return NextStep(
            'If the budget is a limit, add a copy of the baseline that has it, such as policy = "logged" with the '
            'same budget, and name that copy with baseline = "NAME".'
        )
    if action == "replay":
        return NextStep(
            "Confirm it on traffic that the model has not seen:", "bidreplay run LATER_LOG -c FILE -m MODEL"
        )
    if action == "keep":
        return _select_step_without_leader(run_metrics, run_metadata, policy, result)
    if policy.side == "bidders":
        return _select_bidder_step(run_metadata, is_test=action == "test")
    return _select_floor_step(run_metrics, run_metadata, policy, is_test=action == "test")


def _format_model_hint(run_metadata: RunMetadata) -> str:
    if run_metadata["model"] is None:
        return " Create MODEL with bidreplay train."
    return " MODEL is in the run directory." if run_metadata["trained_on"] else ""


def _select_bidder_step(run_metadata: RunMetadata, *, is_test: bool) -> NextStep:
    text = "Give it a small share of live traffic beside the baseline." if is_test else "Put it in production."
    model_option = ""
    if run_metadata["model"] is not None:
        text, model_option = text + _format_model_hint(run_metadata), " -m MODEL"
    return NextStep(f"{text} To compute its bids:", f"bidreplay predict REQUESTS -c FILE{model_option} -o bids.parquet")


def _select_floor_step(
    run_metrics: RunMetrics, run_metadata: RunMetadata, policy: PolicyId, *, is_test: bool
) -> NextStep:
    command = f"bidreplay export LOG -c FILE -m MODEL --floor {shlex.quote(policy.name)}"
    if is_test:
        text = "Export the policy as a Prebid A/B test, deploy it, and read its logs with bidreplay analyze."
        command += f" --test-share {_TEST_SHARE_PERCENT}"
        # The test's control has no floors by default, which would remove the current ones from most of the traffic.
        if LOGGED_FLOORS in run_metrics.totals and run_metrics.get_floor_totals(LOGGED_FLOORS)["captured"]:
            command += " --control CURRENT_FLOORS"
    elif run_metrics.parse_experiment().get("floors", {}).get(policy.name, {}).get("policy") == "prebid":
        return NextStep("Deploy its floors file.")
    else:
        text = "Export the policy as Prebid rules, which also shows how much of the gain they keep."
    return NextStep(text + _format_model_hint(run_metadata), f"{command} -o floors.json")


def _select_step_without_leader(
    run_metrics: RunMetrics, run_metadata: RunMetadata, policy: PolicyId, result: ComparisonResult
) -> NextStep:
    if not run_metrics.is_finished:
        return NextStep("")
    if result["doubt"] and result["basis"] != "response":
        return NextStep(" ".join(iter_doubt_advice(run_metrics, policy, result)))
    if policy.side == "floors" and run_metadata["auction"] == "first-price":
        return NextStep("The floor loop learns floors from small live tests:", "bidreplay optimize LOG -c FILE -o loop")
    return NextStep("Try other policies or parameters.")
