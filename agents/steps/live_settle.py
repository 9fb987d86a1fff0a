"""The settle step for live traffic."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import groupby

import pyarrow as pa

from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.state.schema import LiveState, RunState
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.base import ConsumerRecord, Step, StepOutput
from bidreplay.agents.steps.decision_records import encode_decision_records
from bidreplay.agents.steps.rejected_records import encode_failed_event
from bidreplay.engine.core.arrays import to_numpy
from bidreplay.engine.core.columns import FETCH_TIME_COLUMN, RECORD_TIMESTAMP_COLUMN
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import SourceGap, SourceHeartbeat, WatermarkMessage
from bidreplay.engine.core.windows import TimeWindowAssigner, WindowAssigner
from bidreplay.engine.pipeline.live_settlement import settle_live_batch
from bidreplay.engine.pipeline.migrations import migrate_batch
from bidreplay.engine.pipeline.settle import SettlementProcessor
from bidreplay.replay.transport.wire import RunDescriptor, StreamMessage

_MAX_BUFFERED_EVENTS = 1000
_WATERMARK_INTERVAL_SECONDS = 1
"""The minimum interval between running totals, by Kafka timestamps, unless a window closes."""
_IDLE_WATERMARK_INTERVAL_SECONDS = 10
"""The same interval while only the watermark changes."""

_logger = logging.getLogger("bidreplay")


class LiveSettleStep(Step):
    """Deduplicates live events, tracks event time, and settles the events. Its partition carries exactly one run.

    Live batches are small and each has a fixed cost, so those of one `apply_records` call are settled together.
    Decisions are emitted immediately. Settled events are buffered, so that the aggregate step receives larger batches.
    """

    name = "settle"
    input_role = "scored"
    output_role = "settled"
    is_latency_critical = True

    def __init__(self, plan_cache: PlanCache, snapshot: Snapshot) -> None:
        super().__init__(plan_cache, snapshot)
        self._pending_batches: list[EventBatch] = []
        self._settled_batches: list[EventBatch] = []

    def apply_records(self, records: Iterable[ConsumerRecord]) -> StepOutput:
        output = super().apply_records(records)
        self._settle_pending(output)
        return output

    def skip_records(self, offset: int) -> None:
        self.next_offset = offset
        for run_state in self._state.runs.values():
            run_state.live.gap_detector.open_gaps(run_state.live.deduplicator.last_offsets)

    def flush_output(self) -> StepOutput:
        output = StepOutput()
        self._flush_settled(output)
        return output

    def _process_message(
        self, run: RunDescriptor, message: StreamMessage, record: ConsumerRecord, output: StepOutput
    ) -> None:
        live_state = self._state.runs.setdefault(run.id, RunState(run)).live
        if isinstance(message, EventBatch) and FETCH_TIME_COLUMN not in message.rows.schema.names:
            batch, message = migrate_batch(message, run.source_partition_count, record.offset)
            self._ingest_message(live_state, batch)
        self._ingest_message(live_state, message)
        if isinstance(self._get_windows(), TimeWindowAssigner) and not isinstance(message, SourceHeartbeat):
            return  # The totals wait for the next heartbeat, so that they include the windows that these events close.
        tracker = live_state.watermark_tracker
        watermark = WatermarkMessage(
            sequence_number=record.offset,
            counts=live_state.deduplicator.counts,
            late_count=tracker.late_count,
            max_event_time=tracker.max_event_time,
            closed_before=tracker.closed_before,
            watermark=tracker.watermark,
            expired_count=live_state.deduplicator.expired_count,
        )
        if _is_watermark_due(live_state, watermark, record.timestamp_seconds):
            self._settle_pending(output)
            # Settlement may have rejected events.
            live_state.last_watermark = watermark = replace(watermark, counts=live_state.deduplicator.counts)
            live_state.watermark_emitted_at = record.timestamp_seconds
            self._create_processor().evict_closed_windows(watermark.closed_before)
            self._flush_settled(output)
            output.add_message(run, watermark)

    def _ingest_message(self, live_state: LiveState, message: StreamMessage) -> None:
        """Queue the new events of `message` for settlement, and advance event time if windows are time-based."""
        tracker = live_state.watermark_tracker
        windows = self._get_windows()
        if isinstance(message, EventBatch | SourceHeartbeat | SourceGap):
            for gap in live_state.gap_detector.find_gaps(message):
                live_state.deduplicator.skip_gap(gap)
        if isinstance(message, EventBatch):
            batch = live_state.deduplicator.deduplicate(message.rows)
            if len(batch.rows):
                if isinstance(windows, TimeWindowAssigner):
                    batch = tracker.mark_late_events(batch, windows)
                self._pending_batches.append(batch)
        elif isinstance(message, SourceHeartbeat) and isinstance(windows, TimeWindowAssigner):
            tracker.process_heartbeat(message, windows)
        elif isinstance(message, SourceGap):
            live_state.deduplicator.skip_gap(message)

    def _settle_pending(self, output: StepOutput) -> None:
        if not self._pending_batches:
            return
        run_state = self._run_state
        run = run_state.descriptor
        get_revision = partial(self._plan_cache.get_revision, run.schema)
        position = self._pending_batches[0].start
        # The batches of different models or versions may have different schemas.
        for _, batches in groupby(self._pending_batches, lambda batch: batch.rows.schema):
            rows = _concatenate_batches(list(batches)).rows
            settlement = settle_live_batch(get_revision, run_state.settlement, EventBatch(position, rows))
            position = settlement.stop_position
            run_state.live.deduplicator.reject_events(len(settlement.failures))
            output.rejections += [encode_failed_event(run, failure) for failure in settlement.failures]
            output.learning_error_count += len(settlement.learning_errors)
            for message in dict.fromkeys(settlement.learning_errors):
                _logger.warning("warning: %s. The policy keeps its previous state.", message)
            for batch in settlement.batches:
                self._emit_settled(batch, output)
        self._pending_batches = []

    def _emit_settled(self, batch: EventBatch, output: StepOutput) -> None:
        run = self._run_state.descriptor
        if self._plan_cache.publish_decisions and run.source_topic is not None:
            output.decisions += encode_decision_records(run.id, run.source_topic, batch)
        output.source_timestamps_ms.append(to_numpy(batch.rows, RECORD_TIMESTAMP_COLUMN))
        if self._settled_batches:
            oldest_batch = self._settled_batches[0]
            if batch.start - oldest_batch.start > _MAX_BUFFERED_EVENTS or batch.rows.schema != oldest_batch.rows.schema:
                self._flush_settled(output)
        self._settled_batches.append(batch)

    def _flush_settled(self, output: StepOutput) -> None:
        if self._settled_batches:
            self._emit_batch(_concatenate_batches(self._settled_batches), output)
            self._settled_batches = []

    def _emit_batch(self, batch: EventBatch, output: StepOutput) -> None:
        output.add_message(self._run_state.descriptor, batch)

    @property
    def _run_state(self) -> RunState:
        [run_state] = self._state.runs.values()
        return run_state

    def _get_windows(self) -> WindowAssigner:
        return self._plan_cache.get_plan(self._run_state.descriptor.schema).context.windows

    def _create_processor(self) -> SettlementProcessor:
        plan = self._plan_cache.get_plan(self._run_state.descriptor.schema)
        return SettlementProcessor(plan, self._run_state.settlement)


def _is_watermark_due(live_state: LiveState, watermark: WatermarkMessage, timestamp_seconds: float) -> bool:
    previous = live_state.last_watermark
    if previous is None or watermark.closed_before > previous.closed_before:
        return True
    elapsed_seconds = timestamp_seconds - live_state.watermark_emitted_at
    if (watermark.counts, watermark.expired_count) != (previous.counts, previous.expired_count):
        return elapsed_seconds >= _WATERMARK_INTERVAL_SECONDS
    return watermark.watermark > previous.watermark and elapsed_seconds >= _IDLE_WATERMARK_INTERVAL_SECONDS


def _concatenate_batches(batches: list[EventBatch]) -> EventBatch:
    if len(batches) == 1:
        return batches[0]
    return EventBatch(batches[0].start, pa.concat_batches([batch.rows for batch in batches]))
