"""Detects repeated window records, which a consumer of the metrics topic receives after a worker's crash."""

from dataclasses import dataclass, field

_MAX_GAP = 10_000
"""The most windows that are tracked as missing before a newly seen index."""


@dataclass
class WindowDeduplicator:
    """Tracks the window indices seen for one policy. On a compacted topic they can arrive out of order."""

    _next_index: int = 0
    _missing_indices: set[int] = field(default_factory=set)

    def accept_index(self, index: int) -> bool:
        """Record `index` as seen, and return whether it is new."""
        if index < self._next_index and index not in self._missing_indices:
            return False
        self._missing_indices.discard(index)
        self._missing_indices.update(range(max(self._next_index, index - _MAX_GAP), index))
        self._next_index = max(self._next_index, index + 1)
        return True
