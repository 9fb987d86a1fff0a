"""Stores the offsets of source partitions on the run's state topic, where they cannot expire."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from aiokafka import TopicPartition
from pydantic import BaseModel

from bidreplay.agents.live.source import SourceTopic, create_recreated_topic_error
from bidreplay.agents.state.snapshot_store import Snapshot, SnapshotStore
from bidreplay.engine.core.stored import STORED_FORMAT, stored_as

# These values are stored on the state topic.
_KEY_PREFIX = "intake/"
_START_OFFSETS_NAME = "begun"


class _StartOffsets(BaseModel):
    """The offsets at which the run began. They are written once, so that all workers agree on them."""

    model_config = STORED_FORMAT

    source_id: str
    offsets: Annotated[dict[int, int], stored_as("starts")]


class SourceOffsets:
    """The stored offsets of `sources`. The keys of the first, which is the request topic, have no topic name."""

    def __init__(self, sources: Sequence[SourceTopic]) -> None:
        self._sources = sources

    def get_snapshot_key(self, partition: TopicPartition) -> str:
        return self._get_key(partition.topic, str(partition.partition))

    async def save_start_offsets(self, snapshot_store: SnapshotStore) -> None:
        """Store the start offsets of each topic that the run has not read before."""
        snapshots = await snapshot_store.load_latest()
        for source in self._sources:
            key = self._get_key(source.name, _START_OFFSETS_NAME)
            if key not in snapshots:
                start_offsets = _StartOffsets(source_id=source.id, offsets=source.start_offsets)
                await snapshot_store.save(key, Snapshot(0, start_offsets.model_dump_json().encode()))

    def check_topic_ids(self, snapshots: Mapping[str, Snapshot]) -> None:
        """Raise an `InputError` if the stored offsets belong to another topic of the same name."""
        for source in self._sources:
            if self._parse_start_offsets(source.name, snapshots).source_id != source.id:
                raise create_recreated_topic_error(source.name)

    def get_resume_offset(self, partition: TopicPartition, snapshots: Mapping[str, Snapshot]) -> int:
        """Return the offset from which to read. A partition that was added during the run starts at offset 0."""
        start_offset = self._parse_start_offsets(partition.topic, snapshots).offsets.get(partition.partition, 0)
        return max(start_offset, snapshots.get(self.get_snapshot_key(partition), Snapshot(0)).offset)

    def _parse_start_offsets(self, topic: str, snapshots: Mapping[str, Snapshot]) -> _StartOffsets:
        return _StartOffsets.model_validate_json(snapshots[self._get_key(topic, _START_OFFSETS_NAME)].state)

    def _get_key(self, topic: str, name: str) -> str:
        return _KEY_PREFIX + (name if topic == self._sources[0].name else f"{topic}/{name}")
