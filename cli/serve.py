"""`bidreplay serve`."""

from typing import Annotated, Literal

import typer

from bidreplay.cli.options import (
    ClicksOption,
    ConversionsOption,
    ExperimentOption,
    KafkaOption,
    LossesOption,
    ModelOption,
    PrefixOption,
    ReplicationFactorOption,
    WinsOption,
)
from bidreplay.replay.defaults import DEFAULT_PREFIX


def serve(
    kafka_address: KafkaOption,
    experiment_path: ExperimentOption = None,
    model_directory: ModelOption = None,
    live_topic: Annotated[
        str | None,
        typer.Option("--live", metavar="TOPIC", help="Score this topic's JSON records in shadow mode, not replays."),
    ] = None,
    wins: WinsOption = None,
    losses: LossesOption = None,
    clicks: ClicksOption = None,
    conversions: ConversionsOption = None,
    source_kafka: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The live topic's broker, if it is in another cluster. Read-only."),
    ] = None,
    schema_registry: Annotated[
        str | None, typer.Option(metavar="URL", help="The Schema Registry of live topics that hold Avro records.")
    ] = None,
    start: Annotated[
        Literal["end", "beginning"],
        typer.Option(help="Where a new live run starts in the topic. A restart resumes from its checkpoint."),
    ] = "end",
    run_name: Annotated[
        str | None,
        typer.Option("--run", metavar="NAME", help="Name the live run, so that it can continue with another model."),
    ] = None,
    accept_gaps: Annotated[
        bool, typer.Option("--accept-gaps", help="Skip and count live records that expired before they were read.")
    ] = False,
    decisions: Annotated[bool, typer.Option(help="Publish each live event's floors and bids.")] = True,
    steps: Annotated[
        list[str] | None,
        typer.Option("--only", metavar="STEP", help="Run score, settle or sum; may be repeated. Default: all three."),
    ] = None,
    prefix: PrefixOption = DEFAULT_PREFIX,
    replication_factor: ReplicationFactorOption = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="PORT", help="Serve Prometheus metrics on this port.")
    ] = None,
    metrics_host: Annotated[
        str, typer.Option(metavar="HOST", help="The address on which Prometheus metrics are served.")
    ] = "127.0.0.1",
) -> None:
    """Run a worker for one experiment and model, on replays or on live traffic, until it is stopped."""
    from bidreplay import agents

    agents.serve(
        experiment_path,
        model_directory,
        kafka=kafka_address,
        live=live_topic,
        wins=wins,
        losses=losses,
        clicks=clicks,
        conversions=conversions,
        source_kafka=source_kafka,
        schema_registry=schema_registry,
        start=start,
        run=run_name,
        accept_gaps=accept_gaps,
        decisions=decisions,
        only=steps,
        prefix=prefix,
        replication_factor=replication_factor,
        metrics_port=metrics_port,
        metrics_host=metrics_host,
        on_ready=lambda description: typer.echo(description, err=True),
    )
