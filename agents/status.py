"""Publishes a worker's status, from which `watch` tells an idle run from one whose workers have stopped."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson
from aiokafka.errors import KafkaError

from bidreplay.agents.checkpointing import CheckpointingConsumer, StepPosition
from bidreplay.agents.context import WorkerContext
from bidreplay.engine.errors import InputError, ReplayFailedError, truncate_message
from bidreplay.engine.metrics.worker_status import STATUS_INTERVAL_SECONDS, STATUS_VERSION, StepStatus, WorkerStatus
from bidreplay.replay.transport.async_producer import ProducerRecord

_MAX_LAG_AGE_SECONDS = 10
_MAX_RUN_COUNT = 100
_MAX_ERROR_LENGTH = 1000

_logger = logging.getLogger("bidreplay")


@dataclass
class StepTimer:
    """Measures for how long a step has read nothing. Times are those of `time.monotonic`."""

    offset_sum: int
    last_read_seconds: float
    last_current_seconds: float
    """The last time at which the step had read a record, or had none to read."""

    def measure_step(self, position: StepPosition, now_seconds: float) -> StepStatus:
        """Record `position`, and return the step's status."""
        if position.offset_sum != self.offset_sum:
            self.offset_sum = position.offset_sum
            self.last_read_seconds = self.last_current_seconds = now_seconds
        is_lag_recent = now_seconds - position.lag_time_seconds <= _MAX_LAG_AGE_SECONDS
        if not (is_lag_recent and position.lag):
            self.last_current_seconds = now_seconds
        return StepStatus(
            partitions=position.partition_count,
            lag=position.lag if is_lag_recent else None,
            idle_seconds=round(now_seconds - self.last_read_seconds, 1),
            stalled_seconds=round(now_seconds - self.last_current_seconds, 1),
        )


class StatusPublisher:
    """Reports the progress of `consumers`. A failure to report never stops the worker.

    Args:
        context: The worker's shared resources.
        consumers: The worker's consumers.
        topic: The status topic, or None if the cluster has none.
        live_run_id: The id of the live run, or None for a worker of replays.
    """

    def __init__(
        self,
        context: WorkerContext,
        consumers: Sequence[CheckpointingConsumer[Any]],
        topic: str | None,
        live_run_id: str | None,
    ) -> None:
        self._context = context
        self._consumers = consumers
        self._topic = topic
        self._live_run_id = live_run_id
        self._worker_id = secrets.token_hex(8)
        self._timers: dict[str, StepTimer] = {}
        self._has_warned = False

    async def publish_periodically(self) -> None:
        while True:
            await self._send_status(self._build_status())
            await asyncio.sleep(STATUS_INTERVAL_SECONDS)

    async def publish_exit(self, failure: BaseException | None) -> None:
        """Report that the worker exits, because of `failure` or of a signal."""
        status = self._build_status()
        status["stopped"] = True
        if isinstance(failure, InputError | ReplayFailedError):
            status["error"] = truncate_message(str(failure), _MAX_ERROR_LENGTH)
        elif failure is not None:
            status["error"] = f"{type(failure).__name__}. The worker's log has the details."
        await self._send_status(status)

    def _build_status(self) -> WorkerStatus:
        now_seconds = time.monotonic()
        steps = {}
        replay_ids: set[str] = set()
        for consumer in self._consumers:
            replay_ids |= consumer.get_open_run_ids()
            for name, position in consumer.get_step_positions().items():
                timer = self._timers.setdefault(name, StepTimer(position.offset_sum, now_seconds, now_seconds))
                steps[name] = timer.measure_step(position, now_seconds)
        return WorkerStatus(
            version=STATUS_VERSION,
            worker=self._worker_id,
            group=self._context.topics["workers"],
            source=self._context.topics.source,
            runs=[self._live_run_id] if self._live_run_id else sorted(replay_ids)[-_MAX_RUN_COUNT:],
            steps=steps,
            stopped=False,
            error=None,
        )

    async def _send_status(self, status: WorkerStatus) -> None:
        if self._topic is None:
            return
        record = ProducerRecord(self._worker_id.encode(), [], orjson.dumps(status))
        try:
            await self._context.producer.send_ordered(self._topic, [record])
        except KafkaError as error:
            if not (self._has_warned or error.retriable):
                self._has_warned = True
                _logger.warning("warning: cannot write to %s (%r), so `watch` misses this worker.", self._topic, error)
