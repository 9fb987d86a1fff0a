"""Prebid analytics exports, and other logs that have one row for each bid."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, get_comparable_summary, replay_text, write_file, write_rows
from sample_logs import format_json_lines, read_file_events

from bidreplay import replay
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay import InputError
from bidreplay.replay.ingest import spool

FIELDS = ("auctionId", "adUnitCode", "bidder", "status", "cpm", "floorValue", "rejectionReason")
BIDS = [
    ("sold", "top", "a", "timeout", 9.0, 1.0, None),
    ("sold", "top", "b", "bid", 2.0, 1.0, None),
    ("sold", "top", "c", "rendered", 3.0, 1.0, None),
    ("sold", "rail", "a", "rendered", 0.5, 1.0, None),
    ("under floor", "top", "a", "noBid", None, None, None),
    ("under floor", "top", "b", "bidRejected", 2.5, 4.0, "Bid does not meet price floor"),
    ("blocked", "top", "a", "bidRejected", 2.5, 1.0, "Bid has missing or invalid properties"),
    ("not rendered", "top", "a", "targetingSet", 6.0, 1.0, None),
    ("no bid", "top", "a", "noBid", None, None, None),
]
ROWS = [dict(zip(FIELDS, bid, strict=True)) for bid in BIDS]


def read_payments(rows, **log_config):
    events, _ = read_file_events(write_rows("log.csv", rows), Experiment.parse({"log": log_config}))
    return [paid / 1e6 for paid in events["paid"]]


def nest_floor_data(row):
    other_fields = {name: value for name, value in row.items() if name != "floorValue"}
    return other_fields | {"floorData": {"floorValue": row["floorValue"], "skipped": False}}


def test_export_is_grouped_by_auction_and_ad_unit_and_only_rendered_bids_earn():
    summary = replay.run(write_rows("log.csv", ROWS), FIXED_FLOOR_EXPERIMENT)
    logged = summary["baselines"]["logged"]
    assert summary["events"] == {"read": 9, "replayed": 6, "filtered": 3, "rejected": 0}
    assert (logged["revenue"]["low"], logged["revenue"]["high"], logged["fill"]["high"]) == (0.0035, 0.0035, 2 / 6)


def test_top_valid_bid_wins_when_no_bid_is_marked_as_rendered():
    rows = [row | {"status": row["status"].replace("rendered", "available")} for row in ROWS]
    assert read_payments(rows) == [3, 0, 0, 0, 6, 0]


def test_export_gives_the_same_summary_in_every_format_and_spelling():
    expected = get_comparable_summary(replay.run(write_rows("log.csv", ROWS), FIXED_FLOOR_EXPERIMENT))
    nested_rows = list(map(nest_floor_data, ROWS))
    pq.write_table(pa.Table.from_pylist(nested_rows), "log.parquet")
    names = ("auction_id", "ad_unit_code", "bidder_code", "bid_status", "CPM", "floor_value", "rejection_reason")
    for source in (
        "log.parquet",
        write_file("log.jsonl", format_json_lines(nested_rows)),
        write_rows("snake.csv", [dict(zip(names, bid, strict=True)) for bid in BIDS]),
        [write_rows("first.csv", ROWS[:2]), write_rows("second.csv", ROWS[2:])],
    ):
        assert get_comparable_summary(replay.run(source, FIXED_FLOOR_EXPERIMENT)) == expected


@pytest.mark.parametrize(("cpm", "reason"), [(None, "sold but has no price"), ("#REF!", "cpm is not a number")])
def test_rendered_bid_is_rejected_when_its_price_is_invalid(cpm, reason):
    [rejection] = replay.inspect(write_rows("log.csv", [ROWS[2] | {"cpm": cpm}, ROWS[3]]))["rejected"]
    assert reason in rejection["reason"]


def test_skipped_auction_has_no_floor():
    rows = [ROWS[1] | {"floorValue": 5, "skipped": skipped, "auctionId": skipped} for skipped in ("true", "false")]
    assert read_payments(rows) == [2, 0]


def test_auction_that_a_deal_won_is_filtered():
    rows = [row | {"dealId": "d" if row["bidder"] == "c" else None} for row in ROWS[:4]]
    assert read_payments(rows) == [0.5]


def test_floor_in_another_currency_needs_an_exchange_rate():
    rows = [ROWS[1] | {"auctionId": cpm, "cpm": cpm, "currency": "USD", "floorCurrency": "EUR"} for cpm in (1.4, 1.6)]
    with pytest.raises(InputError, match=r"a floor is in EUR and its bid in USD.*log\.exchange_rates"):
        read_payments(rows)
    assert read_payments(rows, currency="USD", exchange_rates={"EUR": 1.5}) == [0, 1.6]


def test_floor_of_generic_bid_rows_is_converted_with_its_own_currency():
    # The bid is worth 1.8 dollars. It meets a floor of 1.5 dollars, but not one of 1.5 euros.
    rows = [{"auction": "x", "bidder": "a", "price": 1.2, "currency": "EUR", "floor": 1.5}]
    config = {"group_by": ["auction"], "currency": "USD", "exchange_rates": {"EUR": 1.5}}
    with pytest.raises(InputError, match=r"log\.columns\.floor_currency"):
        read_payments(rows, **config)
    assert read_payments(rows, **config, columns={"floor_currency": "'USD'"}) == [1.8]
    assert read_payments(rows, **config, columns={"floor_currency": "currency"}) == [0]
    assert read_payments([rows[0] | {"floor_currency": "usd"}], **config) == [1.8]
    assert read_payments([rows[0] | {"floor_currency": None}], **config) == [0]
    with pytest.raises(InputError, match="floor_currency is not USD"):
        read_payments([rows[0] | {"floor_currency": "GBP"}], **config)


@pytest.mark.parametrize("rounded_id", ["1.23457E+18", "2E+15"])
def test_rounded_auction_ids_are_not_grouped(rounded_id):
    with pytest.raises(InputError, match=r"log\.group_by column was rounded to six digits"):
        read_payments([row | {"auctionId": rounded_id} for row in ROWS])


@pytest.mark.parametrize("notice_type", ["wins", "clicks", "conversions"])
@pytest.mark.parametrize(("log_id", "notice_id"), [("1.23457E+18", "7"), ("8", "1.23457E+18")])
def test_rounded_ids_are_not_joined(notice_type, log_id, notice_id):
    click_field = {} if notice_type == "clicks" else {"click": 1}
    log = write_rows("log.csv", [{"id": event_id, "price": 1} | click_field for event_id in ("7", log_id)])
    write_rows("notices.csv", [{"id": "7"}, {"id": notice_id}])
    with pytest.raises(InputError, match="id was rounded to six digits"):
        replay.run(log, FIXED_FLOOR_EXPERIMENT | {"log": {notice_type: "notices.csv"}})


def test_auctions_that_exceed_the_memory_limit_are_grouped_on_disk(monkeypatch):
    monkeypatch.setattr(spool, "_QUERY_MEMORY_LIMIT", "150MB")
    indices = np.arange(600_000)
    bids = pa.table({"auction": indices % 500_000, "price": 1 + indices // 500_000})
    experiment = {"log": {"group_by": ["auction"]}, "floors": {"flat": {"policy": "fixed", "floor": 0}}}
    summary = replay.run(bids, experiment)
    assert summary["events"]["replayed"] == 500_000
    assert summary["floors"]["flat"]["revenue"]["low"] == (100_000 * 2 + 400_000) / 1000


def test_unknown_status_is_an_error_until_sold_is_mapped():
    rows = [ROWS[1] | {"status": "served"}]
    with pytest.raises(InputError, match=r'"served" is not a known status.*log\.columns\.sold'):
        read_payments(rows)
    assert read_payments(rows, columns={"sold": "status = 'served'"}) == [2]


@pytest.fixture
def wide_export():
    rows = [
        row
        | {"auctionId": f"{row['auctionId']}{index}", "country": "ab"[index % 2], "modelVersion": "xy"[index % 2]}
        | {"skipped": index % 3 == 0, "size": row["cpm"] and "1x1", "timeToRespond": 5}
        for index in range(10)
        for row in ROWS[:-1]
    ]
    return write_rows("log.csv", rows)


def test_only_request_level_columns_are_features(wide_export):
    assert replay.inspect(wide_export)["features"] == {"user": ["country"], "placement": ["adunitcode"]}


def test_model_version_can_segment_the_results_but_is_never_a_feature(wide_export):
    replay.run(wide_export, FIXED_FLOOR_EXPERIMENT | {"report": {"by": ["modelVersion", "skipped", "auctionId"]}})
    with pytest.raises(InputError, match='"modelversion"'):
        replay.inspect(wide_export, {"log": {"features": {"context": ["modelVersion"]}}})


def test_floors_file_with_a_per_bid_size_needs_the_wildcard(wide_export):
    write_file("floors.json", json.dumps({"schema": {"fields": ["size"]}, "values": {"1x1": 9, "*": 2.8}}))
    policy = {"policy": "prebid", "file": "floors.json"}
    with pytest.raises(InputError, match='size = "NULL"'):
        replay.run(wide_export, {"floors": {"f": policy}})
    summary = replay.run(wide_export, {"floors": {"f": policy | {"fields": {"size": "NULL"}}}})
    assert summary["floors"]["f"]["revenue"]["low"] == 0.03


@pytest.mark.parametrize("key", ["request_id", "id", "page_view", "time"])
def test_log_is_grouped_when_several_bidders_share_an_auction(key):
    rows = ["1700000001,top,a,1", "1700000001,top,b,3", "1700000001,rail,a,2", "1700000002,top,a,4"]
    summary = replay_text(f"{key},slot,buyer,price\n" + "\n".join(rows))
    assert summary["baselines"]["logged"]["revenue"]["low"] == 0.009
    assert f"same {key} and slot were grouped" in summary["note"]


def test_log_is_not_grouped_when_each_auction_has_one_winner():
    summary = replay_text("auction_id,slot,bidder,price\n1,top,a,1\n1,rail,b,3\n2,top,a,2\n")
    assert summary["events"]["replayed"] == 3


def test_log_is_not_grouped_when_group_by_is_empty():
    summary = replay_text("id,bidder,price\n1,a,1\n1,b,3\n", FIXED_FLOOR_EXPERIMENT | {"log": {"group_by": []}})
    assert summary["events"]["replayed"] == 2
