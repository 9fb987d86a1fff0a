"""The input of every replay and of training: a log, an experiment and a model that are checked against each other."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Self

import pyarrow as pa

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.arrays import resize_batches
from bidreplay.engine.core.columns import PAID_COLUMN, ColumnGroup
from bidreplay.engine.core.events import EventBatch, RowCounts, select_features
from bidreplay.engine.core.parallel import map_parallel
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.defaults import with_default_policies
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.experiment.requirements import ModelInfo, get_replay_predictors, get_served_features
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.metrics.provenance import Provenance
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.pipeline import MIN_TRAINING_EVENTS, TrainingLog, train_model
from bidreplay.models.storage import Model
from bidreplay.replay.compatibility import (
    check_currency,
    check_price_unit,
    check_required_roles,
    check_role_meanings,
    is_in_sample,
)
from bidreplay.replay.experiment_loader import ExperimentSource, load_experiment
from bidreplay.replay.ingest.log import LogReader, LogSource, SpooledEvents
from bidreplay.replay.ingest.rejections import RejectionWriter
from bidreplay.replay.ingest.spool import DEFAULT_BATCH_SIZE
from bidreplay.replay.logged_test import TEST_NOTE, describe_logged_test


@dataclass(frozen=True)
class PreparedReplay:
    """A job whose log is spooled and whose policies are tuned. It is valid within `ReplayJob.prepare_replay`."""

    experiment: Experiment
    schema: LogSchema
    model: Model | None
    plan: ExecutionPlan
    events: SpooledEvents
    in_sample: bool
    """True if the log overlaps the model's training log."""
    provenance: Provenance

    @property
    def model_info(self) -> ModelInfo | None:
        return self.model.info if self.model else None

    @property
    def required_predictors(self) -> dict[str, PredictorSpec]:
        return get_replay_predictors(self.experiment, self.schema, self.model_info)

    @property
    def counts(self) -> RowCounts:
        """The log's row counts. Events that trained the replay's own model count as filtered."""
        counts = self.events.counts
        training_count = self.provenance.training_event_count
        return replace(counts, replayed=counts.replayed - training_count, filtered=counts.filtered + training_count)

    def iter_batches(self, batch_size: int = DEFAULT_BATCH_SIZE) -> Iterator[EventBatch]:
        """Yield the events to replay in batches of at most `batch_size`, with their features encoded for the model."""
        training_count = self.provenance.training_event_count

        def prepare_batch(batch: EventBatch) -> EventBatch:
            # A log that trained its own model was spooled before the encoder existed.
            rows = encode_features(self.model, batch.rows) if training_count else batch.rows
            return EventBatch(batch.start, rows.drop_columns([PAID_COLUMN]))

        # Every step has a fixed cost for each batch, so the remainders of the spool's blocks are merged.
        parts = (batch.rows for batch in self.events.iter_batches(training_count, size=batch_size))
        batches = map(EventBatch, count(step=batch_size), resize_batches(parts, batch_size), strict=False)
        return map_parallel(prepare_batch, batches) if training_count else map(prepare_batch, batches)

    def with_experiment(self, experiment: Experiment) -> Self:
        """Return a replay of the same events for an experiment that reads the same columns and predictors."""
        return replace(self, experiment=experiment, plan=_build_plan(experiment, self.schema, self.model))


@dataclass(frozen=True)
class ReplayJob:
    """An open log with its experiment and model. Only the head of each log file has been read."""

    log: LogReader
    experiment: Experiment
    model: Model | None

    @classmethod
    def open(
        cls,
        logs: LogSource,
        source: ExperimentSource,
        model_directory: str | os.PathLike[str] | None,
        by: Sequence[str] = (),
        *,
        use_default_policies: bool = True,
    ) -> Self:
        """Open a job's inputs, and run every check that does not need the log's rows.

        Args:
            logs: The log.
            source: The experiment, or None for the model's.
            model_directory: The model, or None.
            by: Columns to append to the experiment's `report.by`.
            use_default_policies: Whether an experiment with no policies gets the defaults for this log.
        """
        model = None if model_directory is None else Model.open(Path(model_directory))
        experiment = load_experiment(source, model).with_breakdowns(by)
        log = LogReader.open(logs, experiment)
        experiment = log.experiment  # It includes any roles that were guessed.
        if use_default_policies and not experiment.policies:
            has_features = any(log.mappings[0].select_features(experiment.log.features).values())
            experiment = with_default_policies(experiment, log.schema.roles, has_features=has_features)
        return cls(log, experiment, model)

    def __post_init__(self) -> None:
        check_required_roles(self.log, self.experiment)
        if self.experiment.log.features is not None:
            self._select_training_features()  # Raises InputError for an invalid log.features.
        if self.model is not None:
            self.model.check_predictors(self.required_predictors.values(), self.experiment.origin)
            for mapping in self.log.mappings:
                check_role_meanings(
                    self.experiment, self.log.schema, self.model, mapping.file.columns, mapping.file.roles
                )
                mapping.check_features(self._get_served_features(), f"the model {self.model.path} takes as a feature")

    @property
    def model_info(self) -> ModelInfo | None:
        return self.model.info if self.model else None

    @property
    def required_predictors(self) -> dict[str, PredictorSpec]:
        return self.experiment.get_required_predictors(self.log.schema)

    @property
    def is_model_missing(self) -> bool:
        """True if the experiment requires a model and the job has none."""
        return self.model is None and self.experiment.requires_model(self.log.schema)

    @contextmanager
    def prepare_replay(self, output_directory: Path, progress: Progress) -> Iterator[PreparedReplay]:
        """Spool the log and tune the policies. Rejected rows are written to `output_directory`.

        If a required model is missing, one is trained on the first half of the log into `output_directory / "model"`,
        and only the second half is replayed.
        """
        prepare = self._prepare_with_training if self.is_model_missing else self._prepare_without_training
        with prepare(output_directory, progress) as replay:
            yield replay

    def train(self, model_directory: Path, progress: Progress) -> None:
        """Train a model on the whole log, and write it to the existing `model_directory`."""
        with self.read_training_events(model_directory, progress) as events:
            self.train_model(model_directory, events, events.iter_batches(), events.counts.replayed, progress)

    @contextmanager
    def _prepare_without_training(self, output_directory: Path, progress: Progress) -> Iterator[PreparedReplay]:
        plan = _build_plan(self.experiment, self.log.schema, self.model)
        features = self._get_served_features()
        encode = partial(encode_features, self.model)
        with self.log.read_events(
            features, RejectionWriter(output_directory), progress, transform=encode, audits_features=False
        ) as events:
            check_currency(f"{self.log.paths[0]}", events.currency, self.experiment, self.model)
            events.check_bidders_have_events()
            uses_model = plan.price_model is not None or self.experiment.requires_model(self.log.schema)
            if self.model is not None and uses_model:
                check_price_unit(f"{self.log.paths[0]}", events.spool.logged_spend, self.model)
            in_sample = self.model is not None and is_in_sample(self.log, events, self.model)
            provenance = self.create_provenance(events, training_count=0)
            yield PreparedReplay(self.experiment, self.log.schema, self.model, plan, events, in_sample, provenance)

    @contextmanager
    def _prepare_with_training(self, output_directory: Path, progress: Progress) -> Iterator[PreparedReplay]:
        with self.read_training_events(output_directory, progress) as events:
            events.check_bidders_have_events()
            training_count = events.counts.replayed // 2
            if training_count < MIN_TRAINING_EVENTS:
                raise InputError(
                    f"{self.experiment.origin} needs a model, and {events.counts.replayed} events are too few to both "
                    f"train and replay. Use a log of at least {2 * MIN_TRAINING_EVENTS}, or pass a model with -m."
                )
            model_directory = output_directory / "model"
            model_directory.mkdir()
            batches = events.iter_batches(0, training_count)
            model = self.train_model(model_directory, events, batches, training_count, progress)
            plan = _build_plan(self.experiment, self.log.schema, model)
            provenance = self.create_provenance(events, training_count)
            yield PreparedReplay(
                self.experiment, self.log.schema, model, plan, events, in_sample=False, provenance=provenance
            )

    @contextmanager
    def read_training_events(self, output_directory: Path, progress: Progress) -> Iterator[SpooledEvents]:
        """Spool the log with the unencoded features that training selects from, and those of the job's model."""
        training_features = [name for names in self._select_training_features().values() for name in names]
        features = list(dict.fromkeys([*training_features, *self._get_served_features()]))
        with self.log.read_events(features, RejectionWriter(output_directory), progress) as events:
            check_currency(f"{self.log.paths[0]}", events.currency, self.experiment, self.model)
            yield events

    def train_model(
        self,
        model_directory: Path,
        events: SpooledEvents,
        batches: Iterable[EventBatch],
        event_count: int,
        progress: Progress,
    ) -> Model:
        """Train on `batches`, which hold `event_count` of `events` from position 0, into `model_directory`."""
        first_file = self.log.mappings[0].file
        has_automatic_features = self.experiment.log.features is None and first_file.features is None
        list_columns = first_file.list_columns | {name.lower() for name in self.experiment.log.lists}
        training_log = TrainingLog(
            batches,
            event_count,
            self.log.schema,
            self._select_training_features(),
            has_automatic_features,
            list_columns,
            events.currency,
            self.log.compute_file_digests(),
            events.counts.rejected,
            events.leakage.find_leaking_features() if has_automatic_features else {},
        )
        train_model(model_directory, training_log, self.experiment, self.required_predictors, progress)
        return Model.open(model_directory)

    def _select_training_features(self) -> dict[str, list[str]]:
        """Return the feature columns by group, and check that every log file has them."""
        first_mapping, *other_mappings = self.log.mappings
        feature_groups = first_mapping.select_features(self.experiment.log.features)
        features = [name for names in feature_groups.values() for name in names]
        for mapping in other_mappings:
            mapping.check_features(features, f"{first_mapping.file.path} has")
        return feature_groups

    def _get_served_features(self) -> list[str]:
        return get_served_features(self.experiment, self.log.schema, self.model_info)

    def create_provenance(self, events: SpooledEvents, training_count: int) -> Provenance:
        """Describe a replay of `events` without the first `training_count`."""
        log_name = _format_log_name(self.log.paths)
        notes = [self.log.mappings[0].file.note, events.conversions.note if events.conversions else None]
        test = describe_logged_test(self.log, events, self.experiment)
        note = " ".join(filter(None, [*notes, test and TEST_NOTE]))
        return Provenance(log_name, events.currency, note or None, training_count, test)


def _build_plan(experiment: Experiment, schema: LogSchema, model: Model | None) -> ExecutionPlan:
    return ExecutionPlan.build(experiment, schema, model.tuning_data if model else None)


def _format_log_name(paths: Sequence[Path]) -> str:
    if len(paths) <= 2:
        name = " and ".join(path.name for path in paths)
    else:
        name = f"{paths[0].name} and {len(paths) - 1} more files"
    # A file name that is not valid UTF-8 contains surrogates, which JSON cannot hold.
    return name.encode(errors="replace").decode()


def encode_features(model: Model | None, rows: pa.RecordBatch) -> pa.RecordBatch:
    """Replace each feature column with its indices in the model's vocabulary."""
    features = select_features(rows)
    if model is None or not features.num_columns:
        return rows
    indices = model.encoder.encode_indices(features)
    columns = {name: rows.column(name) for name in rows.schema.names if not ColumnGroup.FEATURE.contains(name)}
    columns |= {ColumnGroup.FEATURE.format_name(name): indices.column(name) for name in indices.schema.names}
    return pa.RecordBatch.from_pydict(columns)
