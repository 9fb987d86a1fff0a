"""Consumes live topics, and publishes their scored events, heartbeats and gaps.

It fetches batches with aiokafka, because Faust's overhead for each record is too high. Offsets are stored on the
run's state topic, so nothing is written to the source cluster.
"""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import numpy as np
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from aiokafka.errors import IllegalStateError, KafkaError, NoOffsetForPartitionError, OffsetOutOfRangeError

from bidreplay.agents.aiokafka_patches import keep_raw_records
from bidreplay.agents.checkpointing import (
    ACCEPT_GAPS_REMEDY,
    END_OFFSET_TIMEOUT_SECONDS,
    HEARTBEAT_INTERVAL_MS,
    NEW_RUN_REMEDY,
    SESSION_TIMEOUT_MS,
    CheckpointingConsumer,
)
from bidreplay.agents.context import WorkerContext, run_in_thread, run_inline_or_in_thread
from bidreplay.agents.live.heartbeats import HeartbeatGenerator, TopicProbe
from bidreplay.agents.live.prober import TopicProber
from bidreplay.agents.live.source import SourceTopic, fetch_run_id, get_source_group
from bidreplay.agents.live.source_offsets import SourceOffsets
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.base import StepOutput
from bidreplay.agents.steps.live_scorer import LiveScorer
from bidreplay.agents.steps.replay import ScoreStep
from bidreplay.engine.core.arrays import Integers
from bidreplay.engine.core.messages import SourceGap
from bidreplay.engine.errors import ReplayFailedError
from bidreplay.replay.ingest.stream import TOMBSTONE, LiveReader, SourceRecords, get_wall_time_ms
from bidreplay.replay.transport.wire import RunDescriptor, StreamMessage

_MAX_FETCH_RECORDS = 8192
_MAX_LOW_LATENCY_RECORDS = 1024
"""A larger fetch indicates a backlog, in which case throughput matters more than latency."""
_TYPICAL_RECORD_BYTES = 200
_SETTLE_TIMEOUT_SECONDS = 0.03
_PROBE_INTERVAL_SECONDS = 1.0
_JSON_SEEN_STATE = b"json"
"""This value is stored on the state topic."""

FetchedRecords = Mapping[TopicPartition, list[Any]]

_logger = logging.getLogger("bidreplay")


class SourceOutput(NamedTuple):
    """The output for some records of one source topic."""

    messages: list[tuple[str, StreamMessage]]
    """Each message with the `TopicSet` role of its topic."""
    rejected_values: list[bytes]


@dataclass
class _SourcePartitionState:
    next_offset: int
    """The output of every record before this offset has been acknowledged."""
    checkpointed_offset: int | None = None


class SourceConsumer(CheckpointingConsumer[_SourcePartitionState], ConsumerRebalanceListener):  # type: ignore[misc]
    """Runs the score step on the assigned partitions of `sources`, which are on one cluster.

    The first source is the request topic. A subclass that reads further topics overrides `_convert_records` and
    `_get_output_role`.
    """

    _ASSIGNORS: ClassVar[tuple[type, ...]] = (RoundRobinPartitionAssignor,)

    def __init__(self, context: WorkerContext, sources: Sequence[SourceTopic], reader: LiveReader) -> None:
        super().__init__(context, {source.name: ScoreStep.name for source in sources})
        request_source = sources[0]
        run_id = context.topics.run_id or fetch_run_id(context.cluster, context.topics)
        self._sources = {source.name: source for source in sources}
        self._source_offsets = SourceOffsets(sources)
        self._run = RunDescriptor(
            run_id,
            reader.schema,
            in_sample=False,
            provenance=reader.provenance,
            source_topic=request_source.name,
            notice_topics=tuple(context.topics.notice_topics.items()),
        )
        self._scorer = LiveScorer(context.plan_cache, reader, run_id, request_source.name)
        self._pending_batch_counts = Counter[TopicPartition]()
        """For each partition, the number of fetched batches whose output has not been acknowledged."""
        self._backlog_task: asyncio.Task[None] | None = None
        """Processes the latest large batch, while the next one is fetched and parsed."""
        self._publish_lock = asyncio.Lock()
        """Makes a heartbeat wait for a batch that is being published, so that it accounts for that batch."""
        self._backlog_read = asyncio.Event()
        """Brings heartbeats forward after a full fetch. Only they close windows, so this limits the open ones."""
        self._lags: dict[str, dict[TopicPartition, int]] = {}
        self._consumer = AIOKafkaConsumer(
            **request_source.cluster.client_config,
            group_id=get_source_group(context.cluster, context.topics, request_source),
            partition_assignment_strategy=self._ASSIGNORS,
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            value_deserializer=keep_raw_records,
            session_timeout_ms=SESSION_TIMEOUT_MS,
            heartbeat_interval_ms=HEARTBEAT_INTERVAL_MS,
            fetch_max_wait_ms=100,
            fetch_max_bytes=2**24,
            max_partition_fetch_bytes=2**22,
            metadata_max_age_ms=5000,
        )

    async def start(self) -> None:
        await self._source_offsets.save_start_offsets(self._context.snapshot_store)
        self._consumer.subscribe(list(self._sources), listener=self)
        await self._consumer.start()
        self._context.start_task(self._consume_records())
        for source in self._sources.values():
            self._context.start_task(self._publish_heartbeats(source))

    async def stop(self) -> None:
        if self._backlog_task is not None:
            self._backlog_task.cancel()
        await self._consumer.stop()

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        with self._context.capture_errors():
            await self.save_checkpoints()

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        with self._context.capture_errors():
            await self._recover_partitions(assigned)

    def _convert_records(self, topic: str, records: SourceRecords) -> SourceOutput:
        """Return the output for `records` of `topic`. This may run in a thread."""
        scored = self._scorer.score_records(records)
        return SourceOutput([(self._get_output_role(topic), scored.batch)], scored.rejected_values)

    def _get_output_role(self, topic: str) -> str:
        """Return the `TopicSet` role of the topic that receives the heartbeats and gaps of `topic`."""
        return ScoreStep.output_role

    def _get_paused_partitions(self) -> set[TopicPartition]:
        """Return the partitions that the next fetch must not read."""
        return set()

    def _get_snapshot_key(self, partition: TopicPartition) -> str:
        return self._source_offsets.get_snapshot_key(partition)

    async def _create_snapshot(self, state: _SourcePartitionState) -> Snapshot:
        return Snapshot(state.next_offset, _JSON_SEEN_STATE if self._scorer.has_seen_json else b"")

    async def _recover_partitions(self, partitions: Collection[TopicPartition]) -> None:
        snapshots = await self._context.snapshot_store.load_latest()
        self._source_offsets.check_topic_ids(snapshots)
        if any(snapshot.state == _JSON_SEEN_STATE for snapshot in snapshots.values()):
            self._scorer.has_seen_json = True

        async def restore_state(
            partition: TopicPartition, state: _SourcePartitionState | None
        ) -> _SourcePartitionState:
            stored_offset = self._source_offsets.get_resume_offset(partition, snapshots)
            return _SourcePartitionState(max(stored_offset, state.next_offset if state else 0))

        offsets = await self._assign_partitions(partitions, restore_state)
        for partition, offset in offsets.items():
            self._consumer.seek(partition, offset)

    async def _consume_records(self) -> None:
        while True:
            paused_partitions = self._get_paused_partitions() & self._consumer.assignment()
            self._consumer.resume(*self._consumer.paused() - paused_partitions)
            self._consumer.pause(*paused_partitions)
            try:
                fetched = await self._consumer.getmany(timeout_ms=500, max_records=_MAX_FETCH_RECORDS)
            except OffsetOutOfRangeError as error:
                [(partition, offset)] = error.args[0].items()
                await self._finish_backlog()
                await self._skip_expired_records(partition, offset)
                continue
            except NoOffsetForPartitionError:
                continue  # The fetch ran between a new assignment and its seek.
            self._pending_batch_counts.update(fetched.keys())
            record_count = sum(map(len, fetched.values()))
            if record_count > _MAX_LOW_LATENCY_RECORDS:
                await self._process_backlog(fetched)
                if record_count == _MAX_FETCH_RECORDS:
                    self._backlog_read.set()
                    self._backlog_read.clear()
            else:
                await self._finish_backlog()
                if fetched:
                    await self._process_low_latency(fetched)

    async def _process_backlog(self, fetched: FetchedRecords) -> None:
        """Start to process `fetched`, and return once the batch before it has been published."""
        previous_task = self._backlog_task
        self._backlog_task = asyncio.create_task(self._process_records(fetched, previous_task))
        if previous_task is not None:
            await previous_task

    async def _finish_backlog(self) -> None:
        if self._backlog_task is not None:
            await self._backlog_task
            self._backlog_task = None

    async def _process_low_latency(self, fetched: FetchedRecords) -> None:
        """Process records without prefetching, which would add latency, and then yield to a local settle step."""
        context = self._context
        self._consumer.pause(*self._consumer.assignment())
        context.decisions_published.clear()
        await self._process_records(fetched)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_TIMEOUT_SECONDS if context.has_settle_partition else 0):
                await context.decisions_published.wait()

    async def _process_records(self, fetched: FetchedRecords, previous_batch: Awaitable[None] | None = None) -> None:
        """Convert `fetched`, and publish the output once `previous_batch` has been published."""
        context = self._context
        fetch_time_ms = get_wall_time_ms()
        for topic in dict.fromkeys(partition.topic for partition in fetched):
            topic_records = {key.partition: records for key, records in fetched.items() if key.topic == topic}
            records = list(chain.from_iterable(topic_records.values()))
            partitions = np.repeat(list(topic_records), list(map(len, topic_records.values())))
            decoder = self._sources[topic].cluster.value_decoder
            values = await decoder.decode_values([record.value for record in records])
            source_records = _to_source_records(partitions, records, values, fetch_time_ms)
            convert = partial(self._convert_and_encode, topic, source_records)
            outputs, rejected_values = await run_inline_or_in_thread(convert, _TYPICAL_RECORD_BYTES * len(records))
            if previous_batch is not None:
                await previous_batch
            async with self._publish_lock:
                await context.producer.send_round_robin(context.topics["rejected"], rejected_values)
                for role, output in outputs.items():
                    await context.producer.send_ordered(context.topics[role], output.records)
            event_count = sum(output.event_count for output in outputs.values())
            context.prometheus.count_events(ScoreStep.name, event_count, len(rejected_values))
        for partition, partition_records in fetched.items():
            self._advance_offset(partition, partition_records[-1].offset + 1)
        self._pending_batch_counts.subtract(fetched.keys())

    def _convert_and_encode(self, topic: str, records: SourceRecords) -> tuple[dict[str, StepOutput], list[bytes]]:
        converted = self._convert_records(topic, records)
        outputs: dict[str, StepOutput] = {}
        for role, message in converted.messages:
            outputs.setdefault(role, StepOutput()).add_message(self._run, message)
        return outputs, converted.rejected_values

    def _advance_offset(self, partition: TopicPartition, offset: int) -> None:
        if state := self._states.get(partition):
            state.next_offset = max(state.next_offset, offset)

    async def _skip_expired_records(self, partition: TopicPartition, offset: int) -> None:
        """Handle a fetch at `offset` that was out of range. If this returns without a seek, the fetch is retried."""
        with closing(TopicProber(self._sources[partition.topic])) as prober:
            probe = await run_in_thread(prober.probe_topic)
        if probe is None:
            await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
            return
        first_offset = (await self._consumer.beginning_offsets([partition]))[partition]
        location = f'partition {partition.partition} of "{partition.topic}"'
        if offset >= first_offset:
            if offset > probe.high_watermarks[partition.partition]:
                raise ReplayFailedError(f"{location} was truncated: it ends before offset {offset}. {NEW_RUN_REMEDY}")
            return
        description = f"offsets {offset} to {first_offset - 1} of {location} expired before they were read"
        if not self._context.accept_gaps:
            raise ReplayFailedError(f"{description}. {ACCEPT_GAPS_REMEDY}")
        _logger.warning("warning: %s. The run continues without them.", description)
        await self._publish_message(
            partition.topic, SourceGap(partition.topic, partition.partition, offset, first_offset)
        )
        self._advance_offset(partition, first_offset)
        if partition in self._states and partition in self._consumer.assignment():
            self._consumer.seek(partition, self._states[partition].next_offset)

    async def _publish_heartbeats(self, source: SourceTopic) -> None:
        """Probe `source` forever. During an outage there are no heartbeats, so no window closes."""
        generator = HeartbeatGenerator(source.name, sender=secrets.token_hex(8))
        with closing(TopicProber(source)) as prober:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._backlog_read.wait(), _PROBE_INTERVAL_SECONDS)
                if probe := await run_in_thread(prober.probe_topic):
                    async with self._publish_lock:
                        await self._publish_heartbeat(source.name, generator, probe)

    async def _publish_heartbeat(self, topic: str, generator: HeartbeatGenerator, probe: TopicProbe) -> None:
        try:
            offsets = await self._get_published_offsets(topic)
        except KafkaError, IllegalStateError, TimeoutError:
            return  # A rebalance is in progress.
        self._lags[topic] = {
            TopicPartition(topic, index): max(probe.high_watermarks.get(index, 0) - offset, 0)
            for index, offset in offsets.items()
        }
        self._report_lags({key: lag for lags in self._lags.values() for key, lag in lags.items()})
        if offsets:
            await self._publish_message(topic, generator.create_heartbeat(probe, offsets))

    async def _get_published_offsets(self, topic: str) -> dict[int, int]:
        async with asyncio.timeout(END_OFFSET_TIMEOUT_SECONDS):
            for partition in [partition for partition in self._states if partition.topic == topic]:
                # Unlike the last record's offset, the position also passes transaction markers and aborted records.
                position = await self._consumer.position(partition)
                if not self._pending_batch_counts[partition]:
                    self._advance_offset(partition, position)
        return {key.partition: state.next_offset for key, state in self._states.items() if key.topic == topic}

    async def _publish_message(self, topic: str, message: StreamMessage) -> None:
        output = StepOutput()
        output.add_message(self._run, message)
        await self._context.producer.send_ordered(self._context.topics[self._get_output_role(topic)], output.records)


def _to_source_records(
    partitions: Integers, records: list[Any], values: Sequence[bytes | None], fetch_time_ms: int
) -> SourceRecords:
    offsets, timestamps_ms = (np.fromiter(map(attrgetter(name), records), np.int64) for name in ("offset", "timestamp"))
    json_records = [TOMBSTONE if value is None else value for value in values]
    return SourceRecords(partitions, offsets, timestamps_ms, json_records, fetch_time_ms)
