"""The revenue that an auction earns from the ad server if it does not sell."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import get_optional_column, to_numpy
from bidreplay.engine.core.columns import FALLBACK_COLUMN, FALLBACK_STATISTIC_COLUMNS
from bidreplay.engine.core.money import MISSING, UNBOUNDED, Micros


class Fallbacks(NamedTuple):
    """The inclusive bounds and the expected value of each auction's fallback. They differ where the log has none."""

    low: Micros
    high: Micros
    expected: Micros

    @classmethod
    def from_batch(cls, rows: pa.RecordBatch) -> Self | None:
        """Read the fallbacks of a batch, or return None if the log has no such role."""
        if (values := read_logged_fallbacks(rows)) is None:
            return None
        low, high, mean = (get_optional_column(rows, name) for name in FALLBACK_STATISTIC_COLUMNS)
        is_unknown = values == MISSING
        return cls(
            np.where(is_unknown, 0 if low is None else low, values),
            np.where(is_unknown, UNBOUNDED if high is None else high, values),
            np.where(is_unknown, 0 if mean is None else mean, values),
        )


def read_logged_fallbacks(rows: pa.RecordBatch) -> Micros | None:
    """Return each logged fallback. An empty one is 0 on an unsold auction, and MISSING on any other."""
    if (values := get_optional_column(rows, FALLBACK_COLUMN)) is None:
        return None
    return np.where(to_numpy(rows, "unsold"), np.maximum(values, 0), values)


def compute_mean_fallback(rows: pa.RecordBatch) -> float:
    """Return the mean of the logged fallbacks in micros, or 0 if there are none."""
    values = read_logged_fallbacks(rows)
    known_values = np.empty(0) if values is None else values[values != MISSING]
    return float(known_values.mean()) if len(known_values) else 0
