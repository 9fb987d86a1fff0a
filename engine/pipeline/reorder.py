"""Restores the order of a run's messages, which can arrive repeated, out of order or with other batch boundaries."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import EndOfStream, WatermarkMessage

PositionedMessage = EventBatch | WatermarkMessage | EndOfStream


class _BufferedMessage(NamedTuple):
    position: int
    arrival_index: int
    offset: int
    message: PositionedMessage


@dataclass
class ReorderBuffer:
    position: int = 0
    """Every event before this position has been released."""
    _heap: list[_BufferedMessage] = field(default_factory=list)
    _arrival_indices: Iterator[int] = field(default_factory=count)

    def push(self, message: PositionedMessage, offset: int = 0) -> Iterator[PositionedMessage]:
        """Buffer a message from the Kafka offset `offset`, and yield those that are now in order, each event once."""
        heappush(self._heap, _BufferedMessage(message.start, next(self._arrival_indices), offset, message))
        while self._heap and self._heap[0].position <= self.position:
            ready = heappop(self._heap).message
            if isinstance(ready, EndOfStream):
                self._heap.clear()
                yield ready
            elif isinstance(ready, WatermarkMessage):
                if ready.start == self.position:
                    yield ready
            elif ready.stop > self.position:
                new_events = ready.slice_rows(self.position - ready.start)
                self.position = ready.stop
                yield new_events

    def get_buffered_offsets(self) -> list[int]:
        return [entry.offset for entry in self._heap]
