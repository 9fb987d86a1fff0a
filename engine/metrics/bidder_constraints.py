"""Describes a campaign's constraints, and how its totals compare with them."""

from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.core.money import NANOS_PER_CURRENCY_UNIT
from bidreplay.engine.core.windows import MICROSECONDS_PER_SECOND, format_iso_time
from bidreplay.engine.metrics.accumulators import safe_divide
from bidreplay.engine.metrics.bidder_auctions import UNITS_PER_ACTION
from bidreplay.engine.metrics.bidders import BidderAccumulator
from bidreplay.engine.metrics.schema import ConstraintMetrics, FlightMetrics, FrequencyCapMetrics, GoalMetrics


def compute_constraint_metrics(campaign: Campaign, totals: BidderAccumulator) -> ConstraintMetrics:
    """Return an entry for each constraint that `campaign` has."""
    metrics = ConstraintMetrics()
    if campaign.action == "conversions":
        metrics["action"] = "conversions"
    if campaign.portfolio is not None:
        metrics["portfolio"] = campaign.portfolio
    if (goal := campaign.goal) is not None:
        if goal.key == "min_roas":
            expected = safe_divide(totals.expected_revenue, totals.spend)
        else:
            units = totals.expected_conversions if goal.key == "max_cpa" else totals.expected_clicks
            expected = safe_divide(totals.spend / NANOS_PER_CURRENCY_UNIT, units / UNITS_PER_ACTION)
        metrics["goal"] = GoalMetrics(key=goal.key, limit=goal.limit, expected=expected)
    if (flight := campaign.flight) is not None:
        metrics["flight"] = FlightMetrics(
            start=format_iso_time(flight.start),
            end=format_iso_time(flight.end),
            events=totals.targeted_count,
            budget=None if flight.budget is None else flight.budget / NANOS_PER_CURRENCY_UNIT,
            budget_used=safe_divide(totals.spend, flight.budget or 0),
        )
    if (cap := campaign.frequency_cap) is not None:
        metrics["frequency_cap"] = FrequencyCapMetrics(
            key=cap.key,
            impressions=cap.impressions,
            period_seconds=None if cap.period_us is None else cap.period_us // MICROSECONDS_PER_SECOND,
            overflow=totals.overflow_count,
        )
    return metrics
