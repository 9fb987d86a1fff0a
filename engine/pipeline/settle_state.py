"""The state of the settle step, as a checkpoint stores it."""

from bisect import bisect_left
from collections.abc import Container
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Annotated, Any

from bidreplay.engine.auction.imputation import DriftState
from bidreplay.engine.auction.ledger import BudgetLedger
from bidreplay.engine.bidders.base import BidPolicy
from bidreplay.engine.bidders.pacing import PacingController, PacingState
from bidreplay.engine.bidders.portfolio import Portfolio
from bidreplay.engine.bidders.portfolio_state import PortfolioState
from bidreplay.engine.core.columns import PolicyId, PublishedScenario, Scenario, SettledScenario
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.core.windows import Window
from bidreplay.engine.floors.calibration import CalibratorState
from bidreplay.engine.policy.custom import GenericPolicyState
from bidreplay.engine.policy.stateful import StatefulPolicy

_MAX_INACTIVE_REVISIONS = 3


@dataclass
class BidderWindowState:
    """The state of one bidder in one window."""

    window: Window
    ledger: BudgetLedger
    pacing: Annotated[PacingState, stored_as("pace")]
    max_clock_value: Annotated[int, stored_as("latest")] = 0


WindowStates = dict[str, list[BidderWindowState]]
"""Each bidder's window states in window order, by `PolicyId.stored_name`. Only live runs have several open."""


@dataclass
class SettlementState:
    calibrator_states: Annotated[dict[str, CalibratorState], stored_as("climbs")] = field(default_factory=dict)
    """The state of each floor policy's calibrator, by policy name."""
    window_states: Annotated[WindowStates, stored_as("accounts")] = field(default_factory=dict)
    best_case_window_states: Annotated[WindowStates, stored_as("best_case")] = field(default_factory=dict)
    """A bidder is added when it first meets a price that is not exactly known."""
    estimate_window_states: WindowStates = field(default_factory=dict)
    """A bidder is added at the same event as in `best_case_window_states`, if there is a price model."""
    max_spend_window_states: WindowStates = field(default_factory=dict)
    """An adaptive bidder is added at that event instead, if there is no price model."""
    generic_states: Annotated[dict[str, GenericPolicyState], stored_as("memories")] = field(default_factory=dict)
    """The state of each policy that has no dedicated state field, by decision column."""
    portfolio_states: dict[str, PortfolioState] = field(default_factory=dict)
    """The state of each portfolio in each scenario, by decision column."""
    price_drift: DriftState = field(default_factory=DriftState)
    revision_id: int | None = None
    """The plan revision whose price model `price_drift` refers to, in a run whose model can change."""
    inactive_price_drifts: dict[int, DriftState] = field(default_factory=dict)
    """The drifts of the most recently used other revisions. Revisions alternate during a rolling restart."""

    def activate_revision(self, revision_id: int) -> None:
        """Switch `price_drift` to the given revision. A drift is relative to one model, so a new model has none."""
        if self.revision_id is not None and self.revision_id != revision_id:
            drifts = self.inactive_price_drifts
            drifts[self.revision_id] = self.price_drift
            self.price_drift = drifts.pop(revision_id, DriftState())
            self.inactive_price_drifts = dict(list(drifts.items())[-_MAX_INACTIVE_REVISIONS:])
        self.revision_id = revision_id

    def pop_learning_errors(self) -> list[str]:
        """Return and clear the errors that the `learn` methods of custom policies have raised."""
        errors = []
        for state in self.generic_states.values():
            errors += state.learning_errors
            state.learning_errors.clear()
        return errors

    def get_policy_state(
        self, policy_id: PolicyId, selector: StatefulPolicy[Any, Any], scenario: SettledScenario = Scenario.WORST_CASE
    ) -> Any:
        """Return the state that `selector` keeps for the whole run, and create it on first use."""
        states: dict[str, Any]
        match selector.state_slot:
            case "calibrator":
                states, key = self.calibrator_states, policy_id.name
            case "generic":
                states, key = self.generic_states, policy_id.get_decision_column(scenario)
            case _:
                return None
        if key not in states:
            states[key] = selector.create_state()
        return states[key]

    def get_window_states(self, policy_id: PolicyId, scenario: SettledScenario) -> list[BidderWindowState]:
        return self._get_scenario_states(scenario).setdefault(policy_id.stored_name, [])

    def has_scenario(self, policy_id: PolicyId, scenario: SettledScenario) -> bool:
        has_portfolio_state = policy_id.get_decision_column(scenario) in self.portfolio_states
        return has_portfolio_state or policy_id.stored_name in self._get_scenario_states(scenario)

    def fork_scenario(self, policy_id: PolicyId, scenario: SettledScenario) -> None:
        """Start `scenario` for a bidder as a copy of its state so far, in which all scenarios were equal."""
        window_states = self.get_window_states(policy_id, Scenario.WORST_CASE)
        self._get_scenario_states(scenario)[policy_id.stored_name] = deepcopy(window_states)
        self._fork_generic_state(policy_id, scenario)

    def open_portfolio_scenario(self, policy_id: PolicyId, portfolio: Portfolio, scenario: SettledScenario) -> None:
        """Create a portfolio's state in `scenario` if it has none. A later scenario starts as a copy of the first."""
        key = policy_id.get_decision_column(scenario)
        if key in self.portfolio_states:
            return
        if scenario is Scenario.WORST_CASE:
            self.portfolio_states[key] = PortfolioState(portfolio.flight_budgets.tolist())
            return
        self.portfolio_states[key] = deepcopy(self.portfolio_states[policy_id.get_decision_column()])
        for member_id in portfolio.members:
            self._fork_generic_state(member_id, scenario)

    def evict_closed_windows(self, closed_before: int) -> None:
        """Drop closed windows, except each bidder's last, from which its next window inherits the pacing state."""
        for states in self._collect_window_lists():
            closed_count = sum(state.window.end <= closed_before for state in states)
            del states[: max(closed_count - 1, 0)]

    def retain_windows(self, windows: Container[Window]) -> None:
        """Drop the state of every window that is not in `windows`."""
        for states in self._collect_window_lists():
            states[:] = [state for state in states if state.window in windows]

    def _collect_window_lists(self) -> list[list[Any]]:
        window_lists: list[list[Any]] = [state.windows for state in self.portfolio_states.values()]
        scenarios: list[SettledScenario] = [*Scenario, *PublishedScenario]
        window_lists += [states for scenario in scenarios for states in self._get_scenario_states(scenario).values()]
        return window_lists

    def _fork_generic_state(self, policy_id: PolicyId, scenario: SettledScenario) -> None:
        if generic_state := self.generic_states.get(policy_id.get_decision_column()):
            self.generic_states[policy_id.get_decision_column(scenario)] = deepcopy(generic_state)

    def _get_scenario_states(self, scenario: SettledScenario) -> WindowStates:
        if scenario is PublishedScenario.MAX_SPEND:
            return self.max_spend_window_states
        if scenario is Scenario.ESTIMATE:
            return self.estimate_window_states
        return self.window_states if scenario is Scenario.WORST_CASE else self.best_case_window_states


def get_or_open_window(states: list[BidderWindowState], window: Window, bidder: BidPolicy) -> BidderWindowState:
    """Return the state of `window`. A new one has a full budget, and inherits the previous window's pacing state."""
    index = bisect_left(states, window.start, key=lambda state: state.window.start)
    if index == len(states) or states[index].window != window:
        pacing = PacingState()
        if index and isinstance(bidder.selector, PacingController):
            previous = states[index - 1]
            pacing = bidder.selector.carry_state_forward(previous.pacing, previous.ledger.remaining_budget or 0)
        states.insert(index, BidderWindowState(window, BudgetLedger(bidder.campaign.budget), pacing))
    return states[index]
