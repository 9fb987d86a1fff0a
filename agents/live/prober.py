"""Asks the source cluster for the id, partitions and high watermarks of a live topic."""

import logging

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import OffsetSpec
from kafka.errors import KafkaError, UnknownTopicOrPartitionError

from bidreplay.agents.checkpointing import END_OFFSET_TIMEOUT_SECONDS
from bidreplay.agents.live.heartbeats import TopicProbe
from bidreplay.agents.live.source import SourceTopic, create_recreated_topic_error
from bidreplay.replay.ingest.stream import get_wall_time_ms

_logger = logging.getLogger("bidreplay")


class TopicProber:
    """Probes one topic over a persistent connection. It uses kafka-python, because aiokafka has no topic ids."""

    def __init__(self, source: SourceTopic) -> None:
        self._source = source
        self._admin: KafkaAdminClient | None = None
        self._outage_start_ms: int | None = None

    def probe_topic(self) -> TopicProbe | None:
        """Return a probe, or None while the topic is unavailable. Raise an `InputError` if it has been recreated."""
        start_time_ms = get_wall_time_ms()
        try:
            probe = self._fetch_probe()
        except (KafkaError, OSError) as error:
            if self._outage_start_ms is None:
                self._outage_start_ms = start_time_ms
                _logger.warning('Cannot get the offsets of "%s": %r. Retrying in 1 s.', self._source.name, error)
            self.close()
            return None
        outage_start_ms, self._outage_start_ms = self._outage_start_ms, None
        return probe if outage_start_ms is None else probe._replace(outage_ms=probe.time_ms - outage_start_ms)

    def close(self) -> None:
        admin, self._admin = self._admin, None
        if admin is not None:
            admin.close()

    def _fetch_probe(self) -> TopicProbe:
        source = self._source
        timeout = {"request_timeout_ms": END_OFFSET_TIMEOUT_SECONDS * 1000}
        self._admin = admin = self._admin or KafkaAdminClient(**source.cluster.blocking_client_config | timeout)
        time_ms = get_wall_time_ms()
        [description] = admin.describe_topics([source.name])
        if not description["partitions"]:
            raise UnknownTopicOrPartitionError(source.name)
        if str(description.get("topic_id")) != source.id:
            raise create_recreated_topic_error(source.name)
        partitions = [TopicPartition(source.name, entry["partition_index"]) for entry in description["partitions"]]
        offsets = admin.list_partition_offsets(dict.fromkeys(partitions, OffsetSpec.LATEST))
        return TopicProbe(time_ms, {partition.partition: entry.offset for partition, entry in offsets.items()})
