"""The arithmetic of pacing. `PacingController` calls it from Python, and `portfolio_kernels` compiles it.

Numba invalidates a cached function only when its own file changes, so this module imports no code that it calls.
"""

import math
from typing import Any

from bidreplay.engine.core.arrays import Array, Floats

NO_LIMIT = 2**62
"""The budget of a campaign that has none. No run can spend this much."""

_PRIOR_WINS = 10
"""The weight of the validation spend curve, as a number of typical wins."""
_HALF_LIFE_WINS = 150
"""The number of typical wins after which the weight of the bidder's own past spend has halved."""
_FINAL_PHASE_EVENTS = 100
_GOAL_RESERVE_DEVIATIONS = 0.5
"""The slack under its goal that a campaign tries to keep, in standard deviations of the window's remaining spend."""
_GOAL_RECOVERY_SHARE = 0.1
"""The share of the window's remaining events within which missing slack is regained."""
_MAX_RECOVERY_RATE_SHARE = 0.4
"""The limit of the rate at which slack is regained, as a share of the highest rate that any multiplier gives."""


def compute_correction(actual: float, expected: float, typical_cost: float) -> float:
    """Compute the ratio of an actual to a predicted amount, shrunk toward 1 while both are small."""
    prior = _PRIOR_WINS * typical_cost
    return (actual + prior) / (expected + prior)


def compute_decay(spend: float, expected_spend: float, typical_cost: float) -> float:
    """Compute the factor by which one step reduces the weight of earlier steps."""
    return math.pow(0.5, max(spend, expected_spend) / (_HALF_LIFE_WINS * typical_cost))


def is_final_phase(remaining_events: float, events_per_window: float) -> bool:
    return remaining_events <= min(_FINAL_PHASE_EVENTS, events_per_window / 20)


def compute_spend_rate(
    remaining_budget: float, remaining_events: float, reserve: float, events_per_window: float
) -> float:
    """Compute the spend per event that uses a budget evenly."""
    # One valuable event late in a window can decide the result, so a reserve is kept until the final phase.
    held_back = 0.0 if is_final_phase(remaining_events, events_per_window) else min(reserve, remaining_budget / 2)
    return (remaining_budget - held_back) / max(remaining_events, 1.0)


def find_grid_position(increasing_values: Floats | list[float], target: float) -> float:
    """Return the fractional index at which `increasing_values` reaches `target`, clamped to its ends."""
    low, high = 0, len(increasing_values) - 1
    while high - low > 1:
        middle = (low + high) // 2
        if increasing_values[middle] <= target:
            low = middle
        else:
            high = middle
    weight: float = (target - increasing_values[low]) / (increasing_values[high] - increasing_values[low])
    return low + min(max(weight, 0.0), 1.0)


def interpolate_grid(values: Floats | list[float], position: float) -> float:
    index = min(int(position), len(values) - 2)
    value: float = values[index] + (position - index) * (values[index + 1] - values[index])
    return value


def find_goal_position(
    spend_rates: Floats, allowance_rates: Floats, allowance_factor: float, min_slack: float
) -> float:
    """Return the highest fractional index at which the allowance exceeds the spend by `min_slack` per event.

    If there is none, return the index with the most slack.
    """
    best_index, best_slack, higher_slack = 0, -math.inf, 0.0
    last_index = len(spend_rates) - 1
    for index in range(last_index, -1, -1):
        slack: float = allowance_rates[index] * allowance_factor - spend_rates[index]
        if slack >= min_slack:
            return float(index) if index == last_index else index + (slack - min_slack) / (slack - higher_slack)
        if slack > best_slack:
            best_index, best_slack = index, slack
        higher_slack = slack
    return float(best_index)


def compute_max_slack(spend_rates: Floats, allowance_rates: Floats, allowance_factor: float) -> float:
    max_slack = 0.0
    for index in range(len(spend_rates)):
        max_slack = max(max_slack, allowance_rates[index] * allowance_factor - spend_rates[index])
    return max_slack


def record_step(state: Any, typical_cost: float, elapsed_events: float) -> None:
    """Add the actual and the predicted amounts of a campaign's last step to its decayed sums."""
    expected_spend = state.target_spend_rate * elapsed_events
    decay = compute_decay(state.step_spend, expected_spend, typical_cost)
    state.recent_spend = decay * state.recent_spend + state.step_spend
    state.recent_expected_spend = decay * state.recent_expected_spend + expected_spend
    state.recent_allowance = decay * state.recent_allowance + state.step_allowance
    expected_allowance = state.target_allowance_rate * elapsed_events
    state.recent_expected_allowance = decay * state.recent_expected_allowance + expected_allowance
    state.step_spend = state.step_allowance = 0


def update_multipliers(
    settings: Array,
    curves: Array,
    states: Array,
    flight_budgets: Array,
    traffic_clock: float,
    window_events: float,
    events_per_window: float,
    is_new_window: bool,
) -> float:
    """End the current step of a portfolio's paced campaigns, and set their multipliers for the next one.

    Args:
        settings: Each campaign's `SETTINGS_TYPE` record.
        curves: Each campaign's log multipliers, spend rates and allowance rates, shape (campaign_count, 3, grid_size).
        states: Each campaign's `STATE_TYPE` record in the window.
        flight_budgets: Each campaign's remaining lifetime budget.
        traffic_clock: The current event time, as a cumulative forecast of events.
        window_events: The forecast of the window's remaining events.
        events_per_window: The forecast of the events of a whole window.
        is_new_window: Whether the step that ends was the last of the previous window.

    Returns:
        The fewest events that remain in a flight that has not ended.
    """
    min_flight_events = math.inf
    for index in range(len(settings)):
        campaign, state = settings[index], states[index]
        if not campaign.is_paced:
            continue
        waiting_events = max(campaign.flight_start_clock - traffic_clock, 0.0)
        flight_events = max(campaign.flight_end_clock - traffic_clock - waiting_events, 0.0)
        if flight_events > 0:
            min_flight_events = min(min_flight_events, flight_events + waiting_events)
        remaining_events = min(max(window_events - waiting_events, 0.0), flight_events)
        elapsed_events = state.remaining_events - (0.0 if is_new_window else remaining_events)
        typical_cost, share = campaign.typical_cost, state.share
        record_step(state, typical_cost, max(elapsed_events, 0.0))
        state.remaining_events = remaining_events
        if waiting_events > 0:
            # The flight can start earlier in the window than forecast, so its first step must not hurry.
            remaining_events = max(remaining_events, min(events_per_window, flight_events))
        state.is_final_phase = is_final_phase(remaining_events, events_per_window)

        log_multipliers, spend_rates, allowance_rates = curves[index, 0], curves[index, 1], curves[index, 2]
        spend_factor = share * compute_correction(state.recent_spend, state.recent_expected_spend, typical_cost)
        reserve = campaign.reserve * share
        spend_rate = compute_spend_rate(state.remaining_budget, remaining_events, reserve, events_per_window)
        if campaign.has_flight_budget:
            flight_rate = compute_spend_rate(flight_budgets[index], flight_events, reserve, events_per_window)
            spend_rate = min(spend_rate, flight_rate)
        position = find_grid_position(spend_rates, spend_rate / spend_factor)

        if campaign.allowance_per_unit > 0:
            allowance_factor = share * compute_correction(
                state.recent_allowance, state.recent_expected_allowance, typical_cost
            )
            slack_factor = allowance_factor / spend_factor
            # Without slack, the ledger would cut the bids for expensive events, however valuable they are.
            even_position = min(position, find_goal_position(spend_rates, allowance_rates, slack_factor, 0.0))
            planned_spend = interpolate_grid(spend_rates, even_position) * spend_factor * remaining_events
            shortfall = _GOAL_RESERVE_DEVIATIONS * math.sqrt(typical_cost * planned_spend) - state.slack
            min_slack = shortfall / max(remaining_events, 1.0) / spend_factor
            if shortfall > 0:
                max_slack = compute_max_slack(spend_rates, allowance_rates, slack_factor)
                min_slack = min(min_slack / _GOAL_RECOVERY_SHARE, _MAX_RECOVERY_RATE_SHARE * max_slack)
            position = min(position, find_goal_position(spend_rates, allowance_rates, slack_factor, min_slack))

        active_share = 0.0 if state.is_exhausted else share
        state.target_spend_rate = interpolate_grid(spend_rates, position) * active_share
        state.target_allowance_rate = interpolate_grid(allowance_rates, position) * active_share
        state.planned_spend = spend_rate * remaining_events
        state.multiplier = math.exp(interpolate_grid(log_multipliers, position))
    return min_flight_events
