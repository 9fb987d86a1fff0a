"""The state of a step that joins notices: its buffers, its counters, and the checkpoint from which both are restored.

A checkpoint holds no rows. It holds an input position at which every buffered row was still to come, and one status
byte for each row. A restored step reads its input again from that position, and only buffers it, until it is back
at the offset of the checkpoint.
"""

import zlib
from collections import deque
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa
from pydantic import TypeAdapter, with_config

from bidreplay.engine.core.notices import EVENT_STREAM, NOTICE_TYPES, JoinProgress, NoticeCounts
from bidreplay.engine.core.stored import STORED_FORMAT
from bidreplay.engine.pipeline.join_buffer import BufferCheckpoint, RowBuffer, RowIndex
from bidreplay.engine.pipeline.join_clock import ArrivalClock

_MATCH_INTERVAL_SECONDS = 0.5
"""The interval, by the Kafka timestamps of the step's input, at which buffered rows are matched and expired."""
_MAX_UNMATCHED_ROWS = 50_000
"""In a backlog, matching also runs once this many rows have been added."""
_RESTORE_POINTS_PER_TIMEOUT = 100


@dataclass
class InputPosition:
    """The state that depends only on the input before `offset`, so that reading it again gives the same rows."""

    offset: int
    clocks: dict[str, ArrivalClock] = field(default_factory=dict)
    row_counts: dict[str, int] = field(default_factory=dict)
    """The number of rows that each stream has delivered, without repeats."""
    last_sequence_number: int = -1
    """The `SEQUENCE_COLUMN` of the last settled event."""
    upstream: JoinProgress | None = None
    """The latest progress of the step that delivers the settled events."""


@dataclass
class JoinCounters:
    notices: dict[str, NoticeCounts] = field(default_factory=dict)
    evicted_count: int = 0
    revision_count: int = 0
    is_after_gap: bool = False
    """Whether input has been skipped since the last record."""
    match_timestamp_seconds: float = 0
    """The Kafka timestamp of the input record after which matching last ran."""
    match_row_count: int = 0
    """The sum of `InputPosition.row_counts` at that record."""


@with_config(STORED_FORMAT | {"ser_json_bytes": "base64", "val_json_bytes": "base64"})
@dataclass(frozen=True)
class _JoinCheckpoint:
    restore_point: InputPosition
    next_offset: int
    counters: JoinCounters = field(default_factory=JoinCounters)
    buffers: dict[str, BufferCheckpoint] = field(default_factory=dict)


_CHECKPOINT_ADAPTER = TypeAdapter(_JoinCheckpoint)


class JoinState:
    """The buffers of one step, by stream.

    Attributes:
        position: The state of the input, after the records that have been applied.
        counters: The state that results from matching.
    """

    def __init__(self, checkpoint: _JoinCheckpoint) -> None:
        self.position = deepcopy(checkpoint.restore_point)
        self.counters = deepcopy(checkpoint.counters)
        self._checkpoint = checkpoint
        self._buffers: dict[str, RowBuffer] = {}
        self._restore_points = deque([checkpoint.restore_point])
        self._restore_point_timestamp_seconds = 0.0
        self.add_streams(checkpoint.buffers)

    @classmethod
    def from_json(cls, document: bytes, offset: int) -> Self:
        """Restore the state from a checkpoint. If `document` is empty, create a state that starts at `offset`."""
        if not document:
            return cls(_JoinCheckpoint(InputPosition(offset), offset))
        return cls(_CHECKPOINT_ADAPTER.validate_json(document))

    def to_json(self) -> bytes:
        if self.is_rebuilding:
            return _CHECKPOINT_ADAPTER.dump_json(self._checkpoint)
        buffers = {stream: buffer.create_checkpoint() for stream, buffer in self._buffers.items()}
        checkpoint = _JoinCheckpoint(self._restore_points[0], self.position.offset, self.counters, buffers)
        return _CHECKPOINT_ADAPTER.dump_json(checkpoint)

    @property
    def resume_offset(self) -> int:
        """The offset from which the buffers can be rebuilt."""
        return (self._checkpoint.restore_point if self.is_rebuilding else self._restore_points[0]).offset

    @property
    def is_rebuilding(self) -> bool:
        """Whether the next record is one whose effects the checkpoint includes."""
        return self.position.offset < self._checkpoint.next_offset

    def skip_input(self, offset: int) -> Self:
        """Return a state without buffered rows that continues from `offset`, or from this state's offset if later."""
        checkpoint = _CHECKPOINT_ADAPTER.validate_json(self.to_json())
        offset, counters = max(offset, checkpoint.next_offset), checkpoint.counters
        counters.is_after_gap = True
        counters.evicted_count += offset - checkpoint.next_offset
        counters.evicted_count += sum(len(zlib.decompress(buffer.flags)) for buffer in checkpoint.buffers.values())
        for counts in counters.notices.values():
            counts.orphaned += counts.pending
        return type(self)(_JoinCheckpoint(replace(self.position, offset=offset, row_counts={}), offset, counters))

    def add_streams(self, streams: Iterable[str]) -> None:
        for stream in streams:
            if stream not in self._buffers:
                checkpoint = self._checkpoint.buffers.get(stream, BufferCheckpoint())
                self._buffers[stream] = RowBuffer(checkpoint, is_compressed=stream == EVENT_STREAM)
                if stream in NOTICE_TYPES:
                    self.counters.notices.setdefault(stream, NoticeCounts())

    def get_buffer(self, stream: str) -> RowBuffer:
        return self._buffers[stream]

    def get_clock(self, stream: str) -> ArrivalClock:
        return self.position.clocks.setdefault(stream, ArrivalClock())

    def append_rows(self, stream: str, rows: pa.RecordBatch, index: RowIndex) -> None:
        row_count = self.position.row_counts.get(stream, 0)
        self._buffers[stream].append_rows(row_count, rows, index)
        self.position.row_counts[stream] = row_count + len(rows)

    def count_expired(self, stream: str, expired_before_ms: int) -> int:
        """Return the number of oldest rows that must now leave the buffer of `stream`, and count any evictions."""
        row_count, evicted_count = self._buffers[stream].count_expired(expired_before_ms)
        self.counters.evicted_count += evicted_count
        return row_count

    def begin_matching(self, timestamp_seconds: float) -> bool:
        """Return whether matching is due after a record with this Kafka timestamp, and if so restart the interval.

        The answer depends only on the input records, so a restored step repeats the same output.
        """
        counters, row_count = self.counters, sum(self.position.row_counts.values())
        # The absolute value lets matching go on if the timestamps step back, as after a change of the sending worker.
        has_interval_elapsed = abs(timestamp_seconds - counters.match_timestamp_seconds) >= _MATCH_INTERVAL_SECONDS
        if not has_interval_elapsed and row_count < counters.match_row_count + _MAX_UNMATCHED_ROWS:
            return False
        counters.match_timestamp_seconds, counters.match_row_count = timestamp_seconds, row_count
        return True

    def update_restore_points(self, timestamp_seconds: float, timeout_ms: int) -> None:
        """Record the current position at intervals, and forget those from which no rebuild has to start."""
        interval_seconds = max(timeout_ms / 1000 / _RESTORE_POINTS_PER_TIMEOUT, _MATCH_INTERVAL_SECONDS)
        has_interval_elapsed = abs(timestamp_seconds - self._restore_point_timestamp_seconds) >= interval_seconds
        if has_interval_elapsed or self._precedes_buffered_rows(self.position):
            self._restore_point_timestamp_seconds = timestamp_seconds
            self._restore_points.append(deepcopy(self.position))
        while len(self._restore_points) > 1 and self._precedes_buffered_rows(self._restore_points[1]):
            self._restore_points.popleft()

    def create_progress(self, stream: str, watermark_ms: int, final_position: int, backlog: int) -> JoinProgress:
        notices = {
            notice_type: replace(counts, expired=self.get_clock(notice_type).deduplicator.expired_count)
            for notice_type, counts in self.counters.notices.items()
        }
        evicted_count = self.counters.evicted_count
        return JoinProgress(stream, self.position.offset, watermark_ms, final_position, backlog, evicted_count, notices)

    def _precedes_buffered_rows(self, position: InputPosition) -> bool:
        return all(position.row_counts.get(stream, 0) <= buffer.start for stream, buffer in self._buffers.items())
