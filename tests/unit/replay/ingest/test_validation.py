"""Rejected rows: their reasons, rejected.csv and the limit on their number."""

import csv
from pathlib import Path

import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, replay_text, write_file
from sample_logs import read_file_events, read_log

from bidreplay import replay
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay import InputError
from bidreplay.replay.ingest.formats import line_blocks

REASONS_BY_INVALID_ROW = {
    "-1,0.1,0,a": "price is negative",
    "inf,0.1,0,a": "price is above",
    "NaN,0.1,0,a": "price is not a number",
    "=1+1,0.1,0,a": "price is not a number",
    "1,1.5,0,a": "pctr is above 1",
    "1,high,0,a": "pctr is not a number",
    "1,0.1,maybe,a": "click is neither",
    "1,0.1,0,a,b": "5 columns, not 4",
    '1,0.1,0,"a': "quote opens and never closes",
    "1,0.1": "2 columns, not 4",
}
MIXED_CURRENCY_LOG = "price,currency\n" + "3,usd\n4,EUR\n" * 5


@pytest.mark.parametrize("block_size", [2**24, 700])
def test_rejected_csv_has_the_line_reason_and_escaped_text_of_each_invalid_row(block_size, monkeypatch):
    monkeypatch.setattr(line_blocks, "BLOCK_SIZE", block_size)
    valid_lines = ['3,0.1,0,"a"', "", '3,0.1,0,"two', 'lines"', *["3,0.1,0,a"] * 118]
    lines = ["Report", "price,pctr,click,site"]
    for invalid_row in REASONS_BY_INVALID_ROW:
        lines += [*valid_lines, invalid_row]

    summary = replay_text("\n".join(lines))

    assert summary["events"] == {"read": 1210, "replayed": 1200, "filtered": 0, "rejected": 10}
    with Path(summary["run"]["folder"], "rejected.csv").open() as file:
        rejections = list(csv.DictReader(file))
    for rejection, (invalid_row, reason) in zip(rejections, REASONS_BY_INVALID_ROW.items(), strict=True):
        assert lines[int(rejection["line"]) - 1] == invalid_row
        assert rejection["row"] == ("'" + invalid_row if invalid_row[0] in "=-" else invalid_row)
        assert reason in rejection["reason"]


def test_run_succeeds_with_exactly_one_percent_rejected():
    assert replay_text("price\n" + "3\n" * 99 + "x\n")["events"]["rejected"] == 1


def test_run_with_over_one_percent_rejected_leaves_only_rejected_csv_and_can_be_retried():
    with pytest.raises(InputError, match=r"line 100: price is not a number.*out/rejected.csv"):
        replay.run(write_file("log.csv", "price\n" + "3\n" * 98 + "x\n"), FIXED_FLOOR_EXPERIMENT, out="out")
    assert [path.name for path in Path("out").iterdir()] == ["rejected.csv"]
    summary = replay.run(write_file("log.csv", "price\n3\n"), FIXED_FLOOR_EXPERIMENT, out="out")
    assert summary["events"]["replayed"] == 1


def test_row_in_another_currency_is_rejected():
    with pytest.raises(InputError, match="currency is not USD"):
        replay_text(MIXED_CURRENCY_LOG)


def test_currency_comes_from_the_rows_that_log_where_selects():
    summary = replay_text(MIXED_CURRENCY_LOG, FIXED_FLOOR_EXPERIMENT | {"log": {"where": "currency = 'EUR'"}})
    assert summary["currency"] == "EUR"
    assert summary["floors"]["flat"]["revenue"]["low"] == 0.02


@pytest.mark.parametrize(
    ("first_price", "second_price"),
    [("1", "2"), ("FIRST_PRICE", "SECOND_PRICE"), ("First", "second price"), ("1st", "2nd")],
)
def test_row_of_another_auction_type_is_rejected(first_price, second_price):
    assert replay_text(f"price,auction_type\n2,{first_price}\n")["events"]["replayed"] == 1
    with pytest.raises(InputError, match="not a first-price auction"):
        replay_text(f"price,auction_type\n2,{first_price}\n2,{second_price}\n")


def test_second_bid_above_the_price_is_rejected_in_a_second_price_auction():
    with pytest.raises(InputError, match="second bid is above the price"):
        replay_text("price,second\n2,5\n", FIXED_FLOOR_EXPERIMENT | {"auction": {"type": "second-price"}})


@pytest.mark.parametrize("marker", ["", "NA", "NaN", "nan"])
def test_unscored_request_is_an_event_with_no_value(marker):
    events, _ = read_log(f"price,pctr,value\n1,{marker},{marker}\n1,0.25,2\n")
    assert (events["pctr"], events["value"]) == ([0, 0.25], [0, 2 * 10**9])


@pytest.mark.parametrize(
    ("price", "rejected_count"), [("0", 0), ("-1", 0), ("", 0), ("NaN", 0), ("0.5", 0), ("-2", 1), ("none yet", 1)]
)
def test_price_of_an_unsold_row_must_be_an_amount_or_a_placeholder(price, rejected_count):
    assert read_log(f"price,floor,sold\n2,1,1\n{price},1,0\n")[1].rejected == rejected_count


def test_exchange_rates_convert_every_amount_of_a_row():
    content = "price,floor,pctr,currency\n2,1,0.5,eur\n2,1,0.5,USD\n2,1,0.5,JPY\n"
    events, counts = read_log(content, currency="USD", exchange_rates={"EUR": 1.25})
    assert (events["low"], events["floor"]) == ([2_500_000, 2_000_000], [1_250_000, 1_000_000])
    assert (events["pctr"], counts.rejected) == ([0.5, 0.5], 1)


def test_exchange_rates_do_not_apply_to_a_rate_column_of_a_bidder():
    experiment = {
        "log": {"currency": "USD", "exchange_rates": {"EUR": 1.25}},
        "bidders": {"own": {"policy": "paced", "budget": 1, "pctr": "score"}},
    }
    path = write_file("log.csv", "price,score,currency\n2,0.9,EUR\n2,0.9,USD\n")
    events, _ = read_file_events(path, Experiment.parse(experiment))
    assert events["rate:score"] == [0.9, 0.9]
