"""Converts record values that start with a Schema Registry header to JSON.

The header is a zero byte and a four-byte schema id. JSON text cannot start with a zero byte.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from http import HTTPStatus
from typing import Any, TypeGuard

import orjson

from bidreplay.engine.errors import InputError
from bidreplay.replay.transport.environment import check_http_url, get_variable, read_credentials, translate_file_errors

REGISTRY_ENVIRONMENT_PREFIX = "BIDREPLAY_SCHEMA_REGISTRY"

_MAGIC_BYTE = 0
_HEADER_LENGTH = 5
_REQUEST_TIMEOUT_SECONDS = 10
_RETRY_INTERVAL_SECONDS = 2
_ERROR_CACHE_SECONDS = 60
"""The time for which an unknown schema id is not requested again, and a decoding error is not logged again."""
_NOT_FOUND_STATUSES = {HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST}
_REFUSAL_STATUSES = {HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN}

_logger = logging.getLogger("bidreplay")


class RegistryUnavailableError(Exception):
    """The registry did not answer a request. The same request may succeed later."""


class ValueDecoder:
    """Decodes Avro and JSON behind a header. With a `registry_url` of None, every payload is taken for JSON."""

    def __init__(self, registry_url: str | None) -> None:
        self._registry_url = registry_url
        self._schema_types: dict[int, str] = {}
        self._logged_ids: set[int] = set()
        self._unknown_ids: set[int] = set()
        self._error_expiry_seconds = 0.0

    def check_connection(self) -> None:
        """Raise `InputError` if there is a registry, and it is unreachable or rejects the credentials."""
        if self._registry_url is None:
            return
        try:
            # The answer that no schema has this id also shows that the registry works.
            self._fetch_schema_type(0)
        except RegistryUnavailableError as error:
            raise InputError(f"{error}. Check --schema-registry.") from None

    async def decode_values[Value: bytes | None](self, values: Sequence[Value]) -> Sequence[Value | bytes]:
        """Return `values` with each header removed and Avro converted to JSON. Retry while the registry is down.

        A value that has no header or cannot be decoded is returned unchanged, so the latter is rejected as not JSON.
        """
        if not any(map(_has_header, values)):
            return values
        while True:
            try:
                return await asyncio.to_thread(self._decode_batch, values)
            except RegistryUnavailableError as error:
                _logger.warning("%s. Retrying in %g s.", error, _RETRY_INTERVAL_SECONDS)
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)

    def _decode_batch[Value: bytes | None](self, values: Sequence[Value]) -> list[Value | bytes]:
        if time.monotonic() > self._error_expiry_seconds:
            self._error_expiry_seconds = time.monotonic() + _ERROR_CACHE_SECONDS
            self._logged_ids, self._unknown_ids = set(), set()
        return [self._decode_value(value) if _has_header(value) else value for value in values]

    def _decode_value(self, value: bytes) -> bytes:
        schema_id = int.from_bytes(value[1:_HEADER_LENGTH])
        schema_type = "JSON" if self._registry_url is None else self._get_schema_type(schema_id)
        if schema_type == "JSON":
            return value[_HEADER_LENGTH:]
        if schema_type is None:
            cause = "the registry has no such schema"
        elif schema_type != "AVRO":
            cause = f"its type is {schema_type}, and only Avro and JSON are supported"
        else:
            try:
                return orjson.dumps(self._deserializer(value), default=_encode_avro_value)
            except Exception as error:  # The library has no common base class for the errors of a corrupt record.
                cause = f"{type(error).__name__}: {error}"
        if schema_id not in self._logged_ids:
            self._logged_ids.add(schema_id)
            _logger.warning("warning: a record with the schema id %d is rejected: %s.", schema_id, cause)
        return value

    def _get_schema_type(self, schema_id: int) -> str | None:
        if schema_id not in self._schema_types and schema_id not in self._unknown_ids:
            if (schema_type := self._fetch_schema_type(schema_id)) is None:
                self._unknown_ids.add(schema_id)
            else:
                self._schema_types[schema_id] = schema_type
        return self._schema_types.get(schema_id)

    def _fetch_schema_type(self, schema_id: int) -> str | None:
        """Return the type of a schema, such as "AVRO", or None if the registry does not have it.

        The client caches the schema and its references, so that decoding makes no request.
        """
        client = self._client
        try:
            schema = client.get_schema(schema_id)
            references = list(schema.references or ())
            while references:
                reference = references.pop()
                references += client.get_version(reference.subject, reference.version, True).schema.references or ()
        except Exception as error:  # The library passes on the errors of its HTTP client, which it does not export.
            status = getattr(error, "http_status_code", None)
            if status in _NOT_FOUND_STATUSES:
                return None
            if status in _REFUSAL_STATUSES:
                raise InputError(
                    f"the Schema Registry at {self._registry_url} refused the request: {error}. "
                    f"Check {REGISTRY_ENVIRONMENT_PREFIX}_USERNAME and {REGISTRY_ENVIRONMENT_PREFIX}_PASSWORD."
                ) from None
            raise RegistryUnavailableError(f"the Schema Registry at {self._registry_url} failed: {error}") from None
        return str(schema.schema_type or "AVRO")

    @cached_property
    def _client(self) -> Any:
        # Imported here because it takes a noticeable time, and most topics need no registry.
        from confluent_kafka.schema_registry import SchemaRegistryClient

        prefix = REGISTRY_ENVIRONMENT_PREFIX
        credentials = read_credentials(prefix, "USERNAME", "PASSWORD")
        check_http_url(self._registry_url or "", "--schema-registry", receives_secret=credentials is not None)
        config = {"url": self._registry_url, "timeout": _REQUEST_TIMEOUT_SECONDS, "max.retries": 0}
        config["ssl.ca.location"] = get_variable(prefix, "CA_FILE")
        if credentials is not None:
            config["basic.auth.user.info"] = ":".join(credentials)
        with translate_file_errors(f"{prefix}_CA_FILE"):
            return SchemaRegistryClient(config)

    @cached_property
    def _deserializer(self) -> Any:
        from confluent_kafka.schema_registry.avro import AvroDeserializer

        return AvroDeserializer(self._client)


def _has_header(value: bytes | None) -> TypeGuard[bytes]:
    return value is not None and len(value) > _HEADER_LENGTH and value[0] == _MAGIC_BYTE


def _encode_avro_value(value: object) -> str:
    """Return the text of an Avro value that has no JSON type."""
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, bytes):
        return value.hex()
    raise TypeError(f"{type(value).__name__} is not supported")
