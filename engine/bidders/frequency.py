"""Counts the impressions of frequency-capped campaigns exactly, in bounded memory."""

import base64
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic_core import core_schema

from bidreplay.engine.core.arrays import Integers
from bidreplay.engine.core.windows import MICROSECONDS_PER_SECOND

MAX_SLOT_COUNT = 2**24
"""A table fills at most half of its slots. Each slot takes 16 bytes."""
_MIN_SLOT_COUNT = 2**10
_EVICTION_DELAY_US = 300 * MICROSECONDS_PER_SECOND
"""The time for which an expired entry is kept, because live events can be out of order."""
_RETRY_EVENTS_PER_SLOT = 1 / 16
_MAX_TIME = 2**63 - 1

COUNTERS_TYPE = np.dtype(
    [
        ("entry_count", "i8"),
        ("earliest_time", "i8"),  # The earliest event time since the table was nearly full.
        ("evicted_before", "i8"),  # Entries that expired before this event time may have been evicted.
        ("retry_countdown", "i8"),  # The events to settle before a full table is compacted again.
    ]
)


def hash_keys(values: pa.Array) -> Integers:
    """Return a 64-bit hash of each string that is the same on every machine. A null or empty string gives 0."""
    from bidreplay.engine.bidders import portfolio_kernels

    strings = values.cast(pa.large_string()).fill_null("")
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[strings.offset :].copy()
    hashes = np.empty(len(strings), np.int64)
    portfolio_kernels.hash_strings(offsets, np.frombuffer(data_buffer or b"", np.uint8).copy(), hashes)
    return hashes


class FrequencyTable:
    """An open-addressing hash table with one entry for each impression that can still count against a cap.

    An entry maps a hash of a campaign, a key and a rank to the time at which that impression expires. Rank 0 is the
    latest impression, so a key is capped while the entry with the rank `impressions - 1` has not expired.
    """

    def __init__(self) -> None:
        self.slots: Integers = np.zeros((_MIN_SLOT_COUNT, 2), np.int64)
        self.counters = np.array([(0, _MAX_TIME, -_MAX_TIME, 0)], COUNTERS_TYPE)

    def compact(self) -> None:
        """Evict expired entries, and resize the table. If it stays full, capped campaigns get no bids for a while."""
        counters = self.counters[0]
        entries = self._list_entries()
        horizon = int(counters["earliest_time"]) - _EVICTION_DELAY_US
        is_expired = entries[:, 1] <= horizon
        if is_expired.any():
            counters["evicted_before"] = max(counters["evicted_before"], entries[is_expired, 1].max())
            entries = entries[~is_expired]
        slot_count = min(max(1 << (4 * len(entries) - 1).bit_length(), _MIN_SLOT_COUNT), MAX_SLOT_COUNT)
        self._fill_slots(entries, slot_count)
        counters["earliest_time"] = _MAX_TIME
        counters["retry_countdown"] = int(slot_count * _RETRY_EVENTS_PER_SLOT) if 3 * len(entries) > slot_count else 0

    def _list_entries(self) -> Integers:
        return np.asarray(self.slots[self.slots[:, 0] != 0])

    def _fill_slots(self, entries: Integers, slot_count: int) -> None:
        from bidreplay.engine.bidders import portfolio_kernels

        self.slots = np.zeros((slot_count, 2), np.int64)
        self.counters["entry_count"] = len(entries)
        portfolio_kernels.insert_entries(self.slots, entries)

    def _to_document(self) -> dict[str, Any]:
        return {
            "slot_count": len(self.slots),
            "counters": dict(zip(COUNTERS_TYPE.names or (), self.counters[0].item(), strict=True)),
            "entries": base64.b64encode(self._list_entries().astype("<i8").tobytes()).decode(),
        }

    @classmethod
    def _from_document(cls, document: dict[str, Any]) -> Self:
        table = cls()
        for name, value in document["counters"].items():
            table.counters[name] = value
        entries = np.frombuffer(base64.b64decode(document["entries"]), "<i8").reshape(-1, 2)
        table._fill_slots(entries.astype(np.int64), document["slot_count"])
        return table

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        serialization = core_schema.plain_serializer_function_ser_schema(cls._to_document)
        return core_schema.no_info_plain_validator_function(cls._from_document, serialization=serialization)
