"""The `topics` command: lists an experiment's topics for an operator to create, or removes them."""

from bidreplay.replay.defaults import DEFAULT_PREFIX
from bidreplay.replay.experiment_loader import ExperimentSource, load_experiment_and_model
from bidreplay.replay.output.atomic import StrPath
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.topics import TopicSet


def topics(
    experiment: ExperimentSource = None,
    model: StrPath | None = None,
    *,
    live: str | None = None,
    wins: str | None = None,
    losses: str | None = None,
    clicks: str | None = None,
    conversions: str | None = None,
    run: str | None = None,
    prefix: str = DEFAULT_PREFIX,
) -> TopicSet:
    """Return the topics and consumer groups that `agents.serve` uses with the same arguments. No broker is needed."""
    loaded_experiment, loaded_model = load_experiment_and_model(experiment, model)
    model_info = loaded_model.info if loaded_model else None
    notice_topics = {"wins": wins, "losses": losses, "clicks": clicks, "conversions": conversions}
    return TopicSet.from_experiment(prefix, loaded_experiment, model_info, live, notice_topics).with_run_name(run)


def remove_topics(
    experiment: ExperimentSource = None,
    model: StrPath | None = None,
    *,
    kafka: str,
    live: str | None = None,
    wins: str | None = None,
    losses: str | None = None,
    clicks: str | None = None,
    conversions: str | None = None,
    run: str | None = None,
    prefix: str = DEFAULT_PREFIX,
) -> list[str]:
    """Delete the internal topics, and with them the state, that `agents.serve` uses with the same arguments.

    Returns:
        The names of the deleted topics.

    Raises:
        InputError: A worker is still running.
    """
    notice_topics = {"wins": wins, "losses": losses, "clicks": clicks, "conversions": conversions}
    topic_set = topics(experiment, model, live=live, run=run, prefix=prefix, **notice_topics)
    return Cluster(kafka, prefix).remove_topics(topic_set)
