"""Renders the runs on a metrics topic for the terminal output of `watch`."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.report.formatting import format_amount
from bidreplay.report.live.health import (
    Health,
    RunState,
    Severity,
    assess_absence,
    assess_connection,
    assess_run,
    select_default_run,
)
from bidreplay.report.live.overview import Overview
from bidreplay.report.live.run_registry import RunRegistry, TrackedRun
from bidreplay.report.live.wording import format_clock_time
from bidreplay.report.results import RunResults
from bidreplay.report.row_counts import format_row_counts
from bidreplay.report.terminal.summary import render_results

_STYLES: dict[Severity, str] = {"good": "bold green", "neutral": "bold", "problem": "bold red"}
_MAX_LISTED_RUN_COUNT = 5
_MAX_LISTED_BUDGET_COUNT = 10


@dataclass
class WatchView:
    """A renderable for rich's `Live` with the health and the results of one unfinished run."""

    registry: RunRegistry
    _run_id: str | None = None
    _announced_states: dict[str | None, RunState] = field(default_factory=dict)
    """The last state that was announced for each run, and under None for the connection or the lack of runs."""

    def announce_changes(self, now: float) -> list[Text]:
        """Select the run to show. Return a line for that if it is another run, and for each change of state."""
        registry = self.registry
        if registry.is_loading and registry.is_broker_reachable(now):
            return []
        connection_health = assess_connection(registry, now)
        lines = [] if connection_health else self._select_run(now)
        healths: dict[str | None, Health] = {
            run.id: assess_run(registry, run, now)
            for run in registry.runs.values()
            if not (connection_health or run.metrics.is_finished)
        }
        if not healths and (connection_health or not registry.runs):
            healths[None] = connection_health or assess_absence(registry, registry.only_run_id)
        elif not healths and self._announced_states.get(None) is RunState.BROKER_UNREACHABLE:
            lines.append(Text(f"Kafka at {registry.broker_address} responds again."))
        for run_id, health in healths.items():
            if self._announced_states.get(run_id) is not health.state:
                lines.append(_render_health(registry.runs[run_id] if run_id else None, health))
        self._announced_states = {run_id: health.state for run_id, health in healths.items()}
        return [Text.assemble((f"{format_clock_time(now, now)}  ", "dim"), line) for line in lines]

    def render_overview(self, now: float) -> RenderableType:
        with self.registry.lock:
            overview = Overview.from_registry(self.registry, self._run_id or self.registry.only_run_id, now)
            run = overview.run
            if run is None or run.metrics.is_finished:
                if overview.entries and assess_connection(self.registry, now) is None:
                    return Text("Waiting for the next run...")
                return _render_health(None, overview.health)
            parts = [_render_health(run, overview.health), *_iter_overview_parts(overview)]
            return Group(*parts, Text(), render_run(run.metrics)) if overview.has_results else Group(*parts)

    def __rich__(self) -> RenderableType:
        return self.render_overview(time.time())

    def _select_run(self, now: float) -> list[Text]:
        """Keep the current run while it is active, and otherwise change to one that is."""
        registry = self.registry
        current_run = registry.runs.get(self._run_id or "")
        current_state = assess_run(registry, current_run, now).state if current_run else None
        if current_state is not None and current_state.is_active:
            return []
        best_run = select_default_run(
            registry, [run for run in registry.runs.values() if not run.metrics.is_finished], now
        )
        if best_run is None:
            return []
        has_problem = current_run is not None and not current_run.metrics.is_finished
        if has_problem and not assess_run(registry, best_run, now).state.is_active:
            return []
        self._run_id = best_run.id
        if current_run is None or current_state is None:
            return []
        previous = f"{_format_run_name(current_run)} ({current_state.value.lower()})"
        return [Text(f"Now showing {_format_run_name(best_run)} in place of {previous}.", "bold")]


def _format_run_name(run: TrackedRun) -> str:
    return run.id if run.name == run.id else f"{run.name} [{run.id}]"


def _render_health(run: TrackedRun | None, health: Health) -> Text:
    subject = f"{_format_run_name(run)}: " if run else ""
    return Text.assemble(subject, (f"{health.state.value}.", _STYLES[health.state.severity]), f" {health.explanation}")


def _iter_overview_parts(overview: Overview) -> Iterator[RenderableType]:
    grid = Table.grid(padding=(0, 2))
    for indicator in overview.indicators:
        grid.add_row(Text(indicator.label), Text(indicator.value, "bold"), Text(indicator.note, "dim"))
    budgets = sorted(overview.budgets, key=lambda budget: budget.remaining_share)
    for index, budget in enumerate(budgets[:_MAX_LISTED_BUDGET_COUNT]):
        amounts = f"{budget.format_remaining()} of {format_amount(budget.budget)}"
        label = "" if index else overview.budget_heading
        grid.add_row(Text(label), Text(amounts, "bold"), Text(f"{budget.name}, for {budget.period}"))
    if len(budgets) > _MAX_LISTED_BUDGET_COUNT:
        grid.add_row("", "", Text(f"and {len(budgets) - _MAX_LISTED_BUDGET_COUNT} with more left", "dim"))
    yield grid
    other_runs = [f"{run.name} ({state.value.lower()})" for run, state in overview.entries if run is not overview.run]
    if len(other_runs) > _MAX_LISTED_RUN_COUNT:
        other_runs[_MAX_LISTED_RUN_COUNT:] = [f"and {len(other_runs) - _MAX_LISTED_RUN_COUNT} more"]
    if other_runs:
        yield Text(f"Other runs: {', '.join(other_runs)}")


def render_run(run_metrics: RunMetrics) -> Group:
    """Render a run's progress, recommendations, metric tables and verdicts."""
    if run_metrics.progress and "error" in run_metrics.progress:
        return Group(Text(f"Run {run_metrics.run_id} failed: {run_metrics.progress['error']}", "red"))
    status = ", finished" if run_metrics.is_finished else " so far"
    parts: list[RenderableType] = [Text(f"Run {run_metrics.run_id}: {run_metrics.position:,} events{status}", "bold")]
    progress = run_metrics.progress
    if progress and progress["events"]:
        counts = [format_row_counts(progress["events"], run_metrics.parse_experiment()), f"{progress['late']:,} late"]
        if expired_count := progress.get("expired"):
            counts.append(f"{expired_count:,} expired")
        parts.append(Text(", ".join(counts)))
    return Group(*parts, *render_results(RunResults.from_run_metrics(run_metrics)))
