"""A campaign's targeting, maximum bid, floors, click values and budget."""

import pytest
from helpers import read_decisions, replay_text, write_rows

from bidreplay import replay

SECONDS_PER_DAY = 86_400
MIDNIGHT_TIMESTAMP = 1_700_006_400


def list_minute_timestamps(day_index):
    start = MIDNIGHT_TIMESTAMP + day_index * SECONDS_PER_DAY
    return list(range(start, start + SECONDS_PER_DAY, 60))


def test_targeting_max_bid_floor_policy_and_value_column_match_hand_calculation():
    log_text = """\
size,price,pctr,click,value
a,10,0.1,1,1
b,10,0.1,1,1
a,45,0.1,1,9
a,30,0.1,1,0.25
a,35,0.1,1,2
"""
    experiment = {
        "auction": {"type": "second-price"},
        "floors": {"flat": {"policy": "fixed", "floor": 20}},
        "bidders": {"b": {"policy": "linear", "where": "size = 'a'", "max_bid": 40, "floor": "flat"}},
    }
    summary = replay_text(log_text, experiment)
    decisions = read_decisions(summary)
    assert decisions["bid:b"].to_pylist() == [40, None, 40, 25, 40]
    assert decisions["cost:b"].to_pylist() == [0.02, None, None, None, 0.035]
    assert summary["bidders"]["b"]["revenue"] == 3
    assert summary["bidders"]["b"]["impression_rate"] == 0.5


@pytest.mark.parametrize(
    "extra_timestamps",
    [[], [0], [4 * 10**9], list_minute_timestamps(day_index=9)],
    ids=["one-day", "past-outlier", "future-outlier", "gap-of-eight-days"],
)
def test_relative_daily_budget_ignores_outlier_times_and_unlogged_days(extra_timestamps):
    timestamps = list_minute_timestamps(day_index=0) + extra_timestamps
    log = write_rows("log.csv", [{"time": timestamp, "price": 10, "pctr": 0.1} for timestamp in timestamps])
    experiment = {
        "window": {"duration": "1d"},
        "bidders": {"b": {"policy": "linear", "value_per_click": 1, "budget": "1/2"}},
    }
    summary = replay.run(log, model=replay.train(log, experiment, out="model").path)
    daily_spend = 1440 * 0.01
    assert summary["bidders"]["b"]["budget"] == pytest.approx(daily_spend / 2, rel=0.01)
