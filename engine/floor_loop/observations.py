"""Measures the buyers' response in each segment, day and arm, against the unfloored traffic of the same hours.

The unfloored bids show what the arm would have earned if buyers ignored its floor. The difference is the response.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bidreplay.engine.auction.arms import NO_ARM
from bidreplay.engine.auction.response import SALE_TERM_SCALES, TERM_COUNT, compute_price_terms, compute_sale_terms
from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.floor_loop.bid_distributions import BidDistributions
from bidreplay.engine.floor_loop.segments import Segments
from bidreplay.engine.floor_tests.arm_log import ArmLog

_CAP_QUANTILE = 0.9
"""Prices are capped at this quantile of the segment's bids. Higher ones add much noise, and show little response."""
_MIN_CELL_REQUESTS = 5
_MAX_FLOOR_VARIATION = 0.01
"""A floor that varies within a segment may follow the request's value, which would look like a response."""
_DESIGN_EFFECT = 1.5
"""Inflates variances, because the requests of one auction and the two measurements of one segment are correlated."""


class Observations(NamedTuple):
    """The rows of a linear regression whose coefficients are those of the response model."""

    terms: Floats
    """Shape (observation_count, TERM_COUNT)."""
    responses: Floats
    precisions: Floats
    segment_indices: Array
    days: Array
    request_counts: Floats


@dataclass(frozen=True)
class ResponseObserver:
    log: ArmLog
    segments: Segments
    distributions: BidDistributions

    def collect_observations(self) -> Observations:
        no_values, no_indices = np.empty(0), np.empty(0, np.intp)
        parts = [Observations(np.empty((0, TERM_COUNT)), no_values, no_values, no_indices, no_indices, no_values)]
        for rows in self.log.iter_day_slices():
            parts += self._observe_day(np.arange(rows.start, rows.stop))
        return Observations(*map(np.concatenate, zip(*parts, strict=True)))

    def _observe_day(self, rows: Array) -> Iterator[Observations]:
        log, arms = self.log, self.log.arms.select_rows(rows)
        reference_arms = [name for name in log.unfloored_arms if name != NO_ARM]
        reference_rows = rows[arms.find_rows(*reference_arms)]
        floored_rows = rows[~arms.find_rows(NO_ARM, *reference_arms)]
        stratum_count = log.strata[-1] + 1
        reference_counts = np.bincount(log.strata[reference_rows], minlength=stratum_count)
        floored_rows = floored_rows[reference_counts[log.strata[floored_rows]] > 0]
        floored_counts = np.bincount(log.strata[floored_rows], minlength=stratum_count)
        for code in np.unique(log.arms.codes[floored_rows]):
            arm_rows = floored_rows[log.arms.codes[floored_rows] == code]
            arm_counts = np.bincount(log.strata[arm_rows], minlength=stratum_count)
            weights = (arm_counts / np.maximum(reference_counts, 1))[log.strata[reference_rows]]
            # The arms of one hour share its unfloored traffic, so each may count only its own part of it.
            sharing_factor = np.average(floored_counts / np.maximum(reference_counts, 1), weights=arm_counts)
            yield from self._observe_arm(arm_rows, reference_rows, weights, 1 + sharing_factor)

    def _observe_arm(
        self, rows: Array, reference_rows: Array, reference_weights: Floats, variance_factor: float
    ) -> Iterator[Observations]:
        log, segments = self.log, self.segments
        day = int(log.days[rows[0]])
        price_level = self.distributions.price_levels.get(day, 1.0)
        floors = self._find_constant_floors(rows)
        caps = self.distributions.floors[self._cap_cells] * price_level
        counts, reference_counts = segments.sum_rows(rows), segments.sum_rows(reference_rows, reference_weights)
        observed = np.flatnonzero((floors > 0) & (counts >= _MIN_CELL_REQUESTS) & (reference_counts > 0))

        def compute_means(selected_rows: Array, weights: Floats) -> Floats:
            """Return each observed segment's fill and mean excess over the floor, if these bids met its floor."""
            indices = segments.indices[selected_rows]
            bids = log.top_bids[selected_rows]
            excesses = np.maximum(np.minimum(bids, caps[indices]) - floors[indices], 0) / price_level
            sums = [
                segments.sum_rows(selected_rows, weights * values) for values in (bids >= floors[indices], excesses)
            ]
            return np.asarray(np.array(sums)[:, observed] / segments.sum_rows(selected_rows, weights)[observed])

        responses = compute_means(rows, np.ones(len(rows))) - compute_means(reference_rows, reference_weights)
        *terms, fill = self._interpolate_curves(observed, floors[observed] / price_level)
        variances = np.clip(fill * (1 - fill), 0.03, None), self._capped_bid_variances[observed]
        is_sale_term = np.arange(TERM_COUNT) < len(SALE_TERM_SCALES)
        for is_used, kind_responses, kind_variances in zip(
            (is_sale_term, ~is_sale_term), responses, variances, strict=True
        ):
            yield Observations(
                terms=np.column_stack(terms) * is_used,
                responses=kind_responses,
                precisions=counts[observed] / (kind_variances * variance_factor * _DESIGN_EFFECT),
                segment_indices=observed,
                days=np.full(len(observed), day),
                request_counts=counts[observed] / 2,
            )

    def _find_constant_floors(self, rows: Array) -> Floats:
        """Return each segment's floor, or 0 if it varies. Only requests with a bid are sure to record their floor."""
        rows = rows[self.log.top_bids[rows] > 0]
        floors = self.log.floors[rows]
        counts = np.maximum(self.segments.sum_rows(rows), 1)
        means = self.segments.sum_rows(rows, floors) / counts
        deviations = self.segments.sum_rows(rows, np.abs(floors - means[self.segments.indices[rows]])) / counts
        return np.where(deviations <= _MAX_FLOOR_VARIATION * means, np.floor(means), 0)

    def _interpolate_curves(self, segment_indices: Array, floors: Floats) -> Floats:
        grid = self.distributions.floors
        positions = np.interp(floors, grid, np.arange(len(grid)))
        lower_cells = np.minimum(positions.astype(np.intp), len(grid) - 2)
        lower, upper = (self._curves[:, segment_indices, cells] for cells in (lower_cells, lower_cells + 1))
        return np.asarray(lower + (upper - lower) * (positions - lower_cells))

    @cached_property
    def _curves(self) -> Floats:
        """The expected value of each term, followed by the fill, shape (TERM_COUNT + 1, segment_count, cell_count)."""
        distributions = self.distributions
        bids, floors = distributions.bids[:, None], distributions.floors
        is_below_cap = np.arange(len(floors)) < self._cap_cells[:, None]
        sale_terms = distributions.probabilities @ compute_sale_terms(bids, floors)
        price_terms = (distributions.probabilities * is_below_cap) @ compute_price_terms(bids, floors) * is_below_cap
        return np.concatenate([sale_terms, price_terms, [distributions.survival]])

    @cached_property
    def _cap_cells(self) -> Array:
        return np.maximum(self.distributions.find_quantile_cells(_CAP_QUANTILE), 1)

    @cached_property
    def _capped_bid_variances(self) -> Floats:
        distributions = self.distributions
        caps = distributions.floors[self._cap_cells].astype(np.float64)
        capped_bids = np.minimum(distributions.bids, caps[:, None])
        means, mean_squares = ((distributions.probabilities * capped_bids**power).sum(axis=1) for power in (1, 2))
        return np.asarray(np.maximum(mean_squares - means**2, (0.05 * caps) ** 2))
