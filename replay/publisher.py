"""Streams a replay into the events topic, with backpressure from the workers' progress."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from bidreplay.engine.core.arrays import to_numpy
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import EndOfStream
from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.engine.core.windows import MICROSECONDS_PER_SECOND
from bidreplay.replay.job import PreparedReplay
from bidreplay.replay.result_consumer import ResultConsumer
from bidreplay.replay.transport import wire
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.producer import open_producer

MAX_IN_FLIGHT_EVENTS = 1_000_000
"""The limit on events sent but not yet aggregated. It bounds the settle step's buffer while a score worker stalls."""

_MAX_PENDING_BATCHES = 16
_MAX_WINDOW_RECORDS_PER_BATCH = 1000
_MAX_IN_FLIGHT_BATCHES = 64
"""A step publishes nothing until it has processed the batches that are ready, so these two limits bound that time."""
_THROTTLE_SLEEP_SECONDS = 0.002


def publish_replay(
    cluster: Cluster,
    replay: PreparedReplay,
    result_consumer: ResultConsumer,
    speed: float | None = None,
    progress: Progress = ignore_progress,
) -> None:
    """Send every event and an `EndOfStream`, and return once the broker has acknowledged them.

    `speed` is a multiple of the log's recorded event rate, or None to send as fast as the workers allow.
    """
    policy_order = tuple(replay.experiment.policies)
    run = wire.RunDescriptor(
        result_consumer.run_id, replay.schema, replay.in_sample, replay.provenance, policy_order=policy_order
    )
    batches = _iter_bounded_batches(replay, result_consumer)
    if speed is not None:
        batches = throttle_batches(batches, speed, result_consumer.sleep_and_poll)
    messages: Iterator[EventBatch | EndOfStream] = itertools.chain(batches, [EndOfStream(replay.counts)])
    topic = result_consumer.topics["events"]
    with open_producer(cluster, topic, result_consumer.stall_timeout_seconds, _MAX_PENDING_BATCHES) as producer:
        for message in messages:
            result_consumer.poll()
            result_consumer.wait_for_position(message.start - MAX_IN_FLIGHT_EVENTS)
            producer.send_records(wire.encode_message(run, message))
            progress("Publishing", message.start, replay.counts.replayed)


def _iter_bounded_batches(replay: PreparedReplay, result_consumer: ResultConsumer) -> Iterator[EventBatch]:
    """Yield batches of a limited number of windows, and wait while too many of them are in flight."""
    max_window_count = math.ceil(_MAX_WINDOW_RECORDS_PER_BATCH / len(replay.plan.policies))
    start_positions: deque[int] = deque(maxlen=_MAX_IN_FLIGHT_BATCHES)
    for batch in replay.iter_batches():
        for part in replay.plan.context.windows.limit_window_count(batch, max_window_count):
            start_positions.append(part.start)
            result_consumer.wait_for_position(start_positions[0])
            yield part


def throttle_batches(
    batches: Iterator[EventBatch], speed: float, wait: Callable[[], None] = lambda: time.sleep(_THROTTLE_SLEEP_SECONDS)
) -> Iterator[EventBatch]:
    """Yield slices of `batches` at `speed` times the recorded event rate, and call `wait` while no event is due."""
    start_seconds = first_event_time_us = None
    for batch in batches:
        event_times_us = to_numpy(batch.rows, "time")
        if start_seconds is None or first_event_time_us is None:
            start_seconds = time.monotonic()
            first_event_time_us = int(event_times_us[0])
        release_seconds = start_seconds + (event_times_us - first_event_time_us) / MICROSECONDS_PER_SECOND / speed
        sent_count = 0
        while sent_count < len(release_seconds):
            ready_count = int(np.searchsorted(release_seconds, time.monotonic(), "right"))
            if ready_count > sent_count:
                yield batch.slice_rows(sent_count, ready_count)
                sent_count = ready_count
            if sent_count < len(release_seconds):
                wait()
