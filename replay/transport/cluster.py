"""Connects to a Kafka cluster, and describes, creates and deletes its topics."""

import logging
import re
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka.errors import (
    CoordinatorNotAvailableError,
    InvalidConfigurationError,
    KafkaError,
    NoError,
    PolicyViolationError,
    TopicAlreadyExistsError,
)

from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.replay.defaults import DEFAULT_PREFIX
from bidreplay.replay.transport.errors import (
    create_topic_refusal_error,
    diagnose_connection_failure,
    translate_client_errors,
)
from bidreplay.replay.transport.schema_registry import ValueDecoder
from bidreplay.replay.transport.security import KAFKA_ENVIRONMENT_PREFIX, SecurityConfig
from bidreplay.replay.transport.topics import TopicSet, TopicSpec

_SERVER_PATTERN = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>\d{1,5})", re.ASCII)
_PREFIX_PATTERN = re.compile(r"[\w.-]{1,100}", re.ASCII)
_MAX_PORT = 65_535
_COORDINATOR_TIMEOUT_SECONDS = 20
_RETRY_INTERVAL_SECONDS = 0.25
_BROKER_DEFAULT_REPLICATION_FACTOR = -1
_CREATED_ERROR_CODES = {NoError.errno, TopicAlreadyExistsError.errno}
"""Another process may create a topic concurrently."""
_REFUSED_CONFIG_ERROR_CODES = {PolicyViolationError.errno, InvalidConfigurationError.errno}

_logger = logging.getLogger("bidreplay")


@dataclass(frozen=True)
class TopicMetadata:
    """A topic as the broker describes it. Its `id` changes when it is deleted and recreated."""

    id: str
    partitions: list[int]


@dataclass(frozen=True)
class Cluster:
    """The address and client settings of a Kafka cluster. An instance holds no connection.

    Attributes:
        address: Bootstrap servers as HOST:PORT, separated by commas.
        prefix: The prefix of topic and consumer group names. It is also the client id.
        replication_factor: The replication factor of new topics, or None for the broker's default.
        environment_prefix: The prefix of the environment variables that hold the TLS and SASL settings.
        schema_registry_url: The Schema Registry of the cluster's records, or None.
    """

    address: str
    prefix: str = DEFAULT_PREFIX
    replication_factor: int | None = None
    environment_prefix: str = KAFKA_ENVIRONMENT_PREFIX
    schema_registry_url: str | None = None

    def __post_init__(self) -> None:
        for server in self.servers:
            match = _SERVER_PATTERN.fullmatch(server)
            if not match or not 1 <= int(match["port"]) <= _MAX_PORT:
                without_credentials = server.rpartition("@")[2]
                raise InputError(
                    f'"{without_credentials}" is not a broker address. Pass only HOST:PORT, such as localhost:9092.'
                )
        if not _PREFIX_PATTERN.fullmatch(self.prefix):
            raise InputError(f'--prefix must be 1 to 100 letters, digits, ".", "_" or "-", got "{self.prefix}".')

    @property
    def servers(self) -> list[str]:
        return self.address.split(",")

    @cached_property
    def security(self) -> SecurityConfig:
        return SecurityConfig.from_environment(self.environment_prefix)

    @cached_property
    def value_decoder(self) -> ValueDecoder:
        """The decoder of the values that other systems produce to this cluster."""
        return ValueDecoder(self.schema_registry_url)

    @property
    def client_config(self) -> dict[str, Any]:
        """The arguments of an aiokafka client."""
        return self._get_client_config(is_async=True)

    @property
    def blocking_client_config(self) -> dict[str, Any]:
        """The arguments of a kafka-python client."""
        timeouts = {"bootstrap_timeout_ms": 3000, "reconnect_backoff_max_ms": 1000}
        return self._get_client_config(is_async=False) | timeouts

    def check_connection(self) -> None:
        """Raise an `InputError` that explains the cause if the cluster cannot be reached."""
        with self._open_admin_client():
            pass

    def describe_topic(self, topic: str) -> TopicMetadata:
        """Return the metadata of `topic`. Raise an `InputError` if it is missing or hidden from this user."""
        with self._open_admin_client() as admin:
            # Request all topics, because a broker may auto-create a topic that is requested by name.
            descriptions = {description["name"]: description for description in admin.describe_topics()}
        if topic not in descriptions:
            raise InputError(
                f'Kafka at {self.address} has no topic "{topic}" that is visible to this user.'
                + format_suggestion(topic, descriptions)
            )
        partitions = sorted(partition["partition_index"] for partition in descriptions[topic]["partitions"])
        return TopicMetadata(str(descriptions[topic].get("topic_id")), partitions)

    def create_topics(self, topics: Iterable[TopicSpec]) -> None:
        """Create the missing `topics` and wait until all are available. Existing topics keep their settings."""
        specs = {spec.name: spec for spec in topics}
        with self._open_admin_client() as admin:
            for name in sorted(specs.keys() - admin.list_topics()):
                self._create_topic(admin, specs[name])
            admin.wait_for_topics(list(specs))

    def remove_topics(self, topics: TopicSet) -> list[str]:
        """Delete one experiment's internal topics, and return their names. Shared output topics are kept."""
        with self._open_admin_client() as admin:
            for group_name, group in _describe_groups(admin, topics.groups).items():
                if group["members"]:
                    raise InputError(f"workers are still running in the consumer group {group_name}. Stop them first.")
            existing_names = set(admin.list_topics())
            removed_names = [spec.name for spec in topics.internal if spec.name in existing_names]
            if removed_names:
                admin.delete_topics(removed_names)
        return removed_names

    @contextmanager
    def open_consumer(self, *topics: str, from_beginning: bool) -> Iterator[KafkaConsumer]:
        """Open a consumer of single-partition `topics`, outside any consumer group.

        Its offsets are resolved before it is yielded, so it receives every record that is produced afterward.
        """
        config = self.blocking_client_config | {
            "enable_auto_commit": False,
            "allow_auto_create_topics": False,
            "auto_offset_reset": "earliest",
            "fetch_max_wait_ms": 50,
            "max_partition_fetch_bytes": 2**23,
        }
        with translate_client_errors(self.address), closing(KafkaConsumer(**config)) as consumer:
            partitions = [TopicPartition(topic, 0) for topic in topics]
            consumer.assign(partitions)
            offsets = consumer.beginning_offsets(partitions) if from_beginning else consumer.end_offsets(partitions)
            for partition, offset in offsets.items():
                consumer.seek(partition, offset)
            yield consumer

    def _get_client_config(self, *, is_async: bool) -> dict[str, Any]:
        config = {"bootstrap_servers": self.servers, "client_id": self.prefix}
        return config | self.security.get_client_config(is_async=is_async)

    def _create_topic(self, admin: KafkaAdminClient, spec: TopicSpec) -> None:
        """Create a topic with as many of its optional settings as the cluster allows."""
        first_refusal = None
        for configs in spec.iter_config_alternatives():
            options = {
                "num_partitions": spec.partitions,
                "replication_factor": self.replication_factor or _BROKER_DEFAULT_REPLICATION_FACTOR,
                "configs": {key: str(value) for key, value in configs.items()},
            }
            [result] = admin.create_topics({spec.name: options}, raise_errors=False)["topics"]
            if result["error_code"] in _CREATED_ERROR_CODES:
                if first_refusal is not None:
                    omitted_keys = " and ".join(key for key in spec.configs if key not in configs)
                    _logger.info("Created %s without %s: %s", spec.name, omitted_keys, first_refusal["error_message"])
                return
            first_refusal = first_refusal or result
            if result["error_code"] not in _REFUSED_CONFIG_ERROR_CODES:
                break
        raise create_topic_refusal_error(
            self.address, spec.name, self.replication_factor, result["error_code"], result["error_message"]
        )

    @contextmanager
    def _open_admin_client(self) -> Iterator[KafkaAdminClient]:
        try:
            admin = KafkaAdminClient(**self.blocking_client_config)
        except KafkaError, ssl.SSLError:
            raise InputError(diagnose_connection_failure(self.address, self.security)) from None
        with translate_client_errors(self.address), closing(admin):
            yield admin


def _describe_groups(admin: KafkaAdminClient, group_names: list[str]) -> dict[str, Any]:
    """Describe consumer groups. A cluster that has never had one creates its coordinator at the first request."""
    deadline = time.monotonic() + _COORDINATOR_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(CoordinatorNotAvailableError):
            return dict(admin.describe_groups(group_names))
        time.sleep(_RETRY_INTERVAL_SECONDS)
    return dict(admin.describe_groups(group_names))
