"""The `watch` command: follows the metrics topic."""

from collections.abc import Iterator

from bidreplay.engine.metrics.records import MetricsMessage
from bidreplay.replay.defaults import DEFAULT_PREFIX
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.metrics_consumer import iter_metrics
from bidreplay.replay.transport.topics import get_metrics_topic


def watch(
    *, kafka: str, prefix: str = DEFAULT_PREFIX, run: str | None = None, from_beginning: bool = True
) -> Iterator[MetricsMessage]:
    """Return an iterator over the metrics topic. The topic is created if it is missing.

    Args:
        kafka: Bootstrap servers as HOST:PORT, separated by commas.
        prefix: The prefix of the topic's name.
        run: A run id. The iterator then yields only that run's messages, and stops when the run ends.
            With None it yields every message and never stops.
        from_beginning: Whether to yield every stored message. With False, the iterator starts with the latest message
            of each key among the last 100,000, which takes seconds however long the topic is.
    """
    cluster = Cluster(kafka, prefix)
    topic = get_metrics_topic(prefix)
    cluster.create_topics([topic])
    return iter_metrics(cluster, topic.name, run, from_beginning=from_beginning)
