"""No outcome reaches a policy or a model."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, replay_text, write_rows

from bidreplay import replay
from bidreplay.replay import InputError

LINEAR_BIDDER = {"policy": "linear", "value_per_click": 1}
BID_LOG_CONFIG = {"group_by": ["call", "adUnitCode"], "columns": {"price": "amount"}}


@pytest.fixture
def buyer_log():
    """Bids on half of 600 requests. `campaign` is filled on bids, `deal` on a few wins and `credited` on clicks."""
    rng = np.random.default_rng(1)
    rows = []
    for index in range(600):
        has_bid = rng.random() < 0.5
        is_won = has_bid and rng.random() < 0.5
        is_clicked = is_won and rng.random() < 0.4
        request = {"id": index, "site": rng.choice(["a", "b"]), "segment": "x" if rng.random() < 0.3 else None}
        outcome = {"pctr": 0.01, "bid": 2 if has_bid else None, "won": int(is_won), "click": int(is_clicked)}
        leaks = {
            "campaign": rng.choice(["shoes", "hats"]) if has_bid else None,
            "deal": "d" if is_won and rng.random() < 0.3 else None,
            "credited": int(is_clicked and rng.random() < 0.4),
        }
        rows.append(request | outcome | leaks)
    return write_rows("buyer.csv", rows)


@pytest.fixture
def bid_log():
    """Two bids for each of 300 auctions, ordered by buyer so that an auction's rows are far apart."""
    rng = np.random.default_rng(2)
    rows = [
        {"call": index // 2, "adUnitCode": "ab"[index % 2], "geo": index // 2 % 3}
        | {"shape": rng.choice(["wide", "tall"]), "amount": rng.integers(1, 9)}
        for _ in range(2)
        for index in range(300)
    ]
    return write_rows("bids.csv", rows)


def list_features(result):
    return {name for names in result["features"].values() for name in names}


def test_inspect_excludes_columns_that_are_filled_only_on_bids_wins_or_clicks(buyer_log):
    assert list_features(replay.inspect(buyer_log)) == {"site", "segment"}


def test_inspect_keeps_the_ad_unit_and_excludes_per_bid_columns(bid_log):
    result = replay.inspect(bid_log, {"log": BID_LOG_CONFIG})
    assert list_features(result) == {"adunitcode", "geo"}
    assert result["suspect_features"] == {"shape": "it differs between the bids of one auction"}


@pytest.mark.training
def test_training_excludes_per_bid_columns(bid_log):
    replay.train(bid_log, {"log": BID_LOG_CONFIG, "floors": {"ours": {}}}, out="model")
    assert list_features(json.loads(Path("model/model.json").read_text())) == {"adunitcode", "geo"}


@pytest.mark.parametrize("column", ["campaign", "deal", "credited"])
def test_bidder_where_is_rejected_when_its_column_depends_on_the_outcome(buyer_log, column):
    experiment = {"bidders": {"b": LINEAR_BIDDER | {"where": f"{column} IS NOT NULL"}}}
    with pytest.raises(InputError, match=f'bidders.b.where reads "{column}", which is not known before'):
        replay.run(buyer_log, experiment)


def test_column_that_is_filled_on_bids_is_accepted_when_no_bids_are_filtered(buyer_log):
    bidder = LINEAR_BIDDER | {"where": "campaign = 'shoes'"}
    summary = replay.run(buyer_log, {"log": {"where": "bid IS NOT NULL"}, "bidders": {"b": bidder}})
    assert summary["bidders"]["b"]["impressions"] > 0


def test_policy_may_read_the_logged_bid_and_a_sparse_request_column(buyer_log):
    bidder = {"policy": "column", "column": "bid * 2", "where": "segment = 'x'"}
    assert replay.run(buyer_log, {"bidders": {"b": bidder}})["bidders"]["b"]["impressions"] > 0


def test_named_feature_is_rejected_when_it_is_per_bid(bid_log):
    experiment = {"log": BID_LOG_CONFIG | {"features": {"placement": ["shape"]}}, "floors": {"ours": {}}}
    with pytest.raises(InputError, match=r'log\.features reads "shape".*differs between the bids'):
        replay.train(bid_log, experiment, out="model")


def test_floor_policy_is_rejected_when_it_reads_a_per_bid_column(bid_log):
    floor = {"policy": "column", "column": "if(shape = 'wide', 2, 1)"}
    with pytest.raises(InputError, match=r'floors\.f reads "shape"'):
        replay.run(bid_log, {"log": BID_LOG_CONFIG, "floors": {"f": floor}})


def test_pctr_is_rejected_when_it_is_positive_only_on_clicks(buyer_log):
    with pytest.raises(InputError, match="above 0 only where there was a click"):
        replay.run(buyer_log, {"log": {"columns": {"pctr": "credited"}}, "bidders": {"b": LINEAR_BIDDER}})


@pytest.mark.parametrize(
    ("role", "expression", "column"),
    [
        ("pctr", "0.1 * click + p", "click"),
        ("value", "cpm", "cpm"),
        ("floor", "cpm / 2", "cpm"),
        ("bid", "click", "click"),
    ],
)
def test_role_is_rejected_when_it_is_mapped_to_an_outcome(role, expression, column):
    experiment = FIXED_FLOOR_EXPERIMENT | {"log": {"columns": {"price": "cpm", role: expression}}}
    with pytest.raises(InputError, match=f'log.columns.{role} reads "{column}"'):
        replay_text("cpm,click,p\n1,0,0.1\n", experiment)


def test_roles_may_share_a_conversion_rate_with_the_price():
    columns = {"price": "cpm * rate", "floor": "reserve * rate", "sold": "cpm >= reserve", "value": "cpc * rate"}
    summary = replay_text("cpm,reserve,cpc,rate\n3,1,1,2\n", FIXED_FLOOR_EXPERIMENT | {"log": {"columns": columns}})
    assert summary["baselines"]["logged"]["revenue"]["low"] == 0.006
