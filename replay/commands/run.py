"""The `run` command: replays a log in the calling process."""

from collections.abc import Sequence

from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.replay.experiment_loader import ExperimentSource
from bidreplay.replay.ingest.log import LogSource
from bidreplay.replay.ingest.spool import DEFAULT_BATCH_SIZE
from bidreplay.replay.job import ReplayJob
from bidreplay.replay.local_runner import replay_locally
from bidreplay.replay.output.atomic import StrPath
from bidreplay.replay.output.run_directory import RunSession
from bidreplay.replay.walk_forward import replay_walk_forward
from bidreplay.report.summary import Summary


def run(
    logs: LogSource,
    experiment: ExperimentSource = None,
    model: StrPath | None = None,
    *,
    out: StrPath | None = None,
    by: Sequence[str] = (),
    retrain: str | None = None,
    progress: Progress = ignore_progress,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> Summary:
    """Replay a log in the calling process, and write a run directory.

    Args:
        logs: The log to replay.
        experiment: The policies and settings. The default is the model's experiment, or one derived from the log.
        model: A model directory. If a policy needs one and it is None, the first half of the log trains a model and
            the second half is replayed.
        out: The run directory to create. The default is a new directory under `runs/`.
        by: Columns or expressions by which to break the results down, in addition to `report.by`.
        retrain: A duration such as "1d". Each such period is then replayed with a model that was trained on the period
            before it. The first period is replayed with `model`, or only trains one if `model` is None.
        progress: Receives progress updates.
        batch_size: The maximum number of events in a batch. It does not affect any result.

    Returns:
        The content of the run's `summary.json`.
    """
    job = ReplayJob.open(logs, experiment, model, by)
    session = RunSession(job, out, progress)
    if retrain is None:
        with session.open() as writer:
            replay_locally(writer, progress, batch_size)
    else:
        replay_walk_forward(job, session, retrain, progress, batch_size)
    return session.summary
