"""The feedback that policies receive: only what a real publisher or buyer would observe about its own decisions."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from bidreplay.engine.auction.clearing import compute_max_selling_floors
from bidreplay.engine.core.arrays import Array, Floats, Mask, count_true
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import MICROS_PER_CPM, MISSING, NANOS_PER_CURRENCY_UNIT, Micros
from bidreplay.engine.core.windows import MICROSECONDS_PER_SECOND

_MAX_REPORTED_BUDGET = 2**62
"""Keeps the arithmetic within int64."""

CoverageTarget = Literal["picp", "fill"]
"""The metric that a floor policy holds at 1 - risk."""


@dataclass(frozen=True)
class MissEvaluator:
    """Determines which floors count as misses for a coverage target."""

    target: CoverageTarget
    shading: float

    def compute_limits(self, outcomes: Outcomes) -> tuple[Mask, Micros]:
        """Return a mask of the events that count toward the target, and the highest floor that is not a miss."""
        if self.target == "fill":
            is_evaluated, limits = outcomes.is_untreated, compute_max_selling_floors(outcomes, self.shading).low
        else:
            is_evaluated, limits = outcomes.is_exact_sale, outcomes.low
        return is_evaluated, np.where(is_evaluated, limits, np.iinfo(np.int64).max)

    def count_misses(self, floors: Micros, outcomes: Outcomes) -> tuple[int, Array]:
        """Return the number of evaluated events, and the number of misses in each column of `floors`."""
        is_evaluated, limits = self.compute_limits(outcomes)
        return count_true(is_evaluated), (floors > limits[:, None]).sum(axis=0)


class CoverageObserver:
    """Compares floors with the outcomes of one batch, without exposing those outcomes."""

    def __init__(self, logged_outcomes: Outcomes, estimated_outcomes: Outcomes, shading: float) -> None:
        """PICP is defined on `logged_outcomes`. All other feedback uses `estimated_outcomes`."""
        self._logged_outcomes = logged_outcomes
        self._outcomes = estimated_outcomes
        self._shading = shading
        self._limits: dict[CoverageTarget, tuple[Mask, Micros]] = {}

    def count_misses(self, target: CoverageTarget, rows: slice, floors: Micros) -> tuple[int, int]:
        if target not in self._limits:
            outcomes = self._logged_outcomes if target == "picp" else self._outcomes
            self._limits[target] = MissEvaluator(target, self._shading).compute_limits(outcomes)
        is_evaluated, limits = self._limits[target]
        return count_true(is_evaluated[rows]), count_true(floors > limits[rows])

    def get_coverage(self, rows: slice, floors: Micros) -> Array:
        return np.select([floors <= self._outcomes.low[rows], floors > self._outcomes.high[rows]], [1, 0], np.nan)


class FloorFeedback(NamedTuple):
    stop_position: int
    """The position after the last of these events."""
    floors: Micros
    rows: slice
    observer: CoverageObserver

    def count_misses(self, target: CoverageTarget) -> tuple[int, int]:
        """Return the number of these events that count toward `target`, and the number of misses among them."""
        return self.observer.count_misses(target, self.rows, self.floors)

    def to_columns(self) -> dict[str, Array]:
        """Return the feedback in the form that a custom policy receives."""
        return {"floor": self.floors / MICROS_PER_CPM, "covered": self.observer.get_coverage(self.rows, self.floors)}


class BudgetProgress(NamedTuple):
    """The requests of a custom bidder's step, with the state of its window and its budget after each."""

    requests: Requests
    elapsed_shares: Floats
    """The share of its window that had elapsed at each event, or NaN for a late event."""
    remaining_budgets: Floats
    """In currency, or NaN for a late event and without a budget."""

    @classmethod
    def create(cls, requests: Requests) -> Self:
        return cls(requests, np.full(len(requests), np.nan), np.full(len(requests), np.nan))

    def record_rows(self, rows: slice | Array, elapsed_shares: Floats, costs: Micros, final_budget: int | None) -> None:
        """Fill in `rows` of one window, after the last of which `final_budget` remained."""
        self.elapsed_shares[rows] = elapsed_shares
        if final_budget is not None:
            spends = np.maximum(costs, 0).cumsum()
            budgets = min(final_budget, _MAX_REPORTED_BUDGET) + (spends[-1] - spends)
            self.remaining_budgets[rows] = budgets / NANOS_PER_CURRENCY_UNIT


class BidFeedback(NamedTuple):
    stop_position: int
    """The position after the last of these events."""
    bids: Micros
    costs: Micros
    progress: BudgetProgress | None = None
    """Set for a custom bidder."""

    def to_columns(self) -> dict[str, Array]:
        """Return the feedback in the form that a custom policy receives."""
        assert self.progress is not None
        times = self.progress.requests.time
        return {
            "time": np.full(len(self.bids), np.nan) if times is None else times / MICROSECONDS_PER_SECOND,
            "window_elapsed": self.progress.elapsed_shares,
            "remaining_budget": self.progress.remaining_budgets,
            "bid": np.where(self.bids == MISSING, np.nan, self.bids / MICROS_PER_CPM),
            "won": self.costs != MISSING,
            "cost": np.maximum(self.costs, 0) / NANOS_PER_CURRENCY_UNIT,
        }
