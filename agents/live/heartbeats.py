"""Decides what the heartbeats of a source topic report. It performs no I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from bidreplay.engine.core.messages import SourceHeartbeat

_MAX_RECONNECT_DELAY_MS = 15_000
"""A producer's backoff grows with the length of an outage, by default up to 1 s in Java and 10 s in librdkafka."""


class TopicProbe(NamedTuple):
    """The high watermark of every partition of a topic, by partition index.

    Unlike the last stable offset, a high watermark includes the records of open transactions.
    """

    time_ms: int
    """The wall-clock time just before the topic's metadata and offsets were requested."""
    high_watermarks: Mapping[int, int]
    outage_ms: int = 0
    """The time for which the topic was unavailable just before this probe."""


class HeartbeatGenerator:
    """Creates the heartbeats of one worker for one topic. `sender` must be unique to the worker's process."""

    def __init__(self, topic: str, sender: str) -> None:
        self._topic = topic
        self._sender = sender
        self._sequence_number = 0
        self._pending_probes: dict[int, TopicProbe] = {}
        """For each partition that lags, the oldest probe whose high watermark it has not reached."""
        self._recovery_end_ms = 0
        """Until this time, producers may still hold the records that they buffered during an outage."""

    def create_heartbeat(self, probe: TopicProbe, published_offsets: Mapping[int, int]) -> SourceHeartbeat:
        """Return the next heartbeat. It must be acknowledged before the next probe starts.

        Args:
            probe: The latest probe of the topic.
            published_offsets: For each assigned partition, the offset before which the output of every record has
                been acknowledged.
        """
        if probe.outage_ms:
            self._recovery_end_ms = probe.time_ms + min(probe.outage_ms, _MAX_RECONNECT_DELAY_MS)
        check_times_ms = {}
        pending_probes = {}
        for partition in published_offsets.keys() & probe.high_watermarks.keys():
            # A busy partition never reaches the latest high watermark, but it does reach an earlier one.
            for candidate in (self._pending_probes.get(partition, probe), probe):
                if published_offsets[partition] < candidate.high_watermarks[partition]:
                    pending_probes[partition] = candidate
                    break
                if candidate.time_ms >= self._recovery_end_ms:
                    check_times_ms[partition] = candidate.time_ms
        self._pending_probes = pending_probes
        self._sequence_number += 1
        return SourceHeartbeat(
            topic=self._topic,
            sender=self._sender,
            sequence_number=self._sequence_number,
            check_times_ms=check_times_ms,
            partition_count=len(probe.high_watermarks),
            count_time_ms=probe.time_ms,
            offsets=dict(published_offsets),
        )
