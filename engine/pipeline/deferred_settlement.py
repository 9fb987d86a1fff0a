"""The settle step in two phases, for a service that learns an outcome only after it has acted on the decision.

If each outcome is applied before the next decision, the state passes through the same values as in a replay. Policies
learn from outcomes in the order of their arrival, and are charged for the bids that they actually submitted.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.clearing import ClearingPrices
from bidreplay.engine.auction.price_distribution import PriceDistributions
from bidreplay.engine.bidders.base import BidPolicy
from bidreplay.engine.core.arrays import Array, to_arrow
from bidreplay.engine.core.columns import PolicyId, Scenario
from bidreplay.engine.core.events import EventBatch, Outcomes, Requests
from bidreplay.engine.core.money import MISSING, UNBOUNDED, Micros
from bidreplay.engine.core.windows import Window
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.pipeline.bid_settlement import WindowedBatch
from bidreplay.engine.pipeline.pending import PendingDecision, Reservations
from bidreplay.engine.pipeline.prediction import FrozenPolicy
from bidreplay.engine.pipeline.reserving_settlement import (
    Charge,
    ReservingBidSettlement,
    ReservingPortfolioSettlement,
    charge_bidder,
    charge_portfolio,
)
from bidreplay.engine.pipeline.settle import SettlementProcessor
from bidreplay.engine.pipeline.settle_state import SettlementState, get_or_open_window
from bidreplay.engine.policy.feedback import BidFeedback, BudgetProgress, CoverageObserver, FloorFeedback
from bidreplay.engine.policy.price_model import PRICE_MODEL_PREDICTOR
from bidreplay.engine.policy.stateful import PolicyInputs

MAX_OPEN_WINDOWS = 100

_ONE_ROW = slice(0, 1)
_NO_CANDIDATES = np.empty(0)
_CERTAIN_LOSS = ClearingPrices.from_exact(np.array([UNBOUNDED]))
_WIN_AT_FULL_BID = ClearingPrices(np.array([0]), np.array([UNBOUNDED]))


@dataclass
class DeferredState:
    settlement: SettlementState = field(default_factory=SettlementState)
    """Holds only the scenario whose bids a replay publishes, in the fields of the worst case."""
    position: int = 0
    """The number of decisions."""
    outcome_count: int = 0
    """The number of outcomes from which the policies have learned. It takes the place of the position in feedback."""
    open_windows: list[Window] = field(default_factory=list)
    """The windows whose budgets are kept, from the least recently used."""


@dataclass(frozen=True)
class ScoredRequests:
    """Events with the result of `score_requests`."""

    rows: pa.RecordBatch
    requests: Requests
    candidates: dict[str, Array]

    def slice_rows(self, start: int, stop: int) -> ScoredRequests:
        rows = slice(start, stop)
        candidates = {name: values[rows] for name, values in self.candidates.items()}
        return ScoredRequests(self.rows[rows], self.requests[rows], candidates)


class DeferredSettlement:
    """Decides on scored events, and later applies exactly one outcome, loss or full charge to each decision."""

    def __init__(self, plan: ExecutionPlan, state: DeferredState, pending: Iterable[PendingDecision]) -> None:
        self._plan = plan
        self._state = state
        self._processor = SettlementProcessor(plan, state.settlement)
        self._imputer = None if plan.price_model is None else plan.price_model.create_imputer()
        self._reservations = Reservations(pending)
        self._policy_states = {
            policy_id: policy_state
            for policy_id, policy in plan.policies.items()
            if (policy_state := state.settlement.get_policy_state(policy_id, policy.selector)) is not None
        }
        self._candidate_columns = {
            policy_id: policy_id.get_candidates_column(policy.generator.shared_key)
            for policy_id, policy in plan.policies.items()
            if policy.generator is not None
        }
        self._has_custom_bidder = any(policy_id in self._policy_states for policy_id in plan.bidders)
        self._bidders = {policy_id: self._postpone_learning(policy_id) for policy_id in plan.bidders}
        self._portfolios = {policy_id: copy(portfolio) for policy_id, portfolio in plan.portfolios.items()}
        for policy_id, portfolio in self._portfolios.items():
            portfolio.members = {member_id: self._bidders[member_id] for member_id in portfolio.members}
            state.settlement.open_portfolio_scenario(policy_id, portfolio, Scenario.WORST_CASE)

    def decide_requests(self, scored: ScoredRequests) -> list[PendingDecision]:
        """Decide on scored events in their order, and reserve their bids. If a policy raises, nothing is reserved."""
        batch = EventBatch(self._state.position, scored.rows)
        clock_values = self._plan.context.windows.get_clock_values(batch)
        descents = [row for row, (before, value) in enumerate(pairwise(clock_values.tolist()), 1) if value < before]
        decisions: list[PendingDecision] = []
        try:
            for start, stop in pairwise([0, *descents, len(clock_values)]):
                self._decide_sorted(
                    scored.slice_rows(start, stop) if descents else scored, batch.start + start, decisions
                )
        except BaseException:
            for decision in decisions:
                self._release_bids(decision)
            raise
        self._state.position = batch.stop
        self._close_old_windows(dict.fromkeys(decision.window for decision in decisions))
        return decisions

    def apply_outcome(self, decision: PendingDecision, outcomes: Outcomes, *, is_lost: bool = False) -> list[str]:
        """Let the policies learn from an auction, and charge each bid that wins it. With `is_lost`, no bid does.

        Returns:
            The message of each failed call of a custom policy's `learn`. Such a policy keeps its state.
        """
        state, estimated_outcomes = self._state, None
        price_model = self._plan.price_model
        if price_model and self._imputer and decision.price_outputs is not None and not is_lost:
            # The stored form has the precision in which a replay's settle step receives the distribution.
            matrix = price_model.compute_distributions(decision.to_requests()).to_matrix()
            distributions = PriceDistributions.from_matrix(matrix)
            drift = state.settlement.price_drift
            draws = self._imputer.draw_prices(distributions, outcomes, state.outcome_count, drift)
            estimated_outcomes = draws.to_outcomes(outcomes)
        state.outcome_count += 1

        picp_outcomes = _count_own_misses(outcomes, decision.logged_floor)
        observer = CoverageObserver(picp_outcomes, estimated_outcomes or outcomes, self._plan.context.shading)
        for policy_id, policy in self._plan.floors.items():
            if policy_id in self._policy_states:
                floors = np.array([decision.floors[policy_id.name]])
                feedback = FloorFeedback(state.outcome_count, floors, _ONE_ROW, observer)
                policy.selector.update(self._policy_states[policy_id], feedback)

        for policy_id in self._plan.settlement_order:
            prices = _CERTAIN_LOSS
            if not is_lost:
                floor_name = self._plan.reported_bidders[policy_id].campaign.floor_policy
                floors = np.array([decision.floors[floor_name] if floor_name else decision.logged_floor])
                scenario_prices = self._processor.select_prices(policy_id, floors, outcomes, estimated_outcomes)
                scenario = policy_id.get_published_scenario(set(map(policy_id.get_decision_column, scenario_prices)))
                prices = scenario_prices[scenario]
            for bidder_id, charge in self._charge_bids(policy_id, decision, prices).items():
                if bidder_id in self._policy_states:
                    self._update_custom_bidder(bidder_id, decision, charge)
        self._finish_decision(decision)
        return state.settlement.pop_learning_errors()

    def charge_in_full(self, decision: PendingDecision) -> None:
        """Charge each bid as a win at its full amount. No floor policy or custom bidder learns from that."""
        for policy_id in self._plan.settlement_order:
            self._charge_bids(policy_id, decision, _WIN_AT_FULL_BID)
        self._finish_decision(decision)

    def _postpone_learning(self, policy_id: PolicyId) -> BidPolicy:
        bidder = self._plan.bidders[policy_id]
        if policy_id not in self._policy_states:
            return bidder
        return replace(bidder, selector=FrozenPolicy(bidder.selector, self._policy_states[policy_id]))

    def _decide_sorted(self, scored: ScoredRequests, start_position: int, all_decisions: list[PendingDecision]) -> None:
        """Decide on events whose clock values do not decrease, and append the results to `all_decisions`."""
        plan, state, requests = self._plan, self._state.settlement, scored.requests
        batch = EventBatch(start_position, scored.rows)
        positions = np.arange(batch.start, batch.stop)
        windowed_batch = WindowedBatch(batch, plan.context.windows)
        windowed_batch.is_ordered = False
        decisions = self._create_decisions(windowed_batch, requests)
        all_decisions += decisions

        def create_inputs(policy_id: PolicyId, floors: Micros) -> PolicyInputs:
            candidates = scored.candidates.get(self._candidate_columns.get(policy_id, ""), _NO_CANDIDATES)
            return PolicyInputs(positions, candidates, floors, requests)

        floors_by_name: dict[str | None, Micros] = {None: requests.floor}
        for policy_id, policy in plan.floors.items():
            inputs = create_inputs(policy_id, requests.floor)
            floors = policy.selector.decide(self._policy_states.get(policy_id), inputs, slice(0, len(positions)))
            floors_by_name[policy_id.name] = floors
            for decision, floor in zip(decisions, floors.tolist(), strict=True):
                decision.floors[policy_id.name] = floor

        prices = ClearingPrices.from_exact(np.full(len(positions), UNBOUNDED))
        for policy_id in plan.settlement_order:
            floors = floors_by_name[plan.reported_bidders[policy_id].campaign.floor_policy]
            if portfolio := self._portfolios.get(policy_id):
                inputs = PolicyInputs(positions, _NO_CANDIDATES, floors, requests)
                names = [*portfolio.candidate_indices, *portfolio.key_generators]
                columns = {"floor": requests.floor} | {name: scored.candidates[name] for name in names}
                rows = pa.RecordBatch.from_pydict({name: to_arrow(values) for name, values in columns.items()})
                ReservingPortfolioSettlement(
                    portfolio, windowed_batch, rows, inputs, self._reservations, decisions
                ).settle_bids(
                    state.portfolio_states[policy_id.get_decision_column()], [None] * len(portfolio.members), prices
                )
                continue
            bidder = self._bidders[policy_id]
            ReservingBidSettlement(
                bidder,
                plan.context.auction,
                windowed_batch,
                create_inputs(policy_id, floors),
                bidder.campaign.get_target_mask(requests),
                prices,
                state.get_window_states(policy_id, Scenario.WORST_CASE),
                policy_id.name,
                self._reservations,
                decisions,
            ).settle_bids(None)

    def _create_decisions(self, batch: WindowedBatch, requests: Requests) -> list[PendingDecision]:
        row_count = len(requests)
        price_outputs = None if self._plan.price_model is None else requests.predictions[PRICE_MODEL_PREDICTOR.key]
        arrays = requests.time, requests.floor, requests.bid, requests.pctr, requests.pcvr, price_outputs
        columns: list[list[Any]] = [[None] * row_count if values is None else values.tolist() for values in arrays]
        parts = batch.split_by_window(slice(0, row_count))
        windows = [window for window, rows in parts for _ in batch.clock_values[rows]]
        decisions = [
            PendingDecision(window, clock_value, time, floor, {}, {}, *values)
            for window, clock_value, time, floor, *values in zip(
                windows, batch.clock_values.tolist(), *columns, strict=True
            )
        ]
        if self._has_custom_bidder and requests.columns:
            for decision, values in zip(decisions, pa.table(requests.columns).to_pylist(), strict=True):
                decision.policy_columns = values
        return decisions

    def _charge_bids(
        self, policy_id: PolicyId, decision: PendingDecision, prices: ClearingPrices
    ) -> dict[PolicyId, Charge]:
        if portfolio := self._portfolios.get(policy_id):
            portfolio_state = self._state.settlement.portfolio_states[policy_id.get_decision_column()]
            return charge_portfolio(portfolio, portfolio_state, decision, prices)
        window_states = self._state.settlement.get_window_states(policy_id, Scenario.WORST_CASE)
        window_state = get_or_open_window(window_states, decision.window, self._plan.bidders[policy_id])
        return {policy_id: charge_bidder(window_state, decision.bids.get(policy_id.name), prices, self._plan.context)}

    def _update_custom_bidder(self, policy_id: PolicyId, decision: PendingDecision, charge: Charge) -> None:
        window, bid = decision.window, decision.bids.get(policy_id.name)
        bids, costs = np.array([bid.amount if bid else MISSING]), np.array([charge.cost])
        progress = BudgetProgress.create(decision.to_requests())
        elapsed_shares = np.array([(decision.clock_value - window.start) / (window.end - window.start)])
        progress.record_rows(_ONE_ROW, elapsed_shares, costs, charge.remaining_budget)
        feedback = BidFeedback(self._state.outcome_count, bids, costs, progress)
        self._plan.bidders[policy_id].selector.update(self._policy_states[policy_id], feedback)

    def _finish_decision(self, decision: PendingDecision) -> None:
        self._release_bids(decision)
        if decision.window not in reversed(self._state.open_windows):
            self._state.settlement.retain_windows(set(self._state.open_windows))

    def _release_bids(self, decision: PendingDecision) -> None:
        for name, bid in decision.bids.items():
            self._reservations.release_bid(name, decision.window, bid)

    def _close_old_windows(self, used_windows: dict[Window, None]) -> None:
        """Keep the most recently used windows. Unlike a watermark, that rule is not misled by a wrong clock."""
        windows = self._state.open_windows
        if windows[-1:] == list(used_windows):
            return
        windows[:] = [*(window for window in windows if window not in used_windows), *used_windows]
        if len(windows) > MAX_OPEN_WINDOWS:
            del windows[:-MAX_OPEN_WINDOWS]
            self._state.settlement.retain_windows(set(windows))


def _count_own_misses(outcomes: Outcomes, logged_floor: int) -> Outcomes:
    """Return the outcomes on which PICP is calibrated.

    PICP ignores unsold auctions, so a calibrator whose own floors are enforced would never observe a miss. An auction
    that is unsold under a floor above the logged one therefore counts as a sale that this floor has lost, unless its
    top bid is known to be below the logged floor too.
    """
    if not (outcomes.unsold.item() and outcomes.floor.item() > logged_floor <= outcomes.high.item()):
        return outcomes
    return replace(outcomes, low=outcomes.high, unsold=np.zeros(1, bool))
