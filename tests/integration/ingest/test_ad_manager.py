"""Google Ad Manager's Data Transfer files."""

import gzip

import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, replay_text, write_file

from bidreplay import replay

BIDS = """\
Time^TimeUsec2^KeyPart^AdUnitId^BidPrice^BidRejectionReason^BidDealType^BidBidder
2025-03-03-00:00:01^1740960001000001^k1^11^3^Winner^^a
2025-03-03-00:00:01^1740960001000001^k1^11^2.5^Outbid^^b
2025-03-03-00:00:01^1740960001000001^k1^11^50^Publisher blocked^^c
2025-03-03-00:00:01^1740960001000001^k1^11^40^Outbid^Preferred deal^d
2025-03-03-00:00:02^1740960002000000^k1^11^0.4^Floor^^a
"""
IMPRESSIONS = """\
Time^TimeUsec2^KeyPart^EstimatedBackfillRevenue
x^1740960001000001^k^0.0021
x^1740960001000002^l^1.9E-3
"""


@pytest.mark.parametrize("delimiter", "^,")
def test_bid_file_is_grouped_into_auctions_without_deals_or_blocked_bids(delimiter):
    summary = replay_text(BIDS.replace("^", delimiter), FIXED_FLOOR_EXPERIMENT | {"auction": {"type": "second-price"}})
    assert summary["events"] == {"read": 5, "replayed": 2, "filtered": 3, "rejected": 0}
    assert summary["floors"]["flat"]["picp"] == 0.5
    assert summary["floors"]["flat"]["revenue"]["high"] == 0.0025
    assert "net of Google's revenue share" in summary["note"]


@pytest.mark.parametrize("delimiter", "^,")
def test_impression_file_revenue_is_converted_to_cpm(delimiter):
    summary = replay_text(IMPRESSIONS.replace("^", delimiter))
    assert summary["floors"]["flat"]["revenue"]["low"] == 0.0021
    assert summary["baselines"]["logged"]["revenue"]["low"] == 0.004
    assert "cannot show fill" in summary["note"]


def test_only_auctions_that_an_open_bid_won_count_as_sold():
    rows = ["a,3,Winner,", "a,7,Outbid,", "b,5,Outbid,", "c,9,Winner,Preferred deal", "c,2,Floor,"]
    rows += ["d,4,Optimized pricing,", "e,2.5,Floor,", "f,1,Winner,"]
    header = "TimeUsec2,KeyPart,BidPrice,BidRejectionReason,BidDealType\n"
    summary = replay_text(header + "".join(f"1740960001000001,{row}\n" for row in rows))
    logged = summary["baselines"]["logged"]
    assert summary["events"]["replayed"] == 4
    assert (logged["revenue"]["low"], logged["revenue"]["high"], logged["fill"]["high"]) == (0.004, 0.004, 0.5)
    assert summary["floors"]["flat"]["revenue"]["high"] == 0.0055


def test_impression_file_has_its_reserve_price_as_the_floor():
    content = "TimeUsec2,KeyPart,EstimatedBackfillRevenue,SellerReservePrice\n1740960001000001,k,0.0021,1.5\n"
    assert replay.inspect(write_file("log.csv", content))["rows"][0]["floor"] == 1.5


def test_corrected_file_replaces_its_hour(caplog):
    for name, revenue in [("00", 0.001), ("00_corrected", 0.002), ("01", 0.004)]:
        content = f"TimeUsec2^KeyPart^EstimatedBackfillRevenue\n1740960001000001^k{name}^{revenue}\n"
        write_file(f"NetworkBackfillImpressions_12_20250303_{name}.gz", gzip.compress(content.encode()))
    assert replay.run("Network*", FIXED_FLOOR_EXPERIMENT)["baselines"]["logged"]["revenue"]["low"] == 0.006
    assert "NetworkBackfillImpressions_12_20250303_00.gz is not read" in caplog.text


OPENRTB_BID = (
    '{"id": "a", "at": 1, "imp": [{"id": "1", "bidfloor": 2}], '
    '"response": {"seatbid": [{"bid": [{"impid": "1", "price": 1.5}]}]}}\n'
)
AD_MANAGER_BID = "KeyPart,TimeUsec2,BidPrice,BidRejectionReason,BidSellerReservePrice\na,1740960002000000,1.5,Floor,2\n"


@pytest.mark.parametrize(("name", "content"), [("log.csv", AD_MANAGER_BID), ("log.jsonl", OPENRTB_BID)])
def test_bid_under_the_logged_floor_is_unsold_and_sells_under_a_lower_floor(name, content):
    summary = replay_text(content, {"floors": {"lower": {"policy": "fixed", "floor": 1}}}, name)
    assert summary["baselines"]["logged"]["fill"] == {"low": 0, "high": 0}
    assert summary["floors"]["lower"]["revenue"] == {"low": 0.0015, "high": 0.0015}
