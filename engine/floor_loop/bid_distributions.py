"""Estimates the distribution of each segment's top bid without floors, on a grid of candidate floors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bidreplay.engine.core.arrays import Array, Floats, Mask, count_true
from bidreplay.engine.core.money import MICROS_PER_CPM, Micros
from bidreplay.engine.errors import InputError
from bidreplay.engine.floor_loop.pooling import pool_estimates
from bidreplay.engine.floor_loop.segments import Segments
from bidreplay.engine.floor_tests.arm_log import ArmLog, sum_by_pair
from bidreplay.engine.floors.prebid.serialization import FLOOR_PRECISION_MICROS

MIN_BIDS = 500

_HALF_LIFE_DAYS = 2
_PRIOR_BIDS = 300
"""A segment's own distribution counts as much as the pooled one once it has this many bids."""
_PRIOR_REQUESTS = 30
_PRIOR_PRICE_CHANGE = 0.04
_PRICE_DROP_SCORE = 2.5
_MAX_FIXED_FLOORS = 100
_PREFERRED_NUMBERS = (
    100,
    112,
    125,
    140,
    160,
    180,
    200,
    225,
    250,
    280,
    315,
    355,
    400,
    450,
    500,
    560,
    630,
    710,
    800,
    900,
)
"""The grid has these leading digits, about 12% apart, so that a floor changes only for a reason."""
_RESIDUAL_EDGES = np.linspace(-8, 8, 641)


@dataclass(frozen=True)
class BidDistributions:
    """Cell k holds the bids from `floors[k]` up to the next floor. Recent days count the most."""

    floors: Micros
    """Increasing, and starting with 0."""
    bids: Floats
    """The mean bid in each cell, in micros."""
    probabilities: Floats
    """Shape (segment_count, cell_count). The remainder of each row is the probability of no bid."""
    traffic_shares: Floats
    fallbacks: Floats
    """Each segment's mean revenue from an unsold request, in micros."""
    price_levels: dict[int, float]
    """The prices of each day, as a multiple of those in `probabilities`."""
    is_censored: bool
    """True if the log has too little unfloored traffic, so that the distributions come from floored traffic."""

    @classmethod
    def estimate(cls, log: ArmLog, segments: Segments, fixed_floors: Micros) -> Self:
        """Estimate the distributions. The grid includes the most frequent of `fixed_floors`."""
        is_used = log.arms.find_rows(*log.unfloored_arms)
        is_censored = count_true(is_used & (log.top_bids > 0)) < MIN_BIDS
        if is_censored:
            is_used = np.ones(len(log), bool)
        rows = np.flatnonzero(is_used & (log.top_bids > 0))
        if len(rows) < MIN_BIDS:
            raise InputError(
                f"the log has {len(rows):,} recent requests with a bid, and at least {MIN_BIDS} are needed."
            )
        ages = log.days[-1] - log.days
        weights = (0.5 ** (np.arange(ages[0] + 1) / _HALF_LIFE_DAYS))[ages]
        bids, bid_weights = log.top_bids[rows], weights[rows]

        floors = _create_grid(bids, fixed_floors)
        cells = floors.searchsorted(bids, "right") - 1
        own_counts = sum_by_pair(segments.indices[rows], cells, (len(segments), len(floors)), bid_weights)
        log_scales = _estimate_log_scales(segments, rows, np.log(bids), bid_weights)
        residuals = np.log(bids) - log_scales[segments.indices[rows]]
        counts = own_counts + _PRIOR_BIDS * _compute_pooled_probabilities(floors, log_scales, residuals, bid_weights)
        bid_rates = _estimate_bid_rates(own_counts.sum(axis=1), segments.sum_rows(is_used, weights[is_used]))
        probabilities = counts * (bid_rates / counts.sum(axis=1))[:, None]

        # An empty cell takes its lower edge as its mean.
        cell_bids = (np.bincount(cells, bids, len(floors)) + floors * 1e-9) / (
            np.bincount(cells, None, len(floors)) + 1e-9
        )
        traffic = segments.sum_rows(slice(None), weights)
        return cls(
            floors=floors,
            bids=np.maximum(cell_bids, floors),
            probabilities=probabilities,
            traffic_shares=traffic / traffic.sum(),
            fallbacks=_estimate_fallbacks(segments, ~log.is_sold, log.revenues, weights, np.exp(log_scales)),
            price_levels=_estimate_price_levels(log.days[rows], residuals),
            is_censored=is_censored,
        )

    @cached_property
    def survival(self) -> Floats:
        """The probability that the top bid meets each floor, shape (segment_count, cell_count)."""
        return np.asarray(self.probabilities[:, ::-1].cumsum(axis=1)[:, ::-1])

    def estimate_price_drop(self) -> float:
        """Return a plausible limit on the fall of the log price tomorrow, from the errors of earlier forecasts."""
        levels = np.log(list(self.price_levels.values()))
        weights = 0.5 ** (np.arange(len(levels))[::-1] / _HALF_LIFE_DAYS)
        errors = [levels[day] - np.average(levels[:day], weights=weights[-day:]) for day in range(1, len(levels))]
        # The prior counts as two days with opposite errors.
        errors += [-_PRIOR_PRICE_CHANGE, _PRIOR_PRICE_CHANGE]
        return max(float(_PRICE_DROP_SCORE * np.std(errors) - np.mean(errors)), _PRIOR_PRICE_CHANGE)

    def find_quantile_cells(self, share: float) -> Array:
        """Return each segment's highest floor that at most `share` of its bids fail to meet."""
        return np.asarray((self.survival >= (1 - share) * self.survival[:, :1]).sum(axis=1) - 1)

    def find_nearest_cells(self, floors: Array) -> Array:
        return np.asarray(((self.floors[1:] + self.floors[:-1]) / 2).searchsorted(floors))


def _create_grid(bids: Micros, fixed_floors: Micros) -> Micros:
    lowest, highest = np.quantile(bids, [0.002, 0.995])
    candidates = (
        np.outer(10 ** np.arange(11), _PREFERRED_NUMBERS).ravel() // FLOOR_PRECISION_MICROS * FLOOR_PRECISION_MICROS
    )
    lattice = candidates[(candidates >= min(lowest / 2, MICROS_PER_CPM)) & (candidates <= 1.2 * highest)]
    distinct_floors, counts = np.unique(fixed_floors, return_counts=True)
    return np.unique([0, *lattice, *distinct_floors[(-counts).argsort(stable=True)[:_MAX_FIXED_FLOORS]]])


def _estimate_log_scales(segments: Segments, rows: Array, log_bids: Floats, weights: Floats) -> Floats:
    """Return each segment's mean log bid, pooled across segments."""
    overall_mean = np.average(log_bids, weights=weights)
    counts = segments.sum_rows(rows, weights)
    means = segments.sum_rows(rows, weights * (log_bids - overall_mean)) / np.maximum(counts, 1e-9)
    variance = np.average((log_bids - overall_mean - means[segments.indices[rows]]) ** 2, weights=weights)
    return np.asarray(overall_mean + pool_estimates(means, counts / max(variance, 0.01), segments.value_indicators))


def _compute_pooled_probabilities(floors: Micros, log_scales: Floats, residuals: Floats, weights: Floats) -> Floats:
    """Return the cell probabilities that each segment would have if all had one shape of distribution."""
    histogram, _ = np.histogram(residuals.clip(*_RESIDUAL_EDGES[[0, -1]]), _RESIDUAL_EDGES, weights=weights)
    cumulative_shares = np.append(0, histogram.cumsum()) / histogram.sum()
    shares_below = np.interp(np.log(floors[1:]) - log_scales[:, None], _RESIDUAL_EDGES, cumulative_shares)
    return np.asarray(np.diff(shares_below, prepend=0, append=1))


def _estimate_bid_rates(bid_counts: Floats, request_counts: Floats) -> Floats:
    overall_rate = bid_counts.sum() / request_counts.sum()
    return np.asarray((bid_counts + _PRIOR_REQUESTS * overall_rate) / (request_counts + _PRIOR_REQUESTS))


def _estimate_fallbacks(
    segments: Segments, is_unsold: Mask, revenues: Micros, weights: Floats, scales: Floats
) -> Floats:
    """Return each segment's mean fallback, shrunk toward a line in the segment's price scale."""
    counts = segments.sum_rows(is_unsold, weights[is_unsold])
    sums = segments.sum_rows(is_unsold, weights[is_unsold] * revenues[is_unsold])
    design = np.column_stack([np.ones(len(scales)), scales / scales.mean()])
    root_counts = np.sqrt(counts)
    coefficients, *_ = np.linalg.lstsq(design * root_counts[:, None], sums / np.maximum(root_counts, 1e-9))
    prior_count = _PRIOR_REQUESTS / 10
    return np.asarray((sums + prior_count * np.maximum(design @ coefficients, 0)) / (counts + prior_count))


def _estimate_price_levels(days: Array, residuals: Floats) -> dict[int, float]:
    offsets = days - days[0]
    mean_residuals = np.bincount(offsets, residuals) / (np.bincount(offsets) + _PRIOR_REQUESTS)
    return {int(days[0]) + offset: level for offset, level in enumerate(np.exp(mean_residuals).tolist())}
