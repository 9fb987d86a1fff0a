"""A walk-forward backtest: each period of a log is replayed with a model that was trained on the period before it."""

import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from bidreplay.engine.core.columns import PAID_COLUMN
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import EndOfStream
from bidreplay.engine.core.parallel import map_parallel
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.core.time_settings import parse_duration_us
from bidreplay.engine.core.windows import TimeWindowAssigner, Window, format_iso_time
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.revisions import IncompatibleModelError, PlanRevision, RevisionParameters
from bidreplay.engine.pipeline.aggregate import AggregationState, MetricsAggregator
from bidreplay.engine.pipeline.revisions import score_with_revision, settle_with_revision
from bidreplay.engine.pipeline.settle_state import SettlementState
from bidreplay.models.pipeline import MIN_TRAINING_EVENTS
from bidreplay.models.storage import Model
from bidreplay.replay.compatibility import check_price_unit, is_in_sample
from bidreplay.replay.ingest.log import SpooledEvents, explain_storage_errors
from bidreplay.replay.ingest.spool import DEFAULT_BATCH_SIZE, Spool
from bidreplay.replay.job import PreparedReplay, ReplayJob, encode_features
from bidreplay.replay.local_runner import load_predictors, record_batches
from bidreplay.replay.output.run_directory import RunSession, RunWriter
from bidreplay.report.summary import PeriodInfo

_MODELS_DIRECTORY = "models"
_MIN_TRAINING_SHARE = 0.1
"""A model needs this share of the largest period's events, so that a few stray events do not train one."""

_logger = logging.getLogger("bidreplay")


class _Period(NamedTuple):
    window: Window
    spool: Spool


class _TunedModel(NamedTuple):
    model: Model
    parameters: RevisionParameters


def replay_walk_forward(job: ReplayJob, session: RunSession, period: str, progress: Progress, batch_size: int) -> None:
    """Replay the log of `job` into the run directory of `session`, and retrain the model after each `period`.

    The first period is replayed with the job's model. If there is none, that period only trains one.
    """
    duration_us = parse_duration_us(period)
    if not duration_us:
        raise InputError(f'--retrain must be a duration such as "1d" or "6h", got "{period}".')
    if "time" not in job.log.schema.roles:
        raise InputError(f"--retrain requires a time column, and {job.log.paths[0]} has none. Set log.columns.time.")
    with session.create_directory() as directory, job.read_training_events(directory, progress) as events:
        events.check_bidders_have_events()
        periods = _split_into_periods(events, TimeWindowAssigner(duration_us, job.experiment.window.timezone))
        trainer = _PeriodTrainer(job, events, periods, directory / _MODELS_DIRECTORY, progress)
        if job.model is None:
            first_index, first_model = trainer.train_first_model(period)
        else:
            check_price_unit(f"{job.log.paths[0]}", events.spool.logged_spend, job.model)
            first_index, first_model = 0, trainer.tune_model(job.model, None)

        provenance = job.create_provenance(events, _count_events(periods[:first_index]))
        note = f"The model was retrained every {period}, on the period before the one that it replayed."
        replay = PreparedReplay(
            job.experiment,
            job.log.schema,
            first_model.model,
            _create_revision(job, first_model).plan,
            events,
            in_sample=job.model is not None and is_in_sample(job.log, events, job.model),
            provenance=replace(provenance, note=" ".join(filter(None, [provenance.note, note]))),
        )
        with session.record_replay(replay, directory) as writer:
            runner = _PeriodRunner(job, writer, SettlementState(), AggregationState(), progress, batch_size)
            tuned_model = first_model
            for index in range(first_index, len(periods)):
                if index > first_index:
                    tuned_model = trainer.train_next_model(index, tuned_model)
                runner.replay_period(periods[index], tuned_model, is_last=index == len(periods) - 1)


@dataclass(frozen=True)
class _PeriodTrainer:
    job: ReplayJob
    events: SpooledEvents
    periods: Sequence[_Period]
    models_directory: Path
    progress: Progress

    def train_first_model(self, period: str) -> tuple[int, _TunedModel]:
        """Return the index of the first period before which a model can be trained, and that model."""
        error = InputError(
            f"--retrain {period} leaves nothing to replay: no period of the log follows {self._min_event_count:,} "
            "events to train on. Use a shorter period or a longer log, or pass a first model with -m."
        )
        for index in range(1, len(self.periods)):
            if _count_events(self.periods[:index]) < self._min_event_count:
                continue
            try:
                model = self._train_model(index, self.periods[:index])
            except InputError as training_error:
                error = training_error
            else:
                return index, self.tune_model(model, None)
        raise error

    def train_next_model(self, index: int, previous: _TunedModel) -> _TunedModel:
        """Return the model for the period `index`. It is `previous` if the periods before it give no usable model."""
        start_index = index - 1
        while start_index and _count_events(self.periods[start_index:index]) < self._min_event_count:
            start_index -= 1
        try:
            model = self._train_model(index, self.periods[start_index:index])
        except InputError as error:
            return self._keep_model(index, previous, error)
        try:
            return self.tune_model(model, previous.parameters)
        except IncompatibleModelError as error:
            shutil.rmtree(model.path)
            return self._keep_model(index, previous, error)

    def tune_model(self, model: Model, previous: RevisionParameters | None) -> _TunedModel:
        experiment, schema = self.job.experiment, self.job.log.schema
        parameters = RevisionParameters.tune(experiment, schema, model.manifest.id, model.tuning_data, previous)
        return _TunedModel(model, parameters)

    @property
    def _min_event_count(self) -> int:
        largest_count = max(period.spool.event_count for period in self.periods)
        return max(MIN_TRAINING_EVENTS, int(_MIN_TRAINING_SHARE * largest_count))

    def _train_model(self, index: int, training_periods: Sequence[_Period]) -> Model:
        # The directory is named for the start of the period that the model replays, in a form that Windows accepts.
        directory = self.models_directory / format_iso_time(self.periods[index].window.start).replace(":", "")
        directory.mkdir(parents=True)
        batches = _iter_batches(training_periods, 0, DEFAULT_BATCH_SIZE)
        try:
            return self.job.train_model(directory, self.events, batches, _count_events(training_periods), self.progress)
        except InputError:
            shutil.rmtree(directory)
            raise

    def _keep_model(self, index: int, previous: _TunedModel, error: InputError) -> _TunedModel:
        start = format_iso_time(self.periods[index].window.start)
        _logger.warning("warning: the period from %s keeps the previous model: %s", start, error)
        return previous


@dataclass(frozen=True)
class _PeriodRunner:
    job: ReplayJob
    writer: RunWriter
    settlement_state: SettlementState
    aggregation_state: AggregationState
    progress: Progress
    batch_size: int

    def replay_period(self, period: _Period, tuned_model: _TunedModel, *, is_last: bool) -> None:
        writer, model = self.writer, tuned_model.model
        revision = _create_revision(self.job, tuned_model)
        replay = replace(writer.replay, model=model, plan=revision.plan)
        predictors = load_predictors(replay)
        run_metadata = replay.provenance.to_run_metadata(replay.experiment, replay.schema, model.info)
        aggregator = MetricsAggregator(revision.plan, run_metadata, self.aggregation_state)
        start_position = self.aggregation_state.position
        batches = (
            EventBatch(batch.start, encode_features(model, batch.rows).drop_columns([PAID_COLUMN]))
            for batch in _iter_batches([period], start_position, self.batch_size)
        )
        scored_batches = map_parallel(partial(score_with_revision, revision, predictors), batches)
        settled_batches = map(partial(settle_with_revision, revision, self.settlement_state), scored_batches)
        record_batches(settled_batches, aggregator, writer, self.progress)
        writer.periods.append(
            PeriodInfo(
                start=format_iso_time(period.window.start),
                first_event=start_position,
                events=period.spool.event_count,
                model=model.manifest.id,
            )
        )
        if is_last:
            writer.add_records(aggregator.finish(EndOfStream(replay.counts, predictors.device)))


def _create_revision(job: ReplayJob, tuned_model: _TunedModel) -> PlanRevision:
    parameters = tuned_model.parameters
    return PlanRevision.from_parameters(job.experiment, job.log.schema, parameters.id, parameters)


def _split_into_periods(events: SpooledEvents, assigner: TimeWindowAssigner) -> list[_Period]:
    """Write each period's events to a spool of its own, so that the log is sorted only once."""

    def iter_parts() -> Iterator[tuple[Window, pa.RecordBatch]]:
        for batch in events.iter_batches():
            yield from ((window, batch.rows[rows]) for window, rows in assigner.split_by_window(batch))

    periods = []
    with explain_storage_errors():
        for index, (window, parts) in enumerate(groupby(iter_parts(), itemgetter(0))):
            path = events.spool.path.with_name(f"period-{index}")
            periods.append(_Period(window, Spool.write(path, map(itemgetter(1), parts))))
    return periods


def _iter_batches(periods: Iterable[_Period], position: int, batch_size: int) -> Iterator[EventBatch]:
    for period in periods:
        for rows in period.spool.iter_unsorted():
            for start in range(0, len(rows), batch_size):
                yield EventBatch(position + start, rows[start : start + batch_size])
            position += len(rows)


def _count_events(periods: Iterable[_Period]) -> int:
    return sum(period.spool.event_count for period in periods)
