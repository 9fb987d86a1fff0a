"""The price model of Fan's thesis: one DeepFM for the mean, and another, trained on its errors, for the variance.

It is used only to tune a bidder's multiplier, so it stores validation predictions and is never served.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.engine.policy.tuning_data import ValidationPredictions
from bidreplay.models.base import FitResult
from bidreplay.models.dataset import DatasetSplit, LabeledData, TrainingContext
from bidreplay.models.features.encoder import PredictorInputs
from bidreplay.models.networks.architectures import build_deepfm, invert_softplus
from bidreplay.models.networks.losses import MIN_VARIANCE, compute_squared_error, compute_variance_loss
from bidreplay.models.networks.optimizer import AdamConfig
from bidreplay.models.networks.trainer import Trainer, TrainerConfig

_PCTR_FEATURE = " pctr"
"""The leading space prevents a collision, because no column name starts with one."""
_PCTR_BIN_COUNT = 20
_CONFIG = TrainerConfig(AdamConfig(learning_rate=2e-3, batch_size=1024), max_epochs=30)


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Train both networks, and predict each validation event's price mean and standard deviation as CPMs."""
    context = _add_pctr_feature(context)
    training, validation = context.scaled_price_data
    rng = context.create_rng()
    mean_network = build_deepfm(context.encoder, 1.0, rng)
    mean_trainer = Trainer("the price's mean", mean_network, compute_squared_error, training, _CONFIG, context)
    mean_squared_error = mean_trainer.minimize_loss(validation)

    training_errors, validation_errors = (
        LabeledData(ids, (prices - mean_network.predict(ids)) ** 2) for ids, prices in (training, validation)
    )
    variance_network = build_deepfm(context.encoder, invert_softplus(mean_squared_error), rng)
    variance_trainer = Trainer(
        "the price's variance", variance_network, compute_variance_loss, training_errors, _CONFIG, context
    )
    variance_trainer.minimize_loss(validation_errors)

    ids = context.validation.inputs.ids
    means = mean_network.predict(ids)
    stds = np.sqrt(np.logaddexp(0, variance_network.predict(ids)) + MIN_VARIANCE)
    predictions = ValidationPredictions(np.arange(len(ids)), np.hstack([means, stds]) * context.price_scale)
    return FitResult({}, {"rmse": mean_squared_error**0.5 * context.price_scale}, predictions)


def _add_pctr_feature(context: TrainingContext) -> TrainingContext:
    """Add the quantile bin of the logged pCTR as a feature, because it summarizes features that the log may lack."""
    if context.training.logged_pctr is None:
        return context
    edges = np.quantile(context.training.logged_pctr, np.arange(1, _PCTR_BIN_COUNT) / _PCTR_BIN_COUNT)
    encoder = replace(
        context.encoder,
        groups={**context.encoder.groups, _PCTR_FEATURE: [_PCTR_FEATURE]},
        vocabularies={**context.encoder.vocabularies, _PCTR_FEATURE: list(map(str, range(_PCTR_BIN_COUNT)))},
    )

    def append_bin_column(split: DatasetSplit) -> DatasetSplit:
        assert split.logged_pctr is not None
        bins = pa.array(edges.searchsorted(split.logged_pctr)).cast(pa.string())
        features = split.inputs.features.append_column(_PCTR_FEATURE, bins)
        return replace(split, inputs=PredictorInputs(features, encoder))

    return replace(
        context, training=append_bin_column(context.training), validation=append_bin_column(context.validation)
    )
