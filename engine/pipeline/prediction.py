"""Runs the score and settle steps for requests whose outcomes will never be known.

No policy learns and no budget is charged, so a decision does not depend on the other requests. A paced bidder would
read the absence of wins as underspending, so its multiplier is fixed at the one with which it starts an average window.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.bidders.base import BidPolicy
from bidreplay.engine.bidders.pacing import PacingController
from bidreplay.engine.bidders.portfolio import Portfolio, create_portfolios
from bidreplay.engine.bidders.portfolio_state import PortfolioState
from bidreplay.engine.core.columns import PAID_COLUMN, Scenario
from bidreplay.engine.core.money import MISSING, UNBOUNDED, Micros
from bidreplay.engine.core.windows import CountWindowAssigner, Window
from bidreplay.engine.experiment.plan import ExecutionPlan, tune_plan
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.floors.base import FloorPolicy
from bidreplay.engine.pipeline.settle import SettlementProcessor
from bidreplay.engine.pipeline.settle_state import get_or_open_window
from bidreplay.engine.policy.stateful import PolicyInputs, StatefulPolicy
from bidreplay.engine.policy.tuning_data import TuningData

_MAX_POSITION = 2**62
_ONLY_WINDOW = Window(0, _MAX_POSITION)


@dataclass(frozen=True)
class FrozenPolicy(StatefulPolicy[None, Any]):
    """Decides as `policy` does in `state`, and ignores feedback."""

    policy: StatefulPolicy[Any, Any]
    state: Any

    def decide(self, state: None, inputs: PolicyInputs, rows: slice) -> Micros:
        return self.policy.decide(self.state, inputs, rows)


class PredictionProcessor(SettlementProcessor):
    """A settle step in which every policy stays in its initial state, provided that every bid loses."""

    def __init__(self, experiment: Experiment, schema: LogSchema, data: TuningData | None) -> None:
        parameters = tune_plan(experiment, schema, data).model_copy(update={"price_model": None})
        plan = ExecutionPlan.from_parameters(experiment, schema, parameters)
        if parameters.hourly_rates is not None:
            event_count = max(round(plan.context.events_per_window), 1)
            average_window = experiment.window.model_copy(update={"duration": None, "events": event_count})
            plan = ExecutionPlan.from_parameters(replace(experiment, window=average_window), schema, parameters)
        bidders = {policy_id: _freeze_policy(bidder) for policy_id, bidder in plan.bidders.items()}
        super().__init__(
            replace(
                plan,
                context=replace(plan.context, windows=CountWindowAssigner(_MAX_POSITION)),
                floors={policy_id: _freeze_policy(policy) for policy_id, policy in plan.floors.items()},
                bidders=bidders,
                portfolios=create_portfolios(bidders, plan.context, parameters.overlaps),
            )
        )
        for policy_id in self.plan.settlement_order:
            if portfolio := self.plan.portfolios.get(policy_id):
                self.state.portfolio_states[policy_id.get_decision_column()] = _create_frozen_state(portfolio)
                continue
            bidder = bidders[policy_id]
            if isinstance(bidder.selector, PacingController) and bidder.campaign.budget is not None:
                window_states = self.state.get_window_states(policy_id, Scenario.WORST_CASE)
                pacing = get_or_open_window(window_states, _ONLY_WINDOW, bidder).pacing
                first_window = plan.context.windows.get_window(0)
                bidder.selector.update_multiplier(pacing, bidder.campaign.budget, first_window, 0, 0)
                pacing.next_update_position = pacing.next_update_clock = _MAX_POSITION


def add_losing_outcomes(requests: pa.RecordBatch) -> pa.RecordBatch:
    """Append the outcome columns with which `PredictionProcessor` must be run: a price that no bid reaches."""
    outcomes = {
        "low": UNBOUNDED,
        "high": UNBOUNDED,
        "unsold": False,
        "second": MISSING,
        "click": MISSING,
        PAID_COLUMN: 0,
    }
    for name, value in outcomes.items():
        requests = requests.append_column(name, pa.repeat(value, len(requests)))
    return requests


def _freeze_policy[Policy: (FloorPolicy, BidPolicy)](policy: Policy) -> Policy:
    if policy.selector.state_slot in {"none", "pacing"}:
        return policy
    return replace(policy, selector=FrozenPolicy(policy.selector, policy.selector.create_state()))


def _create_frozen_state(portfolio: Portfolio) -> PortfolioState:
    """Return a state in which each paced campaign keeps the multiplier with which it starts its own flight."""
    from bidreplay.engine.bidders import portfolio_kernels

    state = PortfolioState(portfolio.flight_budgets.tolist())
    window_state = state.get_or_open_window(_ONLY_WINDOW, portfolio)
    window_state.next_update_position = window_state.next_update_clock = _MAX_POSITION
    start_clocks = portfolio.settings["flight_start_clock"]
    has_flight = np.isfinite(start_clocks)
    default_clock = start_clocks[has_flight].min() if has_flight.any() else 0.0
    for index in np.flatnonzero(portfolio.settings["is_paced"]):
        member = slice(index, index + 1)
        traffic_clock = float(start_clocks[index] if has_flight[index] else default_clock)
        event_count = float(portfolio.context.events_per_window)
        shares = portfolio.compute_shares(portfolio.flight_budgets, traffic_clock, event_count)
        window_state.states["share"][member] = shares[member]
        portfolio_kernels.update_multipliers(
            portfolio.settings[member],
            portfolio.curves[member],
            window_state.states[member],
            portfolio.flight_budgets[member],
            traffic_clock,
            event_count,
            event_count,
            True,
        )
    return state
