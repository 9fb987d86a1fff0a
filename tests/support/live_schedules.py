"""Seeded schedules of live traffic: what the workers of one source topic publish, in order, without a broker.

A schedule mixes backlogs, filtered records, open and aborted transactions, idle and added partitions, wrong clocks,
outages, crashes and delayed or repeated heartbeats. Apart from the wrong clocks, every partition is in order within
`GRACE_MS`. The heartbeats come from the product's `HeartbeatGenerator`.
"""

import random
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from bidreplay.agents.live.heartbeats import HeartbeatGenerator, TopicProbe

TOPIC = "auctions"
GRACE_MS = 5000
START_MS = 1_800_000_000_000
"""The wall-clock time at which the workers start."""
TRAFFIC_END_MS = START_MS + 60_000
HOUR_MS = 3_600_000

_TICK_MS = 500
_FINAL_IDLE_MS = 25_000
_PARTITION_DISCOVERY_MS = 20_000


class SourceRecord(NamedTuple):
    partition: int
    offset: int
    timestamp_ms: int
    """The wall-clock time at which the record was appended."""
    event_time_ms: int
    is_filtered: bool
    has_wrong_clock: bool


class Fetch(NamedTuple):
    """Records that one worker fetched together. Those of one partition are consecutive."""

    fetch_time_ms: int
    records: list[SourceRecord]


class Schedule(NamedTuple):
    messages: list
    """`Fetch` and `SourceHeartbeat` objects. After a crash, a fetch repeats earlier records."""
    records: list[SourceRecord]
    """Every committed record, once."""


@dataclass
class _Partition:
    created_ms: int
    append_times_ms: list[int] = field(default_factory=list)
    stable_times_ms: list[int] = field(default_factory=list)
    """For each offset, the time at which the last stable offset passes it."""
    records: list[SourceRecord | None] = field(default_factory=list)
    """None stands for a transaction marker or an aborted record."""
    position: int = 0
    checkpoint: int = 0


@dataclass
class _Worker:
    generator: HeartbeatGenerator
    resume_ms: int = 0
    unacknowledged_heartbeat: object = None


def generate_schedule(seed):
    """Return the schedule for `seed`. It ends after the workers have read everything, and then been idle for 25 s."""
    rng = random.Random(seed)
    partitions = _generate_partitions(rng)
    records = [record for partition in partitions for record in partition.records if record]
    return Schedule(list(_run_workers(rng, partitions)), records)


def _generate_partitions(rng):
    # Traffic is current, or arrives with a constant delay, or is an old log that is published at a high speed.
    delay_ms, speed = rng.choice([(0, 1), (0, 1), (0, 1), (HOUR_MS, 1), (1000 * HOUR_MS, 30)])
    backlog_ms = rng.choice([0, 30_000, 3 * HOUR_MS if speed == 1 else 0])
    partitions = [_Partition(START_MS - backlog_ms) for _ in range(rng.choice([1, 2, 3, 8]))]
    if rng.random() < 0.3:
        partitions.append(_Partition(rng.randrange(START_MS + 1, TRAFFIC_END_MS)))
    # In delayed traffic, an error that is shorter than the delay cannot be told from a jump in event time.
    clock_errors_ms = [-2 * HOUR_MS, 2 * HOUR_MS, 1100 * HOUR_MS] if speed == 1 else [-HOUR_MS, 1100 * HOUR_MS]
    clock_errors_ms += [] if delay_ms else [20_000]
    wrong_clock_share = rng.choice([0, 0, 0.1])

    for index, partition in enumerate(partitions):
        append_times_ms = _draw_append_times(rng, partition.created_ms)
        filtered_indices = _draw_range(rng, len(append_times_ms), probability=0.4)
        transaction_indices = _draw_range(rng, len(append_times_ms), probability=0.3)
        is_aborted = rng.random() < 0.3
        commit_times_ms = []
        for offset, append_ms in enumerate(append_times_ms):
            event_ms = START_MS + (append_ms - START_MS) * speed - delay_ms - rng.randint(0, GRACE_MS)
            has_wrong_clock = rng.random() < wrong_clock_share
            event_ms += rng.choice(clock_errors_ms) if has_wrong_clock else 0
            record = SourceRecord(index, offset, append_ms, event_ms, offset in filtered_indices, has_wrong_clock)
            if offset in transaction_indices:
                commit_times_ms.append(append_times_ms[transaction_indices[-1]])
                partition.records.append(None if is_aborted or offset == transaction_indices[-1] else record)
            else:
                commit_times_ms.append(append_ms)
                partition.records.append(record)
        partition.append_times_ms = append_times_ms
        partition.stable_times_ms = list(accumulate(commit_times_ms, max))
    return partitions


def _draw_append_times(rng, first_ms):
    """Return sorted times for an empty, sparse or busy partition, which may be silent for a while."""
    count = rng.choice([0, 3, 20, 150, 400])
    times_ms = [rng.randrange(rng.choice([first_ms, max(first_ms, START_MS)]), TRAFFIC_END_MS) for _ in range(count)]
    silence_start_ms = rng.randrange(START_MS, TRAFFIC_END_MS)
    silence = range(silence_start_ms, silence_start_ms + rng.choice([0, 5000, 30_000]))
    return sorted(time_ms for time_ms in times_ms if time_ms not in silence)


def _draw_range(rng, count, probability):
    if not count or rng.random() >= probability:
        return range(0)
    start = rng.randrange(count)
    return range(start, rng.randint(start + 1, count))


def _run_workers(rng, partitions):
    def create_generator():
        return HeartbeatGenerator(TOPIC, sender=f"{rng.getrandbits(32):x}")

    workers = [_Worker(create_generator()) for _ in range(rng.randint(1, 3))]
    fetch_size = rng.choice([20, 120, 1000])
    now_ms = busy_until_ms = START_MS
    while now_ms < max(busy_until_ms, TRAFFIC_END_MS) + _FINAL_IDLE_MS:
        now_ms += _TICK_MS
        has_faults = now_ms < TRAFFIC_END_MS
        for worker_index, worker in enumerate(workers):
            assigned = {
                index: partition
                for index, partition in enumerate(partitions)
                if index % len(workers) == worker_index and _is_discovered(partition, now_ms)
            }
            if has_faults and rng.random() < 0.01:
                worker.resume_ms = now_ms + rng.choice([1000, 20_000])
                if rng.random() < 0.5:  # The worker crashes. Otherwise it only stalls.
                    worker.generator, worker.unacknowledged_heartbeat = create_generator(), None
                    for partition in assigned.values():
                        partition.position = partition.checkpoint
            if now_ms < worker.resume_ms:
                continue
            if records := _fetch_records(rng, assigned.values(), fetch_size, now_ms):
                yield Fetch(now_ms, records)
            if worker.unacknowledged_heartbeat is None and assigned:
                high_watermarks = {
                    index: bisect_right(partition.append_times_ms, now_ms)
                    for index, partition in enumerate(partitions)
                    if partition.created_ms <= now_ms
                }
                offsets = {index: partition.position for index, partition in assigned.items()}
                heartbeat = worker.generator.create_heartbeat(TopicProbe(now_ms, high_watermarks), offsets)
                worker.unacknowledged_heartbeat = heartbeat
            if worker.unacknowledged_heartbeat and rng.random() < (0.5 if has_faults else 1):
                yield from [worker.unacknowledged_heartbeat] * rng.choice([1, 1, 1, 2])
                worker.unacknowledged_heartbeat = None
        is_stalled = any(now_ms < worker.resume_ms for worker in workers)
        is_behind = any(partition.position < len(partition.records) for partition in partitions)
        if is_stalled or is_behind or not all(_is_discovered(partition, now_ms) for partition in partitions):
            busy_until_ms = now_ms


def _is_discovered(partition, now_ms):
    return partition.created_ms <= START_MS or now_ms >= partition.created_ms + _PARTITION_DISCOVERY_MS


def _fetch_records(rng, partitions, fetch_size, now_ms):
    records = []
    for partition in partitions:
        if rng.random() < 0.5:
            last_stable_offset = bisect_right(partition.stable_times_ms, now_ms)
            end_offset = min(last_stable_offset, partition.position + rng.randint(1, fetch_size))
            records += filter(None, partition.records[partition.position : end_offset])
            partition.position = end_offset
        if rng.random() < 0.2:
            partition.checkpoint = partition.position
    return records
