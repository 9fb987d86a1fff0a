"""The Prebid crawl and the Criteo impressions replay with only their price mapped."""

import pandas as pd
import pytest
from helpers import FIXED_FLOOR_EXPERIMENT

from bidreplay import replay


def test_prebid_crawl_is_grouped_into_auctions(data_directory):
    path = data_directory / "prebid-crawl" / "bids.csv.gz"
    top_bids = pd.read_csv(path).groupby(["visit", "site", "size"])["cpm"].max()
    summary = replay.run(path, FIXED_FLOOR_EXPERIMENT | {"log": {"columns": {"price": "cpm"}}})
    assert summary["events"]["replayed"] == len(top_bids)
    assert summary["baselines"]["logged"]["revenue"]["low"] == pytest.approx(top_bids.sum() / 1000)


def test_criteo_outcomes_are_not_features(data_directory):
    result = replay.inspect(data_directory / "criteo", {"log": {"columns": {"price": "cost * 1000"}}})
    assert result["events"]["replayed"] == 299_418
    assert result["features"] == {"context": ["campaign", "cat1", "cat2", "hour"]}
