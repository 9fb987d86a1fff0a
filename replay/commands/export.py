"""The `export` command: converts a floor policy to a Prebid floors file, and replays the rules beside the policy."""

import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.fallbacks import compute_mean_fallback
from bidreplay.engine.core.arrays import Mask, count_true, get_optional_column
from bidreplay.engine.core.columns import FLOOR_LIMIT_COLUMN, TIME_COLUMN
from bidreplay.engine.core.csv_escape import escape_csv_formula
from bidreplay.engine.core.events import Outcomes, Requests, sample_batches, select_features
from bidreplay.engine.core.money import MICROS_PER_CPM, MISSING
from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.engine.errors import InputError, MissingModelError, format_suggestion
from bidreplay.engine.experiment.parsing import parse_table
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.floors.base import FloorConfig, FloorPolicy
from bidreplay.engine.floors.prebid.distillation import distill_rules
from bidreplay.engine.floors.prebid.policy import PrebidFloorConfig
from bidreplay.engine.floors.prebid.rule_selection import RuleLimits
from bidreplay.engine.floors.prebid.rules import RuleKey
from bidreplay.engine.floors.prebid.serialization import (
    serialize_control_group,
    serialize_floors_file,
    serialize_rules,
    truncate_cpm,
)
from bidreplay.engine.floors.prebid.targets import get_export_target
from bidreplay.engine.policy.base import CandidateGenerator
from bidreplay.models.inference.predictor_set import PredictorSet
from bidreplay.replay.experiment_loader import ExperimentSource, load_experiment_and_model
from bidreplay.replay.export_fields import FieldCandidates
from bidreplay.replay.floors_files import compute_max_rule_bytes, load_control, select_currency
from bidreplay.replay.ingest.log import LogReader, LogSource
from bidreplay.replay.job import PreparedReplay, ReplayJob
from bidreplay.replay.local_runner import replay_locally
from bidreplay.replay.output.atomic import StrPath, check_output_file, create_output_file
from bidreplay.replay.output.run_directory import RunSession
from bidreplay.report.summary import Summary

_RULES_POLICY_NAME = "static rules"
_MAX_SAMPLE_EVENTS = 200_000
_MIN_REFERENCE_SALES = 1000


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`."""

    rules: int
    """The number of rules that were written."""
    fields: dict[str, str]
    """The log column for each Prebid field."""
    summary: Summary
    """The summary of a replay of the policy and of the exported rules, which are named `static rules`."""
    model_version: str
    """The `modelVersion` of the rules, which Prebid reports to analytics."""
    setup: list[str]
    """The page or server configuration without which Prebid rejects the file. It is usually empty."""


def export(
    logs: LogSource,
    experiment: ExperimentSource = None,
    model: StrPath | None = None,
    *,
    floor: str,
    out: StrPath,
    target: str | None = None,
    max_rules: int | None = None,
    fields: Mapping[str, str] | None = None,
    currency: str | None = None,
    test_share: int | None = None,
    control: StrPath | None = None,
    csv_out: StrPath | None = None,
    progress: Progress = ignore_progress,
) -> ExportResult:
    """Write a floor policy as a Prebid floors file, and replay those static rules on the same log.

    Args:
        logs: The log to which the rules are fitted.
        experiment: The experiment that defines the policy. The default is the model's experiment.
        model: The model directory. It is required.
        floor: The name of the floor policy to export.
        out: The JSON file to create.
        target: "prebid-server" or "prebid-js", for the fields and limits of one. By default the file is valid for both.
        max_rules: The maximum number of rules. The default is 100, or 1,000 for "prebid-js". More than 100 requires a
            `target`.
        fields: The log column for each Prebid field. By default, the fields that gain the most are selected from
            those that are found by column name.
        currency: The file's currency code. The default is the log's currency, then the model's, then USD.
        test_share: The percentage of traffic, from 1 to 99, that gets the rules. The rest is a control group.
        control: A floors file for the control group, which otherwise has no floors. It requires `test_share`.
        csv_out: A CSV file to create, with a row for each rule.
        progress: Receives progress updates.

    Returns:
        The rule count, the fields, the summary of the replay and any configuration that Prebid needs.
    """
    _check_output_files(out, csv_out)
    _check_options(max_rules, test_share, control)
    export_target = get_export_target(target).with_max_rules(max_rules)
    export_target.check_fields(list(fields or {}))
    loaded_experiment, loaded_model = load_experiment_and_model(experiment, model, inherit_roles=False)
    _check_floor_name(loaded_experiment, floor)
    if loaded_model is None:
        raise MissingModelError("export")
    control_rules = None if control is None else load_control(control, export_target, loaded_experiment.log)
    control_group = serialize_control_group(control_rules) if test_share else None
    max_bytes = compute_max_rule_bytes(export_target, control_group, control)
    limits = RuleLimits(export_target.max_rules, max_bytes, None if fields else export_target.max_fields)
    log = LogReader.open(logs, loaded_experiment)
    candidates = FieldCandidates.find(log, export_target, fields).drop_leaking_columns(log, loaded_model, progress)
    candidates.check_has_fields(candidates.columns_by_field)

    # The placeholder makes the log reader spool the candidates' columns, so that one pass over the log is enough.
    comparison = _create_comparison(log.experiment, floor, candidates.create_placeholder_policy())
    job = ReplayJob(log.with_experiment(comparison), comparison, loaded_model)
    with TemporaryDirectory(prefix="bidreplay-") as temp_name, job.prepare_replay(Path(temp_name), progress) as replay:
        currency = select_currency(currency, replay.events.currency or loaded_model.manifest.currency)
        field_names, rules = _distill_policy(replay, floor, candidates, limits, progress)
        columns_by_field = {field: candidates.columns_by_field[field] for field in field_names}
        group = serialize_rules(field_names, rules)
        rules_table = {"policy": "prebid", "rules": group | {"currency": currency}, "fields": columns_by_field}
        rules_config = parse_table(PrebidFloorConfig, rules_table, f"floors.{_RULES_POLICY_NAME}")
        comparison = _create_comparison(log.experiment, floor, rules_config)
        session = RunSession(job, temp_name, progress)
        with session.record_replay(replay.with_experiment(comparison), Path(temp_name)) as writer:
            replay_locally(writer, progress)

    floors_data = serialize_floors_file(f"bidreplay {floor}", currency, group, control_group, test_share or 100)
    with create_output_file(Path(out)) as json_file:
        json.dump(floors_data, json_file, ensure_ascii=False, separators=(",", ":"))
        if csv_out is not None:
            with create_output_file(Path(csv_out)) as csv_file:
                _write_rules_csv(csv_file, field_names, rules)
    groups = floors_data["modelGroups"]
    setup = export_target.describe_setup(groups)
    return ExportResult(len(rules), columns_by_field, session.summary, groups[0]["modelVersion"], setup)


def _check_output_files(out: StrPath, csv_out: StrPath | None) -> None:
    check_output_file(Path(out))
    if csv_out is not None:
        check_output_file(Path(csv_out))
        if Path(csv_out).resolve() == Path(out).resolve():
            raise InputError(f"csv_out must differ from out, got {csv_out} for both.")


def _check_options(max_rules: int | None, test_share: int | None, control: StrPath | None) -> None:
    if max_rules is not None and max_rules < 1:
        raise InputError(f"max_rules must be at least 1, got {max_rules}.")
    if test_share is not None and not 0 < test_share < 100:
        raise InputError(f"test_share must be between 1 and 99, got {test_share}.")
    if control and test_share is None:
        raise InputError("control requires test_share. Add --test-share PERCENT.")


def _check_floor_name(experiment: Experiment, floor_name: str) -> None:
    if floor_name not in experiment.floors:
        raise InputError(
            f'{experiment.origin} has no floor policy "{floor_name}". '
            f"Floor policies: {', '.join(experiment.floors) or 'none'}."
            + format_suggestion(floor_name, experiment.floors)
        )


def _create_comparison(experiment: Experiment, floor_name: str, rules_config: FloorConfig) -> Experiment:
    """Return `experiment` with only two policies: the floor policy `floor_name`, and the static rules."""
    policy_config = experiment.floors[floor_name].model_copy(update={"baseline": None})
    return experiment.with_floors_only({floor_name: policy_config, _RULES_POLICY_NAME: rules_config})


def _distill_policy(
    replay: PreparedReplay, floor_name: str, candidates: FieldCandidates, limits: RuleLimits, progress: Progress
) -> tuple[list[str], dict[RuleKey, int]]:
    """Fit static rules to a floor policy on a sample of the replay's events. Return their fields and their floors."""
    sample = sample_batches(replay.iter_batches(), replay.counts.replayed, _MAX_SAMPLE_EVENTS)
    progress("Distilling", 0, 1)
    sample, policy = _exclude_own_floors(sample, replay.plan.get_floor(floor_name))
    predictors = PredictorSet.from_model(replay.model, replay.required_predictors.values())
    requests = Requests.from_batch(sample, predictors.predict_with_curves(select_features(sample)))
    outcomes = Outcomes.from_batch(sample)
    field_values = candidates.read_values(requests, outcomes)
    candidates.check_has_fields(field_values)
    fields, rules = distill_rules(
        policy,
        replay.plan.context,
        requests,
        outcomes,
        field_values=field_values,
        limits=limits,
        is_held_out=_find_held_out_events(replay, sample),
        fallback=compute_mean_fallback(sample) / MICROS_PER_CPM,
    )
    progress("Distilling", 1, 1)
    return fields, rules


def _exclude_own_floors(sample: pa.RecordBatch, policy: FloorPolicy) -> tuple[pa.RecordBatch, FloorPolicy]:
    """Keep rules from being fitted to sales that bidreplay's own floors have already thinned, with no control."""
    if (floor_limits := get_optional_column(sample, FLOOR_LIMIT_COLUMN)) is None:
        return sample, policy
    is_sale, is_limited = Outcomes.from_batch(sample).is_exact_sale, floor_limits != MISSING
    if count_true(is_sale & ~is_limited) >= _MIN_REFERENCE_SALES:
        return sample.filter(~is_limited), policy
    # With no reference for `risk`, the rules follow the policy's floors, which are at most the logged ones.
    limited_floors = CandidateGenerator(policy.compute_initial_floors)
    return sample.filter(is_sale & is_limited), FloorPolicy(limited_floors)


def _find_held_out_events(replay: PreparedReplay, sample: pa.RecordBatch) -> Mask:
    """Return the events of `sample` that are known to be absent from the model's training split."""
    times = get_optional_column(sample, TIME_COLUMN)
    if replay.in_sample and replay.model is not None and times is not None:
        tuning_data = replay.model.tuning_data
        validation_times = get_optional_column(tuning_data.sample, TIME_COLUMN)
        if validation_times is not None and tuning_data.predictions:
            first_row = min(predictions.rows[0] for predictions in tuning_data.predictions.values())
            return np.asarray(times > validation_times[first_row])
    return np.full(len(sample), not replay.in_sample)


def _write_rules_csv(file: TextIO, field_names: Sequence[str], rules: Mapping[RuleKey, int]) -> None:
    writer = csv.writer(file)
    writer.writerow([*field_names, "floor"])
    for key, floor_micros in rules.items():
        writer.writerow([*map(escape_csv_formula, key), truncate_cpm(floor_micros)])
