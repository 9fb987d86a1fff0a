"""The `quantile` floor policy."""

import pytest
from helpers import read_decisions, write_rows

from bidreplay import replay


def create_rows(site, size, prices):
    return [{"site": site, "size": size, "price": price} for price in prices]


@pytest.fixture
def training_log():
    rows = create_rows("a", "large", range(101, 200))
    rows += create_rows("a", "small", [7] * 10)
    rows += create_rows("b", "large", range(1, 100))
    return write_rows("training.csv", rows)


def test_sparse_or_unseen_segment_uses_quantile_of_its_parent(training_log):
    experiment = {"floors": {"q": {"policy": "quantile", "by": ["Site", "size"], "risk": 0.2}}}
    model = replay.train(training_log, experiment, out="model")
    expected_floors = {
        # The 20th of the segment's 99 prices.
        ("a", "large"): 120,
        ("b", "large"): 20,
        # The 22nd of the site's 109 prices.
        ("a", "small"): 112,
        ("a", "unseen"): 112,
        # The 41st of all 208 prices.
        ("unseen", "large"): 31,
    }
    log = write_rows("log.csv", [{"site": site, "size": size, "price": 1} for site, size in expected_floors])
    assert read_decisions(replay.run(log, model=model.path))["floor:q"].to_pylist() == list(expected_floors.values())


def test_unknown_segment_feature_is_rejected_with_a_suggestion(training_log):
    with pytest.raises(replay.InputError, match=r'"sise" is none of the features.*Did you mean "size"'):
        replay.train(training_log, {"floors": {"q": {"policy": "quantile", "by": "sise"}}}, out="model")
