"""Explains why a verdict is not conclusive, and states the next step."""

from collections.abc import Iterator
from typing import assert_never

from bidreplay.engine.analysis.evidence import MAX_EXTRAPOLATED_SHARE
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.analysis.verdicts import ComparisonResult
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.metrics.records import get_price_basis
from bidreplay.report.formatting import format_approximate, format_money, format_percent


def iter_advice(run_metrics: RunMetrics, policy: PolicyId, result: ComparisonResult) -> Iterator[str]:
    """Yield the sentences that follow the statement of a policy's difference from its baseline."""
    assert run_metrics.metadata is not None
    currency = run_metrics.metadata["setting"]["currency"]
    if revenue_at_risk := result["revenue_at_risk"]:
        yield f"Revenue of {format_money(revenue_at_risk, currency)} is at risk."
    elif revenue_at_risk == 0:
        yield "No logged revenue is at risk."
    if shading := result["break_even_shading"]:
        yield f"It breaks even if buyers shade by {format_percent(shading)} and raise their bids to meet it."
    if result["verdict"] == "needs a live test":
        yield "No replay can show how buyers react."
    elif result["basis"] == "response":
        if result["doubt"] != "no difference":
            yield "A longer test would narrow this." if result["doubt"] else "Only a test of its own can confirm this."
            return
    elif result["verdict"] in {"likely better", "likely worse"}:
        yield "This rests on the price model, so only a live test can confirm it."
    yield from iter_doubt_advice(run_metrics, policy, result)


def iter_doubt_advice(run_metrics: RunMetrics, policy: PolicyId, result: ComparisonResult) -> Iterator[str]:
    action = "floors" if policy.side == "floors" else "bids"
    match doubt := result["doubt"]:
        case None:
            pass
        case "noise":
            yield "The difference could be noise."
            if (event_count := result["more_events"]) is not None:
                yield f"If it holds, about {format_approximate(event_count)} more events would settle it."
            if result["basis"] == "bounds":
                yield from _iter_estimate_advice(run_metrics, policy)
        case "the log's range":
            yield "The log leaves that range open, so more of the same traffic will not settle it."
            yield from _iter_estimate_advice(run_metrics, policy)
        case "no price model":
            yield "The true difference can be outside that range."
            yield from _iter_estimate_advice(run_metrics, policy)
        case "extrapolation":
            yield (
                f"{format_percent(result['extrapolated'])} of the estimate is extrapolated to {action} that were never "
                f"logged on similar traffic, and a verdict allows {MAX_EXTRAPOLATED_SHARE:.0%}."
            )
            yield f"Randomize a small share of live {action} into the untested range, and train on that log."
        case "the estimate's uncertainty":
            yield "The price model's uncertainty is too large, so a longer replay will not settle it."
            yield f"Train on a longer log, or on one with a small share of randomized {action}."
        case "unequal spend":
            yield "The difference in spend could explain that."
            yield 'Compare at equal budgets over whole windows, or set judge_by = "profit".'
        case "no difference":
            if run_metrics.is_finished:
                yield "This log does not separate them. Change a parameter, or replay traffic on which they differ."
            else:
                yield "The events so far do not separate them."
        case "nothing to measure":
            yield "Give the log a pctr column or train a click model, and to compare profit set value_per_click."
        case _:
            assert_never(doubt)


def _iter_estimate_advice(run_metrics: RunMetrics, policy: PolicyId) -> Iterator[str]:
    """Yield the steps that would give the comparison an estimate."""
    assert run_metrics.metadata is not None
    if policy.side == "floors":
        has_price_model = "estimate" in run_metrics.get_floor_totals(policy)
        if run_metrics.metadata["setting"]["auction"] == "second-price":
            yield "If the log lacks second bids, logging them narrows the range."
    else:
        metrics = run_metrics.get_bidder_totals(policy)
        has_price_model = get_price_basis(metrics) == "estimated"
        if metrics["expected_clicks"] is None:
            yield "An estimate needs pCTR, from a pctr column or a click model."
    if not has_price_model and run_metrics.metadata["trust"]["exact_share"] != 1:
        yield "For an estimate, train a model on an earlier log and pass it with -m."
