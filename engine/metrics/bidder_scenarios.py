"""Combines a bidder's accumulators for every price scenario into its published metrics."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.core.columns import Scenario
from bidreplay.engine.metrics.bidder_constraints import compute_constraint_metrics
from bidreplay.engine.metrics.bidder_ranges import BoundsAccumulator, UncertaintyAccumulator
from bidreplay.engine.metrics.bidders import BidderAccumulator, WindowAccumulator
from bidreplay.engine.metrics.schema import BidderMetrics, BidderScenarioMetrics, CumulativeBidderMetrics

_NO_WINDOWS = WindowAccumulator()


class ScenarioWindows(NamedTuple):
    """The sums over full windows in each scenario."""

    worst_case: WindowAccumulator = _NO_WINDOWS
    best_case: WindowAccumulator = _NO_WINDOWS
    estimate: WindowAccumulator = _NO_WINDOWS

    def add_window(self, window: ScenarioAccumulators, campaign: Campaign) -> ScenarioWindows:
        """Add a full window, unless it has no event of the campaign's flight."""
        if campaign.flight is not None and not window.worst_case.targeted_count:
            return self
        if window.is_single_scenario and self.worst_case is self.best_case:
            sums = self.worst_case + WindowAccumulator.from_window(window.worst_case)
            return ScenarioWindows(sums, sums, sums)
        totals = (window.get_totals(scenario) for scenario in Scenario)
        return ScenarioWindows(
            *(sums + WindowAccumulator.from_window(entry) for sums, entry in zip(self, totals, strict=True))
        )

    def revise_window(self, old: ScenarioAccumulators, new: ScenarioAccumulators) -> ScenarioWindows:
        """Replace the window `old`, which has been added before, with `new`."""
        changes = (
            WindowAccumulator.from_window(old.get_totals(scenario))
            - WindowAccumulator.from_window(new.get_totals(scenario))
            for scenario in Scenario
        )
        return ScenarioWindows(*(sums - change for sums, change in zip(self, changes, strict=True)))

    def get_sums(self, scenario: Scenario) -> WindowAccumulator:
        return self[list(Scenario).index(scenario)]


class ScenarioAccumulators(NamedTuple):
    """All accumulators of one bidder. It is stored as a list, so a new field must be appended and have a default."""

    worst_case: BidderAccumulator
    best_case: BidderAccumulator
    estimate: BidderAccumulator | None = None
    """None if there is no price model."""
    bounds: BoundsAccumulator = BoundsAccumulator()
    uncertainty: UncertaintyAccumulator = UncertaintyAccumulator()

    def get_totals(self, scenario: Scenario) -> BidderAccumulator:
        if scenario is Scenario.BEST_CASE:
            return self.best_case
        return (self.estimate if scenario is Scenario.ESTIMATE else None) or self.worst_case

    def merge(self, other: ScenarioAccumulators) -> ScenarioAccumulators:
        if self.is_single_scenario and other.is_single_scenario:
            return self._with_single_scenario(self.worst_case + other.worst_case)
        return ScenarioAccumulators(
            worst_case=self.worst_case + other.worst_case,
            best_case=self.best_case + other.best_case,
            estimate=self.estimate and other.estimate and self.estimate + other.estimate,
            bounds=self.bounds + other.bounds,
            uncertainty=self.uncertainty + other.uncertainty,
        )

    def revise(self, changes: Mapping[Scenario, Mapping[str, int]]) -> ScenarioAccumulators:
        """Add `changes` to the named fields of each scenario's totals, as a late click or conversion does."""

        def revise_totals(scenario: Scenario) -> BidderAccumulator:
            totals = self.get_totals(scenario)
            values: dict[str, Any] = {
                name: getattr(totals, name) + change for name, change in changes.get(scenario, {}).items()
            }
            return replace(totals, **values)

        if self.is_single_scenario:
            return self._with_single_scenario(revise_totals(Scenario.WORST_CASE))
        return self._replace(
            worst_case=revise_totals(Scenario.WORST_CASE),
            best_case=revise_totals(Scenario.BEST_CASE),
            estimate=self.estimate and revise_totals(Scenario.ESTIMATE),
        )

    def close_window(self, campaign: Campaign) -> ScenarioAccumulators:
        """Return a copy with the hindsight optimum and the bounds computed for the whole window and its budget."""
        if self.is_single_scenario:
            return self._with_single_scenario(self.worst_case.solve_hindsight(campaign))
        return self._replace(
            worst_case=self.worst_case.solve_hindsight(campaign),
            best_case=self.best_case.solve_hindsight(campaign),
            estimate=self.estimate and self.estimate.solve_hindsight(campaign),
            bounds=self.bounds.close_window(campaign.budget, self.worst_case),
        )

    def compute_window_metrics(self, campaign: Campaign, *, has_scenarios: bool, is_static: bool) -> BidderMetrics:
        """Compute the metrics of one window. `has_scenarios` says whether the run has met a hidden price so far."""

        def compute_scenario(scenario: Scenario) -> BidderScenarioMetrics:
            return self.get_totals(scenario).compute_window_metrics(campaign)

        return cast(BidderMetrics, self._combine_scenarios(compute_scenario, has_scenarios, is_static))

    def compute_cumulative_metrics(
        self, campaign: Campaign, full_windows: ScenarioWindows, tuned_values: dict[str, float], *, is_static: bool
    ) -> CumulativeBidderMetrics:
        def compute_scenario(scenario: Scenario) -> BidderScenarioMetrics:
            return self.get_totals(scenario).compute_cumulative_metrics(campaign, full_windows.get_sums(scenario))

        metrics = self._combine_scenarios(compute_scenario, bool(self.worst_case.hidden_price_count), is_static)
        metrics |= compute_constraint_metrics(campaign, self.get_totals(Scenario.ESTIMATE))
        return cast(CumulativeBidderMetrics, metrics | {"tuned": dict(tuned_values)})

    def _combine_scenarios(
        self, compute_scenario: Callable[[Scenario], BidderScenarioMetrics], has_scenarios: bool, is_static: bool
    ) -> dict[str, Any]:
        worst_case = compute_scenario(Scenario.WORST_CASE)
        if not has_scenarios:
            return {**worst_case, "prices": "exact"}
        metrics: dict[str, Any] = {**worst_case, "prices": "highest"}
        if self.estimate is not None:
            metrics = {**compute_scenario(Scenario.ESTIMATE), "prices": "estimated"}
            metrics["intervals"] = self.uncertainty.compute_intervals(self.estimate)
            metrics["extrapolated"] = self.uncertainty.compute_extrapolated_share(self.estimate)
        metrics |= {"worst_case": worst_case, "best_case": compute_scenario(Scenario.BEST_CASE)}
        if is_static and (bounds := self.bounds.compute_bounds(self.worst_case)) is not None:
            metrics["bounds"] = bounds
            for name, interval in metrics.get("intervals", {}).items():
                limits = cast(dict[str, dict[str, float]], bounds)[name]
                if interval["low"] is not None:
                    interval |= {
                        "low": max(interval["low"], limits["low"]),
                        "high": min(interval["high"], limits["high"]),
                    }
        return metrics

    @property
    def is_single_scenario(self) -> bool:
        """Whether all scenarios share one accumulator, as in a log of exact prices, so that it is updated once."""
        return self.best_case is self.worst_case

    def _with_single_scenario(self, totals: BidderAccumulator) -> ScenarioAccumulators:
        return ScenarioAccumulators(totals, totals, self.estimate and totals)
