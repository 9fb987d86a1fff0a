"""Exports with the column names and notations of real systems, read without a complete mapping."""

import tomllib

import pandas as pd
import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, replay_text, write_file

from bidreplay import replay
from bidreplay.replay import InputError

PREBID_EXPORT = """\
event_ts,auction_id,adunit_code,bidder_code,bid_status,bid_cpm,bid_currency,floor_value,floor_currency,floor_model_version
2026-10-05 10:00:00,a,top,x,rendered,2,EUR,1,USD,v1
2026-10-05 10:00:00,a,top,y,timeout,9,USD,1,USD,v1
2026-10-05 10:00:00,a,rail,x,noBid,,,,,v1
"""
CURRENCY_TABLE = {"currency": "USD", "exchange_rates": {"EUR": 1.5}}
NOTICE_TABLE = {"wins": "wins.csv", "clicks": "clicks.csv", "conversions": "orders.csv", "conversion_key": "user"}


@pytest.fixture
def buyer_log():
    write_file("wins.csv", "request_id,win_price_micros\na,2000\nb,3000\n")
    write_file("clicks.csv", "request_id,x\na,1\na,1\n")
    write_file("orders.csv", "event_time,user\n2026-10-05T00:10:00Z,u\n")
    rows = "1791158400000,a,u,0.5,0.01,2\n1791158401000,b,v,0.5,0.02,3\n1791158402000,c,w,0.5,0.01,1\n"
    return write_file("bids.csv", f"timestamp_ms,request_id,user,bid_floor,predicted_ctr,bid_price\n{rows}")


def test_inspect_recognizes_a_prebid_export_with_prefixed_fields():
    result = replay.inspect(write_file("log.csv", PREBID_EXPORT), {"log": CURRENCY_TABLE})
    assert sorted(((row["floor"], row["price"]) for row in result["rows"]), key=str) == [(0, "no bid"), (1, 3)]
    assert result["mapping"]["time"] == "event_ts"
    assert "floor_model_version" in result["mapping"]["arm"]
    assert result["repeated_ids"] is None


def test_floors_file_matches_the_ad_unit_of_a_prefixed_export():
    rules = {"schema": {"fields": ["adUnitCode"]}, "values": {"top": 1}}
    experiment = {"log": CURRENCY_TABLE, "floors": {"file": {"policy": "prebid", "rules": rules}}}
    assert replay_text(PREBID_EXPORT, experiment)["floors"]["file"]["matched"] == 0.5


def test_error_of_a_format_names_no_expression_of_the_experiment():
    with pytest.raises(InputError, match=r"^log\.csv: a floor is in USD and its bid in EUR\..* on line 2\.$"):
        replay.inspect(write_file("log.csv", PREBID_EXPORT))


def test_run_guesses_the_price_from_the_bid_column_if_each_row_is_a_bid():
    summary = replay_text("auction_id,bidder,bid_price\na,x,2\na,y,3\n")
    assert (summary["experiment"]["log"]["columns"]["price"], summary["events"]["replayed"]) == ("bid_price", 1)


def test_inspect_proposes_the_roles_that_side_files_are_joined_by(buyer_log):
    result = replay.inspect(buyer_log, {"log": NOTICE_TABLE})
    assert tomllib.loads(result["experiment"])["log"]["columns"] == {
        "id": "request_id",
        "time": "timestamp_ms",
        "bid": "bid_price",
        "floor": "bid_floor",
        "pctr": "predicted_ctr",
    }


def test_inspect_counts_the_joined_outcomes(buyer_log):
    counts = replay.inspect(buyer_log, {"log": NOTICE_TABLE})["outcome_counts"]
    assert counts == {"impressions": 2, "clicks": 1, "conversions": 1}


def test_inspect_names_an_unused_price_of_a_notice(buyer_log):
    assert '"wins.win_price_micros"' in replay.inspect(buyer_log, {"log": NOTICE_TABLE})["note"]


def test_missing_price_error_names_the_keys_of_a_buyer(buyer_log):
    with pytest.raises(InputError, match=r"\[log\] wins"):
        replay.inspect(buyer_log)


@pytest.mark.parametrize(("time_format", "text"), [("%m/%d/%Y %H:%M", "10/6/2026 6:00"), ("serial", "46301.25")])
def test_log_time_format_also_accepts_the_iso_times_of_other_files(time_format, text):
    paths = [
        write_file("a.csv", "time,price\n2026-10-05 06:00:00.5,1\n"),
        write_file("b.csv", f"time,price\n{text},1\n"),
    ]
    result = replay.inspect(paths, {"log": {"time_format": time_format, "timezone": "America/New_York"}})
    assert result["time_span"] == ["2026-10-05T10:00:00.500000+00:00", "2026-10-06T10:00:00+00:00"]


def test_log_time_format_with_the_day_before_the_month_rejects_iso_times():
    path = write_file("log.csv", "time,price\n2026-13-10,1\n2026-10-13,1\n")
    assert replay.inspect(path, {"log": {"time_format": "%Y-%d-%m"}})["events"]["rejected"] == 1


def test_time_that_a_spreadsheet_rounded_is_rejected():
    result = replay.inspect(write_file("log.csv", "time,price\n1.79116E+12,1\n1.791158400123E+12,1\n1.79116e+12,1\n"))
    assert result["events"]["rejected"] == 1
    assert "line 2: time was rounded" in result["rejected"][0]["first"]


def test_run_does_not_guess_that_a_buyer_log_is_a_publisher_log():
    with pytest.raises(InputError, match="looks like a buyer's log"):
        replay_text("bid_price,win_price,is_won\n2,1,1\n1,,0\n")


def test_predict_gives_the_logged_bidder_no_bid_if_the_requests_have_none():
    bidders = {"logged": {}, "new": {"policy": "column", "column": "offer"}}
    decisions = replay.predict(pd.DataFrame({"offer": [2.0]}), {"log": {"columns": {"bid": "x"}}, "bidders": bidders})
    assert decisions["bid:logged"].isna().all()
    assert list(decisions["bid:new"]) == [2]


def test_predict_takes_the_policies_of_the_model_if_the_experiment_has_none():
    path = write_file("log.csv", "amount\n" + "1\n2\n" * 30)
    log_tables = {"log": {"columns": {"price": "amount"}}}
    replay.train(path, log_tables | {"floors": {"flat": {"policy": "fixed", "floor": 1.5}}}, out="model")
    assert list(replay.predict(pd.DataFrame({"site": ["a"]}), log_tables, "model")["floor:flat"]) == [1.5]


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [({"x": ["a"]}, '^the table has no column "price"'), ({"price": [-1]}, "in the table, line 1: price is negative")],
)
def test_error_names_a_table_instead_of_its_temporary_file(columns, expected_message):
    with pytest.raises(InputError, match=expected_message):
        replay.run(pd.DataFrame(columns), FIXED_FLOOR_EXPERIMENT)
