"""The `run --kafka` command: starts worker processes, replays a log through them, and writes the run directory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.engine.core.tagged_json import encode_tagged_json
from bidreplay.engine.errors import InputError, ReplayFailedError
from bidreplay.engine.experiment.requirements import check_model_present
from bidreplay.replay.defaults import DEFAULT_PREFIX, DEFAULT_STALL_TIMEOUT
from bidreplay.replay.experiment_loader import ExperimentSource
from bidreplay.replay.ingest.log import LogSource
from bidreplay.replay.job import PreparedReplay, ReplayJob
from bidreplay.replay.output.atomic import StrPath
from bidreplay.replay.output.run_directory import RunSession
from bidreplay.replay.publisher import publish_replay
from bidreplay.replay.result_consumer import ResultConsumer
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.topics import EVENT_PARTITION_COUNT, TopicSet
from bidreplay.report.summary import Summary

_START_TIMEOUT_SECONDS = 300
_STOP_TIMEOUT_SECONDS = 15
_POLL_INTERVAL_SECONDS = 0.05


def run(
    logs: LogSource,
    experiment: ExperimentSource = None,
    model: StrPath | None = None,
    *,
    kafka: str,
    workers: int = 1,
    prefix: str = DEFAULT_PREFIX,
    replication_factor: int | None = None,
    out: StrPath | None = None,
    by: Sequence[str] = (),
    patience: float = DEFAULT_STALL_TIMEOUT,
    progress: Progress = ignore_progress,
) -> Summary:
    """Replay a log through Kafka, and return its summary. The results equal those of `replay.run`.

    Args:
        logs: The log files.
        experiment: A TOML file or its tables. The default is the experiment that `model` was trained for.
        model: The model directory.
        kafka: Bootstrap servers as HOST:PORT, separated by commas.
        workers: The number of worker processes to start, up to 12. With 0, workers must already be running.
        prefix: The prefix of topic and consumer group names.
        replication_factor: The replication factor of new topics, or None for the broker's default.
        out: The run directory to create. The default is a new directory under runs/.
        by: Columns by which the report breaks the metrics down.
        patience: The seconds without progress after which the call raises `ReplayFailedError`.
        progress: A callback that receives progress updates.
    """
    if not 0 <= workers <= EVENT_PARTITION_COUNT:
        raise InputError(
            f"--workers must be between 0 and {EVENT_PARTITION_COUNT}, the number of partitions, got {workers}."
        )
    cluster = Cluster(kafka, prefix, replication_factor)
    job = ReplayJob.open(logs, experiment, model, by)
    if not workers:
        check_model_present(job.experiment, job.log.schema, job.model_info)
    cluster.check_connection()
    session = RunSession(job, out, progress)
    with session.open() as run_writer:
        replay = run_writer.replay
        topics = TopicSet.from_experiment(prefix, replay.experiment, replay.model_info)
        cluster.create_topics(topics.get_required_topics())
        with (
            _start_workers(workers, cluster, replay, progress) as processes,
            cluster.open_consumer(topics["settled"], topics["metrics"], from_beginning=False) as consumer,
        ):

            def on_poll(position: int) -> None:
                progress("Replaying", position, replay.counts.replayed)
                if processes and not any(process.is_alive for process in processes):
                    raise processes[0].create_exit_error()

            result_consumer = ResultConsumer(consumer, topics, run_writer.run_id, patience, run_writer, on_poll)
            publish_replay(cluster, replay, result_consumer)
            result_consumer.wait_for_end()
    return session.summary


class _WorkerProcess:
    """A child process that runs `bidreplay.agents.__main__`, whose docstring describes the protocol.

    The worker stops when its standard input closes, so it cannot outlive this process, even after SIGKILL.
    """

    def __init__(self, output_path: Path) -> None:
        self._output_path = output_path
        self._is_ready = False
        read_descriptor, write_descriptor = os.pipe()
        os.set_blocking(read_descriptor, False)
        self._readiness_pipe = os.fdopen(read_descriptor, "rb", buffering=0)
        with os.fdopen(write_descriptor, "wb"), output_path.open("wb") as output_file:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bidreplay.agents", str(write_descriptor)],
                stdin=subprocess.PIPE,
                stdout=output_file,
                stderr=output_file,
                pass_fds=[write_descriptor],
                bufsize=0,
            )
        assert self._process.stdin is not None
        self.stdin = self._process.stdin

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def poll_readiness(self) -> bool:
        """Return whether the worker has joined its consumer group. Raise `ReplayFailedError` if it has exited."""
        if not self.is_alive:
            raise self.create_exit_error()
        self._is_ready = self._is_ready or bool(self._readiness_pipe.read(1))
        return self._is_ready

    def create_exit_error(self) -> ReplayFailedError:
        last_output_line = self._output_path.read_text("utf-8", "replace").strip().rpartition("\n")[-1]
        detail = f": {last_output_line}" if last_output_line else "."
        return ReplayFailedError(f"a worker exited with status {self._process.returncode}{detail}")

    def wait_or_kill(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._readiness_pipe.close()


@contextmanager
def _start_workers(
    worker_count: int, cluster: Cluster, replay: PreparedReplay, progress: Progress
) -> Iterator[list[_WorkerProcess]]:
    serve_arguments = {
        "experiment": dict(replay.experiment.tables),
        "model": str(replay.model.path) if replay.model else None,
        "kafka": cluster.address,
        "prefix": cluster.prefix,
    }
    processes: list[_WorkerProcess] = []
    with (
        tempfile.TemporaryDirectory(prefix="bidreplay-") as temp_directory,
        ExitStack() as wait_stack,
        ExitStack() as stdin_stack,  # This stack exits first, so that the workers shut down in parallel.
    ):
        for index in range(worker_count):
            process = _WorkerProcess(Path(temp_directory, f"worker-{index}.txt"))
            processes.append(process)
            wait_stack.callback(process.wait_or_kill)
            stdin_stack.enter_context(process.stdin)
            process.stdin.write(encode_tagged_json(serve_arguments).encode() + b"\n")
        if processes:
            _wait_until_ready(processes, progress)
        yield processes


def _wait_until_ready(processes: list[_WorkerProcess], progress: Progress) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while True:
        ready_count = sum(process.poll_readiness() for process in processes)
        progress("Starting workers", ready_count, len(processes))
        if ready_count == len(processes):
            return
        if time.monotonic() > deadline:
            raise ReplayFailedError(
                f"the workers did not join their consumer group within {_START_TIMEOUT_SECONDS} s. Check the broker."
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
