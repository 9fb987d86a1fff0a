"""Partition assignment and checkpointing, which the Faust worker and the live consumer share.

A consumer group only distributes the partitions, and no offset is committed to it. A checkpoint writes a partition's
state and offset to the state topic as one snapshot, from which the partition's next owner resumes.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol

from aiokafka import TopicPartition

from bidreplay.agents.context import WorkerContext
from bidreplay.agents.prometheus import PartitionLabels
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.engine.errors import ReplayFailedError
from bidreplay.engine.metrics.records import MetricsMessage

SESSION_TIMEOUT_MS = 6000
"""The time without a heartbeat after which a worker's partitions are reassigned. It is the brokers' default minimum."""
HEARTBEAT_INTERVAL_MS = 500
END_OFFSET_TIMEOUT_SECONDS = 5
NEW_RUN_REMEDY = "Start a new run with another --prefix, or after `bidreplay topics --remove`."
ACCEPT_GAPS_REMEDY = "To continue without them, restart the worker with --accept-gaps. The run then reports the gap."

_MAX_CHECKPOINT_BYTES_PER_SECOND = 2**20


class PartitionState(Protocol):
    """The in-memory state of an assigned partition."""

    checkpointed_offset: int | None
    """The value of `next_offset` at the last checkpoint, or None to force a checkpoint."""

    @property
    def next_offset(self) -> int:
        """The offset of the next record to process."""


class StepPosition(NamedTuple):
    """How far a step has read its assigned partitions."""

    partition_count: int
    offset_sum: int
    """The sum of the partitions' next offsets, which changes whenever the step reads a record."""
    lag: int
    lag_time_seconds: float
    """The value of `time.monotonic` when `lag` was measured."""


class CheckpointingConsumer[State: PartitionState](ABC):
    """A member of a consumer group that keeps a `State` for each assigned partition.

    Args:
        context: The worker's shared resources.
        step_names: The name of the step that processes each input topic, by topic name.

    Attributes:
        ready: An event that is set after the first assignment, even an empty one.
    """

    def __init__(self, context: WorkerContext, step_names: Mapping[str, str]) -> None:
        self.ready = asyncio.Event()
        self._context = context
        self._step_names = step_names
        self._locks = {topic: asyncio.Lock() for topic in step_names}
        self._states: dict[TopicPartition, State] = {}
        self._latest_lags: Mapping[TopicPartition, int] = {}
        self._lag_time_seconds = time.monotonic()

    @abstractmethod
    async def start(self) -> None:
        """Join the consumer group, and start the background tasks that process records."""

    @abstractmethod
    async def stop(self) -> None:
        """Leave the consumer group. This is also called if `start` failed."""

    @abstractmethod
    def _get_snapshot_key(self, partition: TopicPartition) -> str:
        """Return the key of the snapshots of `partition` on the state topic."""

    @abstractmethod
    async def _create_snapshot(self, state: State) -> Snapshot:
        """Return a snapshot of `state`, once the broker has acknowledged all output up to its offset."""

    def _pop_metrics_messages(self, state: State) -> list[MetricsMessage]:
        """Return the metrics messages that `state` has emitted since its last checkpoint."""
        return []

    def get_open_run_ids(self) -> set[str]:
        """Return the runs for which the assigned partitions have state."""
        return set()

    def get_step_positions(self) -> dict[str, StepPosition]:
        """Return the position of each step by name, even if it has no partition."""
        offsets = self._group_by_step({partition: state.next_offset for partition, state in self._states.items()})
        lags = self._group_by_step({key: max(self._latest_lags.get(key, 0), 0) for key in self._states})
        return {
            name: StepPosition(
                len(offsets[name]), sum(offsets[name].values()), sum(lags[name].values()), self._lag_time_seconds
            )
            for name in offsets
        }

    async def save_throttled_checkpoints(self) -> None:
        """Save the checkpoints, and then wait in proportion to their size, so that a large state is written rarely."""
        await asyncio.sleep(await self.save_checkpoints() / _MAX_CHECKPOINT_BYTES_PER_SECOND)

    async def save_checkpoints(self) -> int:
        """Write a snapshot of each partition that has advanced since its last checkpoint. Return their total size."""
        byte_count = 0
        for partition in list(self._states):
            async with self._lock_step(partition.topic):
                state = self._states.get(partition)
                if state is None or state.checkpointed_offset == state.next_offset:
                    continue
                snapshot = await self._create_snapshot(state)
                state.checkpointed_offset = state.next_offset
                byte_count += len(snapshot.state)
                metrics_messages = self._pop_metrics_messages(state)
            if not self._context.has_failed:
                await self._context.snapshot_store.save(self._get_snapshot_key(partition), snapshot)
                # A recovery never goes back beyond a checkpoint, so Prometheus never sees a total decrease.
                self._context.prometheus.update_run_metrics(metrics_messages)
        return byte_count

    async def _assign_partitions(
        self,
        partitions: Collection[TopicPartition],
        restore_state: Callable[[TopicPartition, State | None], Awaitable[State]],
    ) -> dict[TopicPartition, int]:
        """Replace the assignment with `partitions`, and return the offset from which to read each.

        `restore_state` receives a partition and its current state, which is None if the partition is newly assigned.
        """
        for partition in {*partitions, *self._states}:
            async with self._lock_step(partition.topic):
                current_state = self._states.pop(partition, None)
                if partition in partitions:
                    self._states[partition] = await restore_state(partition, current_state)
        for step_name, lags in self._group_by_step(dict.fromkeys(partitions, 0)).items():
            self._context.prometheus.set_assignment(step_name, lags)
        self._lag_time_seconds = time.monotonic()
        self.ready.set()
        return {partition: state.next_offset for partition, state in self._states.items()}

    def _report_lags(self, lags: Mapping[TopicPartition, int]) -> None:
        self._latest_lags, self._lag_time_seconds = lags, time.monotonic()
        for step_name, step_lags in self._group_by_step(lags).items():
            self._context.prometheus.set_lags(step_name, step_lags)

    def _group_by_step(self, lags: Mapping[TopicPartition, int]) -> dict[str, dict[PartitionLabels, int]]:
        step_names = list(self._step_names.values())
        lags_by_step: dict[str, dict[PartitionLabels, int]] = {step_name: {} for step_name in step_names}
        for partition, lag in lags.items():
            step_name = self._step_names[partition.topic]
            topic_label = partition.topic if step_names.count(step_name) > 1 else ""
            lags_by_step[step_name][topic_label, partition.partition] = lag
        return lags_by_step

    @asynccontextmanager
    async def _lock_step(self, topic: str) -> AsyncIterator[None]:
        """Lock the states of `topic`. An error may leave any state inconsistent, so a failure discards them all."""
        async with self._locks[topic]:
            try:
                with self._context.capture_errors():
                    yield
            except asyncio.CancelledError:
                self._context.report_failure(ReplayFailedError("a step was canceled while it processed a record."))
                raise
            finally:
                if self._context.has_failed:
                    self._states.clear()
