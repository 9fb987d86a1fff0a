"""Trains a model: samples the log in one pass, fits the encoder and the predictors, and writes the directory."""

from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.auction.spend import LoggedSpend
from bidreplay.engine.core.arrays import Array, count_true, get_optional_column, subsample_evenly, to_numpy
from bidreplay.engine.core.columns import CONVERSION_KEY_COLUMN, TIME_COLUMN, ColumnGroup
from bidreplay.engine.core.events import EventBatch, Outcomes, select_features
from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.engine.policy.price_model import PRICE_MODEL_PREDICTOR
from bidreplay.engine.policy.traffic import MICROSECONDS_PER_QUARTER_HOUR, TrafficProfile
from bidreplay.engine.policy.tuning_data import TrainingTotals, TuningData, ValidationPredictions
from bidreplay.models.base import FitResult, ForwardPass, Weights, predict_eagerly
from bidreplay.models.dataset import DatasetSplit, TrainingContext
from bidreplay.models.features.encoder import FeatureEncoder, FeatureGroups, PredictorInputs
from bidreplay.models.features.leakage import detect_leakage
from bidreplay.models.inference.predictor_set import initialize_device
from bidreplay.models.predictors.price_distribution import MIN_INFORMATIVE_EVENTS, find_informative_events
from bidreplay.models.registry import get_predictor, is_network
from bidreplay.models.sequence_hashes import SequenceSampler
from bidreplay.models.storage import ModelManifest, PredictorEntry, write_model

MIN_TRAINING_EVENTS = 60
_VALIDATION_DIVISOR = 6
"""The last sixth of the log is held out for validation."""
_MAX_VALIDATION_EVENTS = 100_000
"""The size limit of the validation split that predictors are evaluated on while they train."""
_MAX_SAMPLE_EVENTS = 240_000
"""The size limit of the tuning sample that the model directory stores."""
_SAMPLE_BLOCK_COUNT = 24


@dataclass(frozen=True)
class TrainingLog:
    """The events to train on, and what the model records about their log."""

    batches: Iterable[EventBatch]
    event_count: int
    """The number of events in `batches`."""
    schema: LogSchema
    features: FeatureGroups
    features_are_automatic: bool
    """True if neither the experiment nor the log format names the features. They are then checked for leakage."""
    list_features: frozenset[str]
    """The features whose values are delimited lists."""
    currency: str | None
    file_digests: list[str]
    """The digests of the log's files."""
    rejected_count: int
    """The number of rejected rows."""
    leaking_features: Mapping[str, str] = field(default_factory=dict)
    """The reason for excluding each automatic feature that was found to leak while the log was read."""


def train_model(
    directory: Path, log: TrainingLog, experiment: Experiment, specs: Mapping[str, PredictorSpec], progress: Progress
) -> None:
    """Fit `specs` on `log`, holding out its last sixth for validation, and write the model into `directory`."""
    if log.event_count < MIN_TRAINING_EVENTS:
        raise InputError(f"{log.event_count} events are too few to train on. Use at least {MIN_TRAINING_EVENTS}.")
    validation_start = log.event_count - log.event_count // _VALIDATION_DIVISOR
    training_count = min(validation_start, experiment.train.max_events)
    training_positions = np.arange(training_count) * validation_start // training_count
    sample_positions = _select_sample_positions(validation_start, log.event_count)
    sequences = SequenceSampler(log.event_count)
    (training_events, sample), totals = _scan_log(log, [training_positions, sample_positions], sequences, progress)

    # Both arrays index `sample`. The validation split is a subset of the held-out events.
    held_out_indices = np.flatnonzero(sample_positions >= validation_start)
    validation_indices = subsample_evenly(held_out_indices, _MAX_VALIDATION_EVENTS)
    validation_events = sample.take(validation_indices)

    excluded_features = _find_leaking_features(training_events) if log.features_are_automatic else {}
    excluded_features = {**log.leaking_features, **excluded_features}
    encoder = FeatureEncoder.fit(
        {group: [name for name in names if name not in excluded_features] for group, names in log.features.items()},
        # Include the validation events: in a log of one day, only they have the last hours.
        select_features(pa.concat_batches([training_events, validation_events])),
        numeric_features={name.lower() for name in experiment.log.numeric},
        list_features=log.list_features,
    )
    context = TrainingContext(
        training=DatasetSplit.from_batch(training_events, encoder),
        validation=DatasetSplit.from_batch(validation_events, encoder),
        seed=experiment.train.seed,
        conversion_window_us=experiment.log.conversion_window_us,
        progress=progress,
    )

    if _needs_price_model(experiment, context):
        specs = {**specs, PRICE_MODEL_PREDICTOR.key: PRICE_MODEL_PREDICTOR}
    device = initialize_device(needs_backend=any(map(is_network, specs.values())))
    held_out_inputs = PredictorInputs(select_features(sample[held_out_indices[0] :]), encoder)
    results = _fit_predictors(specs, context)
    predictions: dict[str, ValidationPredictions] = {}
    for key, spec in specs.items():
        result = results[key]
        if (provided := result.validation_predictions) is not None:
            predictions[key] = ValidationPredictions(validation_indices[provided.rows], provided.values, provided.axis)
        else:
            predictions[key] = ValidationPredictions(held_out_indices, _predict(spec, result.weights, held_out_inputs))

    manifest = ModelManifest(
        experiment=dict(experiment.tables),
        auction=log.schema.auction,
        roles=sorted(log.schema.roles),
        currency=log.currency,
        file_digests=log.file_digests,
        features={group: list(names) for group, names in encoder.groups.items()},
        excluded_features=excluded_features,
        totals=totals,
        rejected_count=log.rejected_count,
        device=device,
        predictors=[PredictorEntry(spec=spec, report=results[key].report) for key, spec in specs.items()],
    )
    tuning_data = TuningData(totals, _select_tuning_columns(sample, experiment), predictions)
    weights_by_key = {key: result.weights for key, result in results.items()}
    write_model(directory, manifest, encoder, tuning_data, weights_by_key, sequences.get_hashes())


def _needs_price_model(experiment: Experiment, context: TrainingContext) -> bool:
    """Return whether a price model can be fitted and is of use.

    An adaptive bidder needs one even if this log hides no price, because live traffic may have no outcomes.
    """
    splits = context.training.outcomes, context.validation.outcomes
    informative_count = sum(count_true(find_informative_events(outcomes)) for outcomes in splits)
    has_hidden_prices = any((outcomes.low != outcomes.high).any() for outcomes in splits)
    return informative_count >= MIN_INFORMATIVE_EVENTS and (has_hidden_prices or experiment.has_adaptive_bidder)


def _select_sample_positions(validation_start: int, event_count: int) -> Array:
    """Return the positions of the tuning sample: the latest events, which include every held-out event if they fit."""
    start = min(validation_start, max(event_count - _MAX_SAMPLE_EVENTS, 0))
    if event_count - start <= _MAX_SAMPLE_EVENTS:
        return np.arange(start, event_count)
    # Take evenly spaced blocks instead of single events, because tuning simulates windows of consecutive events.
    block_starts = start + np.arange(_SAMPLE_BLOCK_COUNT) * (event_count - start) // _SAMPLE_BLOCK_COUNT
    return np.add.outer(block_starts, np.arange(_MAX_SAMPLE_EVENTS // _SAMPLE_BLOCK_COUNT)).ravel()


def _scan_log(
    log: TrainingLog, position_arrays: list[Array], sequences: SequenceSampler, progress: Progress
) -> tuple[list[pa.RecordBatch], TrainingTotals]:
    """Return the events at each array of positions, and the totals of the whole log. `sequences` gets every event."""
    selections: list[list[pa.RecordBatch]] = [[] for _ in position_arrays]
    spend = LoggedSpend()
    click_count = conversion_count = 0
    quarter_hour_counts: Counter[int] = Counter()
    time_range: tuple[int, int] | None = None
    for batch in log.batches:
        for selection, positions in zip(selections, position_arrays, strict=True):
            selection.append(batch.take_positions(positions))
        spend.add_batch(batch.rows)
        sequences.add_rows(batch.rows, batch.start)
        click_count += int(np.count_nonzero(to_numpy(batch.rows, "click") == 1))
        if (conversions := get_optional_column(batch.rows, "conversion")) is not None:
            conversion_count += count_true(conversions == 1)
        if (times := get_optional_column(batch.rows, TIME_COLUMN)) is not None:
            quarter_hours, counts = np.unique(times // MICROSECONDS_PER_QUARTER_HOUR, return_counts=True)
            quarter_hour_counts.update(dict(zip(quarter_hours.tolist(), counts.tolist(), strict=True)))
            first_time = time_range[0] if time_range else int(times[0])
            time_range = first_time, int(times[-1])
        progress("Sampling", batch.stop, log.event_count)
    traffic = TrafficProfile(*time_range, dict(quarter_hour_counts)) if time_range else None
    totals = TrainingTotals(
        log.event_count, spend.amount, click_count, spend.impression_count, traffic, conversion_count
    )
    return [pa.concat_batches(selection) for selection in selections], totals


def _find_leaking_features(events: pa.RecordBatch) -> dict[str, str]:
    """Return the reason for excluding each feature that leaks an outcome."""
    features = select_features(events)
    outcomes = Outcomes.from_batch(events)
    reasons = {name: detect_leakage(name, features.column(name), outcomes) for name in features.schema.names}
    return {name: reason for name, reason in reasons.items() if reason}


def _fit_predictors(specs: Mapping[str, PredictorSpec], context: TrainingContext) -> dict[str, FitResult]:
    """Fit the predictors in order, except that the price model is fitted on another thread meanwhile."""
    # The matrices are too small for BLAS threads, which spin while idle and make sums depend on the core count.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(1) as executor:
        futures = {}
        if len(specs) > 1 and PRICE_MODEL_PREDICTOR.key in specs:
            silent_context = replace(context, progress=ignore_progress)
            futures[PRICE_MODEL_PREDICTOR.key] = executor.submit(_fit_predictor, PRICE_MODEL_PREDICTOR, silent_context)
        results = {key: _fit_predictor(spec, context) for key, spec in specs.items() if key not in futures}
        return results | {key: future.result() for key, future in futures.items()}


def _fit_predictor(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    try:
        return get_predictor(spec).fit(spec, context)
    except InputError as error:
        raise InputError(f"cannot fit {spec.key}: {error}") from None


def _predict(spec: PredictorSpec, weights: Weights, inputs: PredictorInputs) -> Array:
    predictor = get_predictor(spec).load(spec, inputs.encoder, weights)
    if isinstance(predictor, ForwardPass):
        return predict_eagerly(predictor.forward, inputs.ids)
    assert callable(predictor), f"{spec.key} must provide its own validation predictions"
    return predictor(inputs)


def _select_tuning_columns(events: pa.RecordBatch, experiment: Experiment) -> pa.RecordBatch:
    """Drop the features, segments, event ids and keys of users, which tuning does not read."""
    declared_keys = Counter(key for config in experiment.policies.values() for key in config.get_text_columns())
    cap_keys = Counter(config.frequency_cap.key for config in experiment.bidders.values() if config.frequency_cap)
    key_columns = [ColumnGroup.TEXT.format_name(key) for key in cap_keys if key not in declared_keys - cap_keys]
    dropped_names = [
        name
        for name in events.schema.names
        if ColumnGroup.FEATURE.contains(name)
        or ColumnGroup.SEGMENT.contains(name)
        or name in {"id", CONVERSION_KEY_COLUMN, *key_columns}
    ]
    return events.drop_columns(dropped_names)
