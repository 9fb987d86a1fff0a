"""`bidreplay topics`."""

from typing import Annotated

import typer

from bidreplay.cli.options import (
    ClicksOption,
    ConversionsOption,
    ExperimentOption,
    LossesOption,
    ModelOption,
    PrefixOption,
    WinsOption,
)
from bidreplay.engine.errors import InputError
from bidreplay.replay.defaults import DEFAULT_PREFIX


def topics(
    experiment_path: ExperimentOption = None,
    model_directory: ModelOption = None,
    live_topic: Annotated[
        str | None, typer.Option("--live", metavar="TOPIC", help="The live topic that is passed to serve.")
    ] = None,
    wins: WinsOption = None,
    losses: LossesOption = None,
    clicks: ClicksOption = None,
    conversions: ConversionsOption = None,
    run_name: Annotated[
        str | None, typer.Option("--run", metavar="NAME", help="The run name that is passed to serve.")
    ] = None,
    should_remove: Annotated[
        bool, typer.Option("--remove", help="Delete the internal topics, including the workers' state.")
    ] = False,
    kafka_address: Annotated[
        str | None, typer.Option("--kafka", metavar="HOST:PORT", help="The broker's address, for --remove.")
    ] = None,
    prefix: PrefixOption = DEFAULT_PREFIX,
) -> None:
    """List the topics and consumer groups that an experiment's workers need, or remove its topics."""
    from bidreplay import replay
    from bidreplay.replay.transport.topics import get_status_topic

    source_topics = {"live": live_topic, "wins": wins, "losses": losses, "clicks": clicks, "conversions": conversions}
    if should_remove:
        if kafka_address is None:
            raise InputError("--remove needs the broker's address. Add --kafka HOST:PORT.")
        removed_topics = replay.remove_topics(
            experiment_path, model_directory, kafka=kafka_address, run=run_name, prefix=prefix, **source_topics
        )
        print("\n".join(f"Removed {name}" for name in removed_topics) or "There was nothing to remove.")
        return
    topic_set = replay.topics(experiment_path, model_directory, run=run_name, prefix=prefix, **source_topics)
    for topic in [*topic_set.get_required_topics(), get_status_topic(prefix)]:
        config_options = [f"--config {key}={value}" for key, value in topic.configs.items()]
        print(f"--topic {topic.name} --partitions {topic.partitions}", *config_options)
    typer.echo(f"Each line is for kafka-topics.sh --create. Consumer groups: {', '.join(topic_set.groups)}", err=True)
