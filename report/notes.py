"""The notes that explain the tables of metrics, both in the terminal and in the HTML report."""

from collections.abc import Collection, Iterator

from bidreplay.engine.metrics.schema import CumulativeBidderMetrics, FloorMetrics
from bidreplay.report.formatting import format_currency_name, format_percent
from bidreplay.report.price_basis import get_scenarios, select_display_basis

_ESTIMATE_NOTE = "An estimate draws each hidden price from the price model."
_TRAINING_NOTE = (
    'To estimate the hidden prices, run "bidreplay train EARLIER_LOG -c FILE -o MODEL", and replay with "-m MODEL".'
)


def iter_floor_notes(floors: Collection[FloorMetrics], currency: str | None) -> Iterator[str]:
    yield f"Revenue is in {format_currency_name(currency)}. MORP, CORP and captured are CPMs."
    if any(has_floor_range(metrics) for metrics in floors):
        yield "A range in a policy's first row bounds the true result of the floors that it set."
    estimates = [metrics["estimate"] for metrics in floors if "estimate" in metrics and has_floor_range(metrics)]
    if estimates:
        yield _format_estimate_note(max(estimate["extrapolated"] for estimate in estimates))
    elif any(metrics["undetermined"] for metrics in floors):
        yield _TRAINING_NOTE


def iter_bidder_notes(bidders: Collection[CumulativeBidderMetrics], currency: str | None) -> Iterator[str]:
    yield f"Spend and profit are in {format_currency_name(currency)}."
    if any(metrics["early_stop_rate"] is not None for metrics in bidders):
        yield '"Budget lasted" is the mean share of a window that elapsed before the budget ran out.'
    bases = {select_display_basis(metrics) for metrics in bidders}
    if "estimate" in bases:
        yield _format_estimate_note(max(metrics.get("extrapolated", 0) for metrics in bidders))
    if "bounds" in bases:
        yield "Bounds contain the true result whatever the hidden prices are."
    if "scenarios" in bases:
        yield "The scenarios put every hidden price at its highest and at its lowest. The truth can be outside both."
    if bases & {"bounds", "scenarios"}:
        yield _TRAINING_NOTE
    if any("prices" not in metrics and metrics["hindsight_clicks"] is not None for metrics in bidders):
        yield "Version 0.1.0 stored this run, so its hindsight buys only the events that have an exact price."

    unknown_click_bidders = [
        metrics
        for metrics in bidders
        if select_display_basis(metrics) != "bounds"
        and metrics["clicks"] is not None
        and any(row["unknown_clicks"] for row in (metrics, *get_scenarios(metrics).values()))
    ]
    if unknown_click_bidders:
        # Records without `prices` come from a version whose profit omitted these wins.
        uses_pctr = all(
            "prices" in metrics and metrics["expected_clicks"] is not None for metrics in unknown_click_bidders
        )
        treatment = (
            "known clicks exclude it, and profit counts its pCTR" if uses_pctr else "it adds no click or revenue"
        )
        yield f"Where the log showed no ad, a win's click is unknown: {treatment}."


def has_floor_range(metrics: FloorMetrics) -> bool:
    """Return whether the log leaves a floor's fill or revenue undetermined."""
    return any(bounds["low"] != bounds["high"] for bounds in (metrics["fill"], metrics["revenue"]))


def _format_estimate_note(max_extrapolated_share: float) -> str:
    if not max_extrapolated_share:
        return _ESTIMATE_NOTE
    return f"{_ESTIMATE_NOTE} Up to {format_percent(max_extrapolated_share)} of an estimate here is extrapolated."
