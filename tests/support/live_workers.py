"""The workers of a live run without a broker. They share an in-memory state topic, and register as `serve` does."""

import asyncio
import json
from dataclasses import dataclass, field

import numpy as np

from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.registration import find_revision_documents, join_run
from bidreplay.agents.run_definition import RunDefinition
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.base import ConsumerRecord
from bidreplay.agents.steps.live_scorer import LiveScorer
from bidreplay.agents.steps.live_settle import LiveSettleStep
from bidreplay.agents.steps.replay import AggregateStep
from bidreplay.engine.core.messages import SourceHeartbeat
from bidreplay.replay.experiment_loader import load_experiment_and_model
from bidreplay.replay.ingest.stream import LiveReader, SourceRecords
from bidreplay.replay.transport import wire
from bidreplay.replay.transport.topics import TopicSet

SOURCE_TOPIC = "auctions"
START_SECONDS = 19_700 * 86_400
FETCH_TIME_MS = (START_SECONDS + 10 * 86_400) * 1000
SIDES = ("floors", "bidders", "baselines", "portfolios")


@dataclass
class LiveRun:
    """The topics of one run. The lists hold the records of the internal topics, and the decoded output records."""

    name: str | None = "shadow"
    snapshots: dict = field(default_factory=dict)
    scored_records: list = field(default_factory=list)
    settled_records: list = field(default_factory=list)
    source_record_count: int = 0
    decisions: list = field(default_factory=list)
    rejections: list = field(default_factory=list)
    metrics: list = field(default_factory=list)
    learning_error_count: int = 0

    async def save(self, key, snapshot):
        self.snapshots[key] = snapshot

    async def load_latest(self):
        return dict(self.snapshots)

    @property
    def counts(self):
        return [message.record for message in self.metrics if message.record["kind"] == "progress"][-1]["events"]

    @property
    def totals(self):
        totals = {side: {} for side in SIDES}
        for record in (message.record for message in self.metrics if message.record["kind"] == "total"):
            totals[record["side"]][record["policy"]] = record["figures"]
        return totals


class Worker:
    def __init__(self, run, experiment, model=None):
        self.run = run
        self.plan_cache = plan_cache = PlanCache(*load_experiment_and_model(experiment, model))
        schema = LiveReader(SOURCE_TOPIC, plan_cache.experiment, plan_cache.model_info).schema
        self.topics = TopicSet.from_experiment("test", plan_cache.experiment, plan_cache.model_info, SOURCE_TOPIC)
        revision = plan_cache.get_own_parameters(schema)
        proposal = RunDefinition.from_worker(
            plan_cache.experiment, schema, SOURCE_TOPIC, None, self.topics.fingerprint, revision
        )
        topics = self.topics.with_run_name(run.name)
        asyncio.run(join_run(run, dict(run.snapshots), topics, plan_cache, schema, proposal))
        reader = LiveReader(SOURCE_TOPIC, plan_cache.experiment, plan_cache.model_info)
        self._scorer = LiveScorer(plan_cache, reader, "run", SOURCE_TOPIC)
        self._descriptor = wire.RunDescriptor("run", schema, False, reader.provenance, SOURCE_TOPIC)

    def score_rows(self, rows, batch_size=10_000):
        """Score `rows` as the next records of the live topic, and append them and a heartbeat to the scored topic."""
        run = self.run
        for start in range(0, len(rows), batch_size):
            values = [json.dumps(row).encode() for row in rows[start : start + batch_size]]
            offsets = run.source_record_count + np.arange(len(values))
            run.source_record_count += len(values)
            timestamps_ms = np.full_like(offsets, FETCH_TIME_MS)
            records = SourceRecords(np.zeros_like(offsets), offsets, timestamps_ms, values, FETCH_TIME_MS)
            scored = self._scorer.score_records(records)
            run.rejections += map(json.loads, scored.rejected_values)
            self._append_message(scored.batch, 0)
        heartbeat = SourceHeartbeat(SOURCE_TOPIC, "worker", run.source_record_count, {}, 1, FETCH_TIME_MS)
        self._append_message(heartbeat, 2)

    def settle_backlog(self):
        """Restore the settle and aggregate steps, apply the unread scored records together, and take checkpoints."""
        run = self.run
        self.plan_cache.add_revisions(find_revision_documents(run.snapshots))
        settle_step = LiveSettleStep(self.plan_cache, run.snapshots.get("settle/0", Snapshot(0)))
        outputs = [settle_step.apply_records(run.scored_records[settle_step.next_offset :]), settle_step.flush_output()]
        aggregate_step = AggregateStep(self.plan_cache, run.snapshots.get("sum/0", Snapshot(0)))
        for output in outputs:
            run.decisions += map(json.loads, output.decisions)
            run.rejections += map(json.loads, output.rejections)
            run.learning_error_count += output.learning_error_count
            for record in output.records:
                run.settled_records.append(ConsumerRecord(len(run.settled_records), 0, record.headers, record.value))
        run.metrics += aggregate_step.apply_records(run.settled_records[aggregate_step.next_offset :]).metrics
        run.snapshots |= {"settle/0": settle_step.create_snapshot(), "sum/0": aggregate_step.create_snapshot()}

    def _append_message(self, message, delay_seconds):
        records = self.run.scored_records
        timestamp_seconds = (records[-1].timestamp_seconds if records else FETCH_TIME_MS / 1000) + delay_seconds
        for headers, value in wire.encode_message(self._descriptor, message):
            records.append(ConsumerRecord(len(records), timestamp_seconds, headers, value))
