"""Runs the product's live steps on in-memory topics, under a seeded schedule of interleaving, duplication and crashes.

No broker and no system clock is involved, so a seed reproduces its run exactly. The simulation replaces only the I/O:
Kafka's logs, the consumer's fetch loop and the worker's order of effects.
"""

import json
import random
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bidreplay.agents.live.heartbeats import HeartbeatGenerator, TopicProbe
from bidreplay.agents.live.join_decoder import JoinDecoder
from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.base import ConsumerRecord, StepOutput
from bidreplay.agents.steps.live_scorer import LiveScorer
from bidreplay.agents.steps.topology import STEP_NAMES, list_step_types
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.live_join import JoiningReader
from bidreplay.replay.ingest.stream import LiveReader, SourceRecords
from bidreplay.replay.transport.topics import TopicSet
from bidreplay.replay.transport.wire import RunDescriptor

REQUESTS = "requests"
"""The name of the request topic. Each notice topic is named after its type."""

_RECOVERY_TICKS = 4
"""The last ticks have no faults, so that the steps catch up and publish their final records."""


class Record(NamedTuple):
    """A source record. `value` is bytes, or a dict that is sent as JSON."""

    append_ms: int
    value: dict | bytes
    partition: int = 0
    timestamp_ms: int | None = None
    """The Kafka timestamp, if it is not `append_ms`."""


class LiveRun:
    """The plan, topics and decoders of a run, which do not change and can be shared by simulations."""

    def __init__(self, tables, notice_types=()):
        self.plan_cache = plan_cache = PlanCache(Experiment.parse(tables), None)
        notice_topics = {name: name for name in notice_types}
        self.topics = TopicSet.from_experiment("test", plan_cache.experiment, None, REQUESTS, notice_topics)
        reader_type = JoiningReader if self.topics.has_join else LiveReader
        reader = reader_type(REQUESTS, plan_cache.experiment, None, notice_types)
        self.descriptor = RunDescriptor(
            "run", reader.schema, False, source_topic=REQUESTS, notice_topics=tuple(notice_topics.items())
        )
        self._decoder = JoinDecoder(self.descriptor, reader) if self.topics.has_join else None
        self._scorer = LiveScorer(plan_cache, reader, "run", REQUESTS)

    def get_output_role(self, topic):
        return self._decoder.get_output_role(topic) if self._decoder else "scored"

    def convert_records(self, topic, records):
        """Return the batch and the rejected values that the source consumer publishes for `records`."""
        if self._decoder is None:
            return self._scorer.score_records(records)
        batch, _, rejected_values = self._decoder.decode_records(topic, records)
        return batch, rejected_values


class Pipeline:
    """The internal topics and the steps of a run. With a `fault_rate` above 0, steps crash, stall and run twice."""

    def __init__(self, run, seed=0, fault_rate=0.0):
        self.run = run
        self.rng = random.Random(seed)
        self.fault_rate = fault_rate
        self.now_ms = 0
        self.logs = defaultdict(list)
        self.rejections = []
        self.decisions = []
        self.fault_counts = Counter()
        self.snapshots = {}
        step_types = [step_type for name in STEP_NAMES for step_type in list_step_types(run.topics, name)]
        self.steps = [self._restore_step(step_type) for step_type in step_types]
        self._zombies = []

    def publish_message(self, topic, message):
        output = StepOutput()
        output.add_message(self.run.descriptor, message)
        self._append_records(self.run.get_output_role(topic), output.records)

    def publish_records(self, topic, records, fetch_time_ms):
        """Publish the output for one fetch. Each record is a partition, an offset, a timestamp and a value."""
        partitions, offsets, timestamps_ms, values = zip(*records, strict=True)
        values = [value if isinstance(value, bytes) else json.dumps(value).encode() for value in values]
        source_records = SourceRecords(*map(np.array, (partitions, offsets, timestamps_ms)), values, fetch_time_ms)
        batch, rejected_values = self.run.convert_records(topic, source_records)
        self.rejections += rejected_values
        self.publish_message(topic, batch)

    def advance_steps(self):
        """Let each step, in a random order, process some of its input or suffer a fault."""
        rng = self.rng
        for index in rng.sample(range(len(self.steps)), len(self.steps)):
            step = self.steps[index]
            if rng.random() < self.fault_rate:
                self.steps[index] = self._crash_step(step)
            elif rng.random() < 0.5:
                self._apply_records(step, rng.choice([1, 5, 1000]))
                if rng.random() < 0.3:
                    self._save_checkpoint(step)
        for zombie in list(self._zombies):
            # A worker that has lost its partition goes on writing output and checkpoints until it notices.
            self._apply_records(zombie, rng.choice([1, 5]))
            if rng.random() < 0.5:
                self._save_checkpoint(zombie)
                self._zombies.remove(zombie)

    def drain_steps(self):
        while any(step.next_offset < len(self.logs[step.input_role]) for step in self.steps):
            for step in self.steps:
                self._apply_records(step, len(self.logs[step.input_role]))
                self._save_checkpoint(step)

    @property
    def metrics(self):
        return [json.loads(record.value) for record in self.logs["metrics"]]

    def _crash_step(self, step):
        fault = self.rng.choice(["crash", "partial output", "zombie"])
        self.fault_counts[fault] += 1
        if fault == "partial output":
            self._apply_records(step, 5, is_interrupted=True)
        elif fault == "zombie":
            self._zombies.append(step)
        return self._restore_step(type(step))

    def _restore_step(self, step_type):
        return step_type(self.run.plan_cache, self.snapshots.get(step_type, Snapshot(0)))

    def _save_checkpoint(self, step):
        self._publish_output(step, step.flush_output())
        snapshot = step.create_snapshot()
        if snapshot.offset >= self.snapshots.get(type(step), snapshot).offset:
            self.snapshots[type(step)] = snapshot

    def _apply_records(self, step, max_count, *, is_interrupted=False):
        records = self.logs[step.input_role][step.next_offset : step.next_offset + max_count]
        if records:
            output = step.apply_records(records)
            if is_interrupted:
                output = StepOutput(records=output.records[: self.rng.randint(0, len(output.records))])
            self._publish_output(step, output)

    def _publish_output(self, step, output):
        self.rejections += output.rejections
        self.decisions += output.decisions
        for role, records in {step.output_role: output.records, **output.dependent_records}.items():
            self._append_records(role, records)

    def _append_records(self, role, records):
        log = self.logs[role]
        log += [
            ConsumerRecord(offset, self.now_ms / 1000, record.headers, record.value)
            for offset, record in enumerate(records, len(log))
        ]


@dataclass
class _SourcePartition:
    records: list[Record] = field(default_factory=list)
    position: int = 0
    checkpoint: int = 0

    def get_end_offset(self, now_ms):
        return bisect_right(self.records, now_ms, key=lambda record: record.append_ms)


def simulate_run(run, records_by_topic, start_ms, end_ms, *, seed=0, fault_rate=0.0, tick_ms=1000):
    """Run from `start_ms`, at which earlier records are a backlog, until `end_ms` and until every record is processed.

    Returns:
        The `Pipeline`, whose topics hold the output.
    """
    pipeline = Pipeline(run, seed, fault_rate)
    rng = pipeline.rng
    topics = {}
    for topic, records in records_by_topic.items():
        topics[topic] = [_SourcePartition() for _ in range(1 + max((entry.partition for entry in records), default=0))]
        for record in sorted(records, key=lambda record: record.append_ms):
            topics[topic][record.partition].records.append(record)
    generators = {topic: HeartbeatGenerator(topic, "first") for topic in topics}

    for pipeline.now_ms in range(start_ms, end_ms + tick_ms, tick_ms):
        has_faults = pipeline.now_ms < end_ms - _RECOVERY_TICKS * tick_ms
        if has_faults and rng.random() < fault_rate:
            pipeline.fault_counts["source crash"] += 1
            generators = {topic: HeartbeatGenerator(topic, f"{rng.getrandbits(32):x}") for topic in topics}
            for partition in (partition for partitions in topics.values() for partition in partitions):
                partition.position = partition.checkpoint
        for topic in rng.sample(list(topics), len(topics)):
            _read_topic(pipeline, topic, topics[topic], generators[topic], lag_rate=4 * fault_rate * has_faults)
        if has_faults and fault_rate:
            pipeline.advance_steps()
        else:
            pipeline.drain_steps()
    return pipeline


def _read_topic(pipeline, topic, partitions, generator, lag_rate):
    rng, now_ms = pipeline.rng, pipeline.now_ms
    high_watermarks = {index: partition.get_end_offset(now_ms) for index, partition in enumerate(partitions)}
    fetched = []
    for index, partition in enumerate(partitions):
        end_offset = high_watermarks[index]
        if rng.random() < lag_rate:
            end_offset = rng.randint(partition.position, end_offset)
        for offset in range(partition.position, end_offset):
            record = partition.records[offset]
            fetched.append((index, offset, record.timestamp_ms or record.append_ms, record.value))
        partition.position = end_offset
    if fetched:
        pipeline.publish_records(topic, fetched, now_ms)
    if rng.random() < 0.4:
        for partition in partitions:
            partition.checkpoint = partition.position
    offsets = {index: partition.position for index, partition in enumerate(partitions)}
    pipeline.publish_message(topic, generator.create_heartbeat(TopicProbe(now_ms, high_watermarks), offsets))


def select_latest_records(metrics_records):
    """Apply the documented rule for repeated records, and return those that remain by kind."""
    latest = {}
    for record in metrics_records:
        key = record["kind"], record.get("side"), record.get("policy"), record.get("window", {}).get("index")
        rank = record["position"], record.get("revision", 0)
        if key not in latest or rank >= latest[key][0]:
            latest[key] = rank, record
    records_by_kind = defaultdict(list)
    for _, record in latest.values():
        records_by_kind[record["kind"]].append(record)
    return records_by_kind
