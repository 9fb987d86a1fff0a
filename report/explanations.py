"""Explains each verdict in sentences that state its size, its assumptions and the next step."""

from typing import NamedTuple

from bidreplay.engine.analysis.evidence import Basis
from bidreplay.engine.analysis.intervals import CONFIDENCE_LEVEL
from bidreplay.engine.analysis.measures import Measure
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.analysis.verdicts import ComparisonResult, compute_verdicts
from bidreplay.engine.core.columns import LOGGED_FLOORS, PolicyId
from bidreplay.engine.metrics.records import RunMetadata
from bidreplay.engine.metrics.schema import Bounds, CumulativeBidderMetrics
from bidreplay.report.advice import iter_advice
from bidreplay.report.formatting import (
    Formatter,
    format_amount,
    format_change,
    format_metric_name,
    format_money,
    format_percent,
    format_signed_range,
)
from bidreplay.report.price_basis import get_scenarios
from bidreplay.report.summary import Verdict, Verdicts

MAX_RELATIVE_DIFFERENCE = 10
"""A difference of more than this multiple of its baseline is displayed as an amount, and not as a percentage."""

_SAME_SPEND_TOLERANCE = 0.0005
"""A smaller relative difference in spend would round to 0.0%."""
_MIN_SPEND_MULTIPLE = 3
"""From this multiple of the baseline's spend, the multiple is easier to read than a percentage."""
_SUBJECTS: dict[Basis | None, str] = {
    "estimate": "At estimated prices, it",
    "response": "Under the buyers' response that the test measured, it",
    "scenarios": "Across the two price scenarios, which are not bounds, it",
}


class EffectSize(NamedTuple):
    """A policy's difference from its baseline, in the unit in which it is displayed."""

    difference: Bounds
    interval: Bounds | None
    is_relative: bool

    @property
    def formatter(self) -> Formatter:
        return format_percent if self.is_relative else format_amount


def explain_verdicts(run_metrics: RunMetrics) -> Verdicts:
    """Return every verdict with its explanation, by side and policy name."""
    verdicts: Verdicts = {"floors": {}, "bidders": {}}
    results = compute_verdicts(run_metrics)
    response_gains = {
        policy: result["difference"]["low"] or 0
        for policy, result in results.items()
        if result["basis"] == "response" and run_metrics.get_baseline(policy) == LOGGED_FLOORS
    }
    for policy, result in results.items():
        explanation = _format_explanation(run_metrics, policy, result)
        if len(response_gains) > 1 and 0 < response_gains.get(policy, 0) == max(response_gains.values()):
            explanation += " Of these floor policies, it has the highest estimated revenue."
        verdicts.setdefault(policy.record_side, {})[policy.name] = Verdict(**result, sentence=explanation)
    return verdicts


def index_verdicts(verdicts: Verdicts) -> dict[PolicyId, Verdict]:
    return {
        PolicyId.from_record(section, name): verdict
        for section, section_verdicts in verdicts.items()
        for name, verdict in section_verdicts.items()
    }


def format_baseline_name(baseline: PolicyId) -> str:
    """Return a noun phrase for `baseline`."""
    if baseline == LOGGED_FLOORS:
        return "the logged floors"
    if baseline.is_portfolio:
        return f"the portfolio {baseline.name}"
    return "the logged bids" if baseline.is_implicit else baseline.name


def select_effect_size(result: ComparisonResult) -> EffectSize:
    """Return the relative difference if it is legible. Profit is absolute, because a baseline's can be close to 0."""
    relative = result["relative"]
    if relative is not None and result["measure"] is not None and not Measure(result["measure"]).is_profit:
        limits = result["relative_interval"] or relative
        if max(limits["low"] or 0, limits["high"] or 0) <= MAX_RELATIVE_DIFFERENCE:
            return EffectSize(relative, result["relative_interval"], is_relative=True)
    return EffectSize(result["difference"], result["interval"], is_relative=False)


def format_compared_baseline(baseline: PolicyId, result: ComparisonResult) -> str:
    # The response is applied to the unfloored requests, where the logged floors are none.
    is_against_no_floors = result["basis"] == "response" and baseline == LOGGED_FLOORS
    return "no floors" if is_against_no_floors else format_baseline_name(baseline)


def _format_explanation(run_metrics: RunMetrics, policy: PolicyId, result: ComparisonResult) -> str:
    sentences = [format_difference_statement(run_metrics, policy, result), *iter_advice(run_metrics, policy, result)]
    if run_metrics.in_sample and result["measure"] is not None:
        sentences.append("It is in-sample, which flatters a model.")
    return " ".join(sentences)


def format_difference_statement(run_metrics: RunMetrics, policy: PolicyId, result: ComparisonResult) -> str:
    """Return the sentence that states a policy's difference from its baseline, with its interval and assumptions."""
    baseline = run_metrics.get_baseline(policy)
    assert baseline is not None
    assert run_metrics.metadata is not None
    run_metadata = run_metrics.metadata["setting"]
    baseline_name = format_compared_baseline(baseline, result)
    if result["measure"] is None:
        return f"The log cannot value both its wins and those of {baseline_name}."
    if result["difference"]["low"] is None and result["difference"]["high"] is None:
        quantity = format_metric_name(result["measure"])
        return f"The log hides too many prices to compare its {quantity} with that of {baseline_name}."

    measure = Measure.from_policy(run_metrics, policy)
    assert measure is not None
    effect = select_effect_size(result)
    verb = "gets" if measure.is_click_count else "earns"
    subject = _SUBJECTS.get(result["basis"], "It")
    statement = f"{subject} {verb} {_format_comparison(effect, measure, run_metadata['currency'])} {baseline_name}"
    if effect.interval is not None:
        statement += f" ({CONFIDENCE_LEVEL:.0%} interval: {format_signed_range(effect.interval, effect.formatter)})"
    if policy.side == "bidders":
        totals = run_metrics.get_bidder_totals(policy), run_metrics.get_bidder_totals(baseline)
        statement += _format_spend_clause(_get_spend_pairs(*totals, result["basis"]))

    if result["basis"] != "response":
        statement += f", if {_format_assumptions(policy, measure, run_metadata)}"
    return f"{statement}."


def _format_comparison(effect: EffectSize, measure: Measure, currency: str | None) -> str:
    """Return a phrase such as "3.2% more revenue than". The difference must have at least one end."""

    def format_size(size: float | None) -> str:
        is_money = not effect.is_relative and not measure.is_click_count
        return format_money(size, currency) if is_money else effect.formatter(size)

    quantity = format_metric_name(measure.name)
    low, high = effect.difference["low"], effect.difference["high"]
    if change := format_change(low, high, format_size, "fewer" if measure.is_click_count else "less"):
        return f"{change} {quantity} than"
    return f"the same {quantity} as" if low == high == 0 else f"almost the same {quantity} as"


def _get_spend_pairs(
    metrics: CumulativeBidderMetrics, baseline_metrics: CumulativeBidderMetrics, basis: Basis | None
) -> list[tuple[float | None, float | None]]:
    """Return a bidder's spend and its baseline's at each extreme of their difference, on the verdict's `basis`."""
    if basis == "estimate":
        return [(metrics["spend"], baseline_metrics["spend"])]
    if basis == "scenarios":
        scenario_pairs = zip(get_scenarios(metrics).values(), get_scenarios(baseline_metrics).values(), strict=True)
        return [(scenario["spend"], baseline_scenario["spend"]) for scenario, baseline_scenario in scenario_pairs]
    bounds, baseline_bounds = (
        totals["bounds"]["spend"] if "bounds" in totals else Bounds(low=totals["spend"], high=totals["spend"])
        for totals in (metrics, baseline_metrics)
    )
    return [(bounds["low"], baseline_bounds["high"]), (bounds["high"], baseline_bounds["low"])]


def _format_spend_clause(spend_pairs: list[tuple[float | None, float | None]]) -> str:
    differences = []
    for spend, baseline_spend in spend_pairs:
        if spend is None or not baseline_spend:
            return ""
        differences.append(spend / baseline_spend - 1)
    if max(map(abs, differences)) < _SAME_SPEND_TOLERANCE:
        return ", for the same spend"
    if min(differences) > 0 and max(differences) >= _MIN_SPEND_MULTIPLE - 1:
        low, high = (f"{1 + difference:,.1f}" for difference in (min(differences), max(differences)))
        return f", for {low if low == high else f'{low} to {high}'} times the spend"
    return f", for {format_change(min(differences), max(differences), format_percent)} spend"


def _format_assumptions(policy: PolicyId, measure: Measure, run_metadata: RunMetadata) -> str:
    if policy.side == "bidders":
        rate_clauses = {0: "", 1: "pCTR is right and ", 2: "pCTR and pCVR are right and "}
        return rate_clauses[len(measure.rates)] + "rivals bid as logged"
    if run_metadata["shading"]:
        return f"buyers shade by {format_percent(run_metadata['shading'])} and meet any floor within that"
    return "bids stay as logged"
