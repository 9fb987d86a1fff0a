"""The weights of a floors file keep every guardrail, whatever the forecasts."""

import numpy as np

from bidreplay.engine.experiment.guardrails import OptimizeConfig
from bidreplay.engine.floor_loop.allocation import allocate_weights
from bidreplay.engine.floor_loop.forecast import RuleForecast
from bidreplay.engine.floor_tests.analysis import BEST_ARM, LOOP_ARMS, UNFLOORED_ARM


def test_weights_keep_every_guardrail_for_random_forecasts():
    rng = np.random.default_rng(0)
    for _ in range(1000):
        config = OptimizeConfig(
            max_fill_loss=rng.uniform(0.01, 0.3),
            max_exploration_cost=rng.uniform(0.0005, 0.03),
            min_control_share=rng.uniform(0.01, 0.9),
        )
        forecasts = {}
        for name in rng.choice(LOOP_ARMS, rng.integers(1, 5), replace=False).tolist():
            fill_loss = rng.uniform(0, {BEST_ARM: config.max_fill_loss, UNFLOORED_ARM: 0}.get(name, 0.6))
            lift = rng.normal(0, 0.05)
            forecasts[name] = RuleForecast(lift, rng.uniform(0, 0.01), lift - 0.02, fill_loss, fill_loss)

        weights = allocate_weights(forecasts, config, is_proven=rng.random() < 0.5)

        assert sum(weights.values()) == 100
        assert all(type(weight) is int and weight > 0 for weight in weights.values())
        assert weights.pop("control") >= 100 * config.min_control_share
        shares = [(weight / 100, forecasts[name]) for name, weight in weights.items()]
        assert sum(share * max(-group.pessimistic_lift, 0) for share, group in shares) <= config.max_exploration_cost
        assert sum(share * group.pessimistic_fill_loss for share, group in shares) <= config.max_fill_loss


def test_proven_rules_take_all_but_the_minimum_control():
    forecasts = {BEST_ARM: RuleForecast(0.05, 0.005, 0.04, 0.05, 0.06)}
    assert allocate_weights(forecasts, OptimizeConfig(), is_proven=False) == {"control": 50, BEST_ARM: 50}
    assert allocate_weights(forecasts, OptimizeConfig(), is_proven=True) == {"control": 15, BEST_ARM: 85}
