"""Tracks the status of each buffered notice, so that it is counted once: as matched, repeated, orphaned or rejected."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Array, Integers, count_true
from bidreplay.engine.core.notices import NoticeCounts
from bidreplay.engine.pipeline.join_buffer import RowBuffer, find_keys
from bidreplay.engine.pipeline.join_state import JoinState


class NoticeStatus(IntEnum):
    PENDING = 0
    SURPLUS = 1
    """Another notice with the same key was matched. This one is a repeat, unless a second request has that key."""
    MATCHED = 2
    COUNTED = 3
    """The notice has been counted as repeated, orphaned or rejected."""


@dataclass(frozen=True)
class BufferedNotices:
    """The notices of one type in a step's state."""

    state: JoinState
    notice_type: str

    @property
    def buffer(self) -> RowBuffer:
        return self.state.get_buffer(self.notice_type)

    @property
    def counts(self) -> NoticeCounts:
        return self.state.counters.notices[self.notice_type]

    def find_unmatched(self) -> Integers:
        return np.flatnonzero(self.buffer.index.flags <= NoticeStatus.SURPLUS)

    def find_candidates(self, row_keys: Array, row_times_ms: Array, timeout_ms: int) -> Integers:
        """Return the unmatched notices that arrived within `timeout_ms` of a row with their key, before or after it.

        The limit makes the result independent of how far ahead of the rows the notices happen to have been read.
        """
        index = self.buffer.index
        indices = self.find_unmatched()
        indices = indices[find_keys(index.keys[indices], row_keys)]
        keys, times_ms = index.keys[indices], index.times_ms[indices]
        row_indices = np.flatnonzero(find_keys(row_keys, keys))
        row_indices = row_indices[np.lexsort((row_times_ms[row_indices], row_keys[row_indices]))]
        sorted_keys, sorted_times_ms = row_keys[row_indices], row_times_ms[row_indices]
        first_times_ms = sorted_times_ms[sorted_keys.searchsorted(keys)]
        last_times_ms = sorted_times_ms[sorted_keys.searchsorted(keys, "right") - 1]
        return indices[(times_ms >= first_times_ms - timeout_ms) & (times_ms <= last_times_ms + timeout_ms)]

    def take_rows(self, indices: Integers) -> pa.Table:
        """Return the notices at `indices`, of which there must be at least one."""
        tables = [pa.Table.from_batches([batch]) for batch in self.buffer.take_rows(indices)]
        return pa.concat_tables(tables, promote_options="default")

    def mark_matched(self, indices: Integers, request_times_ms: Array) -> None:
        """Count the notices at `indices` as matched to requests that arrived at `request_times_ms`."""
        index = self.buffer.index
        indices, first_occurrences = np.unique(indices, return_index=True)
        index.flags[indices] = NoticeStatus.MATCHED
        self.counts.matched += len(indices)
        self.counts.early += count_true(index.times_ms[indices] < request_times_ms[first_occurrences])

    def mark_repeats(self, keys: Array) -> None:
        """Among the unmatched notices that have one of `keys`, mark those that share it with a matched notice."""
        index = self.buffer.index
        indices = np.flatnonzero(find_keys(index.keys, keys))
        flags = index.flags[indices]
        matched, unmatched = indices[flags == NoticeStatus.MATCHED], indices[flags <= NoticeStatus.SURPLUS]
        surplus = unmatched[find_keys(index.keys[unmatched], index.keys[matched])]
        index.flags[surplus] = NoticeStatus.SURPLUS
        surplus_digests, matched_digests = (
            index.keys[rows] ^ index.tags[rows].view(np.uint64) for rows in (surplus, matched)
        )
        self.mark_repeated(surplus[find_keys(surplus_digests, matched_digests)])

    def mark_repeated(self, indices: Integers) -> None:
        self.buffer.index.flags[indices] = NoticeStatus.COUNTED
        self.counts.repeated += len(indices)

    def mark_orphaned(self, indices: Integers) -> None:
        self.buffer.index.flags[indices] = NoticeStatus.COUNTED
        self.counts.orphaned += len(indices)

    def expire_notices(self, expired_before_ms: int) -> None:
        """Drop the notices that arrived before `expired_before_ms`, and count those that were not matched."""
        row_count = self.state.count_expired(self.notice_type, expired_before_ms)
        flags = self.buffer.index.flags[:row_count]
        self.counts.orphaned += count_true(flags == NoticeStatus.PENDING)
        self.counts.repeated += count_true(flags == NoticeStatus.SURPLUS)
        self.buffer.drop_oldest(row_count)
