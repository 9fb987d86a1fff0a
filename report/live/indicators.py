"""The figures that show how a run is doing right now: its rate, lag, workers and remaining budgets."""

from collections.abc import Iterator
from typing import NamedTuple

from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.metrics.records import is_bidder_metrics
from bidreplay.report.formatting import MISSING_VALUE, format_amount
from bidreplay.report.live.health import SOURCE_STEP_NAME, assess_connection, list_assigned_steps
from bidreplay.report.live.run_registry import RATE_WINDOW_SECONDS, RunRegistry, TrackedRun, TrackedWorker
from bidreplay.report.live.wording import format_clock_time, format_count, format_duration
from bidreplay.report.price_basis import format_basis_suffix

_RECENT_STOP_SECONDS = 600


class Indicator(NamedTuple):
    label: str
    value: str
    note: str


class RemainingBudget(NamedTuple):
    """Amounts are in the run's currency."""

    name: str
    """The bidder's name, with the basis of its spend unless that is exact."""
    period: str
    remaining: float
    budget: float

    @property
    def remaining_share(self) -> float:
        return self.remaining / self.budget if self.budget else 0

    def format_remaining(self) -> str:
        """Format the remaining amount with as many decimals as the budget has."""
        decimals = len(format_amount(self.budget).partition(".")[2])
        return f"{self.remaining:,.{decimals}f}"


def list_indicators(registry: RunRegistry, run: TrackedRun, now: float) -> list[Indicator]:
    """Return the indicators of `run`. A finished run has only its last update."""
    last_update = Indicator("Last update", MISSING_VALUE, "No figures yet")
    if run.update_time is not None:
        age = f"{format_duration(now - run.update_time)} ago"
        last_update = Indicator("Last update", age, format_clock_time(run.update_time, now))
    if run.metrics.is_finished:
        return [last_update]
    if assess_connection(registry, now):
        return [last_update, *(Indicator(label, MISSING_VALUE, "Unknown") for label in ("Events", "Lag", "Workers"))]
    workers = registry.find_workers(run)
    running_workers = list(filter(registry.is_running, workers))
    return [
        last_update,
        _describe_rate(run, now, has_stopped=bool(workers) and not running_workers),
        _describe_lag(run, running_workers),
        _describe_workers(workers, running_workers, now),
    ]


def iter_remaining_budgets(run_metrics: RunMetrics) -> Iterator[RemainingBudget]:
    """Yield what each bidder and portfolio of an unfinished run has left, in the open window and in its flight."""
    for policy, record in run_metrics.totals.items():
        totals, open_window = record["figures"], record["open_window"]
        if run_metrics.is_finished or policy.is_implicit or not is_bidder_metrics(totals):
            continue
        name = f"Portfolio {policy.name}" if policy.is_portfolio else policy.name
        name += format_basis_suffix(totals)
        if totals["budget"] is not None:
            # Between two windows, the next one has its whole budget.
            window_spend = open_window["spend"] if open_window and is_bidder_metrics(open_window) else 0
            yield RemainingBudget(name, "this window", max(totals["budget"] - window_spend, 0.0), totals["budget"])
        if "flight" in totals and (lifetime_budget := totals["flight"]["budget"]) is not None:
            yield RemainingBudget(name, "the flight", max(lifetime_budget - totals["spend"], 0.0), lifetime_budget)


def format_budget_heading(run_metrics: RunMetrics) -> str:
    currency = run_metrics.metadata["setting"]["currency"] if run_metrics.metadata else None
    return f"Remaining budget in {currency}" if currency else "Remaining budget"


def _describe_rate(run: TrackedRun, now: float, *, has_stopped: bool) -> Indicator:
    rate = 0 if has_stopped else run.compute_event_rate(now)
    if rate is None:
        return Indicator("Events", MISSING_VALUE, "Measuring the rate")
    value = format_amount(round(rate) if rate >= 10 or not rate else rate)
    note = "The workers have stopped" if has_stopped else f"In the last {RATE_WINDOW_SECONDS} s"
    return Indicator("Events", f"{value} per second", note)


def _describe_lag(run: TrackedRun, running_workers: list[TrackedWorker]) -> Indicator:
    source_lags, batch_lags = [], []
    for name, step in list_assigned_steps(running_workers):
        if name == SOURCE_STEP_NAME and run.source_topic is not None:
            source_lags.append(step["lag"])
        else:
            batch_lags.append(step["lag"])
    main_lags = batch_lags if run.source_topic is None else source_lags
    if not main_lags or None in main_lags:
        return Indicator("Lag", MISSING_VALUE, "No worker measures it")
    batches = format_count(sum(lag or 0 for lag in batch_lags), "batch", "batches")
    if run.source_topic is None:
        return Indicator("Lag", batches, "Queued for the workers")
    records = format_count(sum(lag or 0 for lag in source_lags), "record")
    return Indicator("Lag", records, f"And {batches} between steps")


def _describe_workers(workers: list[TrackedWorker], running_workers: list[TrackedWorker], now: float) -> Indicator:
    if not workers:
        return Indicator("Workers", MISSING_VALUE, "None has reported")
    stop_ages = [now - worker.report_time for worker in workers if worker not in running_workers]
    recent_stop_count = sum(age <= _RECENT_STOP_SECONDS for age in stop_ages)
    if recent_stop_count:
        note = f"{recent_stop_count} stopped in the last {format_duration(_RECENT_STOP_SECONDS)}"
    else:
        note = f"Last report {format_duration(now - workers[-1].report_time)} ago"
    return Indicator("Workers", f"{len(running_workers)} running", note)
