"""Integer money.

Amounts are in micros: millionths of a CPM. One micro for one impression is one billionth (a nano) of a currency unit,
so prices and budgets can be added without conversion.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Micros = NDArray[np.int64]

MICROS_PER_CPM = 10**6
NANOS_PER_CURRENCY_UNIT = 10**9
MAX_CPM = 10**6
MAX_MICROS = MAX_CPM * MICROS_PER_CPM

MISSING = -1
"""Marks an absent amount, such as no bid, no win or no second bid. It is below every price."""

UNBOUNDED = MAX_MICROS + 1
"""The upper bound of a price that the log does not bound. It is above every bid."""

ROUNDING_TOLERANCE = 1 + 1e-14
"""Offsets binary rounding error before truncation: 0.29 * 1e6 is 289999.99999999994."""


def to_micros(cpm: ArrayLike) -> Micros:
    """Convert bids or floors from CPMs to micros, rounding down and clipping to the range 0 to `MAX_CPM`."""
    clipped_cpm = np.fmin(np.fmax(np.asarray(cpm, np.float64), 0), MAX_CPM)
    return np.asarray(clipped_cpm * (MICROS_PER_CPM * ROUNDING_TOLERANCE), np.int64)


def to_nanos(amount: float) -> int:
    """Convert an amount from currency units to nanos, rounding to the nearest."""
    return round(amount * NANOS_PER_CURRENCY_UNIT)
