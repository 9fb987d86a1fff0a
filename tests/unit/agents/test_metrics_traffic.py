"""How often a live run publishes its detail records, and when Prometheus sees its totals."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

from aiokafka import TopicPartition
from helpers import FIXED_FLOOR_EXPERIMENT
from live_workers import LiveRun, Worker

from bidreplay.agents.context import WorkerContext
from bidreplay.agents.prometheus import PrometheusCollector
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.replay import AggregateStep
from bidreplay.agents.worker import FaustWorker, _AssignedPartition
from bidreplay.replay.transport.cluster import Cluster


def find_updates_with_details(experiment, update_count):
    """Send one event for each update, after so many that the total never doubles. Return those with details."""
    worker = Worker(LiveRun(), experiment)
    for row_count in [update_count] + [1] * (update_count - 1):
        worker.score_rows([{"price": 3}] * row_count)
    worker.settle_backlog()
    records = [message.record for message in worker.run.metrics]
    return [record["position"] - update_count for record in records if record["kind"] == "about"]


def test_details_of_many_policies_skip_closing_windows():
    floors = {"flat": {"policy": "fixed", "floor": list(range(1, 20))}}
    indices = find_updates_with_details({"window": {"events": 1}, "floors": floors}, 12)
    assert indices == [0, 5, 10]


def test_details_repeat_while_window_stays_open():
    assert find_updates_with_details(FIXED_FLOOR_EXPERIMENT | {"window": {"events": 10_000}}, 62) == [0, 60]


def test_prometheus_counts_do_not_decrease_after_crash():
    worker = Worker(LiveRun(), FIXED_FLOOR_EXPERIMENT)
    for _ in range(4):
        worker.score_rows([{"price": 3}] * 10)
    worker.settle_backlog()
    partition = TopicPartition(worker.topics["settled"], 0)
    state_topic = LiveRun()
    scraped_counts = []

    async def run_until_crash(checkpoint_offset, crash_offset):
        """Aggregate from the last checkpoint up to `crash_offset`, and scrape the worker after each record."""
        collector = PrometheusCollector()
        context = WorkerContext(worker.plan_cache, Cluster("127.0.0.1:9092"), worker.topics, collector)
        await context.producer.stop()
        context.producer, context.snapshot_store = AsyncMock(), state_topic
        consumer = FaustWorker(context, [AggregateStep], ".")
        snapshot = state_topic.snapshots.get("sum/0", Snapshot(0))
        consumer._states[partition] = _AssignedPartition(AggregateStep(worker.plan_cache, snapshot), snapshot.offset)
        for offset, _, headers, value in worker.run.settled_records[snapshot.offset : crash_offset]:
            message = SimpleNamespace(offset=offset, timestamp=0, headers=headers, value=value)
            await consumer._process_messages(partition, [message])
            if offset + 1 == checkpoint_offset:
                await consumer.save_checkpoints()
            samples = (sample for family in collector.collect() for sample in family.samples)
            scraped_counts.extend(sample.value for sample in samples if sample.labels.get("fate") == "read")

    # The settled topic has a batch and a watermark for each ten events.
    asyncio.run(run_until_crash(checkpoint_offset=2, crash_offset=8))
    asyncio.run(run_until_crash(checkpoint_offset=6, crash_offset=8))
    assert scraped_counts == [10] * 7 + [30] * 3
