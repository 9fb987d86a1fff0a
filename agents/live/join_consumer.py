"""Consumes the request topic and the notice topics of a run that joins them.

The joining steps buffer whatever is read ahead of the slowest partition. A partition that is far ahead is therefore
paused, as in Flink's watermark alignment. That needs the progress of every partition, so one worker reads them all.
"""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

import numpy as np
from aiokafka import TopicPartition
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment

from bidreplay.agents.context import WorkerContext
from bidreplay.agents.live.consumer import FetchedRecords, SourceConsumer, SourceOutput
from bidreplay.agents.live.join_decoder import JoinDecoder
from bidreplay.agents.live.source import SourceTopic
from bidreplay.engine.core.messages import SourceHeartbeat
from bidreplay.replay.ingest.live_join import JoiningReader
from bidreplay.replay.ingest.stream import SourceRecords, get_wall_time_ms
from bidreplay.replay.transport.wire import StreamMessage

_MAX_DRIFT_MS = 15_000
_MIN_BACKLOG_RECORDS = 6000
_LINGER_SECONDS = 0.1
"""Requests that wait for notices gain nothing from small batches, each of which has a fixed cost in every step."""


class _FailoverAssignor(RoundRobinPartitionAssignor):  # type: ignore[misc]
    """Assigns every partition to one member of the group. The others stand by."""

    name = "bidreplay-failover"

    @classmethod
    def assign(cls, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        owner = min(members)
        assignments = {member: ConsumerProtocolMemberAssignment(cls.version, [], b"") for member in members}
        return assignments | dict(super().assign(cluster, {owner: members[owner]}))


class JoinSourceConsumer(SourceConsumer):
    _ASSIGNORS = (_FailoverAssignor,)

    def __init__(self, context: WorkerContext, sources: Sequence[SourceTopic], reader: JoiningReader) -> None:
        super().__init__(context, sources, reader)
        self._decoder = JoinDecoder(self._run, reader)
        self._is_waiting = reader.wait_ms > 0
        self._progress_times_ms: dict[TopicPartition, int] = {}

    def _get_output_role(self, topic: str) -> str:
        return self._decoder.get_output_role(topic)

    def _convert_records(self, topic: str, records: SourceRecords) -> SourceOutput:
        batch, block, rejected_values = self._decoder.decode_records(topic, records)
        if topic == self._run.source_topic:
            self._scorer.check_json(records, block.rejected)
        return SourceOutput([(self._get_output_role(topic), batch)], rejected_values)

    def _get_paused_partitions(self) -> set[TopicPartition]:
        times_ms = {key: time_ms for key, time_ms in self._progress_times_ms.items() if key in self._states}
        max_time_ms = min(times_ms.values(), default=0) + _MAX_DRIFT_MS
        return {partition for partition, time_ms in times_ms.items() if time_ms > max_time_ms}

    async def _process_low_latency(self, fetched: FetchedRecords) -> None:
        await (self._process_records(fetched) if self._is_waiting else super()._process_low_latency(fetched))

    async def _process_backlog(self, fetched: FetchedRecords) -> None:
        # The progress of this batch decides which partitions the next fetch reads.
        await self._process_records(fetched)

    async def _process_records(self, fetched: FetchedRecords, previous_batch: Awaitable[None] | None = None) -> None:
        await super()._process_records(fetched, previous_batch)
        for partition, records in fetched.items():
            # The median of the last records ignores a few wrong timestamps.
            self._advance_progress(partition, int(np.median([record.timestamp for record in records[-33:]])))
        if self._is_waiting and sum(map(len, fetched.values())) < _MIN_BACKLOG_RECORDS:
            await asyncio.sleep(_LINGER_SECONDS)

    async def _publish_message(self, topic: str, message: StreamMessage) -> None:
        await super()._publish_message(topic, message)
        if isinstance(message, SourceHeartbeat):
            for index, time_ms in message.check_times_ms.items():
                self._advance_progress(TopicPartition(topic, index), time_ms)

    def _advance_progress(self, partition: TopicPartition, time_ms: int) -> None:
        time_ms = min(time_ms, get_wall_time_ms())
        self._progress_times_ms[partition] = max(self._progress_times_ms.get(partition, time_ms), time_ms)
