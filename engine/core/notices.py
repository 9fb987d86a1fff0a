"""The notice types, and the messages and columns with which the steps of a live run join notices to events."""

from dataclasses import dataclass, replace
from typing import Self

from bidreplay.engine.core.events import EventBatch

OUTCOME_NOTICE_TYPES = ("wins", "losses")
"""The notices that decide an event's price. An event waits for them before it is scored and settled."""
REVISED_COLUMNS = {"clicks": "click", "conversions": "conversion"}
"""The notices that arrive after settlement, in joining order, each with the event column that it sets to 1."""
NOTICE_TYPES = (*OUTCOME_NOTICE_TYPES, *REVISED_COLUMNS)
"""In joining order: only a row that did not win can lose, and only one that won can be clicked."""

REQUEST_STREAM = "requests"
"""The records of the request topic. The records of a notice topic are the stream named after their type."""
EVENT_STREAM = "events"
"""The settled events that a click or a conversion can revise."""

FIELD_PREFIX = "field:"
"""Precedes the name of each text field of a request that has not been converted yet."""
ARRIVAL_TIME_COLUMN = "arrival_time"
"""The time in milliseconds from which the join timeouts of an event are measured."""
POSITION_COLUMN = "position"
SEQUENCE_COLUMN = "sequence_number"
"""Increases along a stream of settled events, so that the reader can drop those that a crash repeated."""
ATTRIBUTION_KEY_COLUMN = "conversion_key"
"""The value of `log.conversion_key`, under a name that the score and settle steps retain."""


@dataclass(frozen=True)
class JoinBatch(EventBatch):
    """Rows that are identified by their columns instead of by `start`.

    On the settled topic they are revisions: settled events to which a notice of the type `stream` has been applied.
    """

    stream: str

    def slice_rows(self, start_index: int, stop_index: int | None = None) -> Self:
        return replace(self, rows=self.rows[start_index:stop_index])


@dataclass
class NoticeCounts:
    """Accounts for every record of a notice topic."""

    read: int = 0
    matched: int = 0
    early: int = 0
    """The matched notices that arrived before their request."""
    repeated: int = 0
    orphaned: int = 0
    rejected: int = 0
    expired: int = 0
    """The offsets that expired unread. They are not part of `read`."""

    @property
    def pending(self) -> int:
        return self.read - self.matched - self.repeated - self.orphaned - self.rejected


@dataclass(frozen=True)
class JoinProgress:
    """The progress of one joining step. A message supersedes the step's messages with lower sequence numbers."""

    stream: str
    """`REQUEST_STREAM` for the join step, and otherwise the notice type that the step joins."""
    sequence_number: int
    watermark_ms: int
    """The step has no further output for the requests that arrived before this time."""
    final_position: int
    """The step has no further output for the events before this position. The settle step sets it for the join step."""
    backlog: int
    """The number of requests or events that wait for notices."""
    evicted_count: int
    """The number of rows that left a full buffer before their timeout."""
    notices: dict[str, NoticeCounts]


@dataclass(frozen=True)
class JoinGap:
    """Reports that the join step lost the requests since its last output, because its input expired before `offset`."""

    offset: int
