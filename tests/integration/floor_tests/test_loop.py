"""The floor loop against the ground truth of simulated markets. benchmarks/floor_loop.py has the long form."""

from dataclasses import replace

from floor_markets import ProductMarket, SecondMarket, fit_ideal_floors, measure_file, run_loop

from bidreplay.engine.floor_loop.control import NO_FLOORS

REQUEST_COUNT = 60_000


def test_loop_earns_most_of_the_ideal_lift_and_returns_to_control_when_buyers_stop():
    market = SecondMarket(11, 0.5)
    steps = list(run_loop(market, 7, REQUEST_COUNT, stop_day=5))

    day, groups, _ = steps[4]
    best_lift, fill_loss = day.measure_rules(steps[4][2].best.rules)
    ideal_lift, _ = day.measure_rules(fit_ideal_floors(market.draw_day(4, 150_000), 0.1))
    assert best_lift >= 0.85 * ideal_lift > 0.03
    assert max(fill_loss, measure_file(day, groups)[1]) <= 0.1
    assert steps[4][2].is_proven

    assert measure_file(*steps[5][:2])[0] < -0.03
    assert steps[5][2].reason == "rules lost"
    assert measure_file(*steps[6][:2])[0] > -0.01


def test_loop_loses_little_when_buyers_ignore_floors():
    for day, groups, plan in run_loop(SecondMarket(12, 0), 3, REQUEST_COUNT):
        assert measure_file(day, groups)[0] >= -0.01
        assert day.measure_rules(plan.best.rules)[0] >= -0.003


def test_loop_lowers_control_floors_that_lose_money():
    control = replace(NO_FLOORS, fields=["mediaType"], floors={("*",): 0.5})
    *_, (day, _, plan) = run_loop(ProductMarket(13, 0), 4, REQUEST_COUNT, control)
    assert day.measure_rules(plan.best.rules, control)[0] >= 0.85 * day.measure_rules(NO_FLOORS, control)[0] > 0.03
