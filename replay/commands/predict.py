"""The `predict` command: gives floors and bids for requests that have no outcomes."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, overload

import pyarrow as pa

from bidreplay.engine.core.events import RowCounts
from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.replay.experiment_loader import ExperimentSource
from bidreplay.replay.ingest.log import LogSource
from bidreplay.replay.ingest.rejections import REJECTED_FILENAME, RejectionWriter
from bidreplay.replay.ingest.tables import ArrowStreamable
from bidreplay.replay.output.atomic import StrPath, check_output_file, stage_new_file
from bidreplay.replay.output.table_files import check_table_suffix, write_table_file
from bidreplay.replay.prediction_job import PredictionJob

_logger = logging.getLogger("bidreplay")


@overload
def predict(
    logs: LogSource,
    experiment: ExperimentSource = None,
    model: StrPath | None = None,
    *,
    out: StrPath,
    progress: Progress = ignore_progress,
) -> RowCounts: ...


@overload
def predict(
    logs: LogSource,
    experiment: ExperimentSource = None,
    model: StrPath | None = None,
    *,
    out: None = None,
    progress: Progress = ignore_progress,
) -> Any: ...


def predict(
    logs: LogSource,
    experiment: ExperimentSource = None,
    model: StrPath | None = None,
    *,
    out: StrPath | None = None,
    progress: Progress = ignore_progress,
) -> Any:
    """Compute each policy's floor or bid for requests that have no outcomes.

    No policy learns and no budget is charged, so every request is decided as at the start of a run. Use `Decider` to
    feed outcomes back.

    Args:
        logs: The requests, in any log format. Outcome columns are not read.
        experiment: The policies and settings. The default is the model's experiment.
        model: A model directory, if a policy needs one.
        out: The file to create, whose name ends in `.parquet` or `.csv`. Any rejected rows are written to a file of the
            same name with `.rejected.csv` appended.
        progress: Receives progress updates.

    Returns:
        With `out`, the row counts, in which `replayed` is the number of decided requests. Otherwise the decisions, in
        the order of the input and in the columns of a run's `decisions/` except the costs. They are a pandas or Polars
        DataFrame if `logs` is one, and otherwise an Arrow table. If `logs` is a table, the result has its rows and its
        index, and a row that was filtered or rejected is null.
    """
    if out is not None:
        check_table_suffix(Path(out))
        check_output_file(Path(out))
        check_output_file(get_rejected_path(Path(out)))
    job = PredictionJob.open(logs, experiment, model)
    with TemporaryDirectory(prefix="bidreplay-") as directory:
        rejections = RejectionWriter(Path(directory))
        if out is None:
            return _predict_table(job, logs, rejections, progress)
        with stage_new_file(Path(out)) as staging_path:
            write_table_file(staging_path, Path(out).suffix, job.iter_decisions(rejections, progress))
            if rejections.count:
                with stage_new_file(get_rejected_path(Path(out))) as rejected_path:
                    Path(directory, REJECTED_FILENAME).copy(rejected_path)
        return job.get_counts(rejections)


def get_rejected_path(output_path: Path) -> Path:
    """Return the path to which `predict` writes the rejected rows, given its `out`."""
    return output_path.with_name(f"{output_path.name}.{REJECTED_FILENAME}")


def _predict_table(job: PredictionJob, logs: LogSource, rejections: RejectionWriter, progress: Progress) -> Any:
    decisions = pa.Table.from_batches(list(job.iter_decisions(rejections, progress)))
    for summary in rejections.summarize_reasons():
        _logger.warning("warning: %d rejected rows have no decision. The first: %s", summary["rows"], summary["first"])
    if not isinstance(logs, ArrowStreamable):
        return decisions
    decisions = decisions.take(job.find_row_positions())
    libraries = {base_class.__module__.partition(".")[0] for base_class in type(logs).__mro__}
    source: Any = logs
    if "pandas" in libraries:
        return decisions.to_pandas().set_axis(source.index)
    return type(source)(decisions) if "polars" in libraries else decisions
