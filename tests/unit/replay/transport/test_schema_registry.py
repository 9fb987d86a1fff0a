import asyncio
import json
import secrets
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from avro_records import create_record_schema, encode_avro, open_registry, register_schema
from http_services import StubRegistry, format_basic_authorization, serve_json

from bidreplay.engine.errors import InputError
from bidreplay.replay.transport import schema_registry
from bidreplay.replay.transport.schema_registry import ValueDecoder

PRICE_SCHEMA = create_record_schema("Price", price="double")


@pytest.fixture
def registry_url():
    with open_registry() as url:
        yield url


def decode_values(registry_url, values):
    return list(asyncio.run(ValueDecoder(registry_url).decode_values(values)))


def test_decoder_without_registry_strips_header_and_keeps_other_values():
    values = [b'\0\0\0\0\7{"a": 1}', b'{"a": 2}', None, b"", b"\0"]
    assert decode_values(None, values) == [b'{"a": 1}', *values[1:]]


def test_decoder_converts_nested_and_logical_avro_types_to_json(registry_url):
    schema = create_record_schema(
        "Auction",
        id="bytes",
        time={"type": "long", "logicalType": "timestamp-millis"},
        price={"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 7},
        floor=["null", "double"],
        device=create_record_schema("Device", sizes={"type": "array", "items": "string"}),
    )
    time = datetime(2027, 3, 4, 5, 6, 7, 250_000, UTC)
    record = {"id": b"\xff\1", "time": time, "price": Decimal("5e-7"), "floor": None, "device": {"sizes": ["1x1"]}}
    [value] = decode_values(registry_url, [register_schema(registry_url, schema) + encode_avro(schema, record)])
    assert json.loads(value) == record | {"id": "ff01", "time": time.isoformat(), "price": "0.0000005"}


def test_decoder_reads_each_record_with_its_own_schema(registry_url):
    extended_schema = create_record_schema("Price", slot="string", price="double")
    values = [
        register_schema(registry_url, PRICE_SCHEMA) + encode_avro(PRICE_SCHEMA, {"price": 1.5}),
        register_schema(registry_url, extended_schema) + encode_avro(extended_schema, {"slot": "a", "price": 2.5}),
        register_schema(registry_url, {"type": "object", "properties": {}}, schemaType="JSON") + b'{"price": 3}',
    ]
    expected = [{"price": 1.5}, {"slot": "a", "price": 2.5}, {"price": 3}]
    assert list(map(json.loads, decode_values(registry_url, values))) == expected


def test_decoder_resolves_schema_references(registry_url):
    subject = secrets.token_hex(8)
    register_schema(registry_url, PRICE_SCHEMA, subject)
    references = [{"name": "Price", "subject": subject, "version": 1}]
    header = register_schema(registry_url, create_record_schema("Auction", win="Price"), references=references)
    [value] = decode_values(registry_url, [header + encode_avro(PRICE_SCHEMA, {"price": 4.0})])
    assert json.loads(value) == {"win": {"price": 4}}


def test_decoder_returns_undecodable_values_unchanged_and_logs_each_cause_once(registry_url, caplog):
    truncated = register_schema(registry_url, PRICE_SCHEMA) + b"\1"
    protobuf = register_schema(registry_url, 'syntax = "proto3"; message A {}', schemaType="PROTOBUF") + b"\0"
    values = [truncated, protobuf, b"\0\0\1\0\0abc", b"\0\xff\xff\xff\xffabc"] * 2
    assert decode_values(registry_url, values) == values
    causes = ["EOFError", "its type is PROTOBUF", "no such schema", "no such schema"]
    for cause, message in zip(causes, caplog.messages, strict=True):
        assert cause in message


def test_decoder_retries_while_registry_is_unavailable(monkeypatch, caplog):
    monkeypatch.setattr(schema_registry, "_RETRY_INTERVAL_SECONDS", 0)
    registry = StubRegistry()
    with serve_json(registry.handle_request) as url:
        value = register_schema(url, PRICE_SCHEMA) + encode_avro(PRICE_SCHEMA, {"price": 1.5})
        registry.failure_count = 2
        assert decode_values(url, [value]) == [b'{"price":1.5}']
    assert caplog.text.count("Retrying") == 2


def test_check_connection_sends_credentials_and_reports_refusal_without_password(monkeypatch):
    monkeypatch.setenv("BIDREPLAY_SCHEMA_REGISTRY_USERNAME", "key")
    with serve_json(StubRegistry(format_basic_authorization("key", "correct-horse")).handle_request) as url:
        monkeypatch.setenv("BIDREPLAY_SCHEMA_REGISTRY_PASSWORD", "correct-horse")
        ValueDecoder(url).check_connection()
        monkeypatch.setenv("BIDREPLAY_SCHEMA_REGISTRY_PASSWORD", "wrong-horse")
        with pytest.raises(InputError, match="refused the request: Unauthorized") as error_info:
            ValueDecoder(url).check_connection()
    assert "horse" not in str(error_info.value)


def test_check_connection_reports_unavailable_registry():
    with serve_json(StubRegistry(failure_count=1).handle_request) as url, pytest.raises(InputError, match="failed"):
        ValueDecoder(url).check_connection()
