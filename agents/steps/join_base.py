"""The base class of the steps that join notices. docs/architecture.md describes how they are connected."""

from abc import abstractmethod

import numpy as np
import pyarrow as pa

from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.base import ConsumerRecord, Step, StepOutput
from bidreplay.engine.core.arrays import count_true, to_numpy
from bidreplay.engine.core.columns import STATUS_COLUMN
from bidreplay.engine.core.messages import SourceGap, SourceHeartbeat
from bidreplay.engine.core.notices import JoinBatch
from bidreplay.engine.pipeline.deduplicate import RecordStatus
from bidreplay.engine.pipeline.join_buffer import RowIndex, hash_keys
from bidreplay.engine.pipeline.join_notices import NoticeStatus
from bidreplay.engine.pipeline.join_state import JoinState
from bidreplay.replay.ingest.live_notices import CHECKSUM_COLUMN
from bidreplay.replay.transport.wire import RunDescriptor, StreamMessage


class JoiningStep(Step):
    """Buffers its input, and at intervals matches and expires the buffered rows. Its partition carries one run."""

    def __init__(self, plan_cache: PlanCache, snapshot: Snapshot) -> None:
        super().__init__(plan_cache, Snapshot(snapshot.offset))
        self._join = JoinState.from_json(snapshot.state, snapshot.offset)

    @property
    def resume_offset(self) -> int:
        return self._join.resume_offset

    def create_snapshot(self) -> Snapshot:
        return Snapshot(self.resume_offset, self._join.to_json())

    def skip_records(self, offset: int) -> None:
        self._join = self._join.skip_input(offset)
        self.next_offset = self._join.resume_offset

    @abstractmethod
    def _get_streams(self, run: RunDescriptor) -> list[str]:
        """Return the streams that the step buffers: that of its requests or events, and then its notice types."""

    @abstractmethod
    def _get_timeout_ms(self, run: RunDescriptor) -> int:
        """Return the time for which a request or event waits for its notices."""

    @abstractmethod
    def _buffer_message(self, run: RunDescriptor, message: StreamMessage, output: StepOutput) -> None:
        """Buffer a message of the step's requests or events. While the step is rebuilding, it must emit nothing."""

    @abstractmethod
    def _match_notices(self, run: RunDescriptor, output: StepOutput) -> None:
        """Match and expire the buffered rows, and emit the results followed by a `JoinProgress`."""

    def _process_message(
        self, run: RunDescriptor, message: StreamMessage, record: ConsumerRecord, output: StepOutput
    ) -> None:
        join = self._join
        join.position.offset = record.offset
        is_rebuilding = join.is_rebuilding
        streams = self._get_streams(run)
        join.add_streams(streams)
        notice_types_by_topic = {topic: notice_type for notice_type, topic in run.notice_topics}
        if isinstance(message, JoinBatch) and message.stream in streams[1:]:
            self._buffer_notices(message.stream, message.rows)
        elif isinstance(message, SourceHeartbeat) and message.topic in notice_types_by_topic:
            join.get_clock(notice_types_by_topic[message.topic]).add_heartbeat(message)
        elif isinstance(message, SourceGap) and message.topic in notice_types_by_topic:
            join.get_clock(notice_types_by_topic[message.topic]).deduplicator.skip_gap(message)
        else:
            self._buffer_message(run, message, output)
        join.position.offset = record.offset + 1
        if not is_rebuilding and join.begin_matching(record.timestamp_seconds):
            self._match_notices(run, output)
        join.update_restore_points(record.timestamp_seconds, self._get_timeout_ms(run))

    def _buffer_notices(self, notice_type: str, rows: pa.RecordBatch) -> None:
        join = self._join
        rows, times_ms = join.get_clock(notice_type).add_records(rows)
        statuses = to_numpy(rows, STATUS_COLUMN)
        is_valid = statuses == RecordStatus.REPLAYED
        if not join.is_rebuilding:
            rejected_count = count_true(statuses == RecordStatus.REJECTED)
            join.counters.notices[notice_type].read += count_true(is_valid) + rejected_count
            join.counters.notices[notice_type].rejected += rejected_count
        if not is_valid.all():
            rows, times_ms = rows.filter(is_valid), times_ms[is_valid]
        if len(rows):
            flags = np.full(len(rows), NoticeStatus.PENDING, np.uint8)
            index = RowIndex(hash_keys(rows[notice_type]), times_ms, to_numpy(rows, CHECKSUM_COLUMN), flags)
            join.append_rows(notice_type, rows, index)
