"""Accumulates diagnostics of the log and the model: exact prices, unseen feature values and pCTR calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Self

import numpy as np

from bidreplay.engine.core.arrays import Array, Floats, count_true
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.metrics.accumulators import Accumulator, Histogram, safe_divide
from bidreplay.engine.metrics.schema import CalibrationBin, Diagnostics

_UNITS_PER_CLICK = 10**9
_BITS_BY_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.int64)


@dataclass(frozen=True)
class DiagnosticsAccumulator(Accumulator):
    event_count: Annotated[int, stored_as("events")] = 0
    exact_count: Annotated[int, stored_as("exact")] = 0
    unsold_count: Annotated[int, stored_as("unsold")] = 0
    unseen_counts: Annotated[Histogram, stored_as("unseen")] = field(default_factory=Histogram)
    """The number of events with an out-of-vocabulary value, by feature index."""
    calibration_bins: Annotated[Histogram, stored_as("bands")] = field(default_factory=Histogram)
    """Impressions, predicted clicks and actual clicks, by pCTR bin."""

    @classmethod
    def from_events(cls, outcomes: Outcomes, pctr: Floats | None, unseen_bits: Array | None) -> Self:
        """Summarize a batch. `unseen_bits` holds one packed bit for each feature, shape (event_count, byte_count)."""
        return cls(
            event_count=len(outcomes.low),
            exact_count=count_true(outcomes.is_exact),
            unsold_count=count_true(outcomes.unsold),
            unseen_counts=Histogram() if unseen_bits is None else _count_set_bits(unseen_bits),
            calibration_bins=Histogram() if pctr is None else _bin_clicks(outcomes, pctr),
        )

    def compute_diagnostics(self, feature_names: Sequence[str]) -> Diagnostics:
        unseen_shares = (self.unseen_counts.to_array()[1] / self.event_count).tolist() if self.unseen_counts else []
        return Diagnostics(
            exact_share=safe_divide(self.exact_count, self.event_count),
            unsold_share=safe_divide(self.unsold_count, self.event_count),
            unseen=dict(zip(feature_names, unseen_shares, strict=False)),
            clicks=[
                CalibrationBin(shown=impressions, predicted=predicted / _UNITS_PER_CLICK, actual=actual)
                for _, impressions, predicted, actual in self.calibration_bins.to_array().T.tolist()
            ],
        )


def _count_set_bits(packed_bits: Array) -> Histogram:
    counts = np.concatenate([np.bincount(column, minlength=256) @ _BITS_BY_BYTE for column in packed_bits.T])
    return Histogram.from_weights(np.arange(len(counts)), counts)


def _bin_clicks(outcomes: Outcomes, pctr: Floats) -> Histogram:
    rates, clicks = pctr[outcomes.is_shown], outcomes.click[outcomes.is_shown]
    # A float32's exponent and first mantissa bit define two bins per power of 2.
    bin_indices = rates.astype(np.float32).view(np.int32) >> 22
    impressions = np.bincount(bin_indices)
    predicted_clicks = np.bincount(bin_indices, np.rint(rates * _UNITS_PER_CLICK))
    sums = np.stack([impressions, predicted_clicks, np.bincount(bin_indices, clicks)]).astype(np.int64)
    return Histogram.from_weights(np.flatnonzero(impressions), *sums[:, impressions > 0])
