"""The aggregate step folds settled batches into the metrics of each window and into running totals."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated

import numpy as np

from bidreplay.engine.core.arrays import get_optional_column
from bidreplay.engine.core.columns import LATE_COLUMN, PolicyId, Scenario
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import EndOfStream, WatermarkMessage
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.core.windows import CountWindowAssigner, TimeWindowAssigner, Window, format_iso_time
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.metrics.bidder_scenarios import ScenarioAccumulators, ScenarioWindows
from bidreplay.engine.metrics.blocks import BlockAccumulator
from bidreplay.engine.metrics.diagnostics import DiagnosticsAccumulator
from bidreplay.engine.metrics.records import (
    MetadataRecord,
    MetricsRecord,
    ProgressRecord,
    RunMetadata,
    TotalMetrics,
    TotalRecord,
    WindowMetadata,
    WindowMetrics,
    WindowRecord,
)
from bidreplay.engine.metrics.schema import FloorMetrics
from bidreplay.engine.metrics.segments import SegmentAccumulator
from bidreplay.engine.pipeline.details import DetailRecordBuilder
from bidreplay.engine.pipeline.migrations import migrate_bidder_keys, migrate_columns
from bidreplay.engine.pipeline.settled_batch import PolicyAccumulators, SettledBatch

_MAX_CLOCK_VALUE = 2**63
_DETAIL_RECORDS_PER_UPDATE = 4
"""The mean number of detail records that closing windows may add to one update of the totals. They are large."""
_MAX_DETAIL_INTERVAL = 60
"""The most updates between detail records, so that a consumer finds them near the end of the metrics topic."""


@dataclass
class OpenWindow:
    window: Window
    first_position: Annotated[int, stored_as("first_event")]
    first_clock_value: Annotated[int, stored_as("first_moment")]
    event_count: Annotated[int, stored_as("events")] = 0
    accumulators: Annotated[PolicyAccumulators, stored_as("tallies")] = field(default_factory=PolicyAccumulators)


@dataclass
class AggregationState:
    position: int = 0
    max_clock_value: Annotated[int, stored_as("now")] = 0
    open_windows: Annotated[dict[int, OpenWindow], stored_as("open")] = field(default_factory=dict)
    """The open windows by start. Only a live run has more than one."""
    closed_window_count: Annotated[int, stored_as("closed_windows")] = 0
    closed_totals: Annotated[PolicyAccumulators, stored_as("closed")] = field(default_factory=PolicyAccumulators)
    """The totals over closed windows and late events."""
    full_windows: Annotated[dict[str, ScenarioWindows], stored_as("full")] = field(default_factory=dict)
    """Each bidder's sums over full windows, by `PolicyId.stored_name`."""
    watermark: Annotated[WatermarkMessage | None, stored_as("mark")] = None
    segments: dict[str, SegmentAccumulator] = field(default_factory=dict)
    """The totals of each segment, by breakdown column."""
    diagnostics: Annotated[DiagnosticsAccumulator, stored_as("trust")] = field(default_factory=DiagnosticsAccumulator)
    last_details: Annotated[tuple[int, int], stored_as("detailed")] = (-1, 0)
    """The closed window count and the position at which detail records were last emitted."""
    updates_since_details: int = 0
    """The number of times that totals have been emitted since then."""
    blocks: BlockAccumulator = field(default_factory=BlockAccumulator)


@dataclass
class MetricsAggregator:
    plan: ExecutionPlan
    run_metadata: RunMetadata
    state: AggregationState = field(default_factory=AggregationState)

    def __post_init__(self) -> None:
        open_totals = (window.accumulators for window in self.state.open_windows.values())
        for totals in (self.state.closed_totals, *open_totals):
            migrate_bidder_keys(self.plan, totals.bidders)
        migrate_bidder_keys(self.plan, self.state.full_windows)

    def add_batch(self, batch: EventBatch) -> Iterator[WindowRecord]:
        """Add the next settled events, and yield the records of the windows that they close."""
        state, windows = self.state, self.plan.context.windows
        settled = SettledBatch(self.plan, migrate_columns(self.plan, batch.rows))
        measures = settled.compute_segment_measures()
        splits = settled.list_measure_splits()
        state.blocks.add_batch(batch.start, batch.stop, measures, splits)
        state.diagnostics += settled.accumulate_diagnostics()
        for name, column in settled.iter_segment_columns():
            state.segments.setdefault(name, SegmentAccumulator()).add_batch(column, measures, splits)

        batch_positions = np.arange(batch.start, batch.stop)
        batch_clock_values = windows.get_clock_values(batch)
        is_late = get_optional_column(batch.rows, LATE_COLUMN)
        for window, rows in windows.split_by_window(batch):
            positions, clock_values = batch_positions[rows], batch_clock_values[rows]
            if is_late is None:
                # The events are in order, so each window closes those before it.
                state.max_clock_value = int(clock_values[-1])
                yield from self._close_windows(window.start)
            if window.start not in state.open_windows:
                state.open_windows[window.start] = OpenWindow(window, int(positions[0]), int(clock_values[0]))
            open_window = state.open_windows[window.start]
            window_fractions = (clock_values - window.start) / (window.end - window.start)
            open_window.event_count += len(positions)
            open_window.accumulators += settled.accumulate_rows(rows, window_fractions, open_window.accumulators)
            state.position = int(positions[-1]) + 1
            if isinstance(windows, CountWindowAssigner):
                yield from self._close_windows(state.position)

        if is_late is not None and is_late.any():
            late_accumulators = settled.accumulate_rows(
                np.flatnonzero(is_late), np.zeros(is_late.sum()), PolicyAccumulators(), is_late=True
            )
            state.closed_totals += self._apply_budgets(late_accumulators, is_late=True)
        state.position = batch.stop

    def advance_watermark(self, watermark: WatermarkMessage) -> Iterator[MetricsRecord]:
        """Close the live windows that `watermark` has passed, and yield their records and the running totals."""
        state = self.state
        if state.watermark is None or watermark.sequence_number > state.watermark.sequence_number:
            state.watermark = watermark
            state.max_clock_value = max(state.max_clock_value, watermark.max_event_time)
            yield from self._close_windows(watermark.closed_before)
            yield from self.emit_totals()

    def finish(self, end: EndOfStream) -> Iterator[MetricsRecord]:
        """Close every window, and yield their records and the final totals."""
        yield from self._close_windows(_MAX_CLOCK_VALUE)
        yield from self.emit_totals(end)

    def emit_totals(self, end: EndOfStream | None = None) -> Iterator[MetricsRecord]:
        """Yield every policy's totals including open windows, then any details that are due, then the progress."""
        state, is_final = self.state, end is not None
        open_totals = {start: self._apply_budgets(window.accumulators) for start, window in state.open_windows.items()}
        current_start = max((start for start in open_totals if start <= state.max_clock_value), default=None)
        current_metrics = {} if current_start is None else self._compute_window_metrics(open_totals[current_start])
        totals = sum(open_totals.values(), state.closed_totals)
        metrics_by_policy = self._compute_cumulative_metrics(totals)
        for policy_id, metrics in metrics_by_policy.items():
            yield TotalRecord(
                kind="total",
                position=state.position,
                side=policy_id.record_side,
                policy=policy_id.name,
                final=is_final,
                figures=metrics,
                open_window=current_metrics.get(policy_id),
            )

        state.updates_since_details += 1
        if is_final or self._are_details_due(len(metrics_by_policy)):
            state.last_details = state.closed_window_count, state.position
            state.updates_since_details = 0
            yield from self._emit_details(totals)
        yield self._create_progress_record(end)

    def _are_details_due(self, policy_count: int) -> bool:
        state = self.state
        last_window_count, last_position = state.last_details
        if state.position > 2 * last_position or state.updates_since_details >= _MAX_DETAIL_INTERVAL:
            return True
        min_interval = policy_count // _DETAIL_RECORDS_PER_UPDATE
        return state.closed_window_count > last_window_count and state.updates_since_details >= min_interval

    def _create_progress_record(self, end: EndOfStream | None) -> ProgressRecord:
        state = self.state
        last_message = end or state.watermark
        record = ProgressRecord(
            kind="progress",
            position=state.position,
            final=end is not None,
            events=None if last_message is None else asdict(last_message.counts),
            late=state.watermark.late_count if state.watermark else 0,
            device=end.device if end else None,
        )
        if state.watermark is not None:
            record["expired"] = state.watermark.expired_count
            record["watermark"] = format_iso_time(state.watermark.watermark) if state.watermark.watermark >= 0 else None
        return record

    def _emit_details(self, totals: PolicyAccumulators) -> Iterator[MetricsRecord]:
        state = self.state
        builder = DetailRecordBuilder(self.plan, state.segments, state.blocks, state.position)
        reported_scenario = Scenario.WORST_CASE if self.plan.price_model is None else Scenario.ESTIMATE
        is_first_price = self.plan.context.auction == "first-price"
        for policy_id, accumulator in totals.iter_floors(self.plan):
            yield builder.build_record(policy_id, accumulator.compute_revenue_by_shading() if is_first_price else None)
        for policy_id, _ in totals.iter_bidders(self.plan):
            full_windows = self._get_full_windows(policy_id).get_sums(reported_scenario)
            yield builder.build_record(
                policy_id, full_windows.compute_spend_curve() if full_windows.window_count else None
            )
        diagnostics = state.diagnostics.compute_diagnostics(self.plan.feature_names)
        yield MetadataRecord(kind="about", position=state.position, setting=self.run_metadata, trust=diagnostics)

    def _close_windows(self, closed_before: int) -> Iterator[WindowRecord]:
        state = self.state
        for start in sorted(start for start, entry in state.open_windows.items() if entry.window.end <= closed_before):
            open_window = state.open_windows.pop(start)
            metadata = self._describe_window(open_window)
            accumulators = self._apply_budgets(open_window.accumulators)
            records = list(self._create_window_records(start, metadata, accumulators))
            state.closed_totals += accumulators
            state.closed_window_count += 1
            if metadata["full"]:
                for policy_id, bidder in accumulators.iter_bidders(self.plan):
                    campaign = self.plan.reported_bidders[policy_id].campaign
                    state.full_windows[policy_id.stored_name] = self._get_full_windows(policy_id).add_window(
                        bidder, campaign
                    )
            yield from records

    def _create_window_records(
        self, start: int, metadata: WindowMetadata, accumulators: PolicyAccumulators
    ) -> Iterator[WindowRecord]:
        """Yield the records of the window that begins at `start`, before it is added to the totals."""
        return self._to_window_records(metadata, self._compute_window_metrics(accumulators))

    def _to_window_records(
        self, metadata: WindowMetadata, metrics_by_policy: Mapping[PolicyId, WindowMetrics]
    ) -> Iterator[WindowRecord]:
        for policy_id, metrics in metrics_by_policy.items():
            yield WindowRecord(
                kind="window",
                position=self.state.position,
                side=policy_id.record_side,
                policy=policy_id.name,
                window=metadata,
                figures=metrics,
            )

    def _describe_window(self, open_window: OpenWindow) -> WindowMetadata:
        state, windows, window = self.state, self.plan.context.windows, open_window.window
        is_timed = isinstance(windows, TimeWindowAssigner)
        observed_from = window.start if state.closed_window_count else open_window.first_clock_value
        # A live run has also observed the idle time up to its watermark.
        observed_until = max(state.max_clock_value, state.watermark.closed_before if state.watermark else 0)
        return WindowMetadata(
            index=state.closed_window_count,
            first_event=open_window.first_position,
            events=open_window.event_count,
            start=format_iso_time(window.start) if is_timed else None,
            end=format_iso_time(window.end) if is_timed else None,
            full=windows.is_full(window, observed_from, observed_until),
        )

    def _apply_budgets(self, accumulators: PolicyAccumulators, *, is_late: bool = False) -> PolicyAccumulators:
        """Resolve the hindsight optimum and the bounds of one window. Late events have no budget to spend."""
        bidders = {}
        for policy_id, bidder in accumulators.iter_bidders(self.plan):
            campaign = self.plan.reported_bidders[policy_id].campaign
            bidders[policy_id.stored_name] = bidder.close_window(replace(campaign, budget=0) if is_late else campaign)
        return replace(accumulators, bidders=bidders)

    def _compute_window_metrics(self, accumulators: PolicyAccumulators) -> dict[PolicyId, WindowMetrics]:
        bidder_metrics = self._compute_bidder_metrics(accumulators, self.state.closed_totals.bidders)
        return {**self._compute_floor_metrics(accumulators), **bidder_metrics}

    def _compute_bidder_metrics(
        self, accumulators: PolicyAccumulators, earlier_totals: Mapping[str, ScenarioAccumulators]
    ) -> dict[PolicyId, WindowMetrics]:
        metrics_by_policy: dict[PolicyId, WindowMetrics] = {}
        for policy_id, window in accumulators.iter_bidders(self.plan):
            bidder = self.plan.reported_bidders[policy_id]
            earlier = earlier_totals.get(policy_id.stored_name, window)
            has_scenarios = bool(window.worst_case.hidden_price_count or earlier.worst_case.hidden_price_count)
            metrics_by_policy[policy_id] = window.compute_window_metrics(
                bidder.campaign, has_scenarios=has_scenarios, is_static=not bidder.is_adaptive
            )
        return metrics_by_policy

    def _compute_cumulative_metrics(self, totals: PolicyAccumulators) -> dict[PolicyId, TotalMetrics]:
        metrics_by_policy: dict[PolicyId, TotalMetrics] = {**self._compute_floor_metrics(totals)}
        for policy_id, accumulators in totals.iter_bidders(self.plan):
            bidder = self.plan.reported_bidders[policy_id]
            metrics_by_policy[policy_id] = accumulators.compute_cumulative_metrics(
                bidder.campaign,
                self._get_full_windows(policy_id),
                bidder.tuned_values,
                is_static=not bidder.is_adaptive,
            )
        return metrics_by_policy

    def _compute_floor_metrics(self, accumulators: PolicyAccumulators) -> dict[PolicyId, FloorMetrics]:
        metrics_by_policy = {}
        for policy_id, floor in accumulators.iter_floors(self.plan):
            metrics_by_policy[policy_id] = metrics = floor.compute_metrics()
            estimate = accumulators.floor_estimates.get(policy_id.get_decision_column())
            if estimate is not None and estimate.hidden_price_count:
                metrics["estimate"] = estimate.compute_estimate(floor.event_count)
        return metrics_by_policy

    def _get_full_windows(self, policy_id: PolicyId) -> ScenarioWindows:
        return self.state.full_windows.get(policy_id.stored_name) or ScenarioWindows()
