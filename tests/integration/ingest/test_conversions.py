"""Conversions from a column and from notices."""

import numpy as np
import pyarrow.csv as arrow_csv
import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, replay_text, write_file
from sample_logs import read_file_events, read_log

from bidreplay import replay
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay import InputError

HOUR_US = 3_600_000_000
LOG = """id,time,user,price,sold,floor,click
c,2025-03-03 12:00,ann,1,1,1,0
b,2025-03-03 11:00,ann,1,1,1,1
a,2025-03-03 10:00,ann,1,1,1,1
d,2025-03-03 13:00,bob,1,1,1,1
e,2025-03-03 14:00,ann,1,1,1,1
f,2025-03-03 15:00,ann,,0,1,1
"""
USER_NOTICES = "user,time\nann,2025-03-03 13:30\nann,2025-03-03 13:00\nbob,2025-03-03 17:00\neve,2025-03-03 11:00\n"
BY_USER = {"conversions": "notices.csv", "conversion_key": "user", "conversion_window": "3h"}


def test_conversion_columns_have_no_role_unless_mapped():
    events, _ = read_log("price,click,conversion,pcvr\n1,1,x,7\n")
    assert not {"conversion", "pcvr"} & events.keys()


def test_conversion_column_counts_only_after_a_click():
    content = "price,sold,floor,click,sale,rate\n1,1,1,1,2,0.5\n1,1,1,0,1,\n1,1,1,1,0,0.1\n,0,1,1,1,0.1\n1,1,1,1,0,2\n"
    events, counts = read_log(content, columns={"conversion": "sale", "pcvr": "rate"})
    assert events["conversion"] == [1, 0, 0, -1]
    assert events["pcvr"] == [0.5, 0, 0.1, 0.1]
    assert counts.rejected == 1


def test_auction_of_bid_rows_has_the_conversion_of_any_row():
    content = "auction,price,click,sale\nx,2,0,0\nx,1,1,1\ny,1,1,0\n"
    assert read_log(content, group_by=["auction"], columns={"conversion": "sale"})[0]["conversion"] == [1, 0]


def test_notice_is_credited_to_the_last_click_of_its_user_within_the_window():
    write_file("notices.csv", USER_NOTICES)
    events, _ = read_log(LOG, **BY_USER)
    assert events["id"] == list("abcdef")
    assert events["conversion"] == [0, 1, 0, 0, 0, -1]
    assert events["conversion_delay"] == [3 * HOUR_US, 2 * HOUR_US, -1, 3 * HOUR_US, 3 * HOUR_US, -1]


def test_click_is_awaited_only_until_the_last_notice():
    write_file("log.conversions.csv", "id,time\nb,2025-03-03 13:30\n")
    events, _ = read_log(LOG)
    assert events["conversion_delay"] == [3.5 * HOUR_US, 2.5 * HOUR_US, -1, 0.5 * HOUR_US, 0, -1]


def test_notice_without_time_is_joined_by_id():
    write_file("notices.csv", "id,converted\na,1\na,1\nb,0\nc,1\n")
    assert read_log(LOG, conversions="notices.csv")[0]["conversion"] == [1, 0, 0, 0, 0, -1]


def test_run_notes_the_notices_that_were_not_credited():
    write_file("notices.csv", USER_NOTICES)
    summary = replay_text(LOG, FIXED_FLOOR_EXPERIMENT | {"log": BY_USER})
    assert "Of 4 conversion notices, 1 follow no click with the same user and 1 came more than" in str(summary)


@pytest.mark.parametrize(
    ("notices", "config", "message"),
    [
        ("user\nann\n", BY_USER, 'has no column "time"'),
        ("user,time\nann,soon\n", BY_USER, "line 2: time is missing or invalid"),
        (USER_NOTICES, {"conversions": "notices.csv"}, "Set log.conversion_key"),
        (USER_NOTICES, BY_USER | {"conversion_window": "week"}, "log.conversion_window"),
        (USER_NOTICES, BY_USER | {"columns": {"conversion": "click"}}, "Remove one"),
    ],
)
def test_notices_that_cannot_be_attributed_are_refused(notices, config, message):
    write_file("notices.csv", notices)
    with pytest.raises(InputError, match=message):
        read_log(LOG, **config)


@pytest.mark.parametrize(
    ("columns", "policies"),
    [
        ({"pcvr": "sale / 2"}, FIXED_FLOOR_EXPERIMENT),
        ({}, {"bidders": {"us": {"policy": "linear", "value_per_click": 1, "where": "sale = 1"}}}),
    ],
)
def test_policy_cannot_read_the_conversion_column(columns, policies):
    experiment = policies | {"log": {"columns": {"conversion": "sale"} | columns}}
    with pytest.raises(InputError, match='reads "sale", which is not known before the auction'):
        replay_text("price,click,pctr,sale\n1,1,0.1,1\n", experiment)


def test_synthetic_buyer_conversions_are_attributed_by_id():
    replay.synth("logs", 100_000, layout="buyer")
    notices = arrow_csv.read_csv("logs/day-1.conversions.csv")
    events, _ = read_file_events("logs", Experiment.parse({"log": {"conversion_window": "30d"}}))
    is_converted = np.array(events["conversion"]) == 1

    assert len(notices) > 5
    assert sorted(np.array(events["id"])[is_converted]) == sorted(notices["id"].to_pylist())
    assert np.array(events["conversion_delay"])[is_converted].min() > 60_000_000
