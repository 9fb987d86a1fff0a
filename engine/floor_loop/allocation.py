"""Divides traffic among the control, the best rules and the exploring groups, in whole percent."""

import math
from collections.abc import Mapping

from bidreplay.engine.auction.arms import CONTROL_ARM
from bidreplay.engine.experiment.guardrails import OptimizeConfig
from bidreplay.engine.floor_loop.forecast import RuleForecast
from bidreplay.engine.floor_tests.analysis import BEST_ARM, HIGHER_ARM, LOWER_ARM, UNFLOORED_ARM

_BUDGET_HEADROOM = 0.8
"""The share of `max_exploration_cost` that is planned. The remainder absorbs tomorrow's change in prices."""
_BUDGET_SHARES = {UNFLOORED_ARM: 4, HIGHER_ARM: 2, LOWER_ARM: 1, BEST_ARM: 1}
"""The groups take their parts of the budget in this order, and what one leaves passes to the later ones."""
_MAX_WEIGHTS = {UNFLOORED_ARM: 20, HIGHER_ARM: 12, LOWER_ARM: 30}
_SETTLED_ERROR = 0.004
"""Exploration shrinks, by at most half, as the standard error of the forecasts falls below this lift."""


def allocate_weights(
    forecasts: Mapping[str, RuleForecast], config: OptimizeConfig, *, is_proven: bool
) -> dict[str, int]:
    """Return the positive weights, which sum to 100. The control is first.

    The best rules share the traffic that is not exploring equally with the control, which gives their test the most
    power. Once `is_proven`, the control keeps only its minimum share.
    """
    min_control_weight = math.ceil(round(config.min_control_share * 100, 6))
    largest_error = max((forecast.standard_error for forecast in forecasts.values()), default=0)
    exploration_scale = 0.5 if is_proven else min(max(largest_error / _SETTLED_ERROR, 0.5), 1)
    budget = 100 * config.max_exploration_cost * _BUDGET_HEADROOM * exploration_scale
    names = [name for name in _BUDGET_SHARES if name in forecasts]
    weights: dict[str, int] = {}
    for index, name in enumerate(names):
        forecast = forecasts[name]
        free_weight = 100 - sum(weights.values())
        max_weight = float(free_weight - min_control_weight)
        if name != BEST_ARM:
            max_weight = min(max_weight / 2, _MAX_WEIGHTS[name] * exploration_scale)
        elif not is_proven:
            max_weight = min(max_weight, free_weight / 2)
        if (excess_fill_loss := forecast.pessimistic_fill_loss - config.max_fill_loss) > 0:
            # The control loses no fill, which leaves room for two small groups that lose more than the limit.
            max_weight = min(max_weight, min_control_weight * config.max_fill_loss / excess_fill_loss / 2)
        cost = max(-forecast.pessimistic_lift, 0)
        if cost:
            costly_names = [later for later in names[index:] if forecasts[later].pessimistic_lift < 0]
            allowance = budget * _BUDGET_SHARES[name] / sum(_BUDGET_SHARES[later] for later in costly_names)
            max_weight = min(max_weight, max(allowance / cost, budget >= cost))
        weights[name] = int(max_weight)
        budget -= weights[name] * cost
    positive_weights = {name: weights[name] for name in reversed(names) if weights[name]}
    return {CONTROL_ARM: 100 - sum(weights.values())} | positive_weights
