"""Runs steps on the internal topics, with a Faust agent for each step.

The order of effects is fixed: apply a record, wait until its output is acknowledged, and only then include it in a
snapshot. A crash can therefore repeat output, but never lose it.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import attrgetter

import faust
from aiokafka.errors import KafkaError
from faust.types import TP, Message
from faust.types.auth import CredentialsT

from bidreplay.agents import faust_internals
from bidreplay.agents.checkpointing import (
    ACCEPT_GAPS_REMEDY,
    END_OFFSET_TIMEOUT_SECONDS,
    HEARTBEAT_INTERVAL_MS,
    NEW_RUN_REMEDY,
    SESSION_TIMEOUT_MS,
    CheckpointingConsumer,
)
from bidreplay.agents.context import WorkerContext, run_in_thread, run_inline_or_in_thread
from bidreplay.agents.registration import find_revision_documents
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.base import ConsumerRecord, Step, StepOutput
from bidreplay.agents.steps.replay import SettleStep
from bidreplay.engine.errors import ReplayFailedError
from bidreplay.engine.metrics.records import MetricsMessage
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.topics import TopicSet
from bidreplay.replay.transport.wire import MAX_VALUE_BYTES, is_large_batch, read_revision_ids

_MAX_QUEUED_MESSAGES = 32
_TARGET_BATCH_BYTES = MAX_VALUE_BYTES // 2
_LAG_INTERVAL_SECONDS = 2
_MIN_SEEK_INTERVAL_SECONDS = 1

_logger = logging.getLogger("bidreplay")


def create_faust_app(cluster: Cluster, topics: TopicSet, temp_directory: str) -> faust.App:
    """Create a Faust app that only consumes: it has no tables or web server, and creates no topics."""
    security = cluster.security
    credentials: CredentialsT | None = None
    if security.token_provider is not None:
        token_provider = security.token_provider.create_async_provider()
        credentials = faust.OAuthCredentials(oauth_cb=token_provider, ssl_context=security.ssl_context)
    elif security.username is not None:
        credentials = faust.SASLCredentials(
            username=security.username,
            password=security.password,
            ssl_context=security.ssl_context,
            mechanism=security.mechanism,
        )
    return faust.App(
        topics["workers"],
        broker=[f"kafka://{server}" for server in cluster.servers],
        broker_credentials=credentials,
        ssl_context=security.ssl_context,
        datadir=temp_directory,
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        broker_session_timeout=SESSION_TIMEOUT_MS / 1000,
        broker_heartbeat_interval=HEARTBEAT_INTERVAL_MS / 1000,
        broker_max_poll_records=_MAX_QUEUED_MESSAGES,
        consumer_max_fetch_size=2**21,
        stream_buffer_maxsize=64,
        stream_recovery_delay=0,
        stream_wait_empty=False,
    )


@dataclass
class _AssignedPartition:
    step: Step
    checkpointed_offset: int | None
    last_seek_seconds: float = 0
    metrics_messages: list[MetricsMessage] = field(default_factory=list)

    @property
    def next_offset(self) -> int:
        return self.step.next_offset


class FaustWorker(CheckpointingConsumer[_AssignedPartition]):
    """Consumes the input topic of each of `step_types`, with one step instance for each assigned partition."""

    def __init__(self, context: WorkerContext, step_types: Sequence[type[Step]], temp_directory: str) -> None:
        self._step_types = {context.topics[step_type.input_role]: step_type for step_type in step_types}
        super().__init__(context, {topic: step_type.name for topic, step_type in self._step_types.items()})
        self._queues = {topic: asyncio.Queue[Message](_MAX_QUEUED_MESSAGES) for topic in self._step_types}
        self._app = create_faust_app(context.cluster, context.topics, temp_directory)

    async def start(self) -> None:
        async def enqueue_messages(stream: faust.StreamT[bytes]) -> None:
            async for event in stream.events():
                await self._queues[event.message.topic].put(event.message)

        for topic, step_name in self._step_names.items():
            # Offsets are stored in snapshots, so Faust has nothing to acknowledge or commit.
            channel = self._app.topic(topic, key_serializer="raw", value_serializer="raw", acks=False)
            self._app.agent(channel, name=step_name)(enqueue_messages)
            self._context.start_task(self._process_queue(topic))
        faust_internals.set_offset_provider(self._app, self._recover_partitions)
        self._context.start_task(faust_internals.raise_on_crash(self._app))
        self._context.start_periodic_task(self._measure_lags, _LAG_INTERVAL_SECONDS, after=self.ready)
        await self._app.start()

    async def stop(self) -> None:
        await self._app.stop()

    def get_open_run_ids(self) -> set[str]:
        return {run_id for state in self._states.values() for run_id in state.step.open_run_ids}

    async def _process_queue(self, topic: str) -> None:
        """Process the messages of `topic` forever. Small live messages that are queued are applied together."""
        queue = self._queues[topic]
        max_bytes = _TARGET_BATCH_BYTES if self._context.topics.is_live else 0
        while True:
            messages = [await queue.get()]
            while not queue.empty() and sum(len(message.value or b"") for message in messages) < max_bytes:
                messages.append(queue.get_nowait())
            for partition, partition_messages in groupby(messages, attrgetter("tp")):
                async with self._lock_step(topic):
                    await self._process_messages(partition, partition_messages)

    async def _process_messages(self, partition: TP, messages: Iterable[Message]) -> None:
        state = self._states.get(partition)
        if state is None:
            return
        records: list[ConsumerRecord] = []
        has_gap = False
        for message in messages:
            expected_offset = state.next_offset + len(records)
            # A message with a lower offset was fetched before a rebalance, and is dropped.
            if message.offset == expected_offset:
                headers = list(dict(message.headers or []).items())
                records.append(ConsumerRecord(message.offset, message.timestamp, headers, message.value or b""))
            has_gap = message.offset > expected_offset
        await self._load_revisions(records)
        apply_records = partial(state.step.apply_records, records)
        if state.step.is_latency_critical and not any(is_large_batch(record.headers) for record in records):
            output = await run_inline_or_in_thread(apply_records, sum(len(record.value) for record in records))
        else:
            # A small record can close thousands of windows, and the event loop must still handle signals meanwhile.
            output = await run_in_thread(apply_records)
        await self._publish_output(state.step, output)
        state.metrics_messages += output.metrics
        if has_gap:
            await self._seek_to_next_offset(partition, state)

    async def _load_revisions(self, records: Iterable[ConsumerRecord]) -> None:
        """Load the plan revisions of `records` that other workers have registered since this one started."""
        plan_cache = self._context.plan_cache
        revision_ids = {revision_id for record in records for revision_id in read_revision_ids(record.headers)}
        if not all(map(plan_cache.has_revision, revision_ids)):
            plan_cache.add_revisions(find_revision_documents(await self._context.snapshot_store.load_latest()))

    async def _publish_output(self, step: Step, output: StepOutput) -> None:
        context = self._context
        await asyncio.gather(
            context.producer.send_round_robin(context.topics["rejected"], output.rejections),
            context.producer.send_round_robin(context.topics["decisions"], output.decisions),
            context.producer.send_ordered(context.topics[step.output_role], output.records),
        )
        for role, records in output.dependent_records.items():
            await context.producer.send_ordered(context.topics[role], records)
        context.prometheus.count_events(step.name, output.event_count, len(output.rejections))
        context.prometheus.count_learning_errors(output.learning_error_count)
        for timestamps_ms in output.source_timestamps_ms:
            context.prometheus.observe_latencies(timestamps_ms)
            context.decisions_published.set()

    async def _seek_to_next_offset(self, partition: TP, state: _AssignedPartition) -> None:
        """Recover from a gap in the offsets: either Faust cleared its queue, or the missing records have expired."""
        if time.monotonic() - state.last_seek_seconds > _MIN_SEEK_INTERVAL_SECONDS:
            state.last_seek_seconds = time.monotonic()
            offset_ranges = await faust_internals.fetch_offset_ranges(self._app, {partition})
            await self._ensure_readable(partition, state, offset_ranges[partition])
            await faust_internals.seek_partitions(self._app, {partition: state.next_offset})

    def _get_snapshot_key(self, partition: TP) -> str:
        return f"{self._step_names[partition.topic]}/{partition.partition}"

    async def _create_snapshot(self, state: _AssignedPartition) -> Snapshot:
        await self._publish_output(state.step, state.step.flush_output())
        return state.step.create_snapshot()

    def _pop_metrics_messages(self, state: _AssignedPartition) -> list[MetricsMessage]:
        messages, state.metrics_messages = state.metrics_messages, []
        return messages

    async def _recover_partitions(self, partitions: set[TP]) -> Mapping[TP, int]:
        """Take over `partitions` after a rebalance, and return the offset from which to read each."""
        await self.save_checkpoints()
        snapshots = await self._context.snapshot_store.load_latest()
        offset_ranges = await faust_internals.fetch_offset_ranges(self._app, partitions)

        async def restore_state(partition: TP, state: _AssignedPartition | None) -> _AssignedPartition:
            # A live run needs every record from offset 0. In a replay, the records of earlier runs may have expired.
            first_offset = 0 if self._context.topics.is_live else offset_ranges[partition].start
            snapshot = snapshots.get(self._get_snapshot_key(partition), Snapshot(first_offset))
            if state is None or state.step.resume_offset < snapshot.offset:
                state = _AssignedPartition(self._create_step(partition, snapshot), snapshot.offset)
            await self._ensure_readable(partition, state, offset_ranges[partition])
            return state

        offsets = await self._assign_partitions(partitions, restore_state)
        self._context.has_settle_partition = any(state.step.name == SettleStep.name for state in self._states.values())
        return offsets

    def _create_step(self, partition: TP, snapshot: Snapshot) -> Step:
        return self._step_types[partition.topic](self._context.plan_cache, snapshot)

    async def _ensure_readable(self, partition: TP, state: _AssignedPartition, offset_range: range) -> None:
        """Raise an error if `state.next_offset` is outside `offset_range`, unless no open run depends on the gap."""
        if state.next_offset in offset_range:
            return
        if state.next_offset >= offset_range.stop:
            raise ReplayFailedError(
                f"{partition.topic} was truncated: it ends before the snapshot's offset {state.next_offset}. "
                + NEW_RUN_REMEDY
            )
        cause = f"records of {partition.topic} expired before they were applied"
        if self._context.topics.is_live:
            if not self._context.accept_gaps:
                raise ReplayFailedError(f"{cause}. {ACCEPT_GAPS_REMEDY}")
            _logger.warning("warning: %s. The run continues without them.", cause)
            state.step.skip_records(offset_range.start)
            return
        # Reset the step first, so that a restarted worker can serve new replays.
        lost_run_ids = state.step.open_run_ids
        state.step = self._create_step(partition, Snapshot(offset_range.start))
        await self._context.snapshot_store.save(self._get_snapshot_key(partition), state.step.create_snapshot())
        if lost_run_ids:
            raise ReplayFailedError(
                f"{cause}, so these runs cannot finish: {', '.join(lost_run_ids)}. "
                "Restart the worker, and publish them again."
            )
        _logger.warning("Records of %s expired unread. A run that had records there will not finish.", partition.topic)

    async def _measure_lags(self) -> None:
        states = dict(self._states)
        try:
            async with asyncio.timeout(END_OFFSET_TIMEOUT_SECONDS):
                offset_ranges = await faust_internals.fetch_offset_ranges(self._app, set(states))
        except KafkaError, TimeoutError:
            return  # The health metric reports the missing update.
        self._report_lags(
            {partition: offset_ranges[partition][-1] - state.next_offset for partition, state in states.items()}
        )
