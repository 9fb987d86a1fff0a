"""The base class of the steps, which decode Kafka records, reorder them, call the engine and encode its output."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from pydantic import TypeAdapter

from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.state.schema import RunState, StepState
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import EndOfStream, ReplayFailure, WatermarkMessage
from bidreplay.engine.errors import InputError, truncate_message
from bidreplay.engine.metrics.records import MetricsMessage
from bidreplay.engine.pipeline.reorder import ReorderBuffer
from bidreplay.replay.transport import wire
from bidreplay.replay.transport.async_producer import ProducerRecord
from bidreplay.replay.transport.wire import Headers, RunDescriptor, StreamMessage

_MAX_ENDED_RUN_IDS = 1000
_RUN_IDLE_TIMEOUT_SECONDS = 12 * 3600
"""A replay with no record for this long, by Kafka timestamps, is considered abandoned and its state is evicted."""
_MAX_FAILURE_REASON_LENGTH = 2000
_STATE_ADAPTER = TypeAdapter(StepState)

_logger = logging.getLogger("bidreplay")


class ConsumerRecord(NamedTuple):
    """A record of a step's input topic."""

    offset: int
    timestamp_seconds: float
    headers: Headers
    value: bytes


@dataclass
class StepOutput:
    """The output of a step for a sequence of input records.

    Attributes:
        records: Records for the step's output topic, in order.
        dependent_records: Records for other topics by `TopicSet` role, which are sent once `records` are acknowledged.
        decisions: JSON values for the decisions topic.
        rejections: JSON values for the rejected topic.
        learning_error_count: The number of failed calls of a custom policy's `learn`.
        event_count: The number of events processed.
        source_timestamps_ms: The Kafka timestamps of the live events that were settled, one array for each batch.
        metrics: The metrics messages that `records` encodes.
    """

    records: list[ProducerRecord] = field(default_factory=list)
    dependent_records: dict[str, list[ProducerRecord]] = field(default_factory=dict)
    decisions: list[bytes] = field(default_factory=list)
    rejections: list[bytes] = field(default_factory=list)
    learning_error_count: int = 0
    event_count: int = 0
    source_timestamps_ms: list[Array] = field(default_factory=list)
    metrics: list[MetricsMessage] = field(default_factory=list)

    def add_message(self, run: RunDescriptor, message: StreamMessage) -> None:
        """Encode `message` into `records`, and count its events."""
        self.records += _encode_records(run, message)
        if isinstance(message, EventBatch):
            self.event_count += len(message.rows)

    def add_dependent_message(self, role: str, run: RunDescriptor, message: StreamMessage) -> None:
        self.dependent_records.setdefault(role, []).extend(_encode_records(run, message))


def _encode_records(run: RunDescriptor, message: StreamMessage) -> list[ProducerRecord]:
    return [ProducerRecord(None, headers, value) for headers, value in wire.encode_message(run, message)]


class Step(ABC):
    """Processes one partition of a step's input topic, starting from `snapshot`.

    Attributes:
        name: The step's name in `--only`, in snapshot keys and in Prometheus labels.
        input_role: The `TopicSet` role of the topic that the step reads.
        output_role: The `TopicSet` role of the topic that the step writes.
        is_latency_critical: Whether the step applies small batches in the event loop, which saves a thread handoff.
        next_offset: The offset of the next record to apply.
    """

    name: ClassVar[str]
    input_role: ClassVar[str]
    output_role: ClassVar[str]
    is_latency_critical: ClassVar[bool] = False

    def __init__(self, plan_cache: PlanCache, snapshot: Snapshot) -> None:
        self.next_offset = snapshot.offset
        self._plan_cache = plan_cache
        self._state = _STATE_ADAPTER.validate_json(snapshot.state) if snapshot.state else StepState()
        self._reorder_buffers = {run_id: ReorderBuffer(state.position) for run_id, state in self._state.runs.items()}

    @property
    def resume_offset(self) -> int:
        """The offset from which a restored step must read, given that a snapshot omits the reorder buffers."""
        offsets = [offset for buffer in self._reorder_buffers.values() for offset in buffer.get_buffered_offsets()]
        return min([self.next_offset, *offsets])

    @property
    def open_run_ids(self) -> list[str]:
        return list(self._state.runs)

    def apply_records(self, records: Iterable[ConsumerRecord]) -> StepOutput:
        """Process consecutive `records` from `next_offset`. A record in another format is logged and skipped."""
        output = StepOutput()
        for record in records:
            self.next_offset = record.offset + 1
            try:
                run, message = wire.decode_message(record.headers, record.value)
            except ValueError:
                _logger.warning(
                    "The %s step skipped offset %d, which is not a bidreplay record.", self.name, record.offset
                )
                continue
            if run.source_topic is None:
                self._process_replay_message(run, message, record, output)
            else:
                self._process_message(run, message, record, output)
        return output

    def skip_records(self, offset: int) -> None:
        """Continue a live run from `offset`, because the unread records before it have expired."""
        self.next_offset = offset
        self._state.is_after_gap = True

    def flush_output(self) -> StepOutput:
        """Return any buffered output. The caller must publish it before calling `create_snapshot`."""
        return StepOutput()

    def create_snapshot(self) -> Snapshot:
        """Serialize the state, together with `resume_offset`."""
        return Snapshot(self.resume_offset, _STATE_ADAPTER.dump_json(self._state))

    @abstractmethod
    def _process_message(
        self, run: RunDescriptor, message: StreamMessage, record: ConsumerRecord, output: StepOutput
    ) -> None:
        """Apply `message`, which was decoded from `record`, and append the results to `output`."""

    def _process_replay_message(
        self, run: RunDescriptor, message: StreamMessage, record: ConsumerRecord, output: StepOutput
    ) -> None:
        """Apply `message`. Any error fails only its own replay, because the worker would meet it again on a restart."""
        if run.id in self._state.ended_run_ids:
            return
        if not isinstance(message, ReplayFailure):
            try:
                self._process_message(run, message, record, output)
                return
            except Exception as error:
                is_input_error = isinstance(error, InputError)
                reason = str(error) if is_input_error else f"{type(error).__name__} in the {self.name} step: {error}"
                _logger.error("The replay %s failed: %s", run.id, reason, exc_info=not is_input_error)
                message = ReplayFailure(truncate_message(reason, _MAX_FAILURE_REASON_LENGTH))
        self._emit_failure(run, message, output)
        self._evict_run(run.id)

    def _emit_failure(self, run: RunDescriptor, failure: ReplayFailure, output: StepOutput) -> None:
        output.add_message(run, failure)

    def _iter_ready_messages(
        self, run: RunDescriptor, message: StreamMessage, record: ConsumerRecord
    ) -> Iterator[tuple[RunState, StreamMessage]]:
        """Buffer `message`, and yield the run's messages that are now in order, without duplicate events."""
        for run_id, run_state in list(self._state.runs.items()):
            idle_seconds = record.timestamp_seconds - run_state.last_record_timestamp
            if run_id != run.id and idle_seconds > _RUN_IDLE_TIMEOUT_SECONDS:
                self._evict_run(run_id)
        if not isinstance(message, EventBatch | WatermarkMessage | EndOfStream):
            return
        run_state = self._state.runs.setdefault(run.id, RunState(run))
        run_state.last_record_timestamp = max(run_state.last_record_timestamp, record.timestamp_seconds)
        reorder_buffer = self._reorder_buffers.setdefault(run.id, ReorderBuffer())
        if self._state.is_after_gap:
            self._state.is_after_gap = False
            expired_count = max(message.start - reorder_buffer.position, 0)
            run_state.expired_event_count += expired_count
            reorder_buffer.position += expired_count
        for ready_message in reorder_buffer.push(message, record.offset):
            yield run_state, ready_message
            run_state.position = reorder_buffer.position
            if isinstance(ready_message, EndOfStream):
                self._evict_run(run.id)

    def _evict_run(self, run_id: str) -> None:
        self._state.runs.pop(run_id, None)
        self._reorder_buffers.pop(run_id, None)
        self._state.ended_run_ids = [*self._state.ended_run_ids, run_id][-_MAX_ENDED_RUN_IDS:]
