"""Collects what the live page and the terminal show above a run's results."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from bidreplay.report.live.health import Health, RunState, assess_absence, assess_connection, assess_run
from bidreplay.report.live.indicators import (
    Indicator,
    RemainingBudget,
    format_budget_heading,
    iter_remaining_budgets,
    list_indicators,
)
from bidreplay.report.live.run_registry import RunRegistry, TrackedRun


class RunEntry(NamedTuple):
    """A run in the list of runs."""

    run: TrackedRun
    state: RunState


@dataclass(frozen=True)
class Overview:
    """The health of one run at one time, and the state of every run.

    Attributes:
        run: The selected run, or None if there is none or it is unknown.
        entries: Every run. Active runs come first and finished runs last, each from the latest to the earliest.
    """

    run: TrackedRun | None
    health: Health
    entries: list[RunEntry]
    indicators: list[Indicator]
    budget_heading: str
    budgets: list[RemainingBudget]

    @classmethod
    def from_registry(cls, registry: RunRegistry, run_id: str | None, now: float) -> Self:
        """Describe the run `run_id`. The caller must hold the registry's lock."""
        entries = [RunEntry(run, assess_run(registry, run, now).state) for run in registry.runs.values()]
        entries.sort(
            key=lambda entry: (not entry.state.is_active, entry.run.metrics.is_finished, -entry.run.sequence_number)
        )
        connection_health = assess_connection(registry, now)
        run = None if run_id is None or registry.is_loading else registry.runs.get(run_id)
        if run is None:
            return cls(None, connection_health or assess_absence(registry, run_id), entries, [], "", [])
        return cls(
            run,
            connection_health or assess_run(registry, run, now),
            entries,
            list_indicators(registry, run, now),
            format_budget_heading(run.metrics),
            list(iter_remaining_budgets(run.metrics)),
        )

    @property
    def has_results(self) -> bool:
        """Whether the run has figures to show. Verdicts and advice mean nothing before the first event."""
        metrics = self.run.metrics if self.run else None
        if metrics is None or metrics.metadata is None or metrics.progress is None:
            return False
        has_every_policy = metrics.totals.keys() == metrics.details.keys()
        return metrics.position > 0 and has_every_policy and "error" not in metrics.progress
