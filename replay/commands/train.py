"""The `train` command: fits the predictors that an experiment needs."""

from pathlib import Path

from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.models.storage import Model
from bidreplay.replay.experiment_loader import ExperimentSource
from bidreplay.replay.ingest.log import LogSource
from bidreplay.replay.job import ReplayJob
from bidreplay.replay.output.atomic import StrPath, create_output_directory


def train(
    logs: LogSource, experiment: ExperimentSource = None, *, out: StrPath, progress: Progress = ignore_progress
) -> Model:
    """Fit the predictors that an experiment needs, and write a model directory.

    Args:
        logs: The training log. Its last sixth is held out for validation.
        experiment: The policies to train for. The default is an experiment derived from the log.
        out: The model directory to create.
        progress: Receives progress updates.

    Returns:
        The trained model. Pass its `path` as the `model` argument of the other functions.
    """
    job = ReplayJob.open(logs, experiment, None)
    with create_output_directory(Path(out)) as staging_directory:
        job.train(staging_directory, progress)
    return Model.open(Path(out))
