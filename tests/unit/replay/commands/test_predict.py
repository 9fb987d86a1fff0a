"""`predict` without a model: log formats, row accounting, tables and output files."""

import csv
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_file
from sample_logs import create_bid_request, format_json_lines

from bidreplay import replay
from bidreplay.engine.core.events import RowCounts

FLOOR_TABLES = {"floors": {"old": {"policy": "logged"}}}
IPINYOU_ROW = "a 20130606000104828 1 u agent ip 1 2 3 d url null s 300 250 0 0 5 creative 227 49 key 1458 10"


def format_ipinyou_row(*omitted_indices):
    return "\t".join(cell for index, cell in enumerate(IPINYOU_ROW.split()) if index not in omitted_indices) + "\n"


def predict_text(text, experiment=FLOOR_TABLES, **log_config):
    return replay.predict(write_file("log.txt", text), experiment | {"log": log_config}).to_pydict()


@pytest.mark.parametrize(
    ("text", "expected_ids", "expected_floors"),
    [
        ("id,floor\nb,2\na,1\n", ["b", "a"], [2, 1]),
        ("id,floor,price,sold,click\nb,2,oops,1,7\na,1,,1,\n", ["b", "a"], [2, 1]),
        ("request_id,floor_price\nb,2\n", ["b"], [2]),
        ('{"id": "b", "floor": 2}\n{"id": "a", "floor": 1, "price": -5}\n', ["b", "a"], [2, 1]),
        (format_json_lines([create_bid_request("a", None)["request"]]), ["a/1", "a/2"], [1, 0.5]),
        (format_json_lines([{"request": create_bid_request("a", None)["request"]}]), ["a/1", "a/2"], [1, 0.5]),
        (format_json_lines([create_bid_request("a", [{"impid": "unknown"}])]), ["a/1", "a/2"], [1, 0.5]),
        (format_ipinyou_row(), ["a"], [5]),
        (format_ipinyou_row(20), ["a"], [5]),
        (format_ipinyou_row(2, 20, 21), ["a"], [5]),
        ("auctionId,adUnitCode,floorValue\nb,top,2\nb,top,2\nb,rail,3\na,top,\n", ["b", "b", "a"], [2, 3, 0]),
        ("auctionId,adUnitCode,floorValue,bidder,cpm,status\nb,top,2,x,1,odd\nb,top,2,y,9,won\n", ["b"], [2]),
        ("TimeUsec2^KeyPart^SellerReservePrice\n1740960001000001^k^1.5\n", ["k"], [1.5]),
        ("TimeUsec2^KeyPart^BidSellerReservePrice\n" + "1740960001000001^k^1.5\n" * 2, ["k"], [1.5]),
    ],
    ids=[
        *("csv", "csv-invalid-outcomes", "csv-guessed-roles", "json-lines"),
        *("openrtb", "openrtb-wrapped", "openrtb-invalid-response"),
        *("ipinyou", "ipinyou-without-price", "ipinyou-bids"),
        *("prebid", "prebid-invalid-outcomes", "ad-manager-impressions", "ad-manager-bids"),
    ],
)
def test_predict_reads_each_format_without_its_outcomes(text, expected_ids, expected_floors):
    decisions = predict_text(text)
    assert (decisions["id"], decisions["floor:old"]) == (expected_ids, expected_floors)
    assert decisions["position"] == list(range(len(expected_ids)))


def test_predict_ignores_mapped_outcomes_and_side_files_that_are_missing():
    columns = {"price": "micros / 1e6", "sold": "status = 'sold'", "bid": "our_bid", "floor": "reserve * 2"}
    assert predict_text("reserve\n1\n", columns=columns, clicks="missing.csv")["floor:old"] == [2]


@pytest.mark.parametrize("text", ["floor,cpm\n1,2\n", "floor\n1\n"])
def test_predict_refuses_a_filter_on_an_outcome(text):
    with pytest.raises(replay.InputError, match=r'log\.where reads "cpm", which is not known before the auction'):
        predict_text(text, columns={"price": "cpm"}, where="cpm > 0")


def test_predict_refuses_a_policy_that_reads_an_outcome():
    with pytest.raises(replay.InputError, match='reads "cpm", which is not known before the auction'):
        predict_text("cpm\n2\n", {"floors": {"a": {"policy": "column", "column": "cpm"}}}, columns={"price": "cpm"})


def test_predict_caps_each_bid_at_the_budget_but_uses_up_no_budget_or_frequency_cap():
    bidder = {"policy": "column", "column": "offer", "budget": 0.005}
    capped_bidder = bidder | {"frequency_cap": {"key": "user", "impressions": 1}, "where": "offer < 9"}
    decisions = predict_text("offer,user\n4,u\n4,u\n9,u\n", {"bidders": {"a": bidder, "b": capped_bidder}})
    assert decisions == {"position": [0, 1, 2], "bid:a": [4, 4, 5], "bid:b": [4, 4, None]}


def test_predict_gives_a_logged_bidder_no_bid_if_the_requests_have_none():
    assert predict_text("floor\n1\n", {"bidders": {"a": {"policy": "logged"}}})["bid:a"] == [None]


def test_predict_counts_every_row_and_writes_the_rejected_ones():
    log = write_file("log.csv", "floor\n" + "1\n" * 200 + "9\n-1\n")
    counts = replay.predict(log, FLOOR_TABLES | {"log": {"where": "floor < 5"}}, out="out.parquet")
    assert counts == RowCounts(read=202, replayed=200, filtered=1, rejected=1)
    assert len(pq.read_table("out.parquet")) == 200
    assert "203,floor is negative" in Path("out.parquet.rejected.csv").read_text()


@pytest.mark.parametrize(("text", "message"), [("floor\n1\n-1\n", "rows read were rejected"), ("floor\n", "no rows")])
def test_predict_leaves_no_file_when_it_fails(text, message):
    with pytest.raises(replay.InputError, match=message):
        replay.predict(write_file("log.csv", text), FLOOR_TABLES, out="out.csv")
    assert [path.name for path in Path().iterdir()] == ["log.csv"]


@pytest.mark.parametrize(("name", "message"), [("log.csv", "already exists"), ("out.xlsx", r"end in \.parquet or")])
def test_predict_refuses_an_unusable_output_path(name, message):
    with pytest.raises(replay.InputError, match=message):
        replay.predict(write_file("log.csv", "floor\n1\n"), FLOOR_TABLES, out=name)


def test_predict_escapes_formulas_in_csv_output():
    replay.predict(write_file("log.csv", "id,floor\n=1+1,2\n,3\n"), FLOOR_TABLES, out="out.csv")
    rows = list(csv.reader(Path("out.csv").read_text().splitlines()))
    assert rows == [["position", "id", "floor:old"], ["0", "'=1+1", "2"], ["1", "", "3"]]


def test_predict_aligns_its_result_with_the_index_of_a_data_frame(caplog):
    floors = [3, 9, -1, *[1] * 200]
    frame = pd.DataFrame({"floor": floors, "time": range(1_700_000_203, 1_700_000_000, -1)}, ["x", "y", *"z" * 201])
    decisions = replay.predict(frame, FLOOR_TABLES | {"log": {"where": "floor < 5"}})
    assert decisions.index.equals(frame.index)
    assert decisions["floor:old"].fillna(0).tolist() == [3, 0, 0, *[1] * 200]
    assert "floor is negative" in caplog.text


def test_predict_gives_every_bid_row_of_a_table_the_decision_of_its_auction():
    table = pa.table({"auctionId": list("bab"), "adUnitCode": ["top"] * 3, "floorValue": [2, 1, 2]})
    decisions = replay.predict(table, FLOOR_TABLES)
    assert decisions.select(["position", "floor:old"]).to_pydict() == {"position": [0, 1, 0], "floor:old": [2, 1, 2]}
