"""Draws each hidden price from its predicted distribution, conditional on the interval that the log gives.

Each draw has a plausible range: the prices at the same quantile if the model's probabilities are wrong by their margin
of error. Results at the two ends of that range give the uncertainty of an estimate.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit

from bidreplay.engine.auction.price_distribution import (
    MIN_LIKELIHOOD,
    LogPriceIntervals,
    NoiseDistribution,
    PriceDistributions,
)
from bidreplay.engine.core.arrays import Array, Floats, Integers, Mask, select_rows, to_numpy
from bidreplay.engine.core.columns import ColumnGroup
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.money import MAX_CPM, MICROS_PER_CPM, MISSING, Micros

_DRIFT_STEP_EVENTS = 1000
_INITIAL_DRIFT_ERROR = 0.08
"""The initial standard error of the drift in log price."""
_MIN_DRIFT_ERROR = 0.01
"""The minimum standard error of the drift, which keeps the estimate responsive to later changes."""
_DRIFT_DIFFERENCE = 0.02
"""The step of the finite difference that gives the gradient of the log likelihood."""
_FIXED_POINT_UNITS = 10**6
_LOGIT_PER_STANDARD_SCORE = 1.7
_Z_95 = 1.96
_EXTRAPOLATION_MARGIN = 1.0
"""Added to the logit margin outside the supported price range."""
_LOW_EXTRAPOLATION_MARGIN = 2.5
"""Added to the logit margin below the supported price range, where even the existence of a bid is unknown."""


@dataclass
class DriftState:
    """A running estimate of how far the market's log prices have moved since the model was trained."""

    shift: float = 0
    information: float = _INITIAL_DRIFT_ERROR**-2
    """The reciprocal of the variance of `shift`."""
    gradient_sum: int = 0
    """The sum of the current step's gradients, in fixed point so that it does not depend on batch boundaries."""
    squared_gradient_sum: int = 0
    """The sum of the current step's squared gradients, also in fixed point."""


class PriceDraws(NamedTuple):
    """One top bid for each event. It equals the logged price where that is exact, and is MISSING for no bid."""

    price: Micros
    low: Micros
    """The lowest plausible value of `price`."""
    high: Micros
    """The highest plausible value of `price`."""
    second: Micros
    """The second bid, or MISSING if neither the log nor the model gives one."""
    is_extrapolated: Mask
    """True where `price` is above the supported range, or where there is no such range."""
    is_below_support: Mask

    @classmethod
    def from_batch(cls, rows: pa.RecordBatch) -> Self | None:
        """Read the draws of a settled batch, or return None if it was settled without a price model."""
        columns = ColumnGroup.DRAW.find_columns(rows.schema.names)
        return cls(**{field: to_numpy(rows, name) for field, name in columns.items()}) if columns else None

    def to_columns(self) -> dict[str, Array]:
        return {ColumnGroup.DRAW.format_name(field): values for field, values in self._asdict().items()}

    def to_outcomes(self, logged: Outcomes) -> Outcomes:
        """Return the outcomes that the log would have if it showed the drawn prices."""
        return logged.with_prices(self.price, self.price, self.second)

    def to_plausible_outcomes(self, logged: Outcomes) -> Outcomes:
        """Return outcomes whose price intervals are the plausible ranges."""
        return logged.with_prices(self.low, self.high, self.second)

    def find_extrapolated(self, amounts: Micros) -> Mask:
        """Return a mask of the events at which a win or a sale at `amounts` depends on an extrapolation."""
        return self.is_extrapolated | (self.is_below_support & (amounts <= self.high))


@dataclass(frozen=True)
class PriceImputer:
    noise: NoiseDistribution
    second_bid_ratios: Floats
    """Equally likely ratios of the second bid to the top bid. Empty if the training log had no second bids."""

    def draw_prices(
        self, distributions: PriceDistributions, outcomes: Outcomes, start_position: int, drift: DriftState
    ) -> PriceDraws:
        """Draw the prices of consecutive events, and update `drift` from their logged intervals.

        A draw depends only on its event, its position and earlier events, so batch boundaries do not affect it.
        """
        intervals = LogPriceIntervals.from_outcomes(outcomes)
        shifts, shift_errors = self._track_drift(distributions, intervals, start_position, drift)
        row_count = len(outcomes.low)
        draws = PriceDraws(
            price=outcomes.low.copy(),
            low=outcomes.low.copy(),
            high=outcomes.low.copy(),
            second=outcomes.second.copy(),
            is_extrapolated=np.zeros(row_count, bool),
            is_below_support=np.zeros(row_count, bool),
        )
        rows = np.flatnonzero(outcomes.low != outcomes.high)
        if not len(rows):
            return draws
        distributions = select_rows(distributions, rows)
        drift_margin = _Z_95 * _LOGIT_PER_STANDARD_SCORE * shift_errors[rows] / distributions.scale
        distributions = distributions._replace(
            location=distributions.location + shifts[rows],
            logit_margin=np.hypot(distributions.logit_margin, drift_margin),
        )
        hidden_draws = self._draw_hidden_prices(
            distributions, select_rows(intervals, rows), outcomes[rows], start_position + rows
        )
        for values, hidden_values in zip(draws, hidden_draws, strict=True):
            values[rows] = hidden_values
        return draws

    def _track_drift(
        self, distributions: PriceDistributions, intervals: LogPriceIntervals, start_position: int, drift: DriftState
    ) -> tuple[Floats, Floats]:
        """Return the shift and its standard error at each event. A Fisher scoring update follows each step."""
        row_count = len(intervals.low)
        shifts, shift_errors = np.empty(row_count), np.empty(row_count)
        # Each event's four scores are adjacent, because `np.interp` is fast on a value that is near the previous one.
        score_slopes = (1 / distributions.scale)[:, None].repeat(4, axis=1)
        low, high = intervals.low - distributions.location, intervals.high - distributions.location
        differences = [end + offset for end in (low, high) for offset in (_DRIFT_DIFFERENCE, -_DRIFT_DIFFERENCE)]
        unshifted_scores = np.column_stack(differences) * score_slopes
        no_bid_probabilities = distributions.no_bid_probability
        # The likelihood that does not depend on the shift, relative to the probability of a bid.
        base_likelihoods = (no_bid_probabilities * intervals.allows_no_bid + MIN_LIKELIHOOD) / (
            1 - no_bid_probabilities
        )

        first_stop = _DRIFT_STEP_EVENTS - start_position % _DRIFT_STEP_EVENTS
        for start, stop in pairwise([0, *range(first_stop, row_count, _DRIFT_STEP_EVENTS), row_count]):
            rows = slice(start, stop)
            shifts[rows], shift_errors[rows] = drift.shift, drift.information**-0.5
            cdfs = self.noise.compute_cdf(unshifted_scores[rows] - drift.shift * score_slopes[rows]).T
            lower_likelihoods = cdfs[2] - cdfs[0] + base_likelihoods[rows]
            upper_likelihoods = cdfs[3] - cdfs[1] + base_likelihoods[rows]
            gradients = np.log(upper_likelihoods / lower_likelihoods) / (2 * _DRIFT_DIFFERENCE)
            drift.gradient_sum += int(np.rint(gradients * _FIXED_POINT_UNITS).astype(np.int64).sum())
            drift.squared_gradient_sum += int(np.rint(gradients**2 * _FIXED_POINT_UNITS).astype(np.int64).sum())
            if (start_position + stop) % _DRIFT_STEP_EVENTS == 0:
                information = drift.information + drift.squared_gradient_sum / _FIXED_POINT_UNITS
                drift.shift += drift.gradient_sum / _FIXED_POINT_UNITS / information
                drift.information = min(information, _MIN_DRIFT_ERROR**-2)
                drift.gradient_sum = drift.squared_gradient_sum = 0
        return shifts, shift_errors

    def _draw_hidden_prices(
        self, distributions: PriceDistributions, intervals: LogPriceIntervals, outcomes: Outcomes, positions: Integers
    ) -> PriceDraws:
        cdf_low, cdf_high = distributions.compute_interval_cdfs(self.noise, intervals)
        no_bid_probability = distributions.no_bid_probability
        quantile_logits = logit(_hash_to_uniform(2 * positions))

        def compute_log_prices(logit_offsets: Floats | float) -> Floats:
            probabilities = cdf_low + (cdf_high - cdf_low) * expit(quantile_logits + logit_offsets)
            noise = self.noise.compute_quantiles((probabilities - no_bid_probability) / (1 - no_bid_probability))
            return np.where(
                probabilities < no_bid_probability, -np.inf, distributions.location + distributions.scale * noise
            )

        def to_prices(log_prices: Floats) -> Micros:
            prices = (np.exp(np.minimum(log_prices, math.log(MAX_CPM))) * MICROS_PER_CPM).astype(np.int64)
            return np.clip(np.where(np.isneginf(log_prices), MISSING, prices), outcomes.low, outcomes.high)

        log_prices = compute_log_prices(0)
        min_supported, max_supported = distributions.min_supported_price, distributions.max_supported_price
        has_support = min_supported <= max_supported
        is_above = ~has_support | (log_prices > max_supported)
        is_below = has_support & (log_prices < min_supported)
        margin = distributions.logit_margin + ~has_support * _EXTRAPOLATION_MARGIN
        low, high = compute_log_prices(-margin), compute_log_prices(margin)

        # Outside the supported range the margin is wider, but the added width stops at the edge of that range.
        wide_margin = margin + np.where(
            is_below, _LOW_EXTRAPOLATION_MARGIN, has_support * is_above * _EXTRAPOLATION_MARGIN
        )
        wide_low, wide_high = compute_log_prices(-wide_margin), compute_log_prices(wide_margin)
        low = np.minimum(low, np.where(is_above & has_support, np.maximum(wide_low, max_supported), wide_low))
        high = np.maximum(high, np.where(is_below, np.minimum(wide_high, min_supported), wide_high))

        prices = to_prices(log_prices)
        seconds = outcomes.second
        if ratio_count := len(self.second_bid_ratios):
            ratios = self.second_bid_ratios[(_hash_to_uniform(2 * positions + 1) * ratio_count).astype(np.intp)]
            seconds = np.where(seconds == MISSING, (np.maximum(prices, 0) * ratios).astype(np.int64), seconds)
        return PriceDraws(prices, to_prices(low), to_prices(high), seconds, is_above, is_below)


def _hash_to_uniform(keys: Integers) -> Floats:
    """Map integers to pseudorandom numbers strictly between 0 and 1, with the SplitMix64 generator."""
    state = (keys.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray((((state ^ (state >> np.uint64(31))) >> np.uint64(12)) + 0.5) / 2**52)
