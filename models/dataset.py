"""The training and validation data that predictors are fitted on."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Array, get_optional_column
from bidreplay.engine.core.events import Outcomes, select_features
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.errors import InputError
from bidreplay.models.features.encoder import FeatureEncoder, FeatureIds, PredictorInputs

MIN_TRAINING_PRICES = 20
_MIN_PRICE_SCALE = 1e-6


class LabeledData(NamedTuple):
    """Feature ids and targets, with one row for each event."""

    ids: FeatureIds
    targets: Array


@dataclass(frozen=True)
class DatasetSplit:
    """The events of either the training split or the validation split."""

    events: pa.RecordBatch
    inputs: PredictorInputs
    outcomes: Outcomes
    logged_pctr: Array | None

    @classmethod
    def from_batch(cls, events: pa.RecordBatch, encoder: FeatureEncoder) -> Self:
        inputs = PredictorInputs(select_features(events), encoder)
        return cls(events, inputs, Outcomes.from_batch(events), get_optional_column(events, "pctr"))

    def select_prices(self) -> LabeledData:
        """Return the events that have an exact price, labeled with that price as a CPM."""
        is_exact = self.outcomes.is_exact_sale
        return LabeledData(self.inputs.ids[is_exact], self.outcomes.low[is_exact] / MICROS_PER_CPM)

    def select_clicks(self) -> LabeledData:
        """Return the events that showed an ad, labeled 1 if it was clicked and 0 otherwise."""
        is_shown = self.outcomes.is_shown
        return LabeledData(self.inputs.ids[is_shown], self.outcomes.click[is_shown].astype(np.float64))


@dataclass(frozen=True)
class TrainingContext:
    """The input of `Predictor.fit`. Each `*_data` property is a (training, validation) pair."""

    training: DatasetSplit
    validation: DatasetSplit
    seed: int
    conversion_window_us: int
    progress: Progress

    @property
    def encoder(self) -> FeatureEncoder:
        return self.training.inputs.encoder

    def create_rng(self) -> np.random.Generator:
        """Create a generator for a predictor's initial weights, so that they do not depend on other predictors."""
        return np.random.default_rng([self.seed, 1])

    @cached_property
    def price_data(self) -> tuple[LabeledData, LabeledData]:
        """The exact prices as CPMs, shape (event_count,)."""
        training = self.training.select_prices()
        validation = self.validation.select_prices()
        if len(training.ids) < MIN_TRAINING_PRICES or not len(validation.ids):
            raise InputError(
                f"the log has too few exact prices: {len(training.ids)} for training (minimum {MIN_TRAINING_PRICES}) "
                f"and {len(validation.ids)} for validation (minimum 1). Use a longer log."
            )
        return training, validation

    @property
    def price_scale(self) -> float:
        """The mean training price as a CPM. Networks learn prices divided by it, so that targets are of order 1."""
        training, _ = self.price_data
        return max(float(training.targets.mean()), _MIN_PRICE_SCALE)

    @property
    def scaled_price_data(self) -> tuple[LabeledData, LabeledData]:
        """The exact prices divided by `price_scale`, shape (event_count, 1)."""
        training, validation = (LabeledData(ids, prices[:, None] / self.price_scale) for ids, prices in self.price_data)
        return training, validation

    @cached_property
    def click_data(self) -> tuple[LabeledData, LabeledData]:
        """The click labels of the events that showed an ad, shape (event_count,)."""
        training = self.training.select_clicks()
        validation = self.validation.select_clicks()
        if not len(training.ids) or not len(validation.ids):
            raise InputError(
                f"a click model needs events with click labels, and the log has {len(training.ids)} for training and "
                f"{len(validation.ids)} for validation. Add a click or pctr column."
            )
        return training, validation
