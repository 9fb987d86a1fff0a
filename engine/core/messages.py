"""Control messages that travel between the steps, in the same stream as event batches."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from bidreplay.engine.core.events import RowCounts
from bidreplay.engine.core.stored import stored_as


@dataclass(frozen=True)
class EndOfStream:
    """The last message of a replay."""

    counts: RowCounts
    device: str = "CPU"
    """The device on which the replay's networks ran."""

    @property
    def start(self) -> int:
        """The number of events that precede this message."""
        return self.counts.replayed


@dataclass(frozen=True)
class ReplayFailure:
    """Ends a replay that a step could not process. The later steps discard its state."""

    reason: str


@dataclass(frozen=True)
class IdleHeartbeat:
    """The heartbeat of version 1 of the state format. It is decoded and ignored, as it overlooks open transactions."""

    partitions: dict[int, tuple[int, float]]


@dataclass(frozen=True)
class SourceHeartbeat:
    """Reports how far one worker has read a source topic. Its times are wall-clock times."""

    topic: str
    sender: str
    """An id that is unique to the worker's process."""
    sequence_number: int
    check_times_ms: dict[int, int]
    """By partition, a time such that the output of every record appended before it precedes this message."""
    partition_count: int
    count_time_ms: int
    """The time at which the topic had `partition_count` partitions."""
    offsets: dict[int, int] = field(default_factory=dict)
    """For each of the worker's partitions, the offset before which the output of every record precedes this message."""


@dataclass(frozen=True)
class SourceGap:
    """Reports that the offsets from `start_offset` up to but excluding `end_offset` expired, and were skipped."""

    topic: str
    partition: int
    start_offset: int
    end_offset: int


@dataclass(frozen=True)
class WatermarkMessage:
    """The progress of a live run in event time. A message supersedes those with lower sequence numbers."""

    sequence_number: Annotated[int, stored_as("number")]
    counts: RowCounts
    late_count: Annotated[int, stored_as("late")]
    max_event_time: Annotated[int, stored_as("now")]
    closed_before: Annotated[int, stored_as("open_from")]
    """Time windows that end at or before this event time are closed."""
    watermark: int = -1
    """The event time before which no further event is expected, or -1 if there is none."""
    expired_count: int = 0

    @property
    def start(self) -> int:
        """The number of events that precede this message."""
        return self.counts.replayed

    def count_as_expired(self, event_count: int) -> WatermarkMessage:
        """Return this message with `event_count` of its replayed events counted as expired instead."""
        counts = replace(self.counts, read=self.counts.read - event_count, replayed=self.counts.replayed - event_count)
        return replace(self, counts=counts, expired_count=self.expired_count + event_count)
