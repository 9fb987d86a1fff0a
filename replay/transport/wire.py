"""The wire format of the internal topics: a JSON header on each record, and an Arrow stream as a batch's value."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.columns import REVISION_COLUMN
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import (
    EndOfStream,
    IdleHeartbeat,
    ReplayFailure,
    SourceGap,
    SourceHeartbeat,
    WatermarkMessage,
)
from bidreplay.engine.core.notices import JoinBatch, JoinGap, JoinProgress
from bidreplay.engine.core.stored import STORED_FORMAT, stored_as
from bidreplay.engine.metrics.provenance import Provenance

WIRE_VERSION = 1
HEADER_KEY = "bidreplay"
MAX_VALUE_BYTES = 900_000
"""The size limit of a record's value. It leaves a margin below the broker's default limit of 1 MB."""

_REVISION_HEADER_KEY = "revision"
_LARGE_BATCH_HEADER_KEY = "large"
_TYPICAL_COMPRESSION_RATIO = 3
_MAX_UNCOMPRESSED_ROWS = 500
"""Arrow compresses each buffer separately, which is not worth the time for a small batch of live events."""

Headers = list[tuple[str, bytes]]
_ControlMessage = (
    SourceHeartbeat
    | SourceGap
    | IdleHeartbeat
    | WatermarkMessage
    | JoinProgress
    | JoinGap
    | EndOfStream
    | ReplayFailure
)
StreamMessage = EventBatch | _ControlMessage


@dataclass(frozen=True)
class RunDescriptor:
    """Identifies and describes a run. The header of every record carries it."""

    id: str
    schema: Annotated[LogSchema, stored_as("shape")]
    in_sample: bool
    provenance: Provenance = field(default_factory=Provenance)
    source_topic: Annotated[str | None, stored_as("source")] = None
    """The live topic, or None for a replay."""
    source_partition_count: Annotated[int, stored_as("partitions")] = 0
    """In version 1 of the state format, the partition count of the live topic. Heartbeats now carry it."""
    policy_order: tuple[str, ...] = ()
    """For a replay, the keys of the publisher's `Experiment.policies`. The topic fingerprint ignores their order."""
    notice_topics: tuple[tuple[str, str], ...] = ()
    """Each notice type that a live run joins, with its source topic."""

    @property
    def notice_types(self) -> list[str]:
        return [notice_type for notice_type, _ in self.notice_topics]


class _MessageHeader(BaseModel):
    model_config = STORED_FORMAT

    version: int
    run: RunDescriptor
    payload: Annotated[int | str | _ControlMessage, stored_as("place")]
    """The start position of an `EventBatch`, the stream of a `JoinBatch`, or the message itself for other types."""


def encode_message(run: RunDescriptor, message: StreamMessage) -> Iterator[tuple[Headers, bytes]]:
    """Yield the headers and value of one record, or of several if a batch exceeds `MAX_VALUE_BYTES`."""
    payload: int | str | _ControlMessage
    if isinstance(message, EventBatch):
        payload = message.stream if isinstance(message, JoinBatch) else message.start
    else:
        payload = message
    header = _MessageHeader(version=WIRE_VERSION, run=run, payload=payload)
    headers = [(HEADER_KEY, header.model_dump_json().encode())]
    if not isinstance(message, EventBatch):
        yield headers, type(message).__name__.encode()
        return
    if REVISION_COLUMN in message.rows.schema.names:
        # The header lets a worker load the revision before its step decodes the batch.
        revision_ids = pc.unique(message.rows.column(REVISION_COLUMN)).drop_null().to_pylist()
        headers.append((_REVISION_HEADER_KEY, ",".join(map(str, revision_ids)).encode()))
    row_count = len(message.rows)
    compression, chunk_count = None, 1
    if row_count > _MAX_UNCOMPRESSED_ROWS:
        headers.append((_LARGE_BATCH_HEADER_KEY, b""))
        # LZ4 takes less than half of the time of Zstandard, and 70% more space. A replay's topics hold whole logs.
        compression = "zstd" if run.source_topic is None else "lz4"
        chunk_count = math.ceil(message.rows.nbytes / (_TYPICAL_COMPRESSION_RATIO * MAX_VALUE_BYTES))
    if chunk_count <= 1:
        value = _serialize_rows(message.rows, compression)
        if len(value) <= MAX_VALUE_BYTES or row_count == 1:
            yield headers, value
            return
        chunk_count = 2
    chunk_size = math.ceil(row_count / chunk_count)
    for start in range(0, row_count, chunk_size):
        yield from encode_message(run, message.slice_rows(start, start + chunk_size))


def decode_message(headers: Iterable[tuple[str, bytes]], value: bytes) -> tuple[RunDescriptor, StreamMessage]:
    """Decode one record. Raise `ValueError` if it is not in this version of the wire format."""
    header = _MessageHeader.model_validate_json(dict(headers).get(HEADER_KEY, b""))
    if header.version != WIRE_VERSION:
        raise ValueError(f"the record has wire format version {header.version}, expected {WIRE_VERSION}")
    if not isinstance(header.payload, int | str):
        return header.run, header.payload
    try:
        rows = pa.ipc.open_stream(value, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
    except (pa.ArrowException, OSError, StopIteration, TypeError) as error:
        raise ValueError(f"the record's value is not an Arrow batch: {error}") from None
    if isinstance(header.payload, str):
        return header.run, JoinBatch(0, rows, header.payload)
    return header.run, EventBatch(header.payload, rows)


def is_large_batch(headers: Iterable[tuple[str, bytes]]) -> bool:
    """Return whether a record holds a compressed batch, whose size in bytes says little about its row count."""
    return _LARGE_BATCH_HEADER_KEY in dict(headers)


def read_revision_ids(headers: Iterable[tuple[str, bytes]]) -> list[int]:
    """Return the ids of the plan revisions that scored a record's events."""
    fields = (dict(headers).get(_REVISION_HEADER_KEY) or b"").split(b",")
    return [int(field) for field in fields if field.isdigit()]


def _serialize_rows(rows: pa.RecordBatch, compression: str | None) -> bytes:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
        writer.write(rows)
    return bytes(sink.getvalue())
