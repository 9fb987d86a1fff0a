"""Generates autocorrelated test data."""

import numpy as np
from scipy.signal import lfilter

BURN_IN_COUNT = 100


def generate_ar1_series(rng, length, autocorrelation):
    """Return a stationary first-order autoregression with mean 0 and variance 1."""
    innovations = rng.standard_normal(BURN_IN_COUNT + length)
    return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], innovations)[BURN_IN_COUNT:]
