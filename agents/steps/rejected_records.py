"""Encodes the JSON records of the rejected topic. docs/live.md describes them."""

from collections.abc import Iterable

import orjson

from bidreplay.engine.core.columns import OFFSET_COLUMN, PARTITION_COLUMN
from bidreplay.engine.errors import truncate_message
from bidreplay.engine.pipeline.live_settlement import FailedEvent
from bidreplay.replay.ingest.formats.base import RejectedRow
from bidreplay.replay.ingest.stream import SourceRecords
from bidreplay.replay.transport.wire import RunDescriptor

REJECTED_VERSION = 1

_MAX_RECORD_LENGTH = 100_000
_MAX_REASON_LENGTH = 1000


def encode_rejected_rows(run_id: str, topic: str, records: SourceRecords, rows: Iterable[RejectedRow]) -> list[bytes]:
    """Return the value that reports each of `rows`, whose line numbers are indices into `records`."""
    return [
        _encode_record(run_id, topic, int(records.partitions[index]), int(records.offsets[index]), reason, text)
        for index, reason, text in rows
    ]


def encode_failed_event(run: RunDescriptor, failure: FailedEvent) -> bytes:
    """Return the value that reports an event that the settle step rejected. That step lacks the record's text."""
    assert run.source_topic is not None
    partition, offset = (failure.row.column(name)[0].as_py() for name in (PARTITION_COLUMN, OFFSET_COLUMN))
    return _encode_record(run.id, run.source_topic, partition, offset, failure.reason, "")


def _encode_record(run_id: str, topic: str, partition: int, offset: int, reason: str, text: str) -> bytes:
    """Return the value that reports the record at `offset` of a source partition. `text` is the record's text."""
    return orjson.dumps(
        {
            "version": REJECTED_VERSION,
            "run": run_id,
            "source": {"topic": topic, "partition": partition, "offset": offset},
            "reason": truncate_message(reason, _MAX_REASON_LENGTH),
            "record": text[:_MAX_RECORD_LENGTH],
            "truncated": len(text) > _MAX_RECORD_LENGTH,
        }
    )
