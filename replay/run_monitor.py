"""Follows the metrics and status topics for `watch`, and checks that the broker still responds."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from kafka import KafkaConsumer, TopicPartition
from kafka.errors import KafkaTimeoutError

from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.metrics_consumer import decode_metrics, fetch_latest_records
from bidreplay.replay.transport.status_topic import create_status_topic, decode_status
from bidreplay.replay.transport.topics import get_metrics_topic
from bidreplay.report.live.run_registry import RunRegistry, TrackedRun

_POLL_TIMEOUT_MS = 250
_PROBE_INTERVAL_SECONDS = 1
_PROBE_TIMEOUT_MS = 2000
_RECENT_STATUS_COUNT = 5000


class RunMonitor:
    """Keeps `registry` up to date with a cluster. The constructor creates the topics if they are missing.

    Args:
        cluster: The cluster of the workers.
        run_id: The only run to follow, or None for all.
        from_beginning: Whether to read the whole metrics topic, and not only its recent records.
    """

    def __init__(self, cluster: Cluster, run_id: str | None, *, from_beginning: bool) -> None:
        self.registry = RunRegistry(cluster.address, run_id)
        self._cluster = cluster
        self._from_beginning = from_beginning
        metrics_topic = get_metrics_topic(cluster.prefix)
        cluster.create_topics([metrics_topic])
        self._metrics_partition = TopicPartition(metrics_topic.name, 0)
        status_topic = create_status_topic(cluster)
        self._status_partitions = [TopicPartition(status_topic, 0)] if status_topic else []
        self._initial_end_offsets: dict[TopicPartition, int] = {}
        self._probe_seconds = -math.inf

    def iter_updates(self) -> Iterator[list[TrackedRun]]:
        """Update the registry forever, also during an outage. Yield the runs that have finished after each poll."""
        partitions = [self._metrics_partition, *self._status_partitions]
        topics = [partition.topic for partition in partitions]
        with self._cluster.open_consumer(*topics, from_beginning=False) as consumer:
            self._initial_end_offsets = {partition: consumer.position(partition) for partition in partitions}
            yield self._add_records(self._fetch_stored_records(consumer))
            while True:
                finished_runs = []
                for kafka_records in consumer.poll(_POLL_TIMEOUT_MS).values():
                    self.registry.record_contact(time.time())
                    finished_runs += self._add_records(kafka_records)
                self._probe_broker(consumer)
                if self.registry.is_loading:
                    end_offsets = self._initial_end_offsets.items()
                    self.registry.is_loading = any(consumer.position(key) < offset for key, offset in end_offsets)
                yield finished_runs

    def _fetch_stored_records(self, consumer: KafkaConsumer) -> list[Any]:
        """Return the recent metrics, and move `consumer` back to the other stored records that must be read."""
        kafka_records = []
        if self._from_beginning:
            consumer.seek_to_beginning(self._metrics_partition)
        else:
            kafka_records = fetch_latest_records(consumer, self._metrics_partition, self.registry.only_run_id)
        for partition, first_offset in consumer.beginning_offsets(self._status_partitions).items():
            consumer.seek(partition, max(first_offset, self._initial_end_offsets[partition] - _RECENT_STATUS_COUNT))
        return kafka_records

    def _add_records(self, kafka_records: Iterable[Any]) -> list[TrackedRun]:
        finished_runs: list[TrackedRun] = []
        for kafka_record in kafka_records:
            partition = TopicPartition(kafka_record.topic, kafka_record.partition)
            timestamp, arrival_time = kafka_record.timestamp / 1000, time.time()
            # A worker's clock may differ from this one, so it dates only the records from before the start.
            if kafka_record.offset < self._initial_end_offsets[partition]:
                arrival_time = min(timestamp, arrival_time)
            if partition != self._metrics_partition:
                if status := decode_status(kafka_record.value):
                    self.registry.add_status(status, arrival_time)
            elif message := decode_metrics(kafka_record.value):
                finished_runs += filter(None, [self.registry.add_message(message, timestamp, arrival_time)])
        return finished_runs

    def _probe_broker(self, consumer: KafkaConsumer) -> None:
        """Send a request, because an empty poll does not tell an idle topic from an unreachable broker."""
        if time.monotonic() - self._probe_seconds >= _PROBE_INTERVAL_SECONDS:
            self._probe_seconds = time.monotonic()
            with suppress(KafkaTimeoutError):
                consumer.end_offsets([self._metrics_partition], _PROBE_TIMEOUT_MS)
                self.registry.record_contact(time.time())
