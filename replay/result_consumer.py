"""Consumes the results of one Kafka replay from the settled and metrics topics."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from kafka import KafkaConsumer

from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import EndOfStream
from bidreplay.engine.errors import ReplayFailedError
from bidreplay.engine.metrics.window_deduplicator import WindowDeduplicator
from bidreplay.engine.pipeline.reorder import ReorderBuffer
from bidreplay.replay.output.run_directory import RunWriter
from bidreplay.replay.transport import wire
from bidreplay.replay.transport.metrics_consumer import decode_metrics
from bidreplay.replay.transport.topics import TopicSet

_POLL_INTERVAL_SECONDS = 0.05


@dataclass
class ResultConsumer:
    """Tracks the workers' progress on one run, and passes its results to `run_writer` without duplicates.

    Attributes:
        consumer: A consumer of the metrics topic, and also of the settled topic if there is a `run_writer`.
        stall_timeout_seconds: The time without progress after which a wait raises `ReplayFailedError`.
        on_poll: A callback that receives `position` after each poll.
        position: The number of events that the workers have aggregated.
    """

    consumer: KafkaConsumer
    topics: TopicSet
    run_id: str
    stall_timeout_seconds: float
    run_writer: RunWriter | None = None
    on_poll: Callable[[int], None] = lambda position: None
    position: int = 0

    def __post_init__(self) -> None:
        self._window_record_count = 0
        self._has_all_decisions = False
        self._has_final_metrics = False
        self._reorder_buffer = ReorderBuffer()
        self._window_deduplicators: dict[tuple[str, str], WindowDeduplicator] = defaultdict(WindowDeduplicator)

    def poll(self, timeout_seconds: float = 0) -> None:
        """Process the records that are available within `timeout_seconds`."""
        for partition, kafka_records in self.consumer.poll(timeout_ms=timeout_seconds * 1000).items():
            for kafka_record in kafka_records:
                if partition.topic == self.topics["settled"]:
                    self._process_settled_record(kafka_record.headers, kafka_record.value)
                elif (kafka_record.key or b"").startswith(f"{self.run_id}/".encode()):
                    self._process_metrics_record(kafka_record.value)
        self.on_poll(self.position)

    def sleep_and_poll(self) -> None:
        """Sleep for one poll interval, and then process the records that have arrived."""
        time.sleep(_POLL_INTERVAL_SECONDS)
        self.poll()

    def wait_for_position(self, position: int) -> None:
        """Poll until the workers have aggregated `position` events."""
        self._poll_until(lambda: self.position >= position)

    def wait_for_end(self) -> None:
        """Poll until `run_writer` has received every decision and the final metrics."""
        self._poll_until(lambda: self._has_all_decisions and self._has_final_metrics)

    def _poll_until(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self.stall_timeout_seconds
        while not is_done():
            previous_progress = self._get_progress()
            self.poll(_POLL_INTERVAL_SECONDS)
            if self._get_progress() != previous_progress:
                deadline = time.monotonic() + self.stall_timeout_seconds
            elif time.monotonic() > deadline:
                raise ReplayFailedError(
                    f"replay timed out: position {self.position:,} did not advance for "
                    f"{self.stall_timeout_seconds:g} s (--patience). Check that the broker is up, and that "
                    "`bidreplay serve` is running with the same experiment, model and prefix "
                    f"(consumer group {self.topics['workers']})."
                )

    def _get_progress(self) -> tuple[int, int, int]:
        """Return counts that grow with each new result of any step, but not with output that a restart repeats."""
        return self.position, self._reorder_buffer.position, self._window_record_count

    def _process_settled_record(self, headers: wire.Headers, value: bytes) -> None:
        try:
            run, message = wire.decode_message(headers, value)
        except ValueError:
            return  # The worker that reads this topic logs a warning.
        if run.id != self.run_id or self.run_writer is None or not isinstance(message, EventBatch | EndOfStream):
            return
        for ready_message in self._reorder_buffer.push(message):
            if isinstance(ready_message, EndOfStream):
                self._has_all_decisions = True
            elif isinstance(ready_message, EventBatch):
                self.run_writer.add_decisions(ready_message)

    def _process_metrics_record(self, value: bytes | None) -> None:
        message = decode_metrics(value)
        if message is None or message.run != self.run_id:
            return
        record = message.record
        if record["kind"] == "progress":
            if "error" in record:
                raise ReplayFailedError(f"the replay failed: {record['error']}")
            self.position = max(self.position, record["position"])
            self._has_final_metrics |= record["final"]
        elif record["kind"] == "window":
            deduplicator = self._window_deduplicators[record["side"], record["policy"]]
            if not deduplicator.accept_index(record["window"]["index"]):
                return
            self._window_record_count += 1
        if self.run_writer is not None:
            self.run_writer.add_records([record])
