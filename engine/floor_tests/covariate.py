"""Predicts each request's revenue from its features, so that a test can subtract the predictable variance."""

from collections.abc import Sequence

import numpy as np

from bidreplay.engine.core.arrays import Array, Floats, subsample_evenly
from bidreplay.engine.floor_tests.arm_log import ArmLog, Categories

_FOLD_COUNT = 2
_MAX_TRAINING_REQUESTS = 400_000
_PASS_COUNT = 3
_PRIOR_REQUESTS = 30
"""A value's factor is shrunk toward 1 as if it had this many more average requests."""
_OUTLIER_QUANTILE = 0.999
_MAX_INTERACTION_VALUES = 20_000


def predict_revenues(log: ArmLog, features: Sequence[Categories]) -> Floats:
    """Predict revenue as a product of one factor for each feature's value.

    The model is cross-fitted by cluster: no request's prediction depends on its own outcome, and so none on its arm.
    """
    codes = [feature.codes for feature in features]
    if (segment_codes := _combine_codes(list(log.prebid_fields.values()))) is not None:
        codes.append(segment_codes)
    folds = log.clusters % _FOLD_COUNT
    predictions = np.zeros(len(log))
    for fold in range(_FOLD_COUNT):
        training_rows = subsample_evenly(np.flatnonzero(folds != fold), _MAX_TRAINING_REQUESTS)
        if log.revenues[training_rows].any():
            rows = np.flatnonzero(folds == fold)
            predictions[rows] = _fit_and_predict(log.revenues[training_rows], codes, training_rows, rows)
    return predictions


def _fit_and_predict(revenues: Array, codes: Sequence[Array], training_rows: Array, rows: Array) -> Floats:
    """Fit a Poisson regression by coordinate descent on `training_rows`, and predict `rows`."""
    targets = np.minimum(revenues, np.quantile(revenues[revenues > 0], _OUTLIER_QUANTILE))
    mean = targets.mean()
    prior = _PRIOR_REQUESTS * mean
    training_codes = [values[training_rows] for values in codes]
    factors = [np.ones(values.max() + 1) for values in codes]
    target_sums = [np.bincount(values, targets, len(f)) for values, f in zip(training_codes, factors, strict=True)]
    fitted = np.full(len(targets), mean)
    for _ in range(_PASS_COUNT):
        for index, values in enumerate(training_codes):
            expected_sums = np.bincount(values, fitted, len(factors[index])) / factors[index]
            new_factors = (target_sums[index] + prior) / (expected_sums + prior)
            fitted *= (new_factors / factors[index])[values]
            factors[index] = new_factors
    predictions = np.full(len(rows), mean)
    for values, value_factors in zip(codes, factors, strict=True):
        predictions *= value_factors[values[rows]]
    return predictions


def _combine_codes(columns: Sequence[Categories]) -> Array | None:
    """Return one code for each combination of the columns' values, or None if there are too many or none."""
    shape = [len(column.values) for column in columns]
    if len(columns) < 2 or np.prod(shape, dtype=float) > _MAX_INTERACTION_VALUES:
        return None
    return np.asarray(np.ravel_multi_index([column.codes for column in columns], shape))
