"""Corrections to aiokafka's private code. tests/unit/agents/test_aiokafka_patches.py checks each of them."""

import asyncio
from functools import partial
from typing import Any

from aiokafka import client
from aiokafka.consumer.fetcher import Fetcher, PartitionRecords
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord

_process_fetch_request = Fetcher._proc_fetch_request
_create_consumer_record = PartitionRecords._consumer_record


def keep_raw_records(value: bytes) -> bytes:
    """A `value_deserializer` that makes a consumer return the records as they were parsed, in half of the time.

    Those have an `offset`, a `timestamp` and a `value`, but not their topic or partition.
    """
    return value


def apply_aiokafka_patches() -> None:
    """Patch aiokafka for the whole process. Calling this again has no further effect."""
    PartitionRecords._contains_abort_marker = _contains_abort_marker
    PartitionRecords._consumer_record = _create_record
    Fetcher._proc_fetch_request = _process_cancelable_fetch_request
    # aiokafka has no setting for this, so a consumer would create a production topic again after it was deleted.
    client.MetadataRequest = partial(MetadataRequest, allow_auto_topic_creation=False)


def _contains_abort_marker(_: PartitionRecords, control_batch: Any) -> bool:
    """Accept an empty control batch, as the Java client does. Compaction leaves one to retain a producer's state."""
    record = next(control_batch, None)
    return record is not None and bool(ControlRecord.parse(record.key) == ABORT_MARKER)


def _create_record(records: PartitionRecords, partition: Any, record: Any) -> Any:
    if records._value_deserializer is keep_raw_records:
        return record
    return _create_consumer_record(records, partition, record)


async def _process_cancelable_fetch_request(fetcher: Fetcher, *arguments: Any) -> bool:
    """Return on a cancellation during the backoff after a failed fetch too. Otherwise `consumer.stop` raises it."""
    try:
        return bool(await _process_fetch_request(fetcher, *arguments))
    except asyncio.CancelledError:
        return False
