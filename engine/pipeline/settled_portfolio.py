"""Reads a portfolio's columns of a settled batch, and summarizes them for the whole and for each campaign."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.imputation import PriceDraws
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.bidders.portfolio import index_distinct
from bidreplay.engine.core.arrays import Array, Floats, Integers, count_true, select_rows
from bidreplay.engine.core.columns import PolicyId, Scenario
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import MISSING
from bidreplay.engine.core.windows import RowSelector
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.metrics.bidder_auctions import AvailableInputs, CampaignAuctions
from bidreplay.engine.metrics.bidder_ranges import UncertaintyAccumulator
from bidreplay.engine.metrics.bidder_scenarios import ScenarioAccumulators
from bidreplay.engine.metrics.bidder_sums import count_events, sum_results_by_member
from bidreplay.engine.metrics.bidders import BidderAccumulator
from bidreplay.engine.metrics.segments import MeasureSplit
from bidreplay.engine.pipeline.decisions import read_member_indices
from bidreplay.engine.pipeline.settled_bidder import SettledScenarios, WinAmounts


class SettledPortfolio:
    def __init__(
        self,
        plan: ExecutionPlan,
        policy_id: PolicyId,
        rows: pa.RecordBatch,
        requests: Requests,
        outcomes: Outcomes,
        draws: PriceDraws | None,
    ) -> None:
        self._policy_id = policy_id
        self._portfolio = portfolio = plan.portfolios[policy_id]
        self._campaign = plan.reported_bidders[policy_id].campaign
        self._scenarios = scenarios = SettledScenarios(plan, policy_id, rows, outcomes, draws)
        self._masks = np.array([campaign.get_target_mask(requests) for campaign in portfolio.mask_campaigns])
        self._inputs = [AvailableInputs.from_campaign(campaign, requests, outcomes) for campaign in portfolio.campaigns]
        self._member_indices = {
            scenario: read_member_indices(rows, policy_id, scenario) for scenario in scenarios.results
        }
        auctions = CampaignAuctions(outcomes, self._masks.any(axis=0), *scenarios.bounds, None, None)
        self._auctions = {
            scenario: _with_member_columns(auctions, portfolio.campaigns, requests, member_indices)
            for scenario, member_indices in self._member_indices.items()
        }

    def compute_segment_measures(self) -> dict[str, Array]:
        """Return the measures of the whole portfolio, for which at least one campaign has the inputs."""
        scenario = self._scenarios.reported_scenario
        names = dict.fromkeys(name for inputs in dict.fromkeys(self._inputs) for name in inputs.list_measures())
        return self._auctions[scenario].compute_segment_measures(self._scenarios.results[scenario].costs, list(names))

    def get_measure_split(self) -> MeasureSplit:
        """Return the division of the portfolio's segment measures among its campaigns."""
        scenario = self._scenarios.reported_scenario
        measures_by_inputs = {inputs: inputs.list_measures() for inputs in set(self._inputs)}
        member_names: dict[str, dict[int, str]] = {}
        for index, (member_id, inputs) in enumerate(zip(self._portfolio.members, self._inputs, strict=True)):
            for measure in measures_by_inputs[inputs]:
                member_names.setdefault(measure, {})[index] = member_id.get_segment_measure(measure)
        win_rows = np.flatnonzero(self._scenarios.results[scenario].costs != MISSING)
        names = {self._policy_id.get_segment_measure(measure): entry for measure, entry in member_names.items()}
        return MeasureSplit(win_rows, self._member_indices[scenario][win_rows], len(self._inputs), names)

    def iter_win_amounts(self) -> Iterator[WinAmounts]:
        """Yield the amounts of the portfolio, and of each campaign that has a win."""
        member_ids = list(self._portfolio.members)
        for scenario in Scenario:
            settled_scenario = self._scenarios.get_settled_scenario(scenario)
            amounts = self._auctions[settled_scenario].compute_win_amounts()
            is_won = self._scenarios.results[settled_scenario].costs != MISSING
            member_indices = self._member_indices[settled_scenario]
            yield WinAmounts(self._policy_id.stored_name, scenario, is_won, amounts)
            for index in np.unique(member_indices[is_won]).tolist():
                name = member_ids[index].stored_name
                yield WinAmounts(name, scenario, is_won & (member_indices == index), amounts)

    def accumulate_rows(self, rows: RowSelector, window_fractions: Floats) -> dict[str, ScenarioAccumulators]:
        """Summarize `rows` of one window, by the stored name of each campaign and of the portfolio."""
        totals = {scenario: self._accumulate_scenario(scenario, rows, window_fractions) for scenario in self._auctions}
        uncertainties = self._accumulate_uncertainties(rows)
        return {
            policy_id.stored_name: self._scenarios.combine_totals(
                {scenario: entries[index] for scenario, entries in totals.items()}, uncertainties.get(index)
            )
            for index, policy_id in enumerate([*self._portfolio.members, self._policy_id])
        }

    def _accumulate_scenario(
        self, scenario: Scenario, rows: RowSelector, window_fractions: Floats
    ) -> list[BidderAccumulator]:
        """Return the totals of each campaign, followed by those of the portfolio."""
        auctions, results = self._auctions[scenario][rows], select_rows(self._scenarios.results[scenario], rows)
        member_indices = self._member_indices[scenario][rows]
        sums = sum_results_by_member(auctions, results, window_fractions, member_indices, len(self._inputs))
        overflow_count = self._scenarios.count_overflows(scenario, rows)

        # Every campaign counts the portfolio's hidden prices, because any of them can change which campaign bids later.
        counts_by_inputs = {inputs: count_events(auctions, inputs) for inputs in set(self._inputs)}
        targeted_counts = [count_true(mask) for mask in self._masks[:, rows]]
        mask_indices = self._portfolio.settings["mask_index"].tolist()
        totals = [
            BidderAccumulator(
                **counts_by_inputs[inputs],
                **member_sums,
                targeted_count=targeted_counts[mask_index],
                overflow_count=overflow_count,
            )
            for member_sums, inputs, mask_index in zip(sums, self._inputs, mask_indices, strict=True)
        ]

        # The portfolio as a whole never stops, because only its campaigns have budgets.
        results = results._replace(is_stop=np.zeros_like(results.is_stop))
        knapsack = auctions.bin_hindsight_items(self._campaign, self._scenarios.prices[scenario][rows])
        whole = BidderAccumulator.from_results(
            auctions, _combine_inputs(self._inputs), results, window_fractions, knapsack
        )
        return [*totals, whole]

    def _accumulate_uncertainties(self, rows: RowSelector) -> dict[int, UncertaintyAccumulator]:
        """Return the uncertainty of each campaign that bid, and of the portfolio after the last campaign's index."""
        if Scenario.ESTIMATE not in self._auctions:
            return {}
        auctions, member_indices = self._auctions[Scenario.ESTIMATE], self._member_indices[Scenario.ESTIMATE]
        batch_rows = np.arange(len(member_indices))[rows]
        uncertainties = {len(self._inputs): self._scenarios.accumulate_uncertainty(auctions, rows)}
        for index in np.setdiff1d(member_indices[rows], MISSING).tolist():
            member_rows = batch_rows[member_indices[rows] == index]
            uncertainties[index] = self._scenarios.accumulate_uncertainty(auctions, member_rows)
        return uncertainties


def _combine_inputs(member_inputs: Sequence[AvailableInputs]) -> AvailableInputs:
    """Return the inputs of a whole portfolio. It lacks a metric if any of its campaigns does."""
    distinct_inputs = set(member_inputs)
    has_values = all(inputs.has_values for inputs in distinct_inputs)
    shared = AvailableInputs(*map(all, zip(*distinct_inputs, strict=True)))
    has_conversion_values = has_values and any(inputs.has_conversion_values for inputs in distinct_inputs)
    return shared._replace(has_conversion_values=has_conversion_values)


def _with_member_columns(
    auctions: CampaignAuctions, campaigns: Sequence[Campaign], requests: Requests, member_indices: Integers
) -> CampaignAuctions:
    """Give each event the rates and values of the campaign that bid on it, or else those of the last campaign."""

    def gather_rates(keys: list[str | None], get_rates: Callable[[Campaign], Floats | None]) -> Floats | None:
        distinct_campaigns, key_indices = index_distinct(campaigns, keys)
        if len(distinct_campaigns) == 1:
            return get_rates(campaigns[0])
        columns = [np.zeros(len(requests)) if rates is None else rates for rates in map(get_rates, distinct_campaigns)]
        return np.asarray(np.array(columns)[np.array(key_indices)[member_indices], np.arange(len(requests))])

    click_values = np.array([campaign.value_per_click or 0 for campaign in campaigns])[member_indices]
    if requests.value is not None:
        reads_log = [
            campaign.value_per_click is None and campaign.value_per_conversion is None for campaign in campaigns
        ]
        click_values = np.where(np.array(reads_log)[member_indices], requests.value, click_values)
    conversion_values = np.array([campaign.value_per_conversion or 0 for campaign in campaigns])
    return replace(
        auctions,
        pctr=gather_rates(
            [campaign.pctr_column for campaign in campaigns], lambda entry: entry.apply_rates(requests).pctr
        ),
        pcvr=gather_rates(
            [campaign.pcvr_column for campaign in campaigns], lambda entry: entry.apply_rates(requests).pcvr
        ),
        click_values=click_values,
        conversion_values=conversion_values[member_indices] if conversion_values.any() else None,
    )
