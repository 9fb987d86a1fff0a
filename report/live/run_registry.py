"""Tracks the runs and the workers of a cluster as their records arrive. Times are in Unix seconds."""

import re
import threading
from collections import deque
from dataclasses import dataclass, field

from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.metrics.records import MetricsMessage
from bidreplay.engine.metrics.worker_status import STATUS_INTERVAL_SECONDS, WorkerStatus

WORKER_TIMEOUT_SECONDS = 5 * STATUS_INTERVAL_SECONDS
"""A worker that has sent no status for this long counts as stopped."""
BROKER_TIMEOUT_SECONDS = 5
"""A broker that has not responded for this long counts as unreachable."""
RATE_WINDOW_SECONDS = 10

_MAX_RUN_COUNT = 50
_MAX_WORKER_COUNT = 1000
_GENERATED_RUN_ID_PATTERN = re.compile(r"(live-[0-9a-f]{12}|\d{8}-\d{6})-[0-9a-f]{6}")


@dataclass
class TrackedWorker:
    """The latest status of a worker."""

    status: WorkerStatus
    report_time: float
    deadline: float
    """The time by which the next status must arrive."""


@dataclass
class TrackedRun:
    """The metrics of a run, and the times at which they changed."""

    metrics: RunMetrics
    sequence_number: int
    """The order in which the runs appeared."""
    start_time: float
    """The time at which the run appeared, or 0 if it existed at start-up."""
    source_topic: str | None = None
    update_time: float | None = None
    """The time of the latest progress record."""
    update_count: int = 0
    advance_time: float | None = None
    """The time of the first progress record at the current position."""
    _positions: deque[tuple[float, int]] = field(default_factory=deque)
    """The Kafka timestamps and the positions of the latest progress records."""

    @property
    def id(self) -> str:
        return self.metrics.run_id

    @property
    def name(self) -> str:
        """The name that `--run` gave, and otherwise that of the live topic or the log."""
        if not _GENERATED_RUN_ID_PATTERN.fullmatch(self.id):
            return self.id
        log_name = self.metrics.metadata["setting"]["log"] if self.metrics.metadata else None
        return self.source_topic or log_name or self.id

    def record_update(self, timestamp: float, arrival_time: float) -> None:
        """Record that a progress record has been added to `metrics`."""
        self.update_count += 1
        self.update_time = arrival_time
        if not self._positions or self.metrics.position > self._positions[-1][1]:
            self.advance_time = arrival_time
        if self._positions and timestamp < self._positions[-1][0]:
            self._positions.clear()  # A worker with another clock has taken over.
        self._positions.append((timestamp, self.metrics.position))
        while len(self._positions) > 2 and self._positions[0][0] < timestamp - RATE_WINDOW_SECONDS:
            self._positions.popleft()

    def compute_event_rate(self, now: float) -> float | None:
        """Compute the recent events per second, or None until two updates have arrived."""
        if self.advance_time is None or not self.metrics.position or now - self.advance_time > RATE_WINDOW_SECONDS:
            return 0
        (first_time, first_position), (last_time, last_position) = self._positions[0], self._positions[-1]
        return (last_position - first_position) / (last_time - first_time) if last_time > first_time else None


@dataclass
class RunRegistry:
    """The most recently updated runs, and their workers. Hold `lock` while reading from another thread."""

    broker_address: str = ""
    only_run_id: str | None = None
    """The only run to track, or None for all."""
    runs: dict[str, TrackedRun] = field(default_factory=dict)
    """By id, ordered from the least to the most recently updated."""
    workers: dict[str, TrackedWorker] = field(default_factory=dict)
    """By id, in the same order."""
    is_loading: bool = True
    """Whether records that existed at start-up are still being read."""
    contact_time: float | None = None
    """The time of the broker's latest response."""
    reconnect_time: float = 0
    """The time of the broker's first response after its latest outage."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    _appearance_count: int = 0

    def add_message(self, message: MetricsMessage, timestamp: float = 0, arrival_time: float = 0) -> TrackedRun | None:
        """Add `message`, which has the Kafka timestamp `timestamp`. Return its run if this message finishes it."""
        if self.only_run_id not in {None, message.run}:
            return None
        with self.lock:
            run = self._find_or_add_run(message.run, arrival_time)
            self.runs[run.id] = self.runs.pop(run.id)
            was_finished = run.metrics.is_finished
            run.metrics.in_sample = message.in_sample
            run.metrics.add_record(message.record)
            if message.record["kind"] == "progress":
                run.record_update(timestamp, arrival_time)
            return run if run.metrics.is_finished and not was_finished else None

    def add_status(self, status: WorkerStatus, arrival_time: float) -> None:
        """Add a worker's status. The runs of a running worker are tracked even before they have metrics."""
        with self.lock:
            worker = TrackedWorker(status, arrival_time, arrival_time + WORKER_TIMEOUT_SECONDS)
            self.workers.pop(status["worker"], None)
            self.workers[status["worker"]] = worker
            if len(self.workers) > _MAX_WORKER_COUNT:
                del self.workers[next(iter(self.workers))]
            for run_id in status["runs"]:
                if run_id in self.runs or (self.is_running(worker) and self.only_run_id in {None, run_id}):
                    self._find_or_add_run(run_id, arrival_time).source_topic = status["source"]

    def record_contact(self, now: float) -> None:
        """Record a response of the broker. Workers cannot report during an outage, so their timeouts restart."""
        with self.lock:
            if not self.is_broker_reachable(now):
                self.reconnect_time = now
                for worker in filter(self.is_running, self.workers.values()):
                    worker.deadline = now + WORKER_TIMEOUT_SECONDS
            self.contact_time = now

    def is_broker_reachable(self, now: float) -> bool:
        return self.contact_time is None or now - self.contact_time <= BROKER_TIMEOUT_SECONDS

    def is_running(self, worker: TrackedWorker) -> bool:
        """Return whether `worker` was running at the broker's latest response."""
        return not worker.status["stopped"] and (self.contact_time or 0) <= worker.deadline

    def find_workers(self, run: TrackedRun) -> list[TrackedWorker]:
        """Return the workers of `run`, running or not, from the least to the most recent report."""
        workers = [worker for worker in self.workers.values() if run.id in worker.status["runs"]]
        # The score step has no state, so its workers do not know which replays they serve.
        replay_groups = {worker.status["group"] for worker in workers if worker.status["source"] is None}
        if replay_groups:
            return [worker for worker in self.workers.values() if worker.status["group"] in replay_groups]
        return workers

    def _find_or_add_run(self, run_id: str, arrival_time: float) -> TrackedRun:
        if run_id not in self.runs:
            self._appearance_count += 1
            start_time = 0 if self.is_loading else arrival_time
            self.runs[run_id] = TrackedRun(RunMetrics(run_id, in_sample=False), self._appearance_count, start_time)
            if len(self.runs) > _MAX_RUN_COUNT:
                del self.runs[next(iter(self.runs))]
        return self.runs[run_id]
