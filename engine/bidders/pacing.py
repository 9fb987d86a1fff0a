"""Adjusts a bid multiplier so that the remaining budget lasts until the end of the window.

The controller observes only the clock and its remaining budget, never the price of a lost auction.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from bidreplay.engine.bidders.pacing_rules import (
    compute_correction,
    compute_decay,
    compute_spend_rate,
    find_grid_position,
    interpolate_grid,
    is_final_phase,
)
from bidreplay.engine.bidders.shading import BidFunction
from bidreplay.engine.core.money import Micros
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.core.windows import Window
from bidreplay.engine.policy.base import PolicyParameters
from bidreplay.engine.policy.context import PolicyContext
from bidreplay.engine.policy.feedback import BidFeedback
from bidreplay.engine.policy.stateful import PolicyInputs, StatefulPolicy, StateSlot

_MIN_STEP_EVENTS = 16
_MAX_STEP_EVENTS = 500
_MIN_STEPS_PER_WINDOW = 50
_STEPS_TO_END = 16
"""A step covers at most this fraction, as a divisor, of what remains of a window or a flight."""


class SpendCurve(PolicyParameters):
    """A bidder's spend on the validation events, as a function of its multiplier. Amounts are in micros."""

    log_multipliers: list[float]
    spend_rates: list[float]
    """The mean cost per event at each multiplier, strictly increasing."""
    allowance_rates: list[float] | None = None
    """The mean cost per event that the campaign's goal allows for the wins at each multiplier."""
    typical_cost: float
    """The cost-weighted mean cost of a win."""
    reserve: float
    """The budget that is held back until the final phase, to pay for one expensive win."""


@dataclass
class PacingState:
    """The controller's state in one window. A new window starts from the state of the previous one."""

    log_multiplier: float = 0
    is_final_phase: Annotated[bool, stored_as("ending")] = False
    """True in the window's last events, where the bidder spends its reserve and caps bids at its remaining budget."""
    next_update_position: Annotated[int, stored_as("until_position")] = 0
    """The position at which the current step ends, unless `next_update_clock` is reached first."""
    next_update_clock: Annotated[int, stored_as("until_moment")] = 0
    """The clock value at which the current step ends, unless `next_update_position` is reached first."""
    remaining_budget: Annotated[int, stored_as("left")] = 0
    """The remaining budget at the start of the current step."""
    remaining_events: Annotated[float, stored_as("to_come")] = 0
    """The expected number of the window's remaining events at the start of the current step."""
    target_spend_rate: Annotated[float, stored_as("rate")] = 0
    """The cost per event that the spend curve predicts for the current step."""
    recent_spend: Annotated[float, stored_as("spent")] = 0
    """The exponentially decayed sum of the actual spend."""
    recent_expected_spend: Annotated[float, stored_as("expected")] = 0
    """The exponentially decayed sum of the predicted spend."""


class PacingController(StatefulPolicy[PacingState, BidFeedback]):
    """Inverts the spend curve, corrected by the recent ratio of actual to predicted spend."""

    state_slot: ClassVar[StateSlot] = "pacing"

    def __init__(
        self, context: PolicyContext, compute_bids: BidFunction, curve: SpendCurve | None, shading_grid: list[float]
    ) -> None:
        """Create a controller.

        Args:
            context: The auction rules and the windows.
            compute_bids: Turns candidates into bids.
            curve: None for a campaign without a budget or a goal. The log multiplier then stays at 0.
            shading_grid: The log multipliers at which the candidates hold shaded bids. Empty without shading.
        """
        self.curve = curve
        self.shading_grid = shading_grid
        self._context = context
        self._compute_bids = compute_bids
        self._log_multipliers = curve.log_multipliers if curve else [0.0]
        self._spend_rates = curve.spend_rates if curve else [0.0]
        self._typical_cost = curve.typical_cost if curve else 1
        self._reserve = curve.reserve if curve else 0

    def create_state(self) -> PacingState:
        return PacingState()

    def carry_state_forward(self, state: PacingState, unspent_budget: int) -> PacingState:
        """Return the initial state of the next window, given that `state`'s window left `unspent_budget`."""
        next_state = replace(state, next_update_position=0)
        self.record_spend(next_state, unspent_budget, remaining_events=0)
        return next_state

    def begin_step(self, state: PacingState, inputs: PolicyInputs, start: int) -> int:
        assert inputs.window_inputs is not None
        remaining_budget, clock_values = inputs.window_inputs.ledger.remaining_budget, inputs.window_inputs.clock_values
        if remaining_budget is None:
            return len(inputs.positions)
        position, clock_value = inputs.positions.item(start), clock_values.item(start)
        if position >= state.next_update_position or clock_value >= state.next_update_clock:
            self.update_multiplier(state, remaining_budget, inputs.window_inputs.window, position, clock_value)
        # NumPy's searches release the GIL, and regaining it takes longer than a whole step.
        stop_by_position = bisect_left(inputs.positions.data, state.next_update_position, start)
        return bisect_left(clock_values.data, state.next_update_clock, start, stop_by_position)

    def decide(self, state: PacingState, inputs: PolicyInputs, rows: slice) -> Micros:
        return self._compute_bids(inputs.candidates[rows], state.log_multiplier, inputs.floors[rows])

    def update_multiplier(
        self, state: PacingState, remaining_budget: int, window: Window, position: int, clock_value: int
    ) -> None:
        """End the current step, and set the multiplier and the end of the step that starts at `position`."""
        remaining_events = self._context.forecast_remaining_events(window, clock_value)
        events_per_window = self._context.events_per_window
        self.record_spend(state, remaining_budget, remaining_events)
        correction = compute_correction(state.recent_spend, state.recent_expected_spend, self._typical_cost)
        state.is_final_phase = is_final_phase(remaining_events, events_per_window)
        spend_rate = (
            compute_spend_rate(remaining_budget, remaining_events, self._reserve, events_per_window) / correction
        )
        state.target_spend_rate = min(spend_rate, self._spend_rates[-1])
        grid_position = find_grid_position(self._spend_rates, state.target_spend_rate)
        state.log_multiplier = interpolate_grid(self._log_multipliers, grid_position)
        state.remaining_budget = remaining_budget
        state.remaining_events = remaining_events
        state.next_update_position, state.next_update_clock = schedule_update(
            self._context, window, position, clock_value
        )

    def record_spend(self, state: PacingState, remaining_budget: int, remaining_events: float) -> None:
        """Add the actual and the predicted spend of the current step to the decayed sums."""
        spend = max(state.remaining_budget - remaining_budget, 0)
        expected_spend = state.target_spend_rate * max(state.remaining_events - remaining_events, 0)
        decay = compute_decay(spend, expected_spend, self._typical_cost)
        state.recent_spend = decay * state.recent_spend + spend
        state.recent_expected_spend = decay * state.recent_expected_spend + expected_spend
        state.remaining_budget = 0
        state.target_spend_rate = 0


def schedule_update(
    context: PolicyContext, window: Window, position: int, clock_value: int, flight_events: float = math.inf
) -> tuple[int, int]:
    """Return the position and the clock value at which the step that starts now ends, whichever comes first.

    Steps are short early in a run, while the correction is uncertain, near the end of each window, and near the end
    of a flight, which is `flight_events` away.
    """
    window_length = window.end - window.start
    min_length = window_length * min(_MIN_STEP_EVENTS / context.events_per_window, 1 / _MIN_STEPS_PER_WINDOW)
    length = max(min((window.end - clock_value) / _STEPS_TO_END, window_length / _MIN_STEPS_PER_WINDOW), min_length)
    event_count = max(int(min(position // 8, flight_events / _STEPS_TO_END, _MAX_STEP_EVENTS)), _MIN_STEP_EVENTS)
    return position + event_count, clock_value + max(round(length), 1)
