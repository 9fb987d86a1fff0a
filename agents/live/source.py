"""Validates a live topic before a worker starts, and derives the id of its run."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from bidreplay.agents.checkpointing import NEW_RUN_REMEDY
from bidreplay.agents.steps.live_scorer import MAX_INITIAL_INVALID_RECORDS, create_not_json_error
from bidreplay.engine.errors import InputError
from bidreplay.replay.ingest.formats.json_codec import NOT_JSON_REASON, JsonDecoder
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.errors import translate_kafka_error
from bidreplay.replay.transport.topics import TopicSet

StartPosition = Literal["end", "beginning"]

_MAX_SAMPLED_PARTITIONS = 4
_SAMPLED_RECORDS_PER_PARTITION = 50
_RUN_ID_SUFFIX_LENGTH = 6


@dataclass(frozen=True)
class SourceTopic:
    """A live topic.

    Attributes:
        id: The broker's id of the topic, which changes if the topic is recreated.
        start_offsets: The offset at which a new run starts, by partition index.
    """

    cluster: Cluster
    name: str
    id: str
    start_offsets: dict[int, int]

    @classmethod
    def open(cls, cluster: Cluster, name: str, start: StartPosition) -> Self:
        """Fetch the topic's offsets. Raise an `InputError` if it is missing, unreadable or not JSON."""
        metadata = cluster.describe_topic(name)
        partitions = [TopicPartition(name, index) for index in metadata.partitions]
        try:
            sample = asyncio.run(_sample_topic(cluster, partitions))
        except KafkaError as error:
            raise translate_kafka_error(error, cluster.address) from None
        record_count = len(sample.values)
        rejected_rows = JsonDecoder(["id"]).decode_records(sample.values, np.arange(record_count)).rejected
        invalid_count = sum(row.reason == NOT_JSON_REASON for row in rejected_rows)
        if invalid_count == record_count and invalid_count >= MAX_INITIAL_INVALID_RECORDS:
            raise create_not_json_error(name, record_count)
        offsets = sample.beginning_offsets if start == "beginning" else sample.end_offsets
        return cls(cluster, name, metadata.id, {partition.partition: offsets[partition] for partition in partitions})


def fetch_run_id(cluster: Cluster, topics: TopicSet) -> str:
    """Return the id of a live run. It is the same for all workers and restarts, until the state topic is recreated."""
    state_topic_id = cluster.describe_topic(topics["state"]).id
    suffix = hashlib.sha256(state_topic_id.encode()).hexdigest()[:_RUN_ID_SUFFIX_LENGTH]
    return f"live-{topics.fingerprint}-{suffix}"


def get_source_group(cluster: Cluster, topics: TopicSet, source: SourceTopic) -> str:
    """Return the consumer group that divides the partitions of `source` among the workers of one run.

    Runs on different clusters may have the same topic names, so on another cluster the name is made unique to the run.
    """
    if source.cluster.address == cluster.address:
        return topics["intake"]
    return f"{topics['intake']}-{fetch_run_id(cluster, topics)[-_RUN_ID_SUFFIX_LENGTH:]}"


def create_recreated_topic_error(topic: str) -> InputError:
    return InputError(
        f'"{topic}" is not the topic on which this run started: it was recreated, or is on another cluster. '
        + NEW_RUN_REMEDY
    )


class _TopicSample(NamedTuple):
    beginning_offsets: dict[TopicPartition, int]
    end_offsets: dict[TopicPartition, int]
    values: Sequence[bytes]


async def _sample_topic(cluster: Cluster, partitions: list[TopicPartition]) -> _TopicSample:
    """Fetch the offsets of all `partitions`, and the latest values of the first few that are not empty."""
    async with AIOKafkaConsumer(
        **cluster.client_config, fetch_max_wait_ms=50, isolation_level="read_committed"
    ) as consumer:
        consumer.assign(partitions)
        beginning_offsets = await consumer.beginning_offsets(partitions)
        end_offsets = await consumer.end_offsets(partitions)
        nonempty_partitions = [
            partition for partition in partitions if end_offsets[partition] > beginning_offsets[partition]
        ]
        values = []
        for partition in nonempty_partitions[:_MAX_SAMPLED_PARTITIONS]:
            offset = max(beginning_offsets[partition], end_offsets[partition] - _SAMPLED_RECORDS_PER_PARTITION)
            consumer.seek(partition, offset)
            fetched = await consumer.getmany(partition, timeout_ms=1000, max_records=_SAMPLED_RECORDS_PER_PARTITION)
            values += [record.value for record in fetched.get(partition, []) if record.value]
    return _TopicSample(beginning_offsets, end_offsets, await cluster.value_decoder.decode_values(values))
