"""The conversion model: Bayesian logistic regression on clicks, corrected for conversions that are yet to come."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array
from scipy.special import expit, logit

from bidreplay.engine.core.arrays import Array, Floats, Mask, get_optional_column, subsample_evenly
from bidreplay.engine.core.columns import CONVERSION_DELAY_COLUMN, TIME_COLUMN
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.windows import MICROSECONDS_PER_HOUR
from bidreplay.engine.errors import InputError
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.base import FitReport, FitResult, PredictFunction, Weights
from bidreplay.models.dataset import TrainingContext
from bidreplay.models.delays import FINAL_HAZARD, Delays, create_delayed_loss, estimate_hazards_from_labels
from bidreplay.models.evaluation import compute_auc
from bidreplay.models.features.encoder import FeatureEncoder, PredictorInputs
from bidreplay.models.regression import create_feature_term, encode_with_intercept, fit_linear_terms

_TASK_NAME = "Training the conversion model"
_MAX_CLICKS = 200_000
_MIN_RELIABLE_CONVERSIONS = 100
"""With fewer conversions, the report includes a warning."""
_MIN_FOLLOWED_SHARE = 0.5
"""If clicks were followed for less than this share of the attribution window, the report includes a warning."""
_WEIGHT_DEVIATIONS = (0.1, 0.25, 0.6)
"""The prior deviations of feature weights to choose from."""
_FIXED_DEVIATION = 1e-6
_VALIDATION_STRIDE = 4
_BASELINE_ROUNDS = 4
_MAX_ITERATIONS = 30


@dataclass(frozen=True)
class _Clicks:
    """The clicks whose conversion label is known, in time order. Each array has one row for each."""

    design: csr_array
    is_converted: Mask
    hazards: Floats
    """The baseline's cumulative hazard at each click's delay or age."""
    delays: Delays | None
    """None without conversion times."""

    @classmethod
    def from_context(cls, context: TrainingContext) -> Self:
        events = pa.concat_batches([context.training.events, context.validation.events])
        outcomes = Outcomes.from_batch(events)
        if outcomes.conversion is None:
            raise InputError("the log has no conversions. Set log.conversions, or map conversion in [log.columns].")
        rows = subsample_evenly(np.flatnonzero((outcomes.click == 1) & (outcomes.conversion >= 0)), _MAX_CLICKS)
        is_converted = outcomes.conversion[rows] == 1
        if is_converted.all() or not is_converted.any():
            raise InputError(
                f"it needs clicks with and without a conversion, and {is_converted.sum()} of the log's {len(rows)} "
                "labeled clicks converted. Use a longer log, or map pcvr in [log.columns]."
            )
        ids = np.vstack([context.training.inputs.ids, context.validation.inputs.ids])[rows]
        design = encode_with_intercept(ids, context.encoder.id_count)
        if (durations_us := get_optional_column(events, CONVERSION_DELAY_COLUMN)) is not None:
            delays = Delays.from_durations(durations_us[rows], is_converted)
            return cls(design, is_converted, delays.estimate_marginal_hazards(), delays)
        if TIME_COLUMN in events.schema.names:
            return cls(design, is_converted, estimate_hazards_from_labels(is_converted), None)
        return cls(design, is_converted, np.where(is_converted, 0.0, FINAL_HAZARD), None)

    def fit_coefficients(self, rows: Array, deviation: float, initial: list[Floats] | None) -> list[Floats]:
        """Return the coefficients of the conversion logit, and of the log speed of conversion."""
        design = self.design[rows]
        speed_deviation = _FIXED_DEVIATION if self.delays is None else deviation
        terms = [
            create_feature_term(design, deviation, float(logit(self.is_converted.mean())), intercept_deviation=3),
            create_feature_term(design, speed_deviation, 0, speed_deviation),
        ]
        loss = create_delayed_loss(self.is_converted[rows], self.hazards[rows])
        return fit_linear_terms(terms, loss, _MAX_ITERATIONS, initial)

    def compute_loss(self, rows: Array, coefficients: list[Floats]) -> float:
        loss = create_delayed_loss(self.is_converted[rows], self.hazards[rows])
        return loss([self.design[rows] @ values for values in coefficients])[0]


def fit(spec: PredictorSpec, context: TrainingContext) -> FitResult:
    """Select the strength of the prior on every fourth click, and then fit all clicks of both splits."""
    clicks = _Clicks.from_context(context)
    all_rows = np.arange(len(clicks.is_converted))
    # The latest clicks would not do for validation, because their labels are the least complete.
    held_out_rows, training_rows = all_rows[::_VALIDATION_STRIDE], all_rows[all_rows % _VALIDATION_STRIDE > 0]
    context.progress(_TASK_NAME, 0, 2)
    candidates = {
        deviation: clicks.fit_coefficients(training_rows, deviation, None) for deviation in _WEIGHT_DEVIATIONS
    }
    deviation = min(candidates, key=lambda key: clicks.compute_loss(held_out_rows, candidates[key]))
    auc = compute_auc(clicks.design[held_out_rows] @ candidates[deviation][0], clicks.is_converted[held_out_rows])
    context.progress(_TASK_NAME, 1, 2)

    coefficients = clicks.fit_coefficients(all_rows, deviation, candidates[deviation])
    if (delays := clicks.delays) is not None:
        for _ in range(_BASELINE_ROUNDS):
            logits, log_speeds = (clicks.design @ values for values in coefficients)
            clicks = replace(clicks, hazards=delays.refine_hazards(clicks.hazards, logits, log_speeds))
            coefficients = clicks.fit_coefficients(all_rows, deviation, coefficients)
    context.progress(_TASK_NAME, 2, 2)

    report: FitReport = {
        "auc": auc,
        "conversions": int(clicks.is_converted.sum()),
        "observed_rate": float(clicks.is_converted.mean()),
        "predicted_rate": float(expit(clicks.design @ coefficients[0]).mean()),
    }
    if warning := _find_warning(clicks, context.conversion_window_us):
        report["warning"] = warning
    return FitResult({"coefficients": coefficients[0]}, report)


def load(spec: PredictorSpec, encoder: FeatureEncoder, weights: Weights) -> PredictFunction:
    """Predict the probability that a click converts within the attribution window, shape (event_count,)."""

    def predict(inputs: PredictorInputs) -> Array:
        return np.asarray(expit(encode_with_intercept(inputs.ids, encoder.id_count) @ weights["coefficients"]))

    return predict


def _find_warning(clicks: _Clicks, window_us: int) -> str | None:
    if (conversion_count := clicks.is_converted.sum()) < _MIN_RELIABLE_CONVERSIONS:
        return f"{conversion_count} conversions are too few to learn from; pCVR is close to their mean rate"
    if clicks.delays is not None and clicks.delays.horizon_us < _MIN_FOLLOWED_SHARE * window_us:
        return (
            f"clicks were followed for only {clicks.delays.horizon_us / MICROSECONDS_PER_HOUR:.1f} hours of "
            "log.conversion_window; pCVR leaves out later conversions"
        )
    return None
