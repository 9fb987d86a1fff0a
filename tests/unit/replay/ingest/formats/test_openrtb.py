"""OpenRTB bid requests in a JSON Lines file."""

import csv
import json
import re
from pathlib import Path

import pytest
from helpers import write_file
from sample_logs import (
    BID_REQUESTS,
    PREBID_EXPERIMENT_TOML,
    PREBID_FLOORS,
    create_bid_request,
    format_json_lines,
    read_file_events,
)

from bidreplay import replay
from bidreplay.engine.core.events import RowCounts
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.formats.json_codec import DiscardedRecord
from bidreplay.replay.ingest.formats.openrtb import expand_impressions


@pytest.fixture
def summary():
    write_file("floors.json", json.dumps(PREBID_FLOORS))
    log_path = write_file("log.jsonl", format_json_lines(BID_REQUESTS))
    return replay.run(log_path, write_file("experiment.toml", PREBID_EXPERIMENT_TOML))


def test_bid_request_gives_one_event_per_impression(summary):
    assert (summary["auction"], summary["currency"]) == ("first-price", "USD")
    assert summary["events"] == {"read": 407, "replayed": 405, "filtered": 0, "rejected": 2}
    assert summary["floors"]["a"]["picp"] == 201 / 202
    assert summary["floors"]["a"]["revenue"]["high"] == 0.503


def test_rejected_impression_and_malformed_request_keep_their_line_and_text(summary):
    with Path(summary["run"]["folder"], "rejected.csv").open() as file:
        mixed_currency, malformed = csv.DictReader(file)
    assert (mixed_currency["line"], malformed["line"]) == ("203", "204")
    assert "different currencies" in mixed_currency["reason"]
    assert malformed["reason"] == "not valid OpenRTB: bid.impid is missing"
    assert malformed["row"] == json.dumps(BID_REQUESTS[-1])


def create_record(impression=None, bids=(), **request_fields):
    request = {"id": "r", "imp": [{"id": "1", "bidfloor": 1} | (impression or {})], **request_fields}
    return {"request": request, "response": {"seatbid": [{"bid": [{"impid": "1"} | bid for bid in bids]}]}}


def expand_record(record, **log_config):
    [event] = expand_impressions([json.dumps(record).encode()], Experiment.parse({"log": log_config}).log).records
    return event


@pytest.mark.parametrize(
    "response",
    [
        {"cur": None, "seatbid": [{"bid": [{"impid": "1", "price": 2.5, "dealid": None}]}]},
        {"seatbid": [{"bid": [{"impid": 1, "price": "2.5", "dealid": ""}]}]},
        {"seatbid": [{"seat": "a"}, {"bid": None}, {"bid": [{"impid": 1.0, "price": 2.5}]}]},
        [None, {"nbr": 2, "seatbid": None}, {"cur": "usd", "seatbid": [{"bid": [{"impid": "1", "price": 2.5}]}]}],
    ],
)
def test_response_is_read_as_serializers_write_it(response):
    record = create_record({"bidfloor": "1", "bidfloorcur": None, "pmp": None}, at="1", test=None)
    event = expand_record(record | {"response": response})
    expected = {"price": 2.5, "sold": True, "floor": 1, "currency": "USD", "auction_type": "first-price"}
    assert {name: event[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("impression", "expected"),
    [
        ({"tagid": "t", "ext": {"gpid": "g"}}, {"ad_unit": "g"}),
        ({"tagid": "t", "ext": {"data": {"pbadslot": "p"}}}, {"ad_unit": "t", "gpt_slot": "p"}),
        ({"ext": {"prebid": {"storedrequest": {"id": "s"}}}}, {"ad_unit": "s"}),
        ({"ext": {"data": {"adserver": {"name": "gam", "adslot": "/1/a"}}}}, {"gpt_slot": "/1/a"}),
        ({"banner": {"w": 1, "h": 1, "format": [{"w": 300, "h": 250}]}}, {"size": "300x250", "media_type": "banner"}),
        ({"banner": {"w": 1, "h": 2, "format": [{"w": 1, "h": 2}, {"w": 3, "h": 4}]}}, {"size": None}),
        ({"banner": {}, "native": {}}, {"media_type": None}),
        ({"banner": None, "video": {"w": "640", "h": 480}}, {"size": "640x480", "media_type": "video"}),
        ({"video": {"placement": 1}}, {"media_type": "video"}),
        ({"video": {"plcmt": 4}}, {"media_type": "video-outstream"}),
    ],
)
def test_impression_has_the_fields_of_prebid_server(impression, expected):
    event = expand_record(create_record(impression))
    assert {name: event[name] for name in expected} == expected


def test_request_has_the_fields_of_prebid_server():
    app = {"bundle": "com.a", "publisher": {"domain": "a.com"}}
    event = expand_record(create_record(app=app, device={"ua": "Android 14", "geo": {"country": "FRA"}}))
    expected = {"domain": "a.com", "site_domain": None, "bundle": "com.a", "country": "FRA", "device_type": "tablet"}
    assert {name: event[name] for name in expected} == expected


@pytest.mark.parametrize(
    "record",
    [
        create_record(bids=[{"price": 2}], test=1),
        create_record({"pmp": {"private_auction": 1}}),
        create_record(bids=[{"price": 2, "dealid": "d"}]),
        create_record(bids=[{"price": 2}, {"price": 3, "dealid": "d"}]),
    ],
)
def test_test_request_and_impression_sold_by_a_deal_are_filtered(record):
    assert expand_record(record) == DiscardedRecord(json.dumps(record).encode(), None)


def test_open_bid_wins_when_a_higher_deal_bid_is_below_the_floor_of_its_deal():
    impression = {"pmp": {"deals": [{"id": 7, "bidfloor": 5}]}}
    assert expand_record(create_record(impression, [{"price": 2}, {"price": 3, "dealid": "7"}]))["price"] == 2


@pytest.mark.parametrize(
    ("record", "expected_reason"),
    [
        (create_record(bids=[{"price": "high"}]), "bid.price is not a number"),
        (create_record(bids=[{"price": 2, "impid": "9"}]), "no bid.impid is the id of an impression"),
        (create_record(imp=None), "imp is empty"),
        (create_record(imp=["1"]), "imp must hold objects"),
        (create_record(imp=[{"id": index} for index in range(101)]), "over 100 impressions"),
        (create_record({"qty": {"multiplier": 3.5}}), "multiplier is not 1"),
    ],
)
def test_invalid_request_is_rejected_with_its_cause(record, expected_reason):
    assert expected_reason in expand_record(record).reason


def test_file_of_invalid_requests_reports_their_cause():
    path = write_file("log.jsonl", format_json_lines([create_record(imp=[])]))
    with pytest.raises(replay.InputError, match=re.escape("line 1: not valid OpenRTB: imp is empty")):
        read_file_events(path, Experiment.parse({}))


def test_floor_and_bids_in_different_currencies_are_converted_with_exchange_rates():
    record = create_record({"bidfloor": 2, "bidfloorcur": "EUR"}, [{"price": 3}])
    event = expand_record(record, currency="USD", exchange_rates={"EUR": 2})
    assert (event["currency"], event["floor"], event["price"], event["sold"]) == ("EUR", 2, 1.5, None)


@pytest.mark.parametrize("prefix", ["", "2026/03/04 10:00:00 DEBUG file_module.go:36 "])
def test_prebid_server_log_gives_its_auctions_and_filters_its_other_calls(prefix):
    auction = create_bid_request("a", [{"impid": "1", "price": 3}])
    common = {"Status": 200, "Request": auction["request"], "StartTime": "1970-01-01T01:00:01.5+01:00"}
    records = [
        {"type": "/cookie_sync", "Status": 200},
        {"type": "/openrtb2/auction", "Response": auction["response"], **common},
        {"type": "/openrtb2/amp", "AuctionResponse": auction["response"], **common},
        {"type": "/openrtb2/auction", "Status": 400, "Request": None, "Response": None},
    ]
    path = write_file("log", "".join(f"{prefix}{json.dumps(record)}\n" for record in records))
    events, counts = read_file_events(path, Experiment.parse({}))
    assert counts == RowCounts(read=6, replayed=4, filtered=2, rejected=0)
    assert events["paid"] == [3_000_000, 0, 3_000_000, 0]
    assert events["time"] == [1_500_000] * 4
