"""Floor policies and bidders that read their amounts from a column of the log."""

import pytest
from helpers import read_decisions, replay_text, write_rows

from bidreplay import replay


@pytest.fixture
def summary():
    # The 200 valid rows keep the share of rejected rows below the limit at which a replay fails.
    rows = [{"price": 5, "Our Offer": amount} for amount in (6, None, 4, *[1] * 200, -1)]
    policies = {"a": {"policy": "column", "column": "our offer"}}
    return replay.run(write_rows("log.csv", rows), {"floors": policies, "bidders": policies})


def test_empty_cell_is_no_bid_and_a_floor_of_zero(summary):
    decisions = read_decisions(summary)
    assert decisions["bid:a"].to_pylist()[:3] == [6, None, 4]
    assert decisions["floor:a"].to_pylist()[:3] == [6, 0, 4]


def test_row_with_negative_amount_is_rejected(summary):
    assert summary["events"]["rejected"] == 1


def test_expression_that_reads_an_outcome_is_rejected():
    with pytest.raises(replay.InputError, match="not known before the auction"):
        replay_text("price\n5\n", {"floors": {"a": {"policy": "column", "column": "price * 0.99"}}})
