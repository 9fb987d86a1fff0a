"""The settle and aggregate steps of a run that joins notices."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bidreplay.agents.state.schema import RunState
from bidreplay.agents.steps.base import ConsumerRecord, StepOutput
from bidreplay.agents.steps.live_settle import LiveSettleStep
from bidreplay.agents.steps.replay import AggregateStep, add_metrics_record
from bidreplay.engine.core.arrays import to_numpy
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.notices import (
    EVENT_STREAM,
    POSITION_COLUMN,
    REVISED_COLUMNS,
    SEQUENCE_COLUMN,
    JoinBatch,
    JoinGap,
    JoinProgress,
)
from bidreplay.engine.pipeline.join_aggregate import JoinAggregator
from bidreplay.replay.transport.topics import NOTICE_ROLES
from bidreplay.replay.transport.wire import RunDescriptor, StreamMessage


class JoinSettleStep(LiveSettleStep):
    """Also sends the events that a notice can revise to the click step or, without one, to the conversion step."""

    def _process_message(
        self, run: RunDescriptor, message: StreamMessage, record: ConsumerRecord, output: StepOutput
    ) -> None:
        super()._process_message(run, message, record, output)
        if isinstance(message, JoinGap):
            self.skip_records(self.next_offset)
        elif isinstance(message, JoinProgress):
            self._settle_pending(output)
            self._flush_settled(output)
            progress = replace(message, final_position=self._run_state.live.deduplicator.replayed_count)
            output.add_message(run, progress)
            if notice_type := _get_first_revising_type(run):
                output.add_dependent_message(NOTICE_ROLES[notice_type], run, progress)

    def _emit_batch(self, batch: EventBatch, output: StepOutput) -> None:
        super()._emit_batch(batch, output)
        run = self._run_state.descriptor
        if notice_type := _get_first_revising_type(run):
            # Only an impression can be clicked, and only a click can convert.
            for events in _select_events(batch, click=0 if notice_type == "clicks" else 1):
                output.add_dependent_message(NOTICE_ROLES[notice_type], run, events)


class JoinAggregateStep(AggregateStep):
    def _process_message(
        self, run: RunDescriptor, message: StreamMessage, record: ConsumerRecord, output: StepOutput
    ) -> None:
        if not isinstance(message, JoinBatch | JoinProgress):
            super()._process_message(run, message, record, output)
            return
        aggregator = self._create_aggregator(run, self._state.runs.setdefault(run.id, RunState(run)))
        if isinstance(message, JoinBatch):
            aggregator.apply_revision(message)
        else:
            for metrics_record in aggregator.apply_progress(message):
                add_metrics_record(output, run, metrics_record)

    def _create_aggregator(self, run: RunDescriptor, run_state: RunState) -> JoinAggregator:
        aggregator = super()._create_aggregator(run, run_state)
        return JoinAggregator(**vars(aggregator), notice_types=run.notice_types, join_state=run_state.join)


def _get_first_revising_type(run: RunDescriptor) -> str | None:
    return next((notice_type for notice_type in REVISED_COLUMNS if notice_type in run.notice_types), None)


def _select_events(settled: EventBatch, click: int) -> Iterator[JoinBatch]:
    is_selected = to_numpy(settled.rows, "click") == click
    if is_selected.any():
        positions = pa.array(np.flatnonzero(is_selected) + settled.start)
        rows = settled.rows.filter(is_selected)
        rows = rows.append_column(POSITION_COLUMN, positions).append_column(SEQUENCE_COLUMN, positions)
        yield JoinBatch(0, rows, EVENT_STREAM)
