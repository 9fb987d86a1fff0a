"""Computes the difference between a policy and its baseline on each basis that the log and the model allow."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from bidreplay.engine.analysis.intervals import MIN_BLOCK_COUNT, compute_margin_of_error
from bidreplay.engine.analysis.measures import Measure
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.core.arrays import Floats, count_true
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.metrics.records import get_price_basis
from bidreplay.engine.metrics.schema import BidderRanges, Bounds, CumulativeBidderMetrics

Basis = Literal["exact", "bounds", "estimate", "response", "scenarios"]
"""What a difference rests on. The two scenarios do not bound it, so they never support a verdict.

"response" is an estimate under the buyers' response that a test measured.
"""

MAX_EXTRAPOLATED_SHARE = 0.1
"""An estimate that is extrapolated by more than this supports no verdict."""
MAX_RELATIVE_UNCERTAINTY = 0.3
"""An estimate whose interval extends further than this share of its value supports no verdict."""
_MODEL_ERROR_CORRELATION = 0.5
"""Two bidders are settled on the same drawn prices, so their errors partly cancel."""
_MIN_BINDING_BUDGET_SHARE = 0.9
_MONEY_DECIMALS = 9


class SamplingError(NamedTuple):
    margin: float = math.inf
    differing_block_count: int = 0


class Endpoint(NamedTuple):
    """One end of the range of a difference."""

    difference: float
    baseline_value: float
    sampling_error: SamplingError = SamplingError()
    model_margin: float = 0

    @property
    def margin(self) -> float:
        return math.hypot(self.sampling_error.margin, self.model_margin)


class Evidence(NamedTuple):
    basis: Basis
    low: Endpoint
    high: Endpoint
    extrapolated_share: float = 0
    relative_uncertainty: float = 0
    """The greatest distance from an estimated total of either policy to an end of its interval, as a share of it."""

    @property
    def is_reliable(self) -> bool:
        """Whether the evidence can support a verdict."""
        is_too_uncertain = self.relative_uncertainty > MAX_RELATIVE_UNCERTAINTY
        return not (self.basis == "scenarios" or self.extrapolated_share > MAX_EXTRAPOLATED_SHARE or is_too_uncertain)


@dataclass(frozen=True)
class PairedPolicies:
    """A policy and its baseline, or a rival that takes the baseline's role, which were replayed on the same events."""

    run_metrics: RunMetrics
    policy: PolicyId
    baseline: PolicyId
    measure: Measure
    comparison_count: int

    def iter_evidence(self) -> Iterator[Evidence]:
        """Yield the available evidence, from the most certain basis to the least."""
        return self._iter_floor_evidence() if self.policy.side == "floors" else self._iter_bidder_evidence()

    def compute_values(self, evidence: Evidence) -> tuple[Bounds, Bounds]:
        """Compute the policy's measure and the baseline's, on the basis of `evidence`."""
        if self.policy.side == "floors" and evidence.basis not in {"estimate", "response"}:
            policy, baseline = (self.run_metrics.get_floor_totals(side) for side in (self.policy, self.baseline))
            return policy["revenue"], baseline["revenue"]
        endpoints = evidence.low, evidence.high
        values = (round(end.baseline_value + end.difference, _MONEY_DECIMALS) for end in endpoints)
        return compute_bounds(values), compute_bounds(end.baseline_value for end in endpoints)

    def _iter_floor_evidence(self) -> Iterator[Evidence]:
        policy, baseline = (self.run_metrics.get_floor_totals(side) for side in (self.policy, self.baseline))
        blocks, baseline_blocks = self.run_metrics.get_paired_blocks(self.policy, self.baseline)
        # A floor's `shared_range` is common to it and its own baseline, so it does not cancel against a rival.
        shared_weight = int(self.baseline == self.run_metrics.get_baseline(self.policy))

        def create_endpoint(end: Literal["low", "high"]) -> Endpoint:
            # An unknown amount that both floors earn, such as the same second bid, has one value for both.
            shared_sign, keys = (1, ("revenue", "revenue_high")) if end == "low" else (-1, ("revenue_high", "revenue"))
            value = get_limits(policy["revenue"])[end == "high"]
            baseline_value = get_limits(baseline["revenue"])[end == "low"]
            shared_sign *= shared_weight
            shared = shared_sign * policy["shared_range"]
            difference = round(value + shared - baseline_value, _MONEY_DECIMALS)
            differences = blocks[keys[0]] + shared_sign * blocks["shared_range"] - baseline_blocks[keys[1]]
            error = self._compute_sampling_error(differences, baseline_blocks[keys[1]], blocks["events"])
            # The shared amount is attributed to whichever side gives the wider relative range.
            baseline_value -= shared * (difference < 0)
            return Endpoint(difference, baseline_value, error if math.isfinite(difference) else SamplingError())

        low, high = create_endpoint("low"), create_endpoint("high")
        terms = (self.run_metrics.details[side]["terms"] for side in (self.policy, self.baseline))
        has_hidden_feedback = any(entry.get("is_adaptive") for entry in terms) and policy["undetermined"] > 0
        basis: Basis = (
            "scenarios" if has_hidden_feedback else "exact" if low.difference == high.difference else "bounds"
        )
        evidence = Evidence(basis, low, high)
        estimate, baseline_estimate = policy.get("estimate"), baseline.get("estimate")
        if basis == "exact" or not estimate or not baseline_estimate or "estimated_revenue" not in blocks:
            yield evidence
            return
        if basis == "bounds":
            yield evidence
        revenue, baseline_revenue = estimate["revenue"], baseline_estimate["revenue"]
        if revenue is None or baseline_revenue is None:
            yield evidence
            return
        difference = round(revenue - baseline_revenue, _MONEY_DECIMALS)
        baseline_series = baseline_blocks["estimated_revenue"]
        error = self._compute_sampling_error(
            blocks["estimated_revenue"] - baseline_series, baseline_series, blocks["events"]
        )
        (policy_low, policy_high), (baseline_low, baseline_high) = (
            get_limits(entry["revenue_interval"]) for entry in (estimate, baseline_estimate)
        )
        shared_range = shared_weight * estimate["shared_range"]
        shortfall = difference - (policy_low - baseline_high + shared_range)
        excess = policy_high - baseline_low - shared_range - difference
        yield Evidence(
            "estimate",
            Endpoint(difference, baseline_revenue, error, max(shortfall, 0)),
            Endpoint(difference, baseline_revenue, error, max(excess, 0)),
            max(estimate["extrapolated"], baseline_estimate["extrapolated"]),
            max(
                _compute_relative_uncertainty(total, total_interval)
                for entry in (estimate, baseline_estimate)
                for total, total_interval in [
                    (entry["fill"], entry["fill_interval"]),
                    (entry["revenue"], entry["revenue_interval"]),
                ]
            ),
        )

    def _iter_bidder_evidence(self) -> Iterator[Evidence]:
        policy, baseline = (self.run_metrics.get_bidder_totals(side) for side in (self.policy, self.baseline))
        error = self._compute_bidder_sampling_error(policy, baseline)
        value, baseline_value = self.measure.compute_value(policy), self.measure.compute_value(baseline)
        difference = round(value - baseline_value, _MONEY_DECIMALS)
        price_bases = {get_price_basis(policy), get_price_basis(baseline)}
        if price_bases == {"exact"}:
            endpoint = Endpoint(difference, baseline_value, error)
            yield Evidence("exact", endpoint, endpoint)
            return

        bounds, baseline_bounds = (self._get_range(side, "bounds") for side in (self.policy, self.baseline))
        if bounds and baseline_bounds:
            low = Endpoint(round(bounds[0] - baseline_bounds[1], _MONEY_DECIMALS), baseline_bounds[1], error)
            high = Endpoint(round(bounds[1] - baseline_bounds[0], _MONEY_DECIMALS), baseline_bounds[0], error)
            yield Evidence("exact" if low.difference == high.difference else "bounds", low, high)

        interval, baseline_interval = (self._get_range(side, "intervals") for side in (self.policy, self.baseline))
        if interval and baseline_interval:
            shortfall = _combine_model_errors(value - interval[0], baseline_interval[1] - baseline_value)
            excess = _combine_model_errors(interval[1] - value, baseline_value - baseline_interval[0])
            yield Evidence(
                "estimate",
                Endpoint(difference, baseline_value, error, shortfall),
                Endpoint(difference, baseline_value, error, excess),
                max(policy.get("extrapolated", 0), baseline.get("extrapolated", 0)),
                max(map(_compute_bidder_uncertainty, (policy, baseline))),
            )
        elif not (bounds and baseline_bounds):
            endpoints = []
            for scenario in ("worst_case", "best_case"):
                scenario_value, scenario_baseline_value = (
                    self.measure.compute_value(_get_scenario(metrics, scenario)) for metrics in (policy, baseline)
                )
                endpoints.append(Endpoint(scenario_value - scenario_baseline_value, scenario_baseline_value))
            yield Evidence("scenarios", min(endpoints), max(endpoints))

    def _get_range(self, bidder: PolicyId, key: Literal["bounds", "intervals"]) -> tuple[float, float] | None:
        """Return the bounds or the interval of a bidder's measure, or None if it has no such range."""
        metrics = self.run_metrics.get_bidder_totals(bidder)
        if get_price_basis(metrics) == "exact":
            return (self.measure.compute_value(metrics),) * 2
        ranges: BidderRanges | None = metrics.get(key)
        if ranges is None:
            return None
        if not self.measure.uses_pctr:
            # Counted clicks have no range, so they are known only if no win and no cost is in doubt.
            is_determined = not metrics["undetermined"] and ranges["spend"]["low"] == ranges["spend"]["high"]
            return (self.measure.compute_value(metrics),) * 2 if is_determined else None
        limits = {name: get_limits(bounds) for name, bounds in cast(dict[str, Bounds], ranges).items()}
        return self.measure.compute_limits(limits, self.run_metrics.details[bidder]["terms"])

    def _compute_bidder_sampling_error(self, *totals: CumulativeBidderMetrics) -> SamplingError:
        paired_blocks = self.run_metrics.get_paired_blocks(self.policy, self.baseline)
        event_counts = paired_blocks[0]["events"]
        series = [self.measure.compute_value(blocks) for blocks in paired_blocks]
        sizes = event_counts if self.measure.is_profit else series[1]
        error = self._compute_sampling_error(series[0] - series[1], sizes, event_counts)

        # A binding budget fixes total spend, so the timing of spend is not noise. Only the value per unit of spend is.
        adjusted_series = list(series)
        for index, (metrics, blocks) in enumerate(zip(totals, paired_blocks, strict=True)):
            if (metrics["budget_used"] or 0) >= _MIN_BINDING_BUDGET_SHARE and blocks["spend"].any():
                spend_timing = blocks["spend"] / blocks["spend"].sum() - event_counts / event_counts.sum()
                adjusted_series[index] = series[index] - series[index].sum() * spend_timing
        adjusted_error = self._compute_sampling_error(
            adjusted_series[0] - adjusted_series[1], event_counts, event_counts
        )
        return min(error, adjusted_error) if math.isfinite(error.margin) else error

    def _compute_sampling_error(self, differences: Floats, sizes: Floats, event_counts: Floats) -> SamplingError:
        differences = np.round(differences, _MONEY_DECIMALS)
        differing_count = count_true(differences != 0)
        if differing_count < MIN_BLOCK_COUNT or not np.isfinite(differences).all():
            return SamplingError(math.inf, differing_count)
        margin = compute_margin_of_error(differences, sizes if sizes.sum() > 0 else event_counts, self.comparison_count)
        # The totals can cover more events than the blocks do, because detail records are published less often.
        coverage = event_counts.sum() / self.run_metrics.totals[self.policy]["position"]
        return SamplingError(margin / min(float(coverage), 1), differing_count)


def compute_bounds(values: Iterable[float]) -> Bounds:
    """Return the minimum and maximum of `values`, with None for one that is not finite."""
    array = np.array(list(values))
    low, high = float(array.min()), float(array.max())
    return Bounds(low=low if math.isfinite(low) else None, high=high if math.isfinite(high) else None)


def get_limits(bounds: Bounds) -> tuple[float, float]:
    return -math.inf if bounds["low"] is None else bounds["low"], math.inf if bounds["high"] is None else bounds["high"]


def _compute_relative_uncertainty(total: float | None, interval: Bounds) -> float:
    low, high = get_limits(interval)
    return max(total - low, high - total) / total if total else 0


def _compute_bidder_uncertainty(metrics: CumulativeBidderMetrics) -> float:
    if (intervals := metrics.get("intervals")) is None:
        return 0
    return max(
        _compute_relative_uncertainty(metrics["expected_clicks"], intervals["expected_clicks"]),
        _compute_relative_uncertainty(metrics["spend"], intervals["spend"]),
    )


def _get_scenario(metrics: Mapping[str, Any], scenario: str) -> Mapping[str, Any]:
    scenario_metrics: Mapping[str, Any] = metrics.get(scenario, metrics)
    return scenario_metrics


def _combine_model_errors(first: float, second: float) -> float:
    return math.sqrt(max(first**2 + second**2 - 2 * _MODEL_ERROR_CORRELATION * first * second, 0))
