"""Creates and decodes the status topic. It is optional, because a cluster may forbid its creation."""

import logging

from pydantic import TypeAdapter

from bidreplay.engine.errors import InputError
from bidreplay.engine.metrics.worker_status import STATUS_VERSION, WorkerStatus
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.topics import get_status_topic

_STATUS_ADAPTER = TypeAdapter(WorkerStatus)

_logger = logging.getLogger("bidreplay")


def create_status_topic(cluster: Cluster) -> str | None:
    """Create the status topic if it is missing, and return its name. If the broker refuses, warn and return None."""
    topic = get_status_topic(cluster.prefix)
    try:
        cluster.create_topics([topic])
    except InputError as error:
        _logger.warning("warning: `watch` cannot show the state of the workers. %s", error)
        return None
    return topic.name


def decode_status(value: bytes | None) -> WorkerStatus | None:
    """Decode a record's value, or return None if it is not a status in this version's format."""
    try:
        status = _STATUS_ADAPTER.validate_json(value or b"")
    except ValueError:
        return None
    return status if status["version"] == STATUS_VERSION else None
