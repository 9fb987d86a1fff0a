"""Registers schemas, and encodes values in the Schema Registry's wire format."""

import io
import json
import os
import secrets
from contextlib import contextmanager

import fastavro
import requests
from http_services import StubRegistry, serve_json


@contextmanager
def open_registry():
    """Yield the URL in BIDREPLAY_TEST_SCHEMA_REGISTRY, which should be a real registry's, or else a stand-in's."""
    if url := os.environ.get("BIDREPLAY_TEST_SCHEMA_REGISTRY"):
        yield url
    else:
        with serve_json(StubRegistry().handle_request) as url:
            yield url


def register_schema(registry_url, schema, subject=None, **fields):
    """Register `schema` under a new subject, and return the header of its records."""
    response = requests.post(
        f"{registry_url}/subjects/{subject or secrets.token_hex(8)}/versions",
        json={"schema": schema if isinstance(schema, str) else json.dumps(schema), **fields},
        headers={"Content-Type": "application/vnd.schemaregistry.v1+json"},
    )
    response.raise_for_status()
    return b"\0" + response.json()["id"].to_bytes(4)


def create_record_schema(name, **field_types):
    fields = [{"name": field_name, "type": field_type} for field_name, field_type in field_types.items()]
    return {"type": "record", "name": name, "fields": fields}


def encode_avro(schema, record):
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, schema, record)
    return buffer.getvalue()
