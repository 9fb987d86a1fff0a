"""Comparisons with a baseline. Logged anomalies and unknowns that both policies share must cancel."""

import itertools
import random

import pytest
from helpers import replay_text, write_rows

from bidreplay import replay

SMALL_WINDOWS = {"window": {"events": 20}}
SECOND_PRICE = {"auction": {"type": "second-price"}}


@pytest.mark.parametrize("sale_column", ["sold", "won"])
@pytest.mark.parametrize("baseline_option", [{}, {"baseline": "logged"}], ids=["implicit", "explicit"])
def test_floor_baseline_includes_sales_below_the_logged_floor(sale_column, baseline_option):
    log_text = f"price,floor,{sale_column}\n" + "2,1,1\n0.9,1,1\n" * 200
    floors = {"low": {"policy": "fixed", "floor": 0.5} | baseline_option, "logged": {"policy": "logged"}}
    summary = replay_text(log_text, SMALL_WINDOWS | {"auction": {"shading": 0}, "floors": floors})
    baseline = summary["baselines"]["logged"]
    assert baseline["fill"] == {"low": 1, "high": 1}
    assert baseline["revenue"] == {"low": 0.58, "high": 0.58}
    assert summary["verdicts"]["floors"]["low"]["doubt"] == "no difference"


def test_floor_baseline_includes_ad_manager_winner_below_its_reserve_price():
    header = "KeyPart^TimeUsec2^BidPrice^BidRejectionReason^BidSellerReservePrice\n"
    rows = "a^1700000000000000^0.9^Winner^1\nb^1700000001000000^0.9^Floor^1\n"
    assert replay_text(header + rows)["baselines"]["logged"]["fill"] == {"low": 0.5, "high": 0.5}


def test_bidder_baseline_includes_wins_charged_above_the_logged_bid():
    log_text = "bid,won,price,pctr\n" + "2,1,1,0.1\n2,1,2.1,0.1\n" * 200
    bidders = {"higher": {"policy": "column", "column": "bid * 1.1", "value_per_click": 1}}
    summary = replay_text(log_text, SMALL_WINDOWS | SECOND_PRICE | {"bidders": bidders})
    baseline = summary["baselines"][summary["verdicts"]["bidders"]["higher"]["baseline"]]
    assert baseline["impressions"] == 400
    assert baseline["spend"] == 0.62
    assert summary["verdicts"]["bidders"]["higher"]["doubt"] == "no difference"


def test_unknown_second_bid_cancels_between_equal_floors():
    log_text = "slot,price,second,floor\n" + "a,10,1,1\nb,10,,1\n" * 1000
    floors = {"raised": {"policy": "column", "column": "if(slot = 'a', 9, 1)"}, "same": {"policy": "logged"}}
    verdicts = replay_text(log_text, SMALL_WINDOWS | SECOND_PRICE | {"floors": floors})["verdicts"]["floors"]
    assert verdicts["raised"]["verdict"] == "better"
    assert verdicts["raised"]["difference"] == pytest.approx({"low": 8, "high": 8})
    assert verdicts["raised"]["relative"] == pytest.approx({"low": 8 / 11, "high": 8 / 2})
    assert verdicts["same"]["doubt"] == "no difference"


@pytest.mark.parametrize("seed", range(12))
def test_revenue_difference_bounds_match_enumeration_of_second_bids(seed):
    rng = random.Random(seed)
    rows = [{"price": rng.randint(1, 4), "floor": rng.randint(0, 4), "new": rng.randint(0, 5)} for _ in range(4)]
    experiment = SECOND_PRICE | {"floors": {"a": {"policy": "column", "column": "new"}}}
    verdict = replay.run(write_rows("log.csv", rows), experiment)["verdicts"]["floors"]["a"]

    def compute_revenue(floor_column, second_bids):
        auctions = zip(rows, second_bids, strict=True)
        return sum(max(row[floor_column], bid) for row, bid in auctions if row[floor_column] <= row["price"]) / 1000

    revenue_pairs = [
        (compute_revenue("new", second_bids), compute_revenue("floor", second_bids))
        for second_bids in itertools.product(*(range(row["price"] + 1) for row in rows))
    ]
    differences = [revenue - baseline for revenue, baseline in revenue_pairs]
    assert verdict["difference"] == pytest.approx({"low": min(differences), "high": max(differences)})
    if verdict["relative"] is not None:
        lifts = [revenue / baseline - 1 for revenue, baseline in revenue_pairs if baseline]
        assert verdict["relative"]["low"] - 1e-9 <= min(lifts)
        assert max(lifts) <= verdict["relative"]["high"] + 1e-9
