"""Streams a log of requests through the score and settle steps, in the order of its rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Integers
from bidreplay.engine.core.events import EventBatch, RowCounts
from bidreplay.engine.core.parallel import map_parallel
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.requirements import check_model_present, get_served_features
from bidreplay.engine.pipeline.prediction import PredictionProcessor, add_losing_outcomes
from bidreplay.engine.pipeline.score import score_batch
from bidreplay.models.inference.predictor_set import PredictorSet
from bidreplay.models.storage import Model
from bidreplay.replay.compatibility import check_currency
from bidreplay.replay.experiment_loader import ExperimentSource, load_experiment_and_model
from bidreplay.replay.ingest.file_conversion import convert_files
from bidreplay.replay.ingest.log import LogReader, LogSource, explain_storage_errors
from bidreplay.replay.ingest.rejections import RejectionWriter
from bidreplay.replay.ingest.request_logs import without_outcomes
from bidreplay.replay.ingest.role_guessing import add_role_columns, guess_role_columns
from bidreplay.replay.ingest.spool import DEFAULT_BATCH_SIZE, GROUP_COLUMN, Spool
from bidreplay.replay.job import ReplayJob
from bidreplay.replay.output.atomic import StrPath
from bidreplay.replay.output.parquet_writers import build_decision_rows

_GUESSED_ROLES = ("id", "time", "floor")
_BIDDER_ROLES = ("pctr", "pcvr", "value")


@dataclass
class PredictionJob:
    """An open log of requests with its experiment and model. Its decisions can be iterated once."""

    inputs: ReplayJob
    _read_count: int = 0
    _decided_count: int = 0
    _row_indices: list[Integers] = field(default_factory=list)
    """The index of each valid row. Like `_auction_keys`, it is kept only for an in-memory table."""
    _auction_keys: list[pa.Array] = field(default_factory=list)

    @classmethod
    def open(cls, logs: LogSource, source: ExperimentSource, model_directory: StrPath | None) -> Self:
        """Open the inputs, and run every check that does not need the log's rows."""
        experiment, model = load_experiment_and_model(source, model_directory, inherit_roles=False)
        log = LogReader.open(logs, without_outcomes(experiment))
        # A replay guesses roles only if it has to guess the price. The model shows whether its training did.
        training_columns = model.manifest.experiment.get("log", {}).get("columns", {}) if model else None
        guessed_columns = {
            role: column
            for role, column in guess_role_columns(log.mappings[0].file, log.experiment, is_proposal=True).items()
            if role in _GUESSED_ROLES and (training_columns is None or training_columns.get(role) == column)
        }
        if guessed_columns:
            guessed_log = LogReader.open(log.paths, add_role_columns(log.experiment, guessed_columns))
            log = replace(guessed_log, temp_directory=log.temp_directory)
        if model is not None:
            log = replace(log, schema=replace(log.schema, auction=experiment.auction.type or model.info.auction))
            _check_bidder_roles(log, model)
        check_model_present(log.experiment, log.schema, model.info if model else None)
        return cls(ReplayJob(log, log.experiment, model))

    def iter_decisions(self, rejections: RejectionWriter, progress: Progress) -> Iterator[pa.RecordBatch]:
        """Yield the decisions in input order. Raises `InputError` if too many rows are rejected, or none is left."""
        job = self.inputs
        processor = PredictionProcessor(job.experiment, job.log.schema, job.model.tuning_data if job.model else None)
        predictors = PredictorSet.from_model(job.model, job.required_predictors.values())
        batches = self._iter_batches(self._iter_requests(rejections, progress))
        for scored_batch in map_parallel(partial(score_batch, processor.plan, predictors), batches):
            yield build_decision_rows(processor.settle_batch(scored_batch), include_costs=False)
        if not self._decided_count:
            cause = f"log.where selects none of its {self._read_count:,} rows" if self._read_count else "it has no rows"
            raise InputError(f"{job.log.paths[0]} has no requests: {cause}.")

    def get_counts(self, rejections: RejectionWriter) -> RowCounts:
        filtered_count = self._read_count - self._decided_count - rejections.count
        return RowCounts(self._read_count, self._decided_count, filtered_count, rejections.count)

    def find_row_positions(self) -> pa.Array:
        """Return the position of the decision for each row of an in-memory table, or null if it has none."""
        positions = np.full(self._read_count, -1)
        row_indices = np.concatenate(self._row_indices)
        if self._auction_keys:  # Dictionary indices are in order of first appearance, as auctions are.
            positions[row_indices] = pc.dictionary_encode(pa.concat_arrays(self._auction_keys)).indices
        else:
            positions[row_indices] = np.arange(len(row_indices))
        return pa.array(positions, mask=positions < 0)

    def _iter_requests(self, rejections: RejectionWriter, progress: Progress) -> Iterator[pa.RecordBatch]:
        job, log = self.inputs, self.inputs.log
        model_info = job.model_info and replace(job.model_info, price_model=None)
        features = get_served_features(job.experiment, log.schema, model_info)
        for path, result in convert_files(log.mappings, job.experiment, log.schema.auction, features, progress, False):
            check_currency(f"{path}", result.currency, job.experiment, job.model)
            rejections.add_rows(path, result.rejected)
            self._read_count += result.row_count
            if log.temp_directory is not None:
                self._row_indices.append(result.line_numbers - 1)
                if log.mappings[0].group_by:
                    self._auction_keys.append(result.events[GROUP_COLUMN])
            yield add_losing_outcomes(result.events)
        rejections.check_rejected_fraction(self._read_count)

    def _iter_batches(self, requests: Iterator[pa.RecordBatch]) -> Iterator[EventBatch]:
        for rows in _group_bids(requests) if self.inputs.log.mappings[0].group_by else requests:
            for start in range(0, len(rows), DEFAULT_BATCH_SIZE):
                batch = EventBatch(self._decided_count, rows[start : start + DEFAULT_BATCH_SIZE])
                self._decided_count = batch.stop
                yield batch


def _check_bidder_roles(log: LogReader, model: Model) -> None:
    """Raise `InputError` if the requests lack a column on which the model's bidders were tuned."""
    missing_roles = sorted(model.info.roles.intersection(_BIDDER_ROLES) - log.schema.roles)
    if missing_roles and log.experiment.bidders:
        role = missing_roles[0]
        raise InputError(
            f'{log.paths[0]} has no column "{role}", on which the model {model.path} tuned its bidders. '
            f'Add it, or map a column to it with [log.columns] {role} = "...".'
        )


def _group_bids(bids: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield the first row of each auction."""
    with TemporaryDirectory(prefix="bidreplay-") as directory, explain_storage_errors():
        spool = Spool.write(Path(directory, "bids.arrows"), bids)
        if spool.event_count:
            yield from spool.group_bids_into_auctions()
