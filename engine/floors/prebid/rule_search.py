"""Searches for the Prebid rules that capture the most value on the price curves of segments, within a risk.

A segment's price curve is the sum of its events' curves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.money import Micros
from bidreplay.engine.floors.prebid.rule_selection import RuleSelector
from bidreplay.engine.floors.prebid.rules import RuleKey
from bidreplay.engine.policy.price_curves import to_cpm_float32

_KAPPA_SEARCH_STEPS = 10


@dataclass(frozen=True)
class RuleDistiller:
    selector: RuleSelector
    curves: Array
    """Shape (segment_count, cell_count)."""
    cell_starts: Micros
    fallback: float
    """The CPM that an unsold event earns."""

    def select_rules(self, kappa: float) -> tuple[dict[RuleKey, int], Micros]:
        """Maximize the sum of (floor - fallback + kappa) x P(sale). Return the floors of the rules and segments."""
        cell_values = to_cpm_float32(self.cell_starts) + np.float32(kappa - self.fallback)
        rule_cells, segment_cells = self.selector.select_rules([curves * cell_values for curves in self._rule_curves])
        return {key: int(self.cell_starts[cell]) for key, cell in rule_cells.items()}, self.cell_starts[segment_cells]

    def evaluate(self, kappa: float) -> tuple[float, float]:
        """Return the objective of `select_rules` and the sum of floor x P(sale), under the rules for `kappa`."""
        _, floors = self.select_rules(kappa)
        cells = self.cell_starts.searchsorted(floors)
        expected_sales = self.curves[np.arange(len(cells)), cells].astype(np.float64)
        captured = float(expected_sales @ to_cpm_float32(self.cell_starts)[cells])
        return captured + (kappa - self.fallback) * float(expected_sales.sum()), captured

    def find_kappa(self, risk: float, compute_miss_rate: Callable[[Micros], float]) -> float:
        """Return the lowest kappa at which `compute_miss_rate(segment_floors)` is at most `risk`."""
        _, floors = self.select_rules(0)
        if compute_miss_rate(floors) <= risk:
            return 0
        median_cell = np.count_nonzero(2 * self.curves.sum(axis=0) >= self.curves[:, 0].sum()) - 1
        median_price = max(to_cpm_float32(self.cell_starts)[median_cell], 1e-3)
        # Bisect on the logarithm of kappa relative to the median price.
        low, high = -6.0, 8.0
        for _ in range(_KAPPA_SEARCH_STEPS):
            middle = (low + high) / 2
            _, floors = self.select_rules(float(median_price * np.exp(middle)))
            low, high = (low, middle) if compute_miss_rate(floors) <= risk else (middle, high)
        return float(median_price * np.exp(high))

    @cached_property
    def _rule_curves(self) -> list[Array]:
        return self.selector.sum_by_rule(self.curves)
