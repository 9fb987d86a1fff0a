"""The `optimize` command: one step of the floor loop."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from bidreplay.engine.auction.arms import CONTROL_ARM
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.engine.core.windows import format_day
from bidreplay.engine.errors import InputError
from bidreplay.engine.floor_loop.changes import compute_revenue_curve, list_rule_changes, summarize_groups
from bidreplay.engine.floor_loop.control import infer_control
from bidreplay.engine.floor_loop.log_checks import (
    Deployment,
    check_latest_split,
    check_log_is_complete,
    clear_invalid_days,
    drop_future_requests,
)
from bidreplay.engine.floor_loop.segments import select_fields
from bidreplay.engine.floor_loop.step import StepPlan, plan_step
from bidreplay.engine.floor_tests.analysis import BEST_ARM, MAX_ARMS, analyze_test, get_arm_name
from bidreplay.engine.floor_tests.arm_log import ArmLog
from bidreplay.engine.floor_tests.split import SplitCheck, get_expected_shares
from bidreplay.engine.floors.prebid.parsing import parse_rule_sets
from bidreplay.engine.floors.prebid.rule_selection import RuleLimits
from bidreplay.engine.floors.prebid.rules import PrebidRuleSet
from bidreplay.engine.floors.prebid.serialization import (
    FloorsData,
    serialize_control_group,
    serialize_model_groups,
    serialize_rules,
)
from bidreplay.engine.floors.prebid.targets import ExportTarget, get_export_target
from bidreplay.replay.arm_log_reader import LoggedTest, match_rule_values, read_logged_test
from bidreplay.replay.experiment_loader import ExperimentSource, load_experiment
from bidreplay.replay.floors_files import compute_max_rule_bytes, load_control, select_currency
from bidreplay.replay.ingest.log import LogReader, LogSource
from bidreplay.replay.output.atomic import StrPath
from bidreplay.replay.output.loop_directory import open_loop_directory
from bidreplay.report.floor_tests.page import render_step_page
from bidreplay.report.floor_tests.results import LOOP_VERSION, AnalysisResult, StepRecord, StepResult

_RETRY_PERIOD = timedelta(hours=12)
"""Within this time, the previous step's logs are taken as a retry of that step. Later, they are stale."""
_RULE_GROUP_COUNT = 3
"""The groups that share the file's size limit with the control."""


def optimize(
    logs: LogSource,
    experiment: ExperimentSource = None,
    *,
    out: StrPath,
    control: StrPath | None = None,
    fields: Mapping[str, str] | None = None,
    target: str | None = None,
    progress: Progress = ignore_progress,
) -> StepResult:
    """Analyze the running floor test, learn revenue against floor, and write the next Prebid floors file.

    Args:
        logs: The logs so far. The first step needs no test in them.
        experiment: The column mapping, and the guardrails in `[optimize]`. Its policies are ignored.
        out: The loop's directory, which is the same in every step. It receives `floors.json` to deploy, `best.json`
            with the best rules alone, `report.html` and `history/`.
        control: A floors file for the control group. The default is the previous step's control or, in the first
            step, the floors that the log shows.
        fields: The log column for each Prebid field. The default is the previous step's fields or, in the first step,
            those found by column name.
        target: "prebid-server" or "prebid-js", for the fields and limits of one. By default the file is valid for both.
        progress: Receives progress updates.

    Returns:
        The step, as its history file has it, and the analysis of the test so far.

    Raises:
        StepRefusedError: The logs are stale or partial, or the split is invalid. No file has changed.
    """
    export_target = get_export_target(target)
    export_target.check_fields(list(fields or {}))
    loaded_experiment = load_experiment(experiment).with_floors_only({})
    control_rules = None if control is None else load_control(control, export_target, loaded_experiment.log)
    _check_control_is_independent(control_rules, control)
    reader = LogReader.open(logs, loaded_experiment)
    _check_log_schema(reader)

    with open_loop_directory(Path(out)) as directory:
        latest_step = directory.steps[-1] if directory.steps else None
        test = read_logged_test(
            reader, export_target, fields or (latest_step["fields"] if latest_step else None), progress
        )
        test.fields.check_has_fields(test.log.prebid_fields)
        test = replace(test, log=drop_future_requests(test.log))
        log = match_rule_values(test)
        earlier_steps = _select_earlier_steps(directory.steps, int(log.times[-1]))
        deployments = list(map(_to_deployment, earlier_steps))
        check_log_is_complete(log, deployments)
        progress("Learning", 0, 1)
        field_names = select_fields(log, export_target.max_fields)
        export_target.check_fields(field_names)
        log = replace(log, prebid_fields={field: log.prebid_fields[field] for field in field_names})
        split = check_latest_split(log, deployments)

        currency = select_currency(None, test.currency or (control_rules.currency if control_rules else None))
        control_rules = control_rules or _select_control(latest_step, log, export_target)
        control_rules = _check_control_currency(control_rules, currency, is_inferred=not control and not latest_step)
        max_bytes = compute_max_rule_bytes(export_target, serialize_control_group(control_rules), control)
        limits = RuleLimits(export_target.max_rules, max_bytes // _RULE_GROUP_COUNT)
        previous_best = parse_rule_sets(earlier_steps[-1]["best"])[0] if earlier_steps else control_rules
        log, invalid_days = clear_invalid_days(log, deployments)
        plan = plan_step(log, field_names, control_rules, previous_best, limits, loaded_experiment.optimize)
        analysis = _analyze_running_test(test, log, split)
        progress("Learning", 1, 1)

        step = _create_step_record(len(directory.steps) + 1, plan, test, invalid_days, export_target)
        if latest_step is not None and step["floors"] == latest_step["floors"]:
            directory.deploy_step(latest_step, render_step_page(directory.steps, analysis))
            return StepResult(step=latest_step, analysis=analysis, is_retry=True)
        directory.add_step(step, render_step_page([*directory.steps, step], analysis))
    return StepResult(step=step, analysis=analysis, is_retry=False)


def _check_log_schema(reader: LogReader) -> None:
    if "time" not in reader.schema.roles:
        raise InputError(f'{reader.paths[0]} has no times, which the loop needs. Set [log.columns] time = "COLUMN".')
    if reader.schema.auction != "first-price":
        raise InputError(
            f"{reader.paths[0]} has second-price auctions, and the loop is for Prebid's first-price auctions. Use "
            '`bidreplay run` with the policy hazard and maximize = "revenue".'
        )


def _check_control_is_independent(rules: PrebidRuleSet | None, path: StrPath | None) -> None:
    if rules is not None and get_arm_name(rules.version or "") == BEST_ARM:
        raise InputError(
            f"the control {path} is the loop's own best rules, so each step would add to their loss of fill. Pass the "
            "floors that you had before the loop, or omit --control."
        )


def _check_control_currency(rules: PrebidRuleSet, currency: str, *, is_inferred: bool) -> PrebidRuleSet:
    if not is_inferred and any(rules.floors.values()) and rules.currency != currency:
        raise InputError(
            f"the control is in {rules.currency}, but the log's prices are in {currency}. Set log.currency and "
            "log.exchange_rates, or pass a control in the log's currency."
        )
    return replace(rules, currency=currency)


def _select_control(latest_step: StepRecord | None, log: ArmLog, target: ExportTarget) -> PrebidRuleSet:
    if latest_step is not None:
        return parse_rule_sets(latest_step["floors"])[0]
    limits = RuleLimits(target.max_rules, target.max_bytes // (_RULE_GROUP_COUNT + 1))
    return infer_control(log, list(log.prebid_fields), limits)


def _select_earlier_steps(steps: Sequence[StepRecord], log_end: int) -> Sequence[StepRecord]:
    """Return the steps on which this one builds. A retry builds on the same steps as the step that it repeats."""
    if steps and steps[-1]["log_end"] == log_end:
        repeated_steps = [step for step in steps if step["log_end"] == log_end]
        if datetime.now(UTC) - datetime.fromisoformat(repeated_steps[0]["created_at"]) <= _RETRY_PERIOD:
            return steps[: -len(repeated_steps)]
    return steps


def _to_deployment(step: StepRecord) -> Deployment:
    return Deployment(step["log_end"], step["daily_requests"], get_expected_shares(parse_rule_sets(step["floors"])))


def _analyze_running_test(test: LoggedTest, log: ArmLog, split: SplitCheck) -> AnalysisResult | None:
    arm_names = set(map(get_arm_name, log.arm_names))
    if CONTROL_ARM not in arm_names or not 1 < len(arm_names) <= MAX_ARMS:
        return None
    analysis = analyze_test(log, CONTROL_ARM, split)
    return AnalysisResult(
        **analysis, events=asdict(test.counts), currency=test.currency, has_fallback=test.has_fallback
    )


def _create_step_record(
    number: int, plan: StepPlan, test: LoggedTest, invalid_days: Sequence[int], target: ExportTarget
) -> StepRecord:
    def serialize_group(name: str) -> FloorsData:
        rules = plan.groups[name].rules
        if name == CONTROL_ARM:
            return serialize_control_group(rules)
        return serialize_rules(
            rules.fields, {key: round(floor * MICROS_PER_CPM) for key, floor in rules.floors.items()}
        )

    log_end, response = int(test.log.times[-1]), plan.forecaster.response
    currency = select_currency(None, plan.groups[CONTROL_ARM].rules.currency)
    groups = {name: (group.weight, serialize_group(name)) for name, group in plan.groups.items() if group.weight}
    floors_data = serialize_model_groups(currency, groups, salt=log_end)
    best_group = serialize_group(BEST_ARM if BEST_ARM in plan.groups else CONTROL_ARM)
    return StepRecord(
        version=LOOP_VERSION,
        step=number,
        created_at=datetime.now(UTC).isoformat(timespec="seconds"),
        log_end=log_end,
        daily_requests=len(test.log.select_recent_days(1)),
        invalid_days=list(map(format_day, invalid_days)),
        fields={field: test.fields.columns_by_field[field] for field in plan.segments.fields},
        guardrails=plan.config.model_dump(),
        reason=plan.reason,
        is_proven=plan.is_proven,
        tested_requests=response.request_count,
        change_day=None if response.change_day is None else format_day(response.change_day),
        groups=summarize_groups(plan),
        changes=list_rule_changes(plan),
        curve=compute_revenue_curve(plan),
        setup=target.describe_setup(floors_data["modelGroups"]),
        floors=floors_data,
        best=serialize_model_groups(currency, {BEST_ARM: (100, best_group)}, salt=log_end),
    )
