"""Reads and decodes the metrics topic."""

import logging
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

import orjson
from kafka import KafkaConsumer, TopicPartition
from pydantic import Field, TypeAdapter

from bidreplay.engine.errors import InputError
from bidreplay.engine.metrics.records import (
    METRICS_VERSION,
    Envelope,
    MetricsMessage,
    MetricsRecord,
    is_bidder_metrics,
    is_floor_metrics,
)
from bidreplay.replay.transport.cluster import Cluster

RECENT_RECORD_COUNT = 100_000
"""The number of records at the end of the topic that count as recent."""
MAX_RECENT_WINDOW_COUNT = 20_000
"""The limit on the window records among them that are decoded."""

_SCAN_OFFSET_COUNT = 10_000
_POLL_TIMEOUT_MS = 100
_ENVELOPE_ADAPTER = TypeAdapter(Envelope)
_RECORD_ADAPTER: TypeAdapter[MetricsRecord] = TypeAdapter(Annotated[MetricsRecord, Field(discriminator="kind")])

_logger = logging.getLogger("bidreplay")


def decode_metrics(value: bytes | None) -> MetricsMessage | None:
    """Decode a record's value, or return None if bidreplay did not write it. A newer format raises `InputError`."""
    try:
        fields = orjson.loads(value or b"")
        format_version = _ENVELOPE_ADAPTER.validate_python(fields, strict=True)["version"]
        if format_version > METRICS_VERSION:
            raise InputError(f"the metrics topic has records in format version {format_version}. Upgrade bidreplay.")
        _RECORD_ADAPTER.validate_python(fields, strict=True)
        message = MetricsMessage.from_json(fields)
        _check_consistency(message.record)
    except ValueError:
        _logger.warning("Skipped a record on the metrics topic that bidreplay did not write.")
        return None
    return message


def iter_metrics(
    cluster: Cluster, topic: str, run_id: str | None, *, from_beginning: bool = True
) -> Iterator[MetricsMessage]:
    """Yield the messages of `topic`: those of `run_id` until it ends, or all of them forever.

    Unless `from_beginning` is true, the existing records are reduced to the latest of each key among the recent ones.
    """
    with cluster.open_consumer(topic, from_beginning=from_beginning) as consumer:
        existing_records = [] if from_beginning else fetch_latest_records(consumer, TopicPartition(topic, 0), run_id)
        for kafka_records in (existing_records, consumer):
            for kafka_record in kafka_records:
                message = decode_metrics(kafka_record.value)
                if message is None or run_id not in {None, message.run}:
                    continue
                yield message
                if run_id is not None and message.record["kind"] == "progress" and message.record["final"]:
                    return


def has_recent_metrics(cluster: Cluster, topic: str, run_id: str) -> bool:
    """Return whether one of the recent records of `topic` belongs to the run `run_id`."""
    with cluster.open_consumer(topic, from_beginning=False) as consumer:
        kafka_records = fetch_latest_records(consumer, TopicPartition(topic, 0), None)
    return any(kafka_record.key.startswith(f"{run_id}/".encode()) for kafka_record in kafka_records)


def _check_consistency(record: MetricsRecord) -> None:
    """Raise `ValueError` if `record` violates a constraint that its type does not express."""
    if record["kind"] == "window":
        times = record["window"]["start"], record["window"]["end"]
        for time in () if times == (None, None) else times:
            datetime.fromisoformat(time or "")
    if record["kind"] == "window" or record["kind"] == "total":
        is_floor = record["side"] == "floors" or (record["side"], record["policy"]) == ("baselines", "logged")
        if is_floor_metrics(record["figures"]) != is_floor or is_bidder_metrics(record["figures"]) == is_floor:
            raise ValueError(f"the figures are not those of the side {record['side']}")


def fetch_latest_records(consumer: KafkaConsumer, partition: TopicPartition, run_id: str | None) -> list[Any]:
    """Return the latest record of each key, in offset order, from the recent records before the consumer's position.

    With a `run_id`, the recent records are those that end at the last record of that run. The position is restored.
    """
    end_offset = consumer.position(partition)
    key_prefix = b"" if run_id is None else f"{run_id}/".encode()
    records_by_key: dict[bytes, Any] = {}
    record_count = window_count = 0
    for kafka_record in _iter_records_backward(consumer, partition, end_offset):
        key = kafka_record.key
        if key is not None and key.startswith(key_prefix) and key not in records_by_key:
            is_window = key.split(b"/")[1:2] == [b"window"]
            window_count += is_window
            if not is_window or window_count <= MAX_RECENT_WINDOW_COUNT:
                records_by_key[key] = kafka_record
        record_count += run_id is None or bool(records_by_key)
        if record_count == RECENT_RECORD_COUNT:
            break
    consumer.seek(partition, end_offset)
    return list(reversed(records_by_key.values()))


def _iter_records_backward(consumer: KafkaConsumer, partition: TopicPartition, end_offset: int) -> Iterator[Any]:
    first_offset = consumer.beginning_offsets([partition])[partition]
    offset_count = _SCAN_OFFSET_COUNT
    while end_offset > first_offset:
        start_offset = max(end_offset - offset_count, first_offset)
        consumer.seek(partition, start_offset)
        kafka_records = []
        while consumer.position(partition) < end_offset:
            kafka_records += consumer.poll(_POLL_TIMEOUT_MS, max_records=_SCAN_OFFSET_COUNT).get(partition, [])
        kafka_records = [kafka_record for kafka_record in kafka_records if kafka_record.offset < end_offset]
        yield from reversed(kafka_records)
        # Compaction leaves gaps in the offsets.
        offset_count = 2 * offset_count if 2 * len(kafka_records) < _SCAN_OFFSET_COUNT else offset_count
        end_offset = start_offset
