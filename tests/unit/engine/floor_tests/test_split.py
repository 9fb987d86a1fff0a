"""The checks of a test's split, on logs whose split is known."""

from dataclasses import replace

import numpy as np
import pytest
from floor_markets import SecondMarket, build_arm_log, record_day

from bidreplay.engine.floor_loop.control import NO_FLOORS
from bidreplay.engine.floor_tests.analysis import analyze_test
from bidreplay.engine.floor_tests.arm_log import Categories
from bidreplay.engine.floor_tests.split import check_split, get_expected_shares

FLAT_FLOOR = replace(NO_FLOORS, fields=["mediaType"], floors={("*",): 0.6})
SHARES = {"control": 0.7, "test": 0.3}


def record_days(*weights_by_day):
    tables = []
    for day_index, weights in enumerate(weights_by_day):
        groups = {name: (weight, NO_FLOORS if name == "control" else FLAT_FLOOR) for name, weight in weights.items()}
        tables.append(record_day(SecondMarket(0, 0).draw_day(day_index, 12_000), day_index, groups))
    return build_arm_log(tables)


@pytest.fixture(scope="module")
def log():
    return record_days({"control": 70, "test": 30})


def test_expected_shares_count_skipped_auctions_apart():
    rule_sets = [replace(NO_FLOORS, version="a", weight=3, skip_rate=0.2), replace(NO_FLOORS, version="b", weight=1)]
    assert get_expected_shares(rule_sets) == pytest.approx({"a": 0.6, "b": 0.25, "skipped": 0.15})


def test_split_as_deployed_is_valid(log):
    split = check_split(log, [SHARES])
    assert (split["ok"], split["checked_weights"]) == (True, True)


def test_split_with_other_weights_is_invalid_and_voids_the_verdict(log):
    split = check_split(log, [{"control": 0.66, "test": 0.34}])
    assert split["p_value"] < 0.001
    assert "weight gives it 34.0%" in split["problem"]
    assert analyze_test(log, None, split)["arms"]["test"]["verdict"] == "invalid"


def test_split_is_invalid_when_a_group_never_ran(log):
    assert '"lost" has 0.0%' in check_split(log, [{"control": 0.63, "test": 0.27, "lost": 0.1}])["problem"]


def test_split_ignores_earlier_deployments():
    log = record_days({"control": 100}, {"control": 20, "old": 80}, {"control": 70, "test": 30})
    assert check_split(log, [SHARES])["ok"]


def test_split_is_invalid_when_an_arm_lacks_an_ad_unit(log):
    is_dropped = log.arms.find_rows("test") & log.prebid_fields["adUnitCode"].find_rows("unit-0")
    assert "adUnitCode" in check_split(log.select_rows(np.flatnonzero(~is_dropped)), [])["problem"]


def test_split_is_invalid_when_only_sold_requests_have_an_arm(log):
    arms = Categories(np.where(log.is_sold, log.arms.codes + 1, 0), ["", *log.arms.values])
    assert "have no arm" in check_split(replace(log, arms=arms, prebid_fields={}), [])["problem"]


def test_feature_that_reveals_the_arm_is_not_a_covariate(log):
    log = replace(log, features={**log.features, "test_group": log.arms})
    analysis = analyze_test(log, None, check_split(log, []))
    assert analysis["covariate_features"] == ["adUnitCode", "domain", "mediaType"]
    assert analysis["arms"]["test"]["verdict"] == "worse"
