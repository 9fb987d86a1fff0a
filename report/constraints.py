"""Formats each campaign's portfolio, goal, flight and frequency cap, beside what it achieved."""

import math
from collections.abc import Collection, Iterator, Mapping

from bidreplay.engine.metrics.schema import CumulativeBidderMetrics, FrequencyCapMetrics
from bidreplay.report.formatting import MISSING_VALUE, format_amount, format_money, format_percent, mark_figure
from bidreplay.report.price_basis import format_basis_suffix, select_display_basis

_GOAL_LABELS = {"max_cpa": "CPA at most", "max_cpc": "CPC at most", "min_roas": "ROAS at least"}
_RESULT_HEADERS = ("Expected\nresult", "Used", "Flight\nspent")
_SECONDS_PER_UNIT = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def format_unit_cost(cost: float | None) -> str:
    """Format a cost per action with at least three significant digits, so that it can be compared with a goal."""
    if not cost or cost >= 1:
        return format_amount(cost)
    return f"{cost:.{2 - math.floor(math.log10(cost))}f}"


def iter_constraint_rows(bidders: Mapping[str, CumulativeBidderMetrics]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the name and the cells, by header, of each bidder that has a constraint."""
    for name, metrics in bidders.items():
        goal, flight, cap = metrics.get("goal"), metrics.get("flight"), metrics.get("frequency_cap")
        if not (goal or flight or cap or "portfolio" in metrics):
            continue
        cells = {
            "Portfolio": metrics.get("portfolio", MISSING_VALUE),
            "Goal": f"{_GOAL_LABELS[goal['key']]} {goal['limit']:g}" if goal else MISSING_VALUE,
            "Expected\nresult": format_unit_cost(goal["expected"] if goal else None),
            "Window\nbudget": format_amount(metrics["budget"]),
            "Used": format_percent(metrics["budget_used"]),
            "Events in\nflight": format_amount(flight["events"] if flight else None),
            "Flight\nbudget": format_amount(flight["budget"] if flight else None),
            "Flight\nspent": format_percent(flight["budget_used"] if flight else None),
            "Frequency\ncap": _format_frequency_cap(cap) if cap else MISSING_VALUE,
        }
        if suffix := format_basis_suffix(metrics):
            basis = "estimate" if select_display_basis(metrics) == "estimate" else "scenarios"
            cells |= {header: mark_figure(cells[header], basis) for header in _RESULT_HEADERS}
        yield name + suffix, cells


def iter_constraint_phrases(metrics: CumulativeBidderMetrics, currency: str | None) -> Iterator[str]:
    """Yield a phrase for a bidder's budgets, and for each of its other constraints."""
    flight_budget = metrics["flight"]["budget"] if "flight" in metrics else None
    if flight_budget is not None:
        yield f"at a flight budget of {format_money(flight_budget, currency)}"
    elif metrics["budget"] is not None:
        yield f"at a budget of {format_money(metrics['budget'], currency)} per window"
    else:
        yield "without a budget"
    if goal := metrics.get("goal"):
        yield f"with {_GOAL_LABELS[goal['key']]} {goal['limit']:g}"
    if cap := metrics.get("frequency_cap"):
        yield f"capped at {_format_frequency_cap(cap)}"


def iter_constraint_notes(bidders: Mapping[str, CumulativeBidderMetrics]) -> Iterator[str]:
    idle_names = [name for name, metrics in bidders.items() if "flight" in metrics and not metrics["flight"]["events"]]
    if idle_names:
        yield f"No targeted event is within the flight of {', '.join(idle_names)}."
    overflows = (metrics["frequency_cap"]["overflow"] for metrics in bidders.values() if "frequency_cap" in metrics)
    if overflow_count := max(overflows, default=0):
        yield (
            f"Bids were withheld at {overflow_count:,} events, because there were too many impressions to count "
            "against the frequency caps. Shorten frequency_cap.period, or sample its keys with log.where."
        )


def iter_portfolio_notes(portfolios: Collection[CumulativeBidderMetrics]) -> Iterator[str]:
    yield "A portfolio's row is the sum of its campaigns, of which at most one bids on a request."
    if any(metrics["hindsight_clicks"] or metrics.get("hindsight_conversions") for metrics in portfolios):
        yield "Its hindsight pools their budgets, and ignores their other constraints."


def _format_frequency_cap(cap: FrequencyCapMetrics) -> str:
    text = f"{cap['impressions']} per {cap['key']}"
    if (period := cap["period_seconds"]) is None:
        return text
    unit, seconds = next(entry for entry in _SECONDS_PER_UNIT.items() if period % entry[1] == 0)
    return f"{text} in {period // seconds}{unit}"
