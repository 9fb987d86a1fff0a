"""All access to Faust's private attributes. tests/kafka/test_faust_internals.py checks each assumption made here."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import faust
from faust.exceptions import FaustError
from faust.types import TP

FETCH_MAX_WAIT_MS = 50


class _NullOffsetMap(dict[TP, None]):
    """A map that returns None for every partition, regardless of what was stored."""

    def __getitem__(self, partition: TP) -> None:
        return None


def set_offset_provider(app: faust.App, get_offsets: Callable[[set[TP]], Awaitable[Mapping[TP, int]]]) -> None:
    """After each rebalance, seek to the offsets that `get_offsets` returns for the assigned partitions.

    This replaces Faust's seek to the committed offsets, which would overwrite a seek in `on_partitions_assigned`.
    """
    consumer: Any = app.consumer

    async def seek_to_provided_offsets() -> Mapping[TP, int]:
        # Faust's driver hard-codes a wait of 1.5 s, during which a resumed partition would not be fetched.
        consumer._thread._ensure_consumer()._fetcher._fetch_max_wait_ms = FETCH_MAX_WAIT_MS
        offsets = await get_offsets(consumer.assignment())
        await seek_partitions(app, offsets)
        return offsets

    async def report_empty_assignment(*_: object, **__: object) -> None:
        # Faust skips the seek if no partition is assigned.
        if not consumer.assignment():
            await get_offsets(set())

    consumer.seek_to_committed = seek_to_provided_offsets
    app.on_rebalance_complete.connect(report_empty_assignment)
    # Faust drops any record below the highest offset that it has read, which can undo a concurrent seek.
    consumer._read_offset = _NullOffsetMap()


async def seek_partitions(app: faust.App, offsets: Mapping[TP, int]) -> None:
    """Seek to `offsets`. A partition that is no longer assigned is skipped, because another rebalance will follow."""
    consumer: Any = app.consumer

    def seek_assigned_partitions() -> None:
        assigned_partitions = consumer.assignment()
        for partition, offset in offsets.items():
            if partition in assigned_partitions:
                consumer._thread.seek(partition, offset)

    await consumer._thread.call_thread(seek_assigned_partitions)


async def fetch_offset_ranges(app: faust.App, partitions: set[TP]) -> dict[TP, range]:
    """Return the valid seek offsets of each partition, from its earliest offset to its end offset inclusive."""
    if not partitions:
        return {}
    consumer: Any = app.consumer
    earliest_offsets = await consumer.earliest_offsets(*partitions)
    end_offsets = await consumer.highwaters(*partitions)
    return {partition: range(earliest_offsets[partition], end_offsets[partition] + 1) for partition in partitions}


async def raise_on_crash(app: faust.App) -> None:
    """Wait until `app` crashes, and raise the cause."""
    await app._crashed.wait()
    raise app.crash_reason or FaustError("Faust stopped")
