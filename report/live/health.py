"""Derives the state of a run from its metrics, its workers' reports and the broker's responses."""

from collections.abc import Sequence
from enum import Enum
from typing import Literal, NamedTuple

from bidreplay.engine.metrics.worker_status import REQUIRED_STEP_NAMES, StepStatus
from bidreplay.report.live.run_registry import WORKER_TIMEOUT_SECONDS, RunRegistry, TrackedRun, TrackedWorker
from bidreplay.report.live.wording import format_count, format_duration

SOURCE_STEP_NAME = "score"
"""The step that reads the live topic."""

_IDLE_TIMEOUT_SECONDS = 10
_STALL_TIMEOUT_SECONDS = 30

Severity = Literal["good", "neutral", "problem"]


class RunState(Enum):
    """The value is the state's label."""

    RUNNING = "Running"
    IDLE = "Idle"
    WAITING = "Waiting for events"
    FINISHED = "Finished"
    FAILED = "Failed"
    STOPPED = "Workers stopped"
    INCOMPLETE = "Worker missing"
    STALLED = "Stalled"
    SOURCE_UNREACHABLE = "Source unreachable"
    NO_UPDATES = "No updates"
    BROKER_UNREACHABLE = "Broker unreachable"
    LOADING = "Loading"
    NO_RUNS = "No runs yet"
    UNKNOWN_RUN = "Unknown run"

    @property
    def is_active(self) -> bool:
        """Whether the run processes events as they arrive."""
        return self in {RunState.RUNNING, RunState.IDLE, RunState.WAITING}

    @property
    def severity(self) -> Severity:
        if self is RunState.RUNNING:
            return "good"
        is_neutral = self.is_active or self in {RunState.FINISHED, RunState.LOADING, RunState.NO_RUNS}
        return "neutral" if is_neutral else "problem"


class Health(NamedTuple):
    state: RunState
    explanation: str


def assess_connection(registry: RunRegistry, now: float) -> Health | None:
    """Return the reason for which `registry` is not up to date, or None if it is."""
    if registry.contact_time is not None and not registry.is_broker_reachable(now):
        duration = format_duration(now - registry.contact_time)
        return Health(
            RunState.BROKER_UNREACHABLE,
            f"Kafka at {registry.broker_address} has not responded for {duration}. "
            "The figures are the last that arrived, and the state of the workers is unknown.",
        )
    if registry.is_loading:
        return Health(RunState.LOADING, "The stored metrics are being read.")
    return None


def assess_absence(registry: RunRegistry, run_id: str | None) -> Health:
    """Explain why there is no run to show. `run_id` is the run that was requested, if any."""
    if run_id is not None and run_id == registry.only_run_id:
        return Health(RunState.UNKNOWN_RUN, f'No run has the id "{run_id}". Check --run and --prefix, or start it.')
    if run_id is not None and registry.only_run_id is not None:
        return Health(RunState.UNKNOWN_RUN, f'"{run_id}" is not shown, because watch follows only its --run.')
    if run_id is not None:
        return Health(
            RunState.UNKNOWN_RUN,
            f'No recent run has the id "{run_id}". Check the id, or start watch with --run to find an older run.',
        )
    if worker_count := sum(map(registry.is_running, registry.workers.values())):
        workers = format_count(worker_count, "worker is", "workers are")
        return Health(RunState.NO_RUNS, f"{workers} ready, and no replay has been published.")
    return Health(RunState.NO_RUNS, "No worker is running. A run appears here when it starts.")


def assess_run(registry: RunRegistry, run: TrackedRun, now: float) -> Health:
    """Return the state of `run`. That of an unfinished run is known only while the broker responds."""
    progress = run.metrics.progress
    if progress and "error" in progress:
        return Health(RunState.FAILED, f"The replay failed: {progress['error']}")
    if run.metrics.is_finished:
        return Health(RunState.FINISHED, "The replay has ended, and its figures are final.")
    if connection_health := assess_connection(registry, now):
        return connection_health

    workers = registry.find_workers(run)
    if not workers:
        return _assess_updates(run, now)
    running_workers = list(filter(registry.is_running, workers))
    if problem := _find_missing_step(workers, running_workers, now):
        return problem
    # After an outage, the workers first send the reports that they wrote during it.
    if now - registry.reconnect_time > WORKER_TIMEOUT_SECONDS and (problem := _find_blocked_step(run, running_workers)):
        return problem
    return _assess_traffic(run, running_workers, now)


def select_default_run(registry: RunRegistry, runs: Sequence[TrackedRun], now: float) -> TrackedRun | None:
    """Return the latest of `runs` that is running, or else that is active, or else the last of them."""

    def get_priority(run: TrackedRun) -> tuple[bool, bool, float]:
        state = assess_run(registry, run, now).state
        return state is RunState.RUNNING, state.is_active, run.sequence_number if state.is_active else 0

    return max(reversed(runs), key=get_priority, default=None)


def list_assigned_steps(workers: Sequence[TrackedWorker]) -> list[tuple[str, StepStatus]]:
    """Return the name and the status of each step of `workers` that has partitions."""
    return [(name, step) for worker in workers for name, step in worker.status["steps"].items() if step["partitions"]]


def _assess_updates(run: TrackedRun, now: float) -> Health:
    """Assess a run whose workers send no status: they are of an earlier version, or the topic is missing."""
    if run.update_time is None:
        return Health(RunState.WAITING, "The run has published no totals yet.")
    if now - run.update_time <= WORKER_TIMEOUT_SECONDS:
        return Health(RunState.RUNNING, "The figures are up to date.")
    return Health(
        RunState.NO_UPDATES,
        f"The run has published nothing for {format_duration(now - run.update_time)}, and no worker reports on it. "
        "Its workers have probably stopped.",
    )


def _find_missing_step(workers: list[TrackedWorker], running_workers: list[TrackedWorker], now: float) -> Health | None:
    running_steps = {name for worker in running_workers for name in worker.status["steps"]}
    missing_steps = [name for name in REQUIRED_STEP_NAMES if name not in running_steps]
    if not missing_steps:
        return None
    subject = "No worker is running."
    if running_workers:
        subject = f"No worker runs the {' and '.join(missing_steps)} step{'s' if len(missing_steps) > 1 else ''}."
    former_workers = [worker for worker in workers if worker.status["steps"].keys() & missing_steps]
    if not former_workers:
        options = " ".join(f"--only {name}" for name in missing_steps)
        return Health(RunState.INCOMPLETE, f"{subject} Start one with {options}.")
    last_worker = former_workers[-1]
    age = format_duration(now - last_worker.report_time)
    if last_worker.status["error"]:
        return Health(RunState.STOPPED, f"{subject} The last one failed {age} ago: {last_worker.status['error']}")
    cause = f"was shut down {age} ago" if last_worker.status["stopped"] else f"has not reported for {age}"
    return Health(RunState.STOPPED, f"{subject} The last one {cause}. The run continues when a worker restarts.")


def _find_blocked_step(run: TrackedRun, running_workers: list[TrackedWorker]) -> Health | None:
    for name, step in list_assigned_steps(running_workers):
        if step["lag"] is None and name == SOURCE_STEP_NAME and run.source_topic is not None:
            explanation = f'A worker is running, but cannot get the offsets of the topic "{run.source_topic}".'
            return Health(RunState.SOURCE_UNREACHABLE, explanation)
        if step["stalled_seconds"] >= _STALL_TIMEOUT_SECONDS:
            duration = format_duration(step["stalled_seconds"])
            explanation = f"The {name} step has unread records, but has read none for {duration}. Check its worker."
            return Health(RunState.STALLED, explanation)
    return None


def _assess_traffic(run: TrackedRun, running_workers: list[TrackedWorker], now: float) -> Health:
    if not run.metrics.position:
        return Health(RunState.WAITING, f"The workers are running. {_explain_empty_run(run)}")
    if run.source_topic is None:
        has_backlog = any(step["lag"] for _, step in list_assigned_steps(running_workers))
        idle_seconds = 0 if has_backlog else now - (run.advance_time or now)
        idle_subject = "the publisher has sent no event"
    else:
        # The other steps also read heartbeats. They are busy only if they have a backlog.
        source_steps = [step for name, step in list_assigned_steps(running_workers) if name == SOURCE_STEP_NAME]
        idle_seconds = min((step["idle_seconds"] for step in source_steps), default=0)
        idle_subject = f'the topic "{run.source_topic}" has had no new record'
    is_advancing = bool(run.compute_event_rate(now))
    if idle_seconds < _IDLE_TIMEOUT_SECONDS or is_advancing:
        return Health(RunState.RUNNING, "The workers are processing events.")
    return Health(RunState.IDLE, f"The workers are running, but {idle_subject} for {format_duration(idle_seconds)}.")


def _explain_empty_run(run: TrackedRun) -> str:
    progress = run.metrics.progress
    if progress and "join" in progress and progress["join"]["backlog"]:
        return f"{format_count(progress['join']['backlog'], 'record waits', 'records wait')} for win notices."
    if progress and (counts := progress["events"]) and counts["read"]:
        return (
            f"They have read {format_count(counts['read'], 'record')}, of which {counts['filtered']:,} were filtered "
            f"out and {counts['rejected']:,} rejected."
        )
    if run.source_topic is None:
        return "The first events have not been processed yet."
    return f'No event from the topic "{run.source_topic}" has been processed yet.'
