"""`bidreplay run`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bidreplay.cli.options import (
    EXIT_CHECK_FAILED,
    ExperimentOption,
    JsonOption,
    LogsArgument,
    ModelOption,
    PrefixOption,
    ReplicationFactorOption,
    StallTimeoutOption,
)
from bidreplay.engine.errors import InputError
from bidreplay.replay.defaults import DEFAULT_PREFIX, DEFAULT_STALL_TIMEOUT

if TYPE_CHECKING:
    from bidreplay.report.summary import Summary


def run(
    logs: LogsArgument,
    experiment_path: ExperimentOption = None,
    model_directory: ModelOption = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="RUN", help="The run directory to create. Default: under runs/."),
    ] = None,
    as_json: JsonOption = False,
    breakdown_columns: Annotated[
        list[str] | None,
        typer.Option("--by", metavar="COLUMN", help="Break the report down by this column; may be repeated."),
    ] = None,
    required_names: Annotated[
        list[str] | None,
        typer.Option("--require", metavar="NAME", help="Exit with 3 unless this policy is better; may be repeated."),
    ] = None,
    accept_estimate: Annotated[
        bool, typer.Option("--accept-estimate", help='With --require: also accept the verdict "likely better".')
    ] = False,
    retraining_period: Annotated[
        str | None,
        typer.Option("--retrain", metavar="PERIOD", help="Replay each period, such as 1d, with a model of the last."),
    ] = None,
    kafka_address: Annotated[
        str | None, typer.Option("--kafka", metavar="HOST:PORT", help="Replay through this broker.")
    ] = None,
    worker_count: Annotated[
        int | None,
        typer.Option("--workers", metavar="N", help="With --kafka: workers to start (default 1); 0 uses running ones."),
    ] = None,
    prefix: PrefixOption = DEFAULT_PREFIX,
    replication_factor: ReplicationFactorOption = None,
    stall_timeout: StallTimeoutOption = DEFAULT_STALL_TIMEOUT,
) -> None:
    """Replay a log, in this process or through Kafka."""
    from bidreplay import replay
    from bidreplay.cli.display import print_summary, show_progress
    from bidreplay.replay.experiment_loader import resolve_policy_names
    from bidreplay.replay.job import ReplayJob

    if kafka_address is None and worker_count is not None:
        raise InputError("--workers applies only to a replay through Kafka. Add --kafka HOST:PORT, or omit --workers.")
    if kafka_address is not None and retraining_period is not None:
        raise InputError("--retrain applies only to a replay in this process. Omit --kafka, or omit --retrain.")
    if accept_estimate and not required_names:
        raise InputError("--accept-estimate applies only to --require. Add --require NAME, or omit --accept-estimate.")
    required_policies = []
    if required_names:
        # Resolved first, so that a misspelled name fails before the replay starts.
        experiment = ReplayJob.open(logs, experiment_path, model_directory).experiment
        required_policies = resolve_policy_names(experiment, required_names)

    with show_progress() as progress:
        if kafka_address is None:
            summary = replay.run(
                logs,
                experiment_path,
                model_directory,
                out=output_directory,
                by=breakdown_columns or (),
                retrain=retraining_period,
                progress=progress,
            )
        else:
            from bidreplay import agents

            summary = agents.run(
                logs,
                experiment_path,
                model_directory,
                kafka=kafka_address,
                workers=1 if worker_count is None else worker_count,
                prefix=prefix,
                replication_factor=replication_factor,
                out=output_directory,
                by=breakdown_columns or (),
                patience=stall_timeout,
                progress=progress,
            )
    print_summary(summary, as_json=as_json)
    _exit_unless_better(summary, required_policies, accept_estimate=accept_estimate)


def _exit_unless_better(summary: Summary, policies: Iterable[tuple[str, str]], *, accept_estimate: bool) -> None:
    for side, name in policies:
        verdict = summary["verdicts"].get(side, {}).get(name)
        if verdict is None:
            reason = "it has no baseline. Set its baseline key."
        elif verdict["verdict"] == "better" or (accept_estimate and verdict["verdict"] == "likely better"):
            continue
        else:
            reason = f"{verdict['verdict']}. {verdict['sentence']}"
            if verdict["verdict"] == "likely better":
                reason += " Pass --accept-estimate to accept this verdict."
        typer.echo(f"{name} was required to be better: {reason}", err=True)
        raise typer.Exit(EXIT_CHECK_FAILED)
