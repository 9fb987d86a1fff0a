"""Reads one bidder's columns of a settled batch, and summarizes them for the aggregate step."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.imputation import PriceDraws
from bidreplay.engine.core.arrays import Array, Floats, Mask, count_true, get_optional_column, select_rows, to_numpy
from bidreplay.engine.core.columns import LOGGED_FLOORS, PolicyId, Scenario
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import MISSING
from bidreplay.engine.core.windows import RowSelector
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.metrics.bidder_auctions import AvailableInputs, BidResults, CampaignAuctions
from bidreplay.engine.metrics.bidder_ranges import BoundsAccumulator, UncertaintyAccumulator
from bidreplay.engine.metrics.bidder_scenarios import ScenarioAccumulators
from bidreplay.engine.metrics.bidders import BidderAccumulator


class WinAmounts(NamedTuple):
    """What each event adds to the totals of one bidder or portfolio in one scenario, if `is_won` selects it."""

    stored_name: str
    scenario: Scenario
    is_won: Mask
    amounts: Mapping[str, Array]


class SettledScenarios:
    """The results and the prices of a bidder or a portfolio in each scenario that the batch has."""

    def __init__(
        self,
        plan: ExecutionPlan,
        policy_id: PolicyId,
        rows: pa.RecordBatch,
        outcomes: Outcomes,
        draws: PriceDraws | None,
    ) -> None:
        campaign = plan.reported_bidders[policy_id].campaign
        self._auction = plan.context.auction
        self._draws = draws
        column_names = rows.schema.names
        floor_id = PolicyId("floors", campaign.floor_policy) if campaign.floor_policy else LOGGED_FLOORS
        floors = to_numpy(rows, floor_id.get_decision_column())
        self.bounds = campaign.compute_min_winning_bids(outcomes, floors)
        self.results = {
            scenario: BidResults(
                bids=to_numpy(rows, policy_id.get_decision_column(scenario)),
                costs=to_numpy(rows, policy_id.get_cost_column(scenario)),
                is_stop=to_numpy(rows, policy_id.get_stop_column(scenario)),
            )
            for scenario in Scenario
            if policy_id.get_decision_column(scenario) in column_names
        }
        self._overflows = {
            scenario: to_numpy(rows, name)
            for scenario in self.results
            if (name := policy_id.get_overflow_column(scenario)) in column_names
        }
        self.reported_scenario = policy_id.get_reported_scenario(column_names)
        self.prices = {Scenario.WORST_CASE: self.bounds.high, Scenario.BEST_CASE: self.bounds.low}
        if draws is not None and Scenario.ESTIMATE in self.results:
            self.prices[Scenario.ESTIMATE] = campaign.compute_min_winning_bids(draws.to_outcomes(outcomes), floors).high
            self._plausible_prices = campaign.compute_min_winning_bids(draws.to_plausible_outcomes(outcomes), floors)

    def get_settled_scenario(self, scenario: Scenario) -> Scenario:
        """Return `scenario`, or the worst case if the batch has no separate results for it."""
        return scenario if scenario in self.results else Scenario.WORST_CASE

    def count_overflows(self, scenario: Scenario, rows: RowSelector) -> int:
        return count_true(self._overflows[scenario][rows]) if scenario in self._overflows else 0

    def accumulate_uncertainty(self, auctions: CampaignAuctions, rows: RowSelector) -> UncertaintyAccumulator:
        """Summarize the uncertainty of the estimate on `rows`. `auctions` covers the whole batch."""
        assert self._draws is not None
        estimate = select_rows(self.results[Scenario.ESTIMATE], rows)
        is_extrapolated = select_rows(self._draws, rows).find_extrapolated(estimate.bids)
        plausible_prices = select_rows(self._plausible_prices, rows)
        return UncertaintyAccumulator.from_results(
            auctions[rows], estimate, plausible_prices, is_extrapolated, self._auction
        )

    def combine_totals(
        self, totals: Mapping[Scenario, BidderAccumulator], uncertainty: UncertaintyAccumulator | None
    ) -> ScenarioAccumulators:
        """Return the accumulators of every scenario. One that the batch lacks equals the worst case."""
        worst_case = totals[Scenario.WORST_CASE]
        accumulators = ScenarioAccumulators(
            worst_case=worst_case,
            best_case=totals.get(Scenario.BEST_CASE, worst_case),
            estimate=None if self._draws is None else totals.get(Scenario.ESTIMATE, worst_case),
        )
        return accumulators if uncertainty is None else accumulators._replace(uncertainty=uncertainty)


class SettledBidder:
    def __init__(
        self,
        plan: ExecutionPlan,
        policy_id: PolicyId,
        rows: pa.RecordBatch,
        requests: Requests,
        outcomes: Outcomes,
        draws: PriceDraws | None,
    ) -> None:
        self._stored_name = policy_id.stored_name
        self._campaign = campaign = plan.bidders[policy_id].campaign
        self._auction = plan.context.auction
        self._scenarios = SettledScenarios(plan, policy_id, rows, outcomes, draws)
        self._auctions = CampaignAuctions.from_campaign(campaign, requests, outcomes, self._scenarios.bounds)
        self._inputs = AvailableInputs.from_campaign(campaign, requests, outcomes)
        self._uncapped_bids = get_optional_column(rows, policy_id.get_uncapped_bid_column())

    def compute_segment_measures(self) -> dict[str, Array]:
        costs = self._scenarios.results[self._scenarios.reported_scenario].costs
        return self._auctions.compute_segment_measures(costs, self._inputs.list_measures())

    def iter_win_amounts(self) -> Iterator[WinAmounts]:
        amounts = self._auctions.compute_win_amounts()
        for scenario in Scenario:
            costs = self._scenarios.results[self._scenarios.get_settled_scenario(scenario)].costs
            yield WinAmounts(self._stored_name, scenario, costs != MISSING, amounts)

    def accumulate_rows(
        self, rows: RowSelector, window_fractions: Floats, earlier: ScenarioAccumulators | None, *, is_late: bool
    ) -> ScenarioAccumulators:
        """Summarize `rows` of one window. `earlier` covers the window's previous events, if it had any."""
        scenarios, auctions = self._scenarios, self._auctions[rows]
        results = {scenario: select_rows(columns, rows) for scenario, columns in scenarios.results.items()}
        totals = {
            scenario: BidderAccumulator.from_results(
                auctions,
                self._inputs,
                results[scenario],
                window_fractions,
                auctions.bin_hindsight_items(self._campaign, scenarios.prices[scenario][rows]),
                scenarios.count_overflows(scenario, rows),
            )
            for scenario in results
        }
        uncertainty = scenarios.accumulate_uncertainty(self._auctions, rows) if Scenario.ESTIMATE in results else None
        accumulators = scenarios.combine_totals(totals, uncertainty)
        if self._uncapped_bids is not None:
            bids = np.full(len(window_fractions), MISSING) if is_late else self._uncapped_bids[rows]
            bounds = self._accumulate_bounds(auctions, bids, results[Scenario.WORST_CASE], earlier)
            accumulators = accumulators._replace(bounds=bounds)
        return accumulators

    def _accumulate_bounds(
        self, auctions: CampaignAuctions, bids: Array, worst_case: BidResults, earlier: ScenarioAccumulators | None
    ) -> BoundsAccumulator:
        """Compute bounds for the events at and after the window's first hidden price."""
        earlier_totals = earlier.worst_case if earlier else BidderAccumulator()
        earlier_bounds = earlier.bounds if earlier else BoundsAccumulator()
        has_hidden_price = auctions.has_hidden_price
        if not earlier_bounds.event_count and not has_hidden_price.any():
            return BoundsAccumulator()
        start = 0 if earlier_bounds.event_count else int(has_hidden_price.argmax())

        exact_spend = (
            earlier_totals.spend - earlier_bounds.worst_case.spend + int(np.maximum(worst_case.costs[:start], 0).sum())
        )
        exact_stop_count = (
            earlier_totals.stop_count - earlier_bounds.worst_case_stop_count + count_true(worst_case.is_stop[:start])
        )
        if exact_stop_count and self._campaign.stop_when_exhausted:
            bids = np.full_like(bids, MISSING)
        budget = self._campaign.budget
        min_remaining_budget = None if budget is None else budget - exact_spend - earlier_bounds.high.spend
        rows = slice(start, None)
        return BoundsAccumulator.from_bids(
            auctions[rows], bids[rows], select_rows(worst_case, rows), self._auction, min_remaining_budget
        )
