"""The producer of a worker. It waits for acknowledgments, whereas Faust's producer only logs a failed send."""

import asyncio
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from aiokafka import AIOKafkaProducer

from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.wire import MAX_VALUE_BYTES, Headers


class ProducerRecord(NamedTuple):
    """A record to send. A `value` of None is a tombstone."""

    key: bytes | None
    headers: Headers
    value: bytes | None


class AsyncProducer:
    """Sends records. Each send method returns once the broker has acknowledged all of its records."""

    def __init__(self, cluster: Cluster) -> None:
        # An idempotent producer preserves order, and retries for as long as the broker is unavailable.
        self._client = AIOKafkaProducer(
            **cluster.client_config, enable_idempotence=True, max_batch_size=MAX_VALUE_BYTES
        )
        self._batch_counter = itertools.count()

    async def start(self) -> None:
        await self._client.start()

    async def stop(self) -> None:
        await self._client.stop()

    async def send_ordered(self, topic: str, records: Iterable[ProducerRecord]) -> None:
        """Send `records` in order to partition 0 of `topic`."""
        acknowledgments = [
            await self._client.send(topic, value, key, partition=0, headers=headers) for key, headers, value in records
        ]
        await asyncio.gather(*acknowledgments)

    async def send_round_robin(self, topic: str, values: Sequence[bytes]) -> None:
        """Send one record for each value, in batches that rotate over the partitions of `topic`."""
        if not values:
            return
        partitions = sorted(await self._client.partitions_for(topic))
        batch = self._client.create_batch()
        batches = [batch]
        for value in values:
            is_full = batch.append(key=None, value=value, timestamp=None) is None
            if is_full:
                batch = self._client.create_batch()
                batch.append(key=None, value=value, timestamp=None)
                batches.append(batch)
        acknowledgments = []
        for batch in batches:
            partition = partitions[next(self._batch_counter) % len(partitions)]
            acknowledgments.append(await self._client.send_batch(batch, topic, partition=partition))
        await asyncio.gather(*acknowledgments)
