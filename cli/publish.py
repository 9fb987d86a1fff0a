"""`bidreplay publish`."""

from typing import Annotated

import typer

from bidreplay.cli.options import (
    ClicksOption,
    ConversionsOption,
    ExperimentOption,
    KafkaOption,
    LogsArgument,
    LossesOption,
    ModelOption,
    PrefixOption,
    ReplicationFactorOption,
    StallTimeoutOption,
    WinsOption,
)
from bidreplay.replay.defaults import DEFAULT_PREFIX, DEFAULT_STALL_TIMEOUT


def publish(
    logs: LogsArgument,
    kafka_address: KafkaOption,
    experiment_path: ExperimentOption = None,
    model_directory: ModelOption = None,
    live_topic: Annotated[
        str | None,
        typer.Option("--live", metavar="TOPIC", help="Send each event as a JSON record to this test topic."),
    ] = None,
    wins: WinsOption = None,
    losses: LossesOption = None,
    clicks: ClicksOption = None,
    conversions: ConversionsOption = None,
    speed: Annotated[
        float | None, typer.Option(metavar="X", help="Send at X times the recorded rate. Default: unthrottled.")
    ] = None,
    prefix: PrefixOption = DEFAULT_PREFIX,
    replication_factor: ReplicationFactorOption = None,
    stall_timeout: StallTimeoutOption = DEFAULT_STALL_TIMEOUT,
) -> None:
    """Send a log to the workers that serve the same experiment and model, and print the run's id."""
    from bidreplay import replay
    from bidreplay.cli.display import show_progress

    notice_topics: dict[str, str] = {}
    with show_progress() as progress:
        run_id, counts = replay.publish(
            logs,
            experiment_path,
            model_directory,
            kafka=kafka_address,
            live=live_topic,
            wins=wins,
            losses=losses,
            clicks=clicks,
            conversions=conversions,
            prefix=prefix,
            replication_factor=replication_factor,
            speed=speed,
            patience=stall_timeout,
            progress=progress,
            on_topics=notice_topics.update,
        )
    message = f"Published {counts.replayed:,} events"
    if counts.rejected:
        message += f" ({counts.rejected:,} rejected rows are in runs/{run_id}/rejected.csv)"
    if live_topic is None:
        typer.echo(f"{message} as run:", err=True)
        print(run_id)
    else:
        options = " ".join(f"--{notice_type} {topic}" for notice_type, topic in notice_topics.items())
        notices = f", and their notices to the topics that serve reads with {options}" if options else ""
        typer.echo(f"{message} to {live_topic}{notices}.", err=True)
