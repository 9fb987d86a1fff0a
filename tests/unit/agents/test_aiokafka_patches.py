"""The corrections to aiokafka, against its own record and request classes."""

import asyncio
import struct
from unittest.mock import AsyncMock, Mock

import pytest
from aiokafka import TopicPartition, client
from aiokafka.consumer.fetcher import READ_COMMITTED, Fetcher, PartitionRecords
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.record.memory_records import MemoryRecords
from kafka.record.default_records import DefaultRecordBatchBuilder

from bidreplay.agents.aiokafka_patches import apply_aiokafka_patches, keep_raw_records

ATTRIBUTES_POSITION = 21
CONTROL_ATTRIBUTES = 0b11_0000
"""The bits of a record batch that mark it as transactional and as a control batch."""
ABORT_KEY = struct.pack(">hh", 0, 0)


def encode_batch(offset, records, is_control=False):
    """Return a record batch of producer 7, with `records` as (key, value) pairs."""
    builder = DefaultRecordBatchBuilder(2, 0, True, producer_id=7, producer_epoch=0, base_sequence=0, batch_size=1000)
    for index, (key, value) in enumerate(records):
        builder.append(index, 0, key, value, [])
    batch = bytearray(builder.build())
    struct.pack_into(">q", batch, 0, offset)
    if is_control:
        struct.pack_into(">h", batch, ATTRIBUTES_POSITION, CONTROL_ATTRIBUTES)
    return bytes(batch)


def test_fetch_skips_an_empty_control_batch_and_still_ends_an_aborted_transaction():
    apply_aiokafka_patches()
    batches = [
        encode_batch(0, [], is_control=True),
        encode_batch(1, [(b"k", b"aborted")]),
        encode_batch(2, [(ABORT_KEY, b"")], is_control=True),
        encode_batch(3, [(b"k", b"committed")]),
    ]
    partition = TopicPartition("topic", 0)
    records = PartitionRecords(
        partition, MemoryRecords(b"".join(batches)), [(7, 1)], 0, None, None, False, READ_COMMITTED
    )
    assert [(record.offset, record.value) for record in records] == [(3, b"committed")]


@pytest.mark.parametrize("deserializer", [None, keep_raw_records])
def test_only_a_consumer_that_asks_for_raw_records_gets_them(deserializer):
    apply_aiokafka_patches()
    batch = MemoryRecords(encode_batch(5, [(b"k", b"value"), (b"k", None)]))
    records = list(
        PartitionRecords(TopicPartition("topic", 0), batch, [], 5, None, deserializer, False, READ_COMMITTED)
    )
    assert [(record.offset, record.timestamp, record.value) for record in records] == [(5, 0, b"value"), (6, 0, None)]
    assert hasattr(records[0], "topic") == (deserializer is None)


def test_metadata_request_creates_no_topic():
    apply_aiokafka_patches()
    assert client.MetadataRequest(["topic"]).build(MetadataRequest_v4).allow_auto_topic_creation is False


def test_fetch_returns_when_it_is_canceled_during_its_backoff():
    apply_aiokafka_patches()
    fetcher = Mock(_client=AsyncMock(send=AsyncMock(side_effect=KafkaConnectionError)), _retry_backoff=60)

    async def cancel_fetch():
        task = asyncio.create_task(Fetcher._proc_fetch_request(fetcher, Mock(), 1, Mock()))
        await asyncio.sleep(0)
        task.cancel()
        return await task

    assert asyncio.run(cancel_fetch()) is False
