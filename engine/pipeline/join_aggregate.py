"""Extends the aggregate step of a live run, so that clicks and conversions revise its windows and totals.

A revision is a batch of settled events in which a notice has set the click or the conversion to 1. Its effect is the
difference between the totals of those events with and without the flag. Accumulators are integers, so the result
equals that of a replay whose log had the flag from the start.
"""

import zlib
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter, with_config

from bidreplay.engine.core.arrays import get_optional_column, to_numpy
from bidreplay.engine.core.columns import LATE_COLUMN, TIME_COLUMN, PolicyId, Scenario
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import EndOfStream
from bidreplay.engine.core.notices import (
    POSITION_COLUMN,
    REQUEST_STREAM,
    REVISED_COLUMNS,
    SEQUENCE_COLUMN,
    JoinBatch,
    JoinProgress,
)
from bidreplay.engine.core.stored import STORED_FORMAT
from bidreplay.engine.core.windows import CountWindowAssigner
from bidreplay.engine.metrics.bidder_scenarios import ScenarioAccumulators
from bidreplay.engine.metrics.join_schema import JoinMetrics, NoticeMetrics
from bidreplay.engine.metrics.records import MetricsRecord, WindowMetadata, WindowMetrics, WindowRecord
from bidreplay.engine.metrics.segments import EVENT_COUNT_KEY
from bidreplay.engine.pipeline.aggregate import MetricsAggregator
from bidreplay.engine.pipeline.settled_batch import PolicyAccumulators, SettledBatch

MAX_PROVISIONAL_WINDOWS = 20_000
"""Beyond this many closed windows that can still be revised, the oldest become final before their timeout."""

_BidderChanges = dict[str, dict[Scenario, Counter[str]]]
"""The amounts to add to fields of `BidderAccumulator`, by `PolicyId.stored_name` and scenario."""


@with_config(STORED_FORMAT)
@dataclass(frozen=True)
class _ClosedWindow:
    metadata: WindowMetadata
    bidders: dict[str, ScenarioAccumulators]
    bidders_with_scenarios: list[str]
    """The bidders that had met a hidden price when the window closed."""

    @classmethod
    def decode(cls, text: str) -> Self:
        return _WINDOW_ADAPTER.validate_json(zlib.decompress(b64decode(text)))  # type: ignore[return-value]

    def encode(self) -> str:
        return b64encode(zlib.compress(_WINDOW_ADAPTER.dump_json(self))).decode()


_WINDOW_ADAPTER = TypeAdapter(_ClosedWindow)


@dataclass
class ProvisionalWindow:
    """A closed window that notices can still revise."""

    end_position: int
    """All of the window's events precede this position."""
    content: str
    """The encoded `_ClosedWindow`, which a checkpoint copies without serializing it again."""
    revision: int = 0


@dataclass
class JoinAggregationState:
    progress: dict[str, JoinProgress] = field(default_factory=dict)
    """The latest progress of each joining step."""
    progress_positions: dict[str, int] = field(default_factory=dict)
    """The position of the aggregate step when it applied each entry of `progress`."""
    last_sequence_numbers: dict[str, int] = field(default_factory=dict)
    """The sequence number of the last revised event, by notice type."""
    windows: dict[int, ProvisionalWindow] = field(default_factory=dict)
    """The provisional windows by start, in closing order."""
    revised_starts: list[int] = field(default_factory=list)
    """The provisional windows that have changed since their last record."""
    skipped_ranges: list[tuple[int, int]] = field(default_factory=list)
    """The start and stop positions of events that expired before they were aggregated. They cannot be revised."""
    revision: int = 0
    """The number of revisions and progress messages that have been applied."""
    evicted_count: int = 0
    totals_position: int | None = None
    """The position of the last totals that were published."""
    has_stale_totals: bool = False
    has_stale_details: bool = False


@dataclass(kw_only=True)
class JoinAggregator(MetricsAggregator):
    """Aggregates a run that joins the notices of `notice_types`."""

    notice_types: Sequence[str]
    join_state: JoinAggregationState

    def add_batch(self, batch: EventBatch) -> Iterator[WindowRecord]:
        if batch.start > self.state.position:
            self.join_state.skipped_ranges.append((self.state.position, batch.start))
        return super().add_batch(batch)

    def apply_revision(self, revision: JoinBatch) -> None:
        """Apply the events of `revision` that are not repeats. The step's next progress publishes the result."""
        state, join_state = self.state, self.join_state
        last_sequence_number = join_state.last_sequence_numbers.get(revision.stream, -1)
        positions = to_numpy(revision.rows, POSITION_COLUMN)
        is_new = (to_numpy(revision.rows, SEQUENCE_COLUMN) > last_sequence_number) & (positions < state.position)
        for start, stop in join_state.skipped_ranges:
            is_new &= (positions < start) | (positions >= stop)
        rows = revision.rows.filter(is_new)
        if not len(rows):
            return
        join_state.last_sequence_numbers[revision.stream] = int(to_numpy(rows, SEQUENCE_COLUMN)[-1])
        join_state.revision += 1
        join_state.has_stale_totals = join_state.has_stale_details = True
        before = SettledBatch(self.plan, set_flag(rows, REVISED_COLUMNS[revision.stream], 0))
        after = SettledBatch(self.plan, rows)

        old_measures = before.compute_segment_measures()
        changes = {
            name: np.subtract(values, old_measures[name], dtype=np.int64)
            for name, values in after.compute_segment_measures().items()
        }
        splits = after.list_measure_splits()
        state.blocks.revise_events(to_numpy(rows, POSITION_COLUMN), changes, splits)
        changes[EVENT_COUNT_KEY] = np.zeros(len(rows), np.int64)
        for name, column in after.iter_segment_columns():
            state.segments[name].add_batch(column, changes, splits)
        state.diagnostics -= before.accumulate_diagnostics() - after.accumulate_diagnostics()

        window_starts = self._find_window_starts(rows)
        for window_start, window_changes in _sum_changes(before, after, window_starts).items():
            self._revise_window(window_start, window_changes)

    def apply_progress(self, progress: JoinProgress) -> Iterator[MetricsRecord]:
        """Yield the windows that were revised or are now final, and the totals if they or the counts have changed."""
        join_state = self.join_state
        previous = join_state.progress.get(progress.stream)
        if previous is not None and progress.sequence_number <= previous.sequence_number:
            return
        previous_metrics = self._compute_join_metrics()
        join_state.progress[progress.stream] = progress
        join_state.revision += 1
        yield from self._emit_revised_windows()
        if previous_metrics["final_position"] < self._get_final_position() == self.state.position:
            join_state.has_stale_details = True  # The details of final totals must cover every event.

        if join_state.totals_position != self.state.position:
            return  # The watermark that follows the latest events will publish the totals.
        # Details are large. While events arrive, each closing window publishes them, and revisions wait for that.
        is_idle = join_state.progress_positions.get(progress.stream) == self.state.position
        join_state.progress_positions[progress.stream] = self.state.position
        if join_state.has_stale_details and is_idle and not join_state.has_stale_totals:
            join_state.has_stale_details = False
            self.state.last_details = (-1, 0)
            yield from self.emit_totals()
        elif join_state.has_stale_totals:
            yield from self.emit_totals()
        elif self._compute_join_metrics() != previous_metrics:
            yield self._add_join_metrics(self._create_progress_record(None))

    def emit_totals(self, end: EndOfStream | None = None) -> Iterator[MetricsRecord]:
        self.join_state.has_stale_totals = False
        self.join_state.totals_position = self.state.position
        yield from map(self._add_join_metrics, super().emit_totals(end))

    def _create_window_records(
        self, start: int, metadata: WindowMetadata, accumulators: PolicyAccumulators
    ) -> Iterator[WindowRecord]:
        is_final = self.state.position <= self._get_final_position() or not accumulators.bidders
        if not is_final:
            earlier = self.state.closed_totals.bidders
            names = [name for name, totals in earlier.items() if totals.worst_case.hidden_price_count]
            content = _ClosedWindow(metadata, accumulators.bidders, names).encode()
            self.join_state.windows[start] = ProvisionalWindow(self.state.position, content)
        for record in super()._create_window_records(start, metadata, accumulators):
            is_floor = PolicyId.from_record(record["side"], record["policy"]).side == "floors"
            record["revision"], record["final"] = 0, is_final or is_floor
            yield record

    def _find_window_starts(self, rows: pa.RecordBatch) -> list[int | None]:
        """Return the start of each event's window, or None if the event was late."""
        windows = self.plan.context.windows
        clock_values = to_numpy(rows, POSITION_COLUMN if isinstance(windows, CountWindowAssigner) else TIME_COLUMN)
        is_late = get_optional_column(rows, LATE_COLUMN)
        is_on_time = np.ones(len(rows), bool) if is_late is None else ~is_late
        starts = np.full(len(rows), None)
        for window, indices in windows.group_by_window(clock_values, is_on_time):
            starts[indices] = window.start
        return list(starts)

    def _revise_window(self, start: int | None, changes: _BidderChanges) -> None:
        """Apply `changes` wherever the window that begins at `start` has been added."""
        state, join_state = self.state, self.join_state

        def revise_bidders(bidders: dict[str, ScenarioAccumulators]) -> dict[str, ScenarioAccumulators]:
            return bidders | {name: bidders[name].revise(bidder_changes) for name, bidder_changes in changes.items()}

        if start in state.open_windows:
            open_window = state.open_windows[start]
            bidders = revise_bidders(open_window.accumulators.bidders)
            open_window.accumulators = replace(open_window.accumulators, bidders=bidders)
            return
        state.closed_totals = replace(state.closed_totals, bidders=revise_bidders(state.closed_totals.bidders))
        if start not in join_state.windows:
            return
        window = _ClosedWindow.decode(join_state.windows[start].content)
        bidders = revise_bidders(window.bidders)
        if window.metadata["full"]:
            for name in changes:
                state.full_windows[name] = state.full_windows[name].revise_window(window.bidders[name], bidders[name])
        join_state.windows[start].content = replace(window, bidders=bidders).encode()
        if start not in join_state.revised_starts:
            join_state.revised_starts.append(start)

    def _emit_revised_windows(self) -> Iterator[WindowRecord]:
        join_state, final_position = self.join_state, self._get_final_position()
        final_starts: list[int] = []
        for start, entry in join_state.windows.items():
            is_evicted = len(join_state.windows) - len(final_starts) > MAX_PROVISIONAL_WINDOWS
            if entry.end_position > final_position and not is_evicted:
                break
            join_state.evicted_count += entry.end_position > final_position
            final_starts.append(start)
        for start in final_starts:
            yield from self._create_revised_records(join_state.windows.pop(start), is_final=True)
        for start in join_state.revised_starts:
            if start in join_state.windows:
                yield from self._create_revised_records(join_state.windows[start], is_final=False)
        join_state.revised_starts = []

    def _create_revised_records(self, entry: ProvisionalWindow, *, is_final: bool) -> Iterator[WindowRecord]:
        entry.revision += 1
        window = _ClosedWindow.decode(entry.content)
        earlier = {name: self.state.closed_totals.bidders[name] for name in window.bidders_with_scenarios}
        metrics: dict[PolicyId, WindowMetrics] = self._compute_bidder_metrics(
            PolicyAccumulators(bidders=window.bidders), earlier
        )
        for record in self._to_window_records(window.metadata, metrics):
            record["revision"], record["final"] = entry.revision, is_final
            yield record

    def _get_final_position(self) -> int:
        """Return the position before which no event can be revised. The last joining step accounts for the others."""
        revising_types = [notice_type for notice_type in REVISED_COLUMNS if notice_type in self.notice_types]
        if not revising_types:
            return self.state.position
        progress = self.join_state.progress.get(revising_types[-1])
        return progress.final_position if progress else 0

    def _add_join_metrics(self, record: MetricsRecord) -> MetricsRecord:
        record["revision"] = self.join_state.revision
        if record["kind"] == "progress":
            record["join"] = self._compute_join_metrics()
        return record

    def _compute_join_metrics(self) -> JoinMetrics:
        progress = self.join_state.progress
        counts_by_type = {name: counts for entry in progress.values() for name, counts in entry.notices.items()}
        return JoinMetrics(
            backlog=progress[REQUEST_STREAM].backlog if REQUEST_STREAM in progress else 0,
            final_position=self._get_final_position(),
            evicted=self.join_state.evicted_count + sum(entry.evicted_count for entry in progress.values()),
            notices={
                name: NoticeMetrics(**asdict(counts), pending=counts.pending)  # type: ignore[typeddict-item]
                for name, counts in counts_by_type.items()
            },
        )


def _sum_changes(
    before: SettledBatch, after: SettledBatch, window_starts: Sequence[int | None]
) -> dict[int | None, _BidderChanges]:
    """Return how the bidders' totals differ between two versions of the same events, by the start of their window."""
    changes: dict[int | None, _BidderChanges] = {}
    for old, new in zip(before.iter_win_amounts(), after.iter_win_amounts(), strict=True):
        for name, amounts in new.amounts.items():
            differences = np.subtract(amounts, old.amounts[name], dtype=np.int64)
            for row in np.flatnonzero(new.is_won & (differences != 0)).tolist():
                bidder_changes = changes.setdefault(window_starts[row], {}).setdefault(new.stored_name, {})
                bidder_changes.setdefault(new.scenario, Counter())[name] += int(differences[row])
    return changes


def set_flag(rows: pa.RecordBatch, name: str, value: int) -> pa.RecordBatch:
    """Return `rows` with `value` in every row of the int8 column `name`."""
    return rows.set_column(rows.schema.get_field_index(name), name, pa.array(np.full(len(rows), value, np.int8)))
