"""The statistics and validation events that a model stores, on which policies are tuned when a run starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.imputation import DriftState
from bidreplay.engine.core.arrays import Array, subsample_evenly
from bidreplay.engine.core.columns import CLICK_PREDICTION, CONVERSION_PREDICTION
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.errors import InputError
from bidreplay.engine.policy.feedback import CoverageTarget
from bidreplay.engine.policy.price_model import PRICE_MODEL_PREDICTOR, PriceModel
from bidreplay.engine.policy.traffic import TrafficProfile


@dataclass(frozen=True)
class TrainingTotals:
    """Sums over the whole training log."""

    event_count: Annotated[int, stored_as("events")]
    spend: int
    """In nanos."""
    clicks: int
    impressions: int
    """The number of events with a payment."""
    traffic: TrafficProfile | None
    """None if the log has no times."""
    conversions: int = 0


@dataclass(frozen=True)
class ValidationPredictions:
    """A predictor's outputs for events on which it was not trained. The field names are stored as array names."""

    rows: Array
    """The sorted indices of the events in `TuningData.sample`."""
    values: Array
    axis: Array | None = None
    """The coordinates of the columns of `values`, if each row is a curve."""


@dataclass(frozen=True)
class TuningData:
    totals: TrainingTotals
    sample: pa.RecordBatch
    """Blocks of consecutive events from the end of the training log, in order and without features."""
    predictions: Mapping[str, ValidationPredictions]
    """The validation predictions, by predictor key."""
    feature_names: Sequence[str] = ()
    price_model: PriceModel | None = None

    @property
    def has_logged_pctr(self) -> bool:
        return "pctr" in self.sample.schema.names

    @property
    def has_logged_pcvr(self) -> bool:
        return "pcvr" in self.sample.schema.names

    def get_validation_events(self, *prediction_keys: str, max_count: int | None = None) -> tuple[Requests, Outcomes]:
        """Return the sample's events that have all the given predictions, subsampled evenly to `max_count`."""
        if CLICK_PREDICTION in prediction_keys and CLICK_PREDICTION not in self.predictions:
            raise InputError(
                "it is tuned on the model's pCTRs, but the model's training log had no pctr and the model has no "
                "click predictor. Train it again with this experiment, on a log with the same columns."
            )
        if CONVERSION_PREDICTION in prediction_keys and CONVERSION_PREDICTION not in self.predictions:
            raise InputError(
                "it is tuned on the model's pCVRs, but the model's training log had no pcvr and the model has no "
                "conversion predictor. Train it again with this experiment, on a log with the same columns."
            )
        selected = {key: self.predictions[key] for key in prediction_keys}
        prediction_counts = np.zeros(len(self.sample), np.int32)
        for predictions in selected.values():
            prediction_counts[predictions.rows] += 1
        row_indices = np.flatnonzero(prediction_counts == len(selected))
        row_indices = subsample_evenly(row_indices, max_count or len(row_indices))
        # Copying the targeting masks of a large portfolio is slow, so a range of rows is sliced.
        is_range = len(row_indices) > 0 and row_indices[-1] - row_indices[0] < len(row_indices)
        rows = self.sample.slice(row_indices[0], len(row_indices)) if is_range else self.sample.take(row_indices)
        values = {key: entry.values[entry.rows.searchsorted(row_indices)] for key, entry in selected.items()}
        return Requests.from_batch(rows, values), Outcomes.from_batch(rows)

    def estimate_validation_events(
        self, *prediction_keys: str, max_count: int | None = None
    ) -> tuple[Requests, Outcomes]:
        """Return the same events as `get_validation_events`, with hidden prices drawn if there is a price model."""
        if self.price_model is None or not self.price_model.has_hidden_prices:
            return self.get_validation_events(*prediction_keys, max_count=max_count)
        requests, outcomes = self.get_validation_events(
            *prediction_keys, PRICE_MODEL_PREDICTOR.key, max_count=max_count
        )
        distributions = self.price_model.compute_distributions(requests)
        draws = self.price_model.create_imputer().draw_prices(distributions, outcomes, 0, DriftState())
        return requests, draws.to_outcomes(outcomes)

    def get_coverage_events(
        self, target: CoverageTarget, prediction_key: str, max_count: int | None = None
    ) -> tuple[Requests, Outcomes]:
        """Return the events on which a floor is calibrated. Hidden prices are drawn only if `target` is "fill"."""
        get_events = self.estimate_validation_events if target == "fill" else self.get_validation_events
        return get_events(prediction_key, max_count=max_count)
