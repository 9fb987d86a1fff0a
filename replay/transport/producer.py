"""A blocking producer that bounds its unacknowledged records and raises an error for any failed send."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kafka import KafkaProducer

from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.errors import translate_client_errors
from bidreplay.replay.transport.wire import Headers

_CLOSE_TIMEOUT_SECONDS = 1


class BoundedProducer:
    """Sends records to the partitions of one topic in round-robin order."""

    def __init__(self, client: KafkaProducer, topic: str, timeout_seconds: float, max_pending_count: int) -> None:
        self._client = client
        self._topic = topic
        self._timeout_seconds = timeout_seconds
        self._max_pending_count = max_pending_count
        self._partitions = itertools.cycle(sorted(client.partitions_for(topic)))
        self._pending_sends: deque[Any] = deque()

    def send_records(self, records: Iterable[tuple[Headers, bytes]], timestamp_ms: int | None = None) -> None:
        """Send `records`, and block until at most `max_pending_count` records are unacknowledged.

        Their Kafka timestamp is `timestamp_ms`, or else the current time.
        """
        for headers, value in records:
            future = self._client.send(
                self._topic, value, headers=headers, partition=next(self._partitions), timestamp_ms=timestamp_ms
            )
            self._pending_sends.append(future)
        self.wait_for_acknowledgments(self._max_pending_count)

    def wait_for_acknowledgments(self, max_pending_count: int = 0) -> None:
        """Block until at most `max_pending_count` records are unacknowledged."""
        # Check every future, because KafkaProducer.flush does not raise for a failed send.
        while len(self._pending_sends) > max_pending_count:
            self._pending_sends.popleft().get(self._timeout_seconds)


@contextmanager
def open_producer(
    cluster: Cluster, topic: str, timeout_seconds: float, max_pending_count: int
) -> Iterator[BoundedProducer]:
    """Open a producer for `topic`. On a normal exit, block until the broker has acknowledged every record."""
    with translate_client_errors(cluster.address):
        client = KafkaProducer(**cluster.blocking_client_config, max_block_ms=int(timeout_seconds * 1000))
        try:
            producer = BoundedProducer(client, topic, timeout_seconds, max_pending_count)
            yield producer
            producer.wait_for_acknowledgments()
        finally:
            client.close(timeout=_CLOSE_TIMEOUT_SECONDS)
