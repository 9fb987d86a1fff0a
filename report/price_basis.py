"""Selects and names the basis on which a bidder's metrics are displayed where the log hides prices."""

from typing import Literal

from bidreplay.engine.analysis.measures import is_determined
from bidreplay.engine.metrics.records import get_price_basis
from bidreplay.engine.metrics.schema import BidderScenarioMetrics, CumulativeBidderMetrics

HIGHEST_SCENARIO_LABEL = "highest-price scenario"
LOWEST_SCENARIO_LABEL = "lowest-price scenario"

DisplayBasis = Literal["exact", "determined", "estimate", "bounds", "scenarios"]
"""With "determined", some prices are hidden, but the bidder's wins and costs do not depend on them."""


def select_display_basis(metrics: CumulativeBidderMetrics) -> DisplayBasis:
    price_basis = get_price_basis(metrics)
    if price_basis == "exact":
        return "exact"
    if is_determined(metrics):
        return "determined"
    if price_basis == "estimated":
        return "estimate"
    return "bounds" if "bounds" in metrics else "scenarios"


def get_scenarios(metrics: CumulativeBidderMetrics) -> dict[str, BidderScenarioMetrics]:
    """Return both scenarios by label. A record without `worst_case` has that scenario at its top level."""
    return {
        HIGHEST_SCENARIO_LABEL: metrics.get("worst_case", metrics),
        LOWEST_SCENARIO_LABEL: metrics.get("best_case", metrics),
    }


def format_basis_suffix(*bidders: CumulativeBidderMetrics) -> str:
    """Return a suffix, such as " (estimate)", for a value that comes from the top-level metrics of `bidders`."""
    bases = {select_display_basis(metrics) for metrics in bidders}
    if bases & {"bounds", "scenarios"}:
        return f" ({HIGHEST_SCENARIO_LABEL})"
    return " (estimate)" if "estimate" in bases else ""
