"""States each side's recommendation in sentences: what to do, what it earns, how sure that is, and the command."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_never

from bidreplay.engine.analysis.candidates import NoVerdictReason, Results, classify_missing_verdicts
from bidreplay.engine.analysis.gains import MAX_PLAUSIBLE_SHADING, Gain
from bidreplay.engine.analysis.intervals import CONFIDENCE_LEVEL
from bidreplay.engine.analysis.recommendations import Caveat, Choice, compute_choices
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.analysis.verdicts import ComparisonResult
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.metrics.schema import Bounds
from bidreplay.report.constraints import iter_constraint_phrases
from bidreplay.report.explanations import (
    format_baseline_name,
    format_compared_baseline,
    format_difference_statement,
    index_verdicts,
    select_effect_size,
)
from bidreplay.report.formatting import (
    format_metric_name,
    format_money,
    format_names,
    format_percent,
    format_signed_range,
)
from bidreplay.report.next_steps import select_next_step
from bidreplay.report.summary import ExplainedChoice, Recommendation, Verdicts

_MIN_REPORTED_FILL_LOSS = 0.005
_CAVEATS: dict[Caveat, str] = {
    "in-sample": "The replay overlaps the model's training log, which flatters the model.",
    "estimate": "The gain is an estimate, which only a live test can confirm.",
    "untested response": "At first price, the result depends on how buyers react, which no replay can show.",
    "assumed shading": "The gain rests on the assumed auction.shading, which only a live test can confirm.",
    "worse baseline": "Its baseline is itself worse than what it was compared with.",
    "missed goal": "It is not shown to beat its baseline, but it meets the cost goal, and the baseline does not.",
    "over budget": "The baseline spends more than the candidates' budget allows.",
}
_NO_VERDICT_SENTENCES: dict[NoVerdictReason, str] = {
    "baseline": "A baseline gets no verdict of its own: {}.",
    "tested": "The log holds a live test of {}, so a replay gives no verdict.",
    "portfolio": "A campaign is judged with its whole portfolio: {}.",
    "logged": "The log's own bids get no verdict: {}.",
    "no baseline": (
        "There is no baseline for {}, because the log has no bids of its own, and nothing else has the same budget "
        "and terms."
    ),
}


def explain_recommendations(run_metrics: RunMetrics, verdicts: Verdicts) -> dict[str, Recommendation]:
    """Return the recommendation of each side that has policies. There is none until the run's metadata has arrived."""
    if run_metrics.metadata is None:
        return {}
    results = index_verdicts(verdicts)
    missing_verdicts = classify_missing_verdicts(run_metrics, results)
    recommendations: dict[str, Recommendation] = {}
    for side, choices in compute_choices(run_metrics, results).items():
        reasons = {policy: reason for policy, reason in missing_verdicts.items() if policy.side == side}
        without_verdict = list(_iter_missing_verdict_sentences(reasons))
        if choices[0]["action"] == "compare":
            explained = [_explain_missing_comparison(choices[0], without_verdict, set(reasons.values()))]
        else:
            explained = [_ChoiceWriter(run_metrics, results, choice).explain_choice() for choice in choices]
        recommendations[side] = Recommendation(
            **explained[0], alternatives=explained[1:], without_verdict=without_verdict
        )
    return recommendations


def _iter_missing_verdict_sentences(reasons: dict[PolicyId, NoVerdictReason]) -> Iterator[str]:
    names_by_reason = defaultdict(list)
    for policy, reason in reasons.items():
        names_by_reason[reason].append(format_baseline_name(policy))
    for reason, names in names_by_reason.items():
        yield _NO_VERDICT_SENTENCES[reason].format(format_names(names))


def _explain_missing_comparison(choice: Choice, sentences: list[str], reasons: set[NoVerdictReason]) -> ExplainedChoice:
    headline, command = "Add a baseline to compare with.", None
    next_step = (
        'Add a second bidder or portfolio with the same budget, name one with baseline = "NAME", or replay a log that '
        "has bid and won columns."
    )
    if "tested" in reasons:
        headline, command = "Read the result of the live test.", "bidreplay analyze LOG -c FILE"
        next_step = "A test measures the buyers' real response, so it is better evidence than a replay:"
    elif reasons == {"logged"}:
        headline, next_step = "Add a bidder to compare with the logged bids.", "Define it in a [bidders.NAME] table."
    elif not reasons:
        headline, next_step = "Wait for the first comparison.", ""
    return ExplainedChoice(
        **choice,
        scope="",
        headline=headline,
        earnings="",
        confidence=" ".join(sentences),
        next_step=next_step,
        command=command,
    )


@dataclass(frozen=True)
class _ChoiceWriter:
    run_metrics: RunMetrics
    results: Results
    choice: Choice

    def explain_choice(self) -> ExplainedChoice:
        is_kept = self.choice["policy"] is None
        next_step, command = select_next_step(self.run_metrics, self.choice, self._policy, self._result)
        confidence = [*(self._iter_reasons_to_keep() if is_kept else self._iter_confidence()), *self._iter_exclusions()]
        if not self.run_metrics.is_finished:
            confidence.append("The run is not finished, so this can change.")
        return ExplainedChoice(
            **self.choice,
            scope=self._format_scope(),
            headline=self._format_headline(),
            earnings="" if is_kept else " ".join(self._iter_earnings()),
            confidence=" ".join(confidence),
            next_step=next_step,
            command=command,
        )

    @property
    def _policy(self) -> PolicyId:
        """The recommended policy, or else the runner-up, or else the first candidate."""
        name = self.choice["policy"] or self.choice["runner_up"] or self.choice["candidates"][0]
        return PolicyId.from_record(self.choice["section"], name)

    @property
    def _result(self) -> ComparisonResult:
        return self.results[self._policy]

    @property
    def _baseline_name(self) -> str:
        baseline = self.run_metrics.get_baseline(self._policy)
        assert baseline is not None
        return format_compared_baseline(baseline, self._result)

    @property
    def _currency(self) -> str | None:
        assert self.run_metrics.metadata is not None
        return self.run_metrics.metadata["setting"]["currency"]

    def _format_scope(self) -> str:
        baseline = self.run_metrics.get_baseline(self._policy)
        logged_bidders = [
            policy for policy in self.run_metrics.totals if policy.is_implicit and policy.side == "bidders"
        ]
        # Only their terms distinguish several replays of the logged bids.
        is_ambiguous = baseline in logged_bidders and len(logged_bidders) > 1
        phrases = [f"against the {baseline.name}" if baseline and is_ambiguous else f"against {self._baseline_name}"]
        if self._policy.side == "bidders":
            if measure := self._result["measure"]:
                phrases.insert(0, f"by {format_metric_name(measure)} {phrases.pop()}")
            phrases[:0] = iter_constraint_phrases(self.run_metrics.get_bidder_totals(self._policy), self._currency)
        return ", ".join(phrases)

    def _format_headline(self) -> str:
        name = format_baseline_name(self._policy)
        match action := self.choice["action"]:
            case "ship":
                return f"Ship {name}."
            case "test":
                return f"Test {name} live."
            case "replay":
                return f"Replay {name} on a later log."
            case "keep" if "over budget" in self.choice["caveats"]:
                return f"Keep {self._baseline_name} only if you can exceed the budget."
            case "keep" | "compare":
                return f"Keep {self._baseline_name}{'' if self.run_metrics.is_finished else ' for now'}."
            case _:
                assert_never(action)

    def _iter_earnings(self) -> Iterator[str]:
        policy, gain = self._policy, self.choice["gain"]
        traffic = f"these {self.run_metrics.aggregated_count:,} requests"
        if self._result["verdict"] != "needs a live test":
            yield format_difference_statement(self.run_metrics, policy, self._result)
        if gain is None:
            yield "The log cannot put that gain in money. Set value_per_click or value_per_conversion."
        elif gain["kind"] == "possible_revenue":
            yield from self._iter_possible_revenue(gain, traffic)
        elif gain["kind"] == self._result["measure"] and not select_effect_size(self._result).is_relative:
            yield f"That is the total on {traffic}."
        elif gain["kind"] == "saving":
            yield (
                f"On {traffic}, that is worth {self._format_gain(gain['amount'])} at the cost per result of "
                f"{self._baseline_name}."
            )
        else:
            amount = f"{self._format_gain(gain['amount'])} of {format_metric_name(gain['kind'])}"
            yield f"That is {amount} on {traffic}{self._format_gain_per_million(gain)}."
        if policy.side == "bidders":
            profit = self.run_metrics.get_bidder_totals(policy)["expected_profit"]
            if self._result["basis"] != "bounds" and profit is not None and profit < 0:
                yield f"It still spends {format_money(-profit, self._currency)} more than its wins are worth."
        else:
            yield from self._iter_fill_change()

    def _iter_possible_revenue(self, gain: Gain, traffic: str) -> Iterator[str]:
        unshaded, shaded = (self._format_gain(Bounds(low=end, high=end)) for end in _get_ends(gain))
        is_estimate = gain["basis"] == "estimate"
        qualifier = "" if is_estimate or self._result["basis"] == "exact" else " or better"
        yield (
            f"{'By estimate, revenue' if is_estimate else 'Revenue'} on {traffic} changes by {unshaded}{qualifier} if "
            f"buyers ignore the floors, and by {shaded}{qualifier} if they shade by {MAX_PLAUSIBLE_SHADING:.0%} and "
            "raise their bids to meet them."
        )
        if is_estimate and (revenue_at_risk := self._result["revenue_at_risk"]):
            yield f"At worst it loses {format_money(revenue_at_risk, self._currency)}."

    def _format_gain(self, amount: Bounds) -> str:
        if amount["low"] is None and amount["high"] is None:
            return "an amount that the log does not limit"
        return format_signed_range(amount, lambda end: format_money(end, self._currency))

    def _format_gain_per_million(self, gain: Gain) -> str:
        # A bidder's gain depends on its budget, so it does not scale with the traffic.
        if self._policy.side == "bidders":
            return ""
        low, high = (None if end is None else end * 1e6 / self.run_metrics.aggregated_count for end in _get_ends(gain))
        return f", or {self._format_gain(Bounds(low=low, high=high))} per million"

    def _iter_fill_change(self) -> Iterator[str]:
        baseline = self.run_metrics.get_baseline(self._policy)
        assert baseline is not None
        fill, baseline_fill = (self.run_metrics.get_floor_totals(side)["fill"] for side in (self._policy, baseline))
        before, after = baseline_fill["low"] or 0, fill["low"] or 0
        if self._result["basis"] != "response" and before - after >= _MIN_REPORTED_FILL_LOSS:
            is_certain = self._result["verdict"] == "better" and fill["low"] == fill["high"]
            verb = "falls" if is_certain else "can at worst fall"
            yield f"Fill {verb} from {format_percent(before)} to {format_percent(after)}."

    def _iter_confidence(self) -> Iterator[str]:
        if self._result["verdict"] == "better":
            prices = "at the logged prices" if self._result["basis"] == "exact" else "whatever the hidden prices are"
            yield f"The whole {CONFIDENCE_LEVEL:.0%} interval is above 0, {prices}."
        elif shading := self._result["break_even_shading"]:
            opening = (
                "It breaks even" if self._result["basis"] == "exact" else "Even at the worst prices, it breaks even"
            )
            yield f"{opening} if buyers shade by {format_percent(shading)}."
        yield from (_CAVEATS[caveat] for caveat in self.choice["caveats"])
        if (name := self.choice["runner_up"]) is None:
            return
        match self.choice["runner_up_verdict"]:
            case "worse":
                yield f"It also beats the runner-up, {name}."
            case "likely worse":
                yield f"By estimate, it also beats the runner-up, {name}."
            case "better" | "likely better":
                yield f"{name} may gain more, but is less sure to beat the baseline, so test it too."
            case "needs a live test":
                yield f"It has more to gain than the runner-up, {name}, but only a test can tell them apart."
            case _:
                yield f"This log cannot tell it apart from the runner-up, {name}."

    def _iter_reasons_to_keep(self) -> Iterator[str]:
        if self.choice["runner_up"] is None:
            return
        policy, result = self._policy, self._result
        if result["verdict"] == "needs a live test":
            yield f"No candidate breaks even unless buyers shade by more than {MAX_PLAUSIBLE_SHADING:.0%}."
        elif self.choice["excluded"]:
            yield "No candidate within the limits is shown to be better."
        elif result["verdict"] == "not enough evidence":
            yield "No candidate is shown to be better."
        else:
            yield "No candidate is better."
        role = "The closest is" if len(self.choice["candidates"]) > 1 else "The candidate is"
        yield f"{role} {format_baseline_name(policy)}."
        yield format_difference_statement(self.run_metrics, policy, result)
        yield from (_CAVEATS[caveat] for caveat in self.choice["caveats"])

    def _iter_exclusions(self) -> Iterator[str]:
        descriptions = {
            "risk": "more misses than the risk allows",
            "max_fill_loss": "more lost fill than max_fill_loss",
        }
        for reason, description in descriptions.items():
            if names := [name for name, entry in self.choice["excluded"].items() if entry == reason]:
                yield f"Passed over for {description}: {format_names(names)}."


def _get_ends(gain: Gain) -> tuple[float | None, float | None]:
    return gain["amount"]["low"], gain["amount"]["high"]
