"""Selects and evaluates the quantity by which a policy is compared with its baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.metrics.records import EvaluationCriteria
from bidreplay.engine.metrics.schema import CumulativeBidderMetrics

MeasureName = Literal[
    "revenue", "clicks", "expected_clicks", "conversions", "expected_conversions", "profit", "expected_profit"
]

_MEASURES_BY_OBJECTIVE: dict[str, tuple[MeasureName, ...]] = {
    "clicks": ("expected_clicks", "clicks"),
    "conversions": ("expected_conversions", "conversions"),
    "profit": ("expected_profit", "profit"),
}
"""In order of preference. Clicks and conversions are rare, so the expected values are less noisy."""
_EQUAL_SPEND_TOLERANCE = 0.15


@dataclass(frozen=True)
class Measure:
    """The quantity to compare: revenue for a floor policy, and clicks, conversions or profit for a bidder."""

    name: MeasureName
    value_per_click: float | None = None
    """The policy's value per click, which also applies to its baseline's clicks. None if the log values each click."""
    value_per_conversion: float | None = None
    """Replaces `value_per_click` for a policy that values conversions."""

    @classmethod
    def from_policy(cls, run_metrics: RunMetrics, policy: PolicyId) -> Self | None:
        """Return the measure for `policy`, or None if the log cannot value its wins and its baseline's."""
        criteria = run_metrics.details[policy]["terms"]
        if criteria["measure"] == "revenue":
            return cls("revenue")
        baseline = run_metrics.get_baseline(policy) or policy
        objectives: list[str] = [criteria["measure"]]
        if equal_spend_measure := criteria.get("equal_spend_measure"):
            spend, baseline_spend = (run_metrics.get_bidder_totals(side)["spend"] for side in (policy, baseline))
            is_equal = math.isclose(spend, baseline_spend, rel_tol=_EQUAL_SPEND_TOLERANCE)
            objectives.insert(0 if is_equal else 1, equal_spend_measure)
        for objective in objectives:
            for name in _MEASURES_BY_OBJECTIVE[objective]:
                measure = cls(name, criteria["value_per_click"], criteria.get("value_per_conversion"))
                if measure.is_comparable(run_metrics, policy, baseline):
                    return measure
        return None

    def is_comparable(self, run_metrics: RunMetrics, bidder: PolicyId, baseline: PolicyId) -> bool:
        """Return whether the measure can be computed for both bidders, from the same rates."""
        # Each bidder's expected values come from its own rates, so higher rates would look like better results.
        if not self.rates.isdisjoint(run_metrics.details[bidder]["terms"].get("differing_rates", ())):
            return False
        return all(self._is_computable(run_metrics.get_bidder_totals(side)) for side in (bidder, baseline))

    @property
    def is_profit(self) -> bool:
        return self.name in _MEASURES_BY_OBJECTIVE["profit"]

    @property
    def is_click_count(self) -> bool:
        """Whether the measure counts clicks or their conversions."""
        return not self.is_profit and self.name != "revenue"

    @property
    def uses_pctr(self) -> bool:
        return self.name.startswith("expected_")

    @property
    def rates(self) -> set[str]:
        """The predicted rates on which the measure depends."""
        if not self.uses_pctr:
            return set()
        return {"pctr", "pcvr"} if self._action_key == "expected_conversions" else {"pctr"}

    def compute_value(self, sums: Mapping[str, Any]) -> Any:
        """Compute the measure from a bidder's totals, a segment row or block sums. Arrays give an array."""
        if not self.is_profit or (self._action_value is None and self.name in sums):
            return sums[self.name]
        if self._action_value is None:
            return sums["expected_revenue" if self.uses_pctr else "revenue"] - sums["spend"]
        return self._action_value * sums[self._action_key] - sums["spend"]

    def compute_limits(
        self, ranges: Mapping[str, tuple[float, float]], terms: EvaluationCriteria
    ) -> tuple[float, float]:
        """Compute the range of an expected measure, from the `ranges` of the totals of a bidder that has `terms`."""
        bidder_values = terms["value_per_click"], terms.get("value_per_conversion")
        has_same_value = bidder_values == (self.value_per_click, self.value_per_conversion)
        if not self.is_profit or self._action_value is None or has_same_value:
            return ranges[self.name]
        actions, spend = ranges[self._action_key], ranges["spend"]
        return self._action_value * actions[0] - spend[1], self._action_value * actions[1] - spend[0]

    @property
    def _action_value(self) -> float | None:
        return self.value_per_click if self.value_per_conversion is None else self.value_per_conversion

    @property
    def _action_key(self) -> str:
        """The key of the clicks or conversions that the measure counts or values."""
        if not self.is_profit:
            return self.name
        action = "clicks" if self.value_per_conversion is None else "conversions"
        return f"expected_{action}" if self.uses_pctr else action

    def _is_computable(self, metrics: Mapping[str, Any]) -> bool:
        key = self.name if self._action_value is None else self._action_key
        # A count that omits unknown clicks would favor the bidder that wins where the log showed an ad.
        return metrics.get(key) is not None and (self.uses_pctr or not metrics["unknown_clicks"])


def is_determined(metrics: CumulativeBidderMetrics) -> bool:
    """Return whether a bidder has bounds, and they show that its wins and costs do not depend on a hidden price."""
    bounds = metrics.get("bounds")
    if not bounds or metrics["undetermined"]:
        return False
    ranges = bounds["expected_clicks"], bounds["spend"], bounds["expected_profit"]
    return all(limits["low"] == limits["high"] for limits in ranges)
