"""Forecasts revenue and fill for every segment and candidate floor, and compares rules with the control."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bidreplay.engine.auction.response import SALE_TERM_SCALES, compute_price_terms, compute_sale_terms
from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.floor_loop.bid_distributions import BidDistributions
from bidreplay.engine.floor_loop.response_fit import ResponseFit

_STANDARD_SCORE = 2
"""The number of standard errors by which a pessimistic forecast is worse than the expected one."""
_SALE_TERM_COUNT = len(SALE_TERM_SCALES)


class RuleForecast(NamedTuple):
    """A comparison with the control. Every amount is a share of the control's revenue or sales."""

    lift: float
    standard_error: float
    pessimistic_lift: float
    fill_loss: float
    pessimistic_fill_loss: float


@dataclass(frozen=True)
class Forecaster:
    """Curves are per request, with shape (segment_count, cell_count). Amounts are in micros."""

    distributions: BidDistributions
    response: ResponseFit
    control_cells: Array

    def compare_with_control(self, cells: Array) -> RuleForecast:
        """Forecast the rules that give each segment the floor in `cells`."""
        is_raised = cells > self.control_cells
        raised_cells, lowered_cells = np.maximum(cells, self.control_cells), np.minimum(cells, self.control_cells)
        raised_lift, lowered_lift = (self._sum_changes(self.revenues, part) for part in (raised_cells, lowered_cells))
        # A higher floor loses the most if buyers ignore it, unless the test has shown that they withdraw bids.
        worst_raised_lift = min(self._sum_changes(self.unresponsive_revenues, raised_cells), raised_lift)
        pessimistic_lift = (
            max(
                raised_lift - _STANDARD_SCORE * self._compute_error(self._revenue_terms, raised_cells),
                worst_raised_lift,
            )
            + lowered_lift
            - _STANDARD_SCORE * self._compute_error(self._revenue_terms, lowered_cells)
        )
        fill_loss = -self._sum_changes(self.fills, cells)
        fill_margin = _STANDARD_SCORE * self._compute_error(self._sale_terms, cells)
        if is_raised.any():
            worst_fill_loss = -self._sum_changes(self.distributions.survival, raised_cells)
            fill_margin = min(fill_margin, max(worst_fill_loss - fill_loss, 0))
        fill_margin = math.hypot(fill_margin, max(-self._sum_changes(self._stressed_fills, cells) - fill_loss, 0))
        control_fill = self.sum_curve(self.fills, self.control_cells)
        return RuleForecast(
            lift=(raised_lift + lowered_lift) / self.control_revenue,
            standard_error=self._compute_error(self._revenue_terms, cells) / self.control_revenue,
            pessimistic_lift=pessimistic_lift / self.control_revenue,
            fill_loss=fill_loss / control_fill,
            pessimistic_fill_loss=(fill_loss + fill_margin) / control_fill,
        )

    def sum_curve(self, curves: Floats, cells: Array) -> float:
        """Return the mean over all traffic of each segment's curve at its cell."""
        return float(curves[np.arange(len(cells)), cells] @ self.distributions.traffic_shares)

    @cached_property
    def control_revenue(self) -> float:
        return self.sum_curve(self.revenues, self.control_cells)

    @cached_property
    def fills(self) -> Floats:
        survival = self.distributions.survival
        added_sales = np.tensordot(self.response.coefficients[:_SALE_TERM_COUNT], self._sale_terms, 1)
        return np.asarray(np.clip(survival + added_sales, 0, survival[:, :1]))

    @cached_property
    def revenues(self) -> Floats:
        price_terms = self._revenue_terms[_SALE_TERM_COUNT:]
        added_excess = np.tensordot(self.response.coefficients[_SALE_TERM_COUNT:], price_terms, 1)
        added_sales = self.fills - self.distributions.survival
        return np.asarray(self.unresponsive_revenues + added_sales * self._sale_gains + added_excess)

    @cached_property
    def revenue_errors(self) -> Floats:
        """The standard error of each revenue's difference from that of the control."""
        control_terms = self._revenue_terms[:, np.arange(len(self.control_cells)), self.control_cells, None]
        differences = self._revenue_terms - control_terms
        variances = (np.tensordot(self.response.covariance, differences, 1) * differences).sum(axis=0)
        return np.asarray(np.sqrt(np.maximum(variances, 0)))

    def _sum_changes(self, curves: Floats, cells: Array) -> float:
        return self.sum_curve(curves, cells) - self.sum_curve(curves, self.control_cells)

    def _compute_error(self, terms: Floats, cells: Array) -> float:
        changes = np.array([self._sum_changes(curves, cells) for curves in terms])
        return float(np.sqrt(changes @ self.response.covariance[: len(terms), : len(terms)] @ changes))

    @cached_property
    def unresponsive_revenues(self) -> Floats:
        distributions = self.distributions
        met_bids = (distributions.probabilities * distributions.bids)[:, ::-1].cumsum(axis=1)[:, ::-1]
        return np.asarray(met_bids + (1 - distributions.survival) * distributions.fallbacks[:, None])

    @cached_property
    def _stressed_fills(self) -> Floats:
        """The fills if prices fall tomorrow by as much as they plausibly can."""
        floors = self.distributions.floors
        equivalent_floors = floors * math.exp(self.distributions.estimate_price_drop())
        return np.array([np.interp(equivalent_floors, floors, fills) for fills in self.fills])

    @cached_property
    def _sale_gains(self) -> Floats:
        """The gain from one more sale at the floor."""
        return self.distributions.floors - self.distributions.fallbacks[:, None]

    @cached_property
    def _sale_terms(self) -> Floats:
        return self._scaled_probabilities @ compute_sale_terms(
            self.distributions.bids[:, None], self.distributions.floors
        )

    @cached_property
    def _revenue_terms(self) -> Floats:
        price_terms = compute_price_terms(self.distributions.bids[:, None], self.distributions.floors)
        return np.concatenate([self._sale_terms * self._sale_gains, self._scaled_probabilities @ price_terms])

    @property
    def _scaled_probabilities(self) -> Floats:
        return self.distributions.probabilities * self.response.strengths[:, None]
