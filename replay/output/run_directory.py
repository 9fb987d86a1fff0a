"""Writes and reads a run directory. docs/formats.md describes its files."""

import csv
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from bidreplay.engine.analysis.breakdowns import compute_breakdowns
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.core.csv_escape import escape_csv_formula
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.errors import InputError
from bidreplay.engine.metrics.records import MetricsRecord, to_window_row
from bidreplay.replay.job import PreparedReplay, ReplayJob
from bidreplay.replay.output.atomic import StrPath, create_output_directory, generate_run_id
from bidreplay.replay.output.checksums import OutcomeChecksums
from bidreplay.replay.output.parquet_writers import DecisionWriter, WindowWriter
from bidreplay.report.results import RunResults
from bidreplay.report.summary import SUMMARY_VERSION, PeriodInfo, RunInfo, Summary
from bidreplay.report.web.render import render_report

WINDOWS_FILENAME = "windows.parquet"
DECISIONS_DIRECTORY = "decisions"
_SUMMARY_FILENAME = "summary.json"
_METRICS_FILENAME = "metrics.json"
_CHECKSUMS_FILENAME = "checksums.json"
_REPORT_FILENAME = "report.html"
_SEGMENTS_FILENAME = "segments.csv"

_SEGMENTS_HEADER = ("side", "policy", "baseline", "measure", "column", "value", "events", "own", "of_baseline")
_WINDOWS_PER_READ = 4096


@dataclass(frozen=True)
class RunWriter:
    """Receives a replay's settled batches and metrics records, from this process or from Kafka."""

    replay: PreparedReplay
    run_id: str
    run_metrics: RunMetrics
    _decision_writer: DecisionWriter
    _window_writer: WindowWriter
    periods: list[PeriodInfo] = field(default_factory=list)
    """The periods that have been replayed, if the model is retrained."""
    checksums: OutcomeChecksums = field(default_factory=OutcomeChecksums)

    def add_decisions(self, settled_batch: EventBatch) -> None:
        """Write the floors, bids and costs of a batch. Batches must arrive in position order."""
        self._decision_writer.add_batch(settled_batch)
        self.checksums.add_batch(settled_batch)

    def add_records(self, records: Iterable[MetricsRecord]) -> None:
        """Add records to `run_metrics`, and write the window records. Each window must arrive only once."""
        for record in records:
            if record["kind"] == "window":
                row = to_window_row(record)
                self._window_writer.add_row(row)
                self.run_metrics.add_window(row)
            else:
                self.run_metrics.add_record(record)


class RunSession:
    """One run of a job into the new directory `out`, which defaults to `runs/RUN_ID`."""

    summary: Summary
    """Set when the block of `open` or `record_replay` has succeeded."""

    def __init__(self, job: ReplayJob, out: StrPath | None, progress: Progress) -> None:
        self._job = job
        self._progress = progress
        self._run_id = generate_run_id()
        self._output_directory = Path("runs", self._run_id) if out is None else Path(out)
        self._start_time = time.perf_counter()

    def create_directory(self) -> AbstractContextManager[Path]:
        """Return a context with a staging directory, which becomes the run directory if the block succeeds."""
        return create_output_directory(self._output_directory)

    @contextmanager
    def open(self) -> Iterator[RunWriter]:
        """Prepare the job's replay, and yield a writer for its results. The directory is created only on success."""
        with (
            self.create_directory() as staging_directory,
            self._job.prepare_replay(staging_directory, self._progress) as replay,
            self.record_replay(replay, staging_directory) as writer,
        ):
            yield writer

    @contextmanager
    def record_replay(self, replay: PreparedReplay, directory: Path) -> Iterator[RunWriter]:
        """Yield a writer into the existing `directory`, and afterwards write the report and the summary there."""
        run_metrics = RunMetrics(self._run_id, replay.in_sample)
        with (
            closing(DecisionWriter(directory / DECISIONS_DIRECTORY)) as decision_writer,
            closing(WindowWriter(directory / WINDOWS_FILENAME)) as window_writer,
        ):
            writer = RunWriter(replay, self._run_id, run_metrics, decision_writer, window_writer)
            yield writer
        (directory / _METRICS_FILENAME).write_text(json.dumps(run_metrics.get_latest_records()), "utf-8")
        (directory / _CHECKSUMS_FILENAME).write_text(json.dumps(writer.checksums.by_column), "utf-8")
        write_report(directory, run_metrics)
        _write_segments(directory / _SEGMENTS_FILENAME, run_metrics)
        self.summary = self._build_summary(replay, run_metrics)
        if writer.periods:
            self.summary["periods"] = writer.periods
            self.summary["run"]["model"] = writer.periods[-1]["model"]
        (directory / _SUMMARY_FILENAME).write_text(json.dumps(self.summary, indent=2, allow_nan=False) + "\n", "utf-8")

    def _build_summary(self, replay: PreparedReplay, run_metrics: RunMetrics) -> Summary:
        device = run_metrics.progress["device"] if run_metrics.progress else None
        run_info = RunInfo(
            id=self._run_id,
            seconds=round(time.perf_counter() - self._start_time, 3),
            device=device or "CPU",
            folder=str(self._output_directory),
            logs=[str(path) for path in self._job.log.paths],
            model=replay.model.manifest.id if replay.model else None,
            bidreplay=version("bidreplay"),
        )
        results = RunResults.from_run_metrics(run_metrics)
        return Summary(
            version=SUMMARY_VERSION,
            events=asdict(replay.counts),
            auction=replay.schema.auction,
            shading=replay.experiment.auction.shading,
            in_sample=replay.in_sample,
            currency=replay.provenance.currency,
            note=replay.provenance.note,
            trained_on=replay.provenance.training_event_count,
            recommendations=results.recommendations,
            verdicts=results.verdicts,
            floors=run_metrics.get_metrics("floors"),
            bidders=run_metrics.get_metrics("bidders"),
            portfolios=run_metrics.get_metrics("portfolios"),
            baselines=run_metrics.get_metrics("baselines"),
            experiment=json.loads(to_json(dict(replay.experiment.tables), inf_nan_mode="strings")),
            run=run_info,
        )


@contextmanager
def translate_read_errors(directory: Path) -> Iterator[None]:
    """Raise `InputError` for any error with which the block fails to read the run in `directory`."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise InputError(f"{directory} is damaged ({error}). Copy it again, or repeat the replay.") from None


def read_summary(directory: Path) -> Summary:
    """Read the summary of a finished run. Raise `InputError` if it is unfinished, damaged or of a newer format."""
    if not (directory / _SUMMARY_FILENAME).is_file():
        raise InputError(
            f"{directory} is not a finished run: it has no {_SUMMARY_FILENAME}. Pass a directory that `run` created."
        )
    with translate_read_errors(directory):
        summary: Summary = json.loads((directory / _SUMMARY_FILENAME).read_bytes())
        if summary["version"] > SUMMARY_VERSION:
            raise InputError(f"{directory} is in run format {summary['version']}. Upgrade bidreplay to open it.")
    return summary


def read_run_metrics(directory: Path) -> RunMetrics:
    """Read the metrics of a finished run. This raises the same errors as `read_summary`."""
    summary = read_summary(directory)
    with translate_read_errors(directory):
        run_metrics = RunMetrics(summary["run"]["id"], summary["in_sample"])
        for record in json.loads((directory / _METRICS_FILENAME).read_bytes()):
            run_metrics.add_record(record)
        for batch in pq.ParquetFile(directory / WINDOWS_FILENAME).iter_batches(_WINDOWS_PER_READ):
            for row in batch.to_pylist():
                run_metrics.add_window(row)
    return run_metrics


def read_checksums(directory: Path) -> dict[str, int]:
    """Read the checksums of a run's outcomes, by column. A run of version 0.1.0 has none."""
    path = directory / _CHECKSUMS_FILENAME
    with translate_read_errors(directory):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def write_report(directory: Path, run_metrics: RunMetrics) -> Path:
    """Render the HTML report into a run directory, replacing any that is there, and return its path."""
    path = directory / _REPORT_FILENAME
    path.write_text(render_report(run_metrics), "utf-8")
    return path


def _write_segments(path: Path, run_metrics: RunMetrics) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_SEGMENTS_HEADER)
        writer.writerows(_iter_segment_rows(run_metrics))


def _iter_segment_rows(run_metrics: RunMetrics) -> Iterator[Sequence[object]]:
    for breakdown in compute_breakdowns(run_metrics):
        side, policy_name = breakdown.policy.record_side, breakdown.policy.name
        baseline_name = breakdown.baseline.name if breakdown.baseline else ""
        for column_name, segments in breakdown.columns.items():
            for segment in segments:
                labels = [side, policy_name, baseline_name, breakdown.measure.name, column_name, segment.value]
                values = [segment.event_count, segment.policy_value, segment.baseline_value]
                yield [*map(escape_csv_formula, labels), *values]
