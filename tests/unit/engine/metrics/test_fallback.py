"""Fallback revenue in the figures of a floor, against hand calculations."""

import pytest
from helpers import replay_text

LOG = """\
floor,sold,price,house
1,1,5,
1,1,1.5,
3,0,,0.5
1,0,,0.25
"""


def replay_floor(floor, fallback, log=LOG):
    experiment = {"log": {"columns": {"fallback": fallback}}, "floors": {"flat": {"policy": "fixed", "floor": floor}}}
    return replay_text(log, experiment)


def get_revenue_cpms(metrics):
    return pytest.approx((metrics["revenue"]["low"] * 1000, metrics["revenue"]["high"] * 1000), abs=1e-5)


def test_constant_fallback_is_earned_by_every_unsold_auction():
    summary = replay_floor(4, 0.4)
    assert get_revenue_cpms(summary["baselines"]["logged"]) == (5 + 1.5 + 2 * 0.4,) * 2
    assert get_revenue_cpms(summary["floors"]["flat"]) == (5 + 3 * 0.4,) * 2


def test_missing_fallback_of_a_lost_sale_is_bounded_by_the_logged_fallbacks():
    assert get_revenue_cpms(replay_floor(4, "house")["floors"]["flat"]) == (5 + 0.25 + 0.75, 5 + 0.5 + 0.75)


def test_undetermined_sale_earns_its_fallback_or_its_price():
    # The third auction sells at 2 to just under 3, or it earns its fallback.
    assert get_revenue_cpms(replay_floor(2, 0.4)["floors"]["flat"]) == (5 + 3 * 0.4, 5 + 3 + 2 * 0.4)


def test_floor_below_the_fallback_puts_no_revenue_at_risk():
    verdict = replay_floor(2, 1.8, "price\n1\n1.5\n5\n")["verdicts"]["floors"]["flat"]
    assert verdict["difference"]["low"] == pytest.approx((0.8 + 0.3) / 1000)
    assert verdict["revenue_at_risk"] == 0


def test_column_named_fallback_has_no_role_unless_mapped():
    summary = replay_text("price,fallback\n1,0.5\n5,0.5\n")
    assert get_revenue_cpms(summary["floors"]["flat"]) == (5, 5)
