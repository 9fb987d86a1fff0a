"""The score, settle and aggregate steps of a replay. Live traffic uses the same aggregate step."""

from dataclasses import replace

import orjson

from bidreplay.agents.state.schema import RunState
from bidreplay.agents.steps.base import ConsumerRecord, Step, StepOutput
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import EndOfStream, ReplayFailure, WatermarkMessage
from bidreplay.engine.metrics.records import MetricsMessage, MetricsRecord, ProgressRecord
from bidreplay.engine.pipeline.aggregate import MetricsAggregator
from bidreplay.engine.pipeline.score import score_batch
from bidreplay.engine.pipeline.settle import SettlementProcessor
from bidreplay.replay.transport.async_producer import ProducerRecord
from bidreplay.replay.transport.wire import RunDescriptor, StreamMessage


class ScoreStep(Step):
    """Runs the predictors and generates each policy's candidates. It is stateless, so order does not matter."""

    name = "score"
    input_role = "events"
    output_role = "scored"

    def _process_message(
        self, run: RunDescriptor, message: StreamMessage, record: ConsumerRecord, output: StepOutput
    ) -> None:
        predictors = self._plan_cache.get_predictors(run.schema)
        if isinstance(message, EventBatch):
            plan = self._plan_cache.get_plan(run.schema, run.policy_order)
            output.add_message(run, score_batch(plan, predictors, message))
        elif isinstance(message, EndOfStream):
            output.add_message(run, replace(message, device=predictors.device))


class SettleStep(Step):
    """Decides floors and bids in event order, and charges the budgets."""

    name = "settle"
    input_role = "scored"
    output_role = "settled"

    def _process_message(
        self, run: RunDescriptor, message: StreamMessage, record: ConsumerRecord, output: StepOutput
    ) -> None:
        for run_state, ready_message in self._iter_ready_messages(run, message, record):
            if isinstance(ready_message, EventBatch):
                plan = self._plan_cache.get_plan(run.schema, run.policy_order)
                processor = SettlementProcessor(plan, run_state.settlement)
                output.add_message(run, processor.settle_batch(ready_message))
            else:
                output.add_message(run, ready_message)


class AggregateStep(Step):
    """Aggregates settled events into window metrics and running totals."""

    name = "sum"
    input_role = "settled"
    output_role = "metrics"

    def _process_message(
        self, run: RunDescriptor, message: StreamMessage, record: ConsumerRecord, output: StepOutput
    ) -> None:
        metrics_records: list[MetricsRecord] = []
        for run_state, ready_message in self._iter_ready_messages(run, message, record):
            aggregator = self._create_aggregator(run, run_state)
            if isinstance(ready_message, EventBatch):
                output.event_count += len(ready_message.rows)
                metrics_records += aggregator.add_batch(ready_message)
                if run.source_topic is None:  # A live run emits its totals at each watermark instead.
                    metrics_records += aggregator.emit_totals()
            elif isinstance(ready_message, WatermarkMessage):
                metrics_records += aggregator.advance_watermark(
                    ready_message.count_as_expired(run_state.expired_event_count)
                )
            elif isinstance(ready_message, EndOfStream):
                metrics_records += aggregator.finish(ready_message)
        for metrics_record in metrics_records:
            add_metrics_record(output, run, metrics_record)

    def _create_aggregator(self, run: RunDescriptor, run_state: RunState) -> MetricsAggregator:
        run_metadata = self._plan_cache.get_run_metadata(run.schema, run.provenance)
        plan = self._plan_cache.get_plan(run.schema, run.policy_order)
        return MetricsAggregator(plan, run_metadata, run_state.aggregation)

    def _emit_failure(self, run: RunDescriptor, failure: ReplayFailure, output: StepOutput) -> None:
        run_state = self._state.runs.get(run.id)
        position = run_state.position if run_state else 0
        record = ProgressRecord(
            kind="progress", position=position, final=True, events=None, late=0, device=None, error=failure.reason
        )
        add_metrics_record(output, run, record)


def add_metrics_record(output: StepOutput, run: RunDescriptor, record: MetricsRecord) -> None:
    metrics = MetricsMessage(run.id, run.in_sample, record)
    output.metrics.append(metrics)
    output.records.append(ProducerRecord(metrics.key.encode(), [], orjson.dumps(metrics.as_json())))
