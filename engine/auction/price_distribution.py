"""The predicted distribution of an auction's top bid.

With probability `no_bid_probability` there is no bid. Otherwise the logarithm of the top bid as a CPM is
`location + scale * noise`, where the noise is a mixture of logistic distributions that all events share.
"""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel
from scipy.special import expit, logit

from bidreplay.engine.core.arrays import Array, Floats, Mask
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.money import MICROS_PER_CPM, UNBOUNDED

MIN_LIKELIHOOD = 1e-6
"""Added to the likelihood of every event, which limits the influence of an outlier."""
_INFINITE_LOG_PRICE = 1e3
_EXACT_PRICE_TOLERANCE = 0.025
"""A likelihood treats an exact log price as an interval of this half-width, so that ties have a finite density."""
_MAX_LOGIT = 30


class LogPriceIntervals(NamedTuple):
    """Price intervals as logarithms of CPMs, in the form that a likelihood uses."""

    low: Floats
    high: Floats
    allows_no_bid: Mask

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes) -> Self:
        tolerance = outcomes.is_exact * _EXACT_PRICE_TOLERANCE
        low = np.where(outcomes.low > 0, to_log_cpm(outcomes.low) - tolerance, -_INFINITE_LOG_PRICE)
        high = np.where(outcomes.high > 0, to_log_cpm(outcomes.high) + tolerance, -_INFINITE_LOG_PRICE)
        return cls(low, np.where(outcomes.high >= UNBOUNDED, _INFINITE_LOG_PRICE, high), outcomes.low <= 0)


def to_log_cpm(amounts: Array) -> Floats:
    """Return the logarithm of amounts in micros as CPMs. An amount below one micro counts as one."""
    return np.asarray(np.log(np.maximum(amounts, 1) / MICROS_PER_CPM))


class NoiseDistribution(BaseModel, extra="forbid"):
    """A mixture of logistic distributions."""

    weights: list[float]
    locations: list[float]
    scales: list[float]

    def compute_cdf(self, values: Floats) -> Floats:
        return np.asarray(expit(np.interp(values, *self._logit_table)))

    def compute_quantiles(self, probabilities: Floats) -> Floats:
        values, logits = self._logit_table
        return np.asarray(np.interp(logit(np.clip(probabilities, 0, 1)), logits, values))

    @cached_property
    def _logit_table(self) -> tuple[Floats, Floats]:
        """Values and the logit of their CDF, which is nearly linear in the tails and therefore interpolates well."""
        weights, locations, scales = (
            np.array(values)[:, None] for values in (self.weights, self.locations, self.scales)
        )
        values = np.unique(locations + scales * np.sinh(np.linspace(-1, 1, 65) * np.arcsinh(_MAX_LOGIT)))
        standardized = (values - locations) / scales
        cdf, survival = ((weights * expit(sign * standardized)).sum(axis=0) for sign in (1, -1))
        return values, np.log(cdf / survival)


class PriceDistributions(NamedTuple):
    """The parameters of each event's distribution. Prices are logarithms of CPMs."""

    location: Floats
    scale: Floats
    no_bid_probability: Floats
    min_supported_price: Floats
    """The lower end of the supported range, in which the training log observed similar traffic."""
    max_supported_price: Floats
    """The upper end of the supported range. The range is empty if there was too little similar traffic."""
    logit_margin: Floats
    """The model's 95% margin of error within the supported range, on the logit of a cumulative probability."""

    @classmethod
    def from_matrix(cls, matrix: Array) -> Self:
        return cls(*matrix.T.astype(np.float64, order="C"))

    def to_matrix(self) -> Array:
        """Return the parameters in their stored form, shape (event_count, parameter_count)."""
        return np.stack(self, axis=1, dtype=np.float32)

    def compute_cdf(self, noise: NoiseDistribution, log_prices: Floats) -> Floats:
        """Compute the probability that there is no bid or that the top bid is at most `log_prices`."""
        bid_cdf = noise.compute_cdf((log_prices - self.location) / self.scale)
        return self.no_bid_probability + (1 - self.no_bid_probability) * bid_cdf

    def compute_interval_cdfs(self, noise: NoiseDistribution, intervals: LogPriceIntervals) -> tuple[Floats, Floats]:
        """Compute the cumulative probabilities at the two ends of each interval."""
        low = np.where(intervals.allows_no_bid, 0, self.compute_cdf(noise, intervals.low))
        return low, self.compute_cdf(noise, intervals.high)
