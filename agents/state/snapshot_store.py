"""Writes and reads snapshots on the compacted state topic."""

import asyncio
import logging
import secrets
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from bidreplay.engine.errors import InputError
from bidreplay.replay.transport.async_producer import ProducerRecord
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.wire import HEADER_KEY, MAX_VALUE_BYTES

STATE_VERSION = 2

_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 4

_logger = logging.getLogger("bidreplay")


@dataclass(frozen=True)
class Snapshot:
    """The offset from which to resume a partition, and the serialized state at that offset. Empty means no state."""

    offset: int
    state: bytes = b""


class _CompressedSnapshot(NamedTuple):
    offset: int
    state: bytes
    overflow_keys: list[str]


class SnapshotStore:
    """Stores each snapshot as one head record under the snapshot's key.

    Compressed state that does not fit in the head record is written first, as overflow records with unique keys. The
    head record lists those keys, so a crash between the writes leaves the previous snapshot intact.

    Args:
        cluster: The cluster of the state topic.
        topic: The name of the state topic.
        send_records: A function that sends records to a topic in order, and returns once they are acknowledged.
    """

    def __init__(
        self, cluster: Cluster, topic: str, send_records: Callable[[str, Iterable[ProducerRecord]], Awaitable[None]]
    ) -> None:
        self._cluster = cluster
        self._topic = topic
        self._send_records = send_records
        self._overflow_keys: dict[str, list[str]] = {}

    async def save(self, key: str, snapshot: Snapshot) -> None:
        """Write `snapshot` under `key`, and then delete the overflow records of the previous snapshot."""
        compressed = zlib.compress(snapshot.state, level=1)
        chunks = [compressed[start : start + MAX_VALUE_BYTES] for start in range(0, len(compressed), MAX_VALUE_BYTES)]
        overflow = {f"{key}/{secrets.token_hex(8)}": chunk for chunk in chunks[1:]}
        overflow_records = [ProducerRecord(chunk_key.encode(), [], chunk) for chunk_key, chunk in overflow.items()]
        await self._send_records(self._topic, overflow_records)

        header = orjson.dumps({"version": STATE_VERSION, "offset": snapshot.offset, "overflow": list(overflow)})
        await self._send_records(self._topic, [ProducerRecord(key.encode(), [(HEADER_KEY, header)], chunks[0])])

        tombstones = [ProducerRecord(chunk_key.encode(), [], None) for chunk_key in self._overflow_keys.get(key, [])]
        await self._send_records(self._topic, tombstones)
        self._overflow_keys[key] = list(overflow)

    async def load_latest(self) -> dict[str, Snapshot]:
        """Return the complete snapshot with the highest offset for each key. Retry while the broker is unavailable.

        That snapshot is not always the last one written, because a stalled worker may write an older one late.
        """
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while True:
            try:
                return await self._read_snapshots()
            except KafkaError as error:
                if not error.retriable:
                    raise
                _logger.warning("Cannot read %s: %r. Retrying in %g s.", self._topic, error, backoff_seconds)
            await asyncio.sleep(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    async def _read_snapshots(self) -> dict[str, Snapshot]:
        chunks: dict[str, bytes] = {}
        latest: dict[str, _CompressedSnapshot] = {}
        async with AIOKafkaConsumer(
            **self._cluster.client_config,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=10,
            max_partition_fetch_bytes=2**23,
        ) as consumer:
            async for record in _iter_existing_records(consumer, TopicPartition(self._topic, 0)):
                key = (record.key or b"").decode(errors="replace")
                header_json = dict(record.headers).get(HEADER_KEY)
                if record.value is None:
                    chunks.pop(key, None)
                elif header_json is None:
                    chunks[key] = record.value
                else:
                    snapshot = self._assemble_snapshot(orjson.loads(header_json), record.value, chunks)
                    if snapshot is not None and (key not in latest or snapshot.offset >= latest[key].offset):
                        latest[key] = snapshot
        self._overflow_keys |= {key: snapshot.overflow_keys for key, snapshot in latest.items()}
        return {key: Snapshot(snapshot.offset, zlib.decompress(snapshot.state)) for key, snapshot in latest.items()}

    def _assemble_snapshot(
        self, header: dict[str, Any], first_chunk: bytes, chunks: dict[str, bytes]
    ) -> _CompressedSnapshot | None:
        """Join a head record with its overflow records, or return None if any of them has been deleted."""
        if header["version"] > STATE_VERSION:
            raise InputError(f"{self._topic} has snapshots in format version {header['version']}. Upgrade bidreplay.")
        overflow_keys = header["overflow"]
        if not all(chunk_key in chunks for chunk_key in overflow_keys):
            return None
        state = first_chunk + b"".join(chunks[chunk_key] for chunk_key in overflow_keys)
        return _CompressedSnapshot(header["offset"], state, overflow_keys)


async def _iter_existing_records(consumer: AIOKafkaConsumer, partition: TopicPartition) -> AsyncIterator[Any]:
    consumer.assign([partition])
    end_offset = (await consumer.end_offsets([partition]))[partition]
    while await consumer.position(partition) < end_offset:
        records_by_partition = await consumer.getmany(timeout_ms=100)
        for record in records_by_partition.get(partition, []):
            yield record
