"""Side files of wins and clicks."""

import lzma
from pathlib import Path

import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, read_decisions, replay_text, write_file, write_rows
from sample_logs import format_json_lines, read_file_events

from bidreplay import replay
from bidreplay.engine.core.money import UNBOUNDED
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay import InputError


def replay_two_files_with_notices(notice_type, notice_id):
    log_paths = [write_file("a.csv", "id,price\n1,1\n"), write_file("b.csv", "id,price\n2,1\n")]
    write_file("notices.csv", f"id,at\n{notice_id},x\n")
    return replay.run(log_paths, FIXED_FLOOR_EXPERIMENT | {"log": {notice_type: "notices.csv"}})


def test_notices_are_joined_by_id_and_duplicates_count_once():
    Path("logs").mkdir()
    write_rows("logs/bids.csv", [{"bid_id": bid_id, "bid": 9} for bid_id in ("007", "7", "c", "d")])
    wins = [{"id": "007", "price": 2}, {"id": "c", "price": 3}, {"id": "007", "price": 8}, {"id": "z", "price": 1}]
    write_file("logs/wins.jsonl", format_json_lines(wins))
    write_file("logs/clicks.csv", "bid_id\nc\nc\nd\n")
    experiment = {
        "log": {"columns": {"id": "bid_id"}, "wins": "logs/wins.*", "clicks": "logs/clicks.csv"},
        "auction": {"type": "second-price"},
        "bidders": {"us": {"policy": "logged"}},
    }

    summary = replay.run("logs", experiment)

    assert read_decisions(summary)["cost:us"].to_pylist() == [0.002, None, 0.003, None]
    assert summary["events"]["read"] == 4
    assert summary["bidders"]["us"]["clicks"] == 1


@pytest.mark.parametrize(("true", "false"), [("1", "0"), ("True", "False"), ("yes", "")])
def test_side_file_row_is_not_a_notice_when_its_flag_is_false(true, false):
    write_file("clicks.csv", f"id,click\na,{false}\na,{true}\nb,{false}\n")
    write_file("wins.csv", f"id,won\na,{true}\nb,{true}\nc,{false}\n")
    experiment = FIXED_FLOOR_EXPERIMENT | {
        "log": {"clicks": "clicks.csv", "wins": "wins.csv"},
        "bidders": {"b": {"policy": "linear", "value_per_click": 1}},
    }

    summary = replay_text("id,price,floor,pctr\na,3,1,0.1\nb,3,1,0.1\nc,3,1,0.1\n", experiment)

    assert summary["bidders"]["b"]["clicks"] == 1
    assert summary["baselines"]["logged"]["fill"]["low"] == 2 / 3


@pytest.mark.parametrize("notice_type", ["wins", "clicks"])
def test_side_file_is_accepted_when_it_matches_only_one_log_file(notice_type):
    assert replay_two_files_with_notices(notice_type, "2")["events"]["replayed"] == 2


@pytest.mark.parametrize("notice_type", ["wins", "clicks"])
def test_side_file_is_an_error_when_it_matches_no_event(notice_type):
    with pytest.raises(InputError, match=r'no id in notices\.csv, such as "1\.0"'):
        replay_two_files_with_notices(notice_type, "1.0")


def read_price_intervals(paths, log_config, auction="first-price"):
    """Return each event's bounds as CPMs, with None for no upper bound."""
    events, _ = read_file_events(paths, Experiment.parse({"log": log_config, "auction": {"type": auction}}))
    bounds = zip(events["low"], events["high"], strict=True)
    return [(round(max(low, 0) / 1e6, 3), None if high == UNBOUNDED else high / 1e6) for low, high in bounds]


def test_minimum_bid_to_win_on_wins_and_losses_gives_the_price_without_a_mapping():
    write_file("log.csv", "id,bid\na,2\nb,2\nc,2\nd,2\ne,\n")
    write_file("wins.csv", "id,price,min_bid_to_win\na,2,1.5\nb,2,${AUCTION_MIN_TO_WIN}\n")
    write_file("losses.csv", "id,min_bid_to_win\nc,3\nd,0\n")
    intervals = read_price_intervals("log.csv", {"wins": "wins.csv", "losses": "losses.csv"})
    assert intervals == [(1.5, 1.5), (0, 2), (3, 3), (2, None), (0, None)]


def test_clearing_price_precedes_the_minimum_bid_in_a_second_price_auction():
    write_file("log.csv", "id,bid\na,2\n")
    write_file("wins.csv", "id,price,min_bid_to_win\na,1.51,1.5\n")
    assert read_price_intervals("log.csv", {"wins": "wins.csv"}, "second-price") == [(1.51, 1.51)]


def test_price_is_kept_on_a_row_of_the_wins_file_that_reports_a_loss():
    write_file("log.csv", "id,bid\na,2\nb,2\n")
    write_file("wins.csv", "id,won,price\na,0,4\nb,0,5\nb,1,1\n")
    assert read_price_intervals("log.csv", {"wins": "wins.csv"}) == [(4, 4), (1, 1)]


@pytest.mark.parametrize("first_file_rows", [1, 2, 4])
def test_notice_applies_to_one_of_the_auctions_that_share_its_id(first_file_rows):
    rows = ["a,\n", "a,2\n", "a,2\n", "a,2\n", "b,2\n"]
    paths = [
        write_file("1.csv", "id,bid\n" + "".join(rows[:first_file_rows])),
        write_file("2.csv", "id,bid\n" + "".join(rows[first_file_rows:])),
    ]
    write_file("wins.csv", "id,price\na,1\na,1\n")
    write_file("losses.csv", "id,price\na,3\n")
    intervals = read_price_intervals(paths, {"wins": "wins.csv", "losses": "losses.csv"})
    assert intervals == [(0, None), (1, 1), (3, 3), (2, None), (2, None)]


def test_notice_applies_to_every_bid_of_its_auction():
    write_file("wins.csv", "id\na\n")
    experiment = FIXED_FLOOR_EXPERIMENT | {"log": {"group_by": ["id"], "wins": "wins.csv"}}
    summary = replay_text("id,price,floor\na,1,0\na,3,0\nb,5,0\n", experiment)
    assert summary["baselines"]["logged"]["revenue"]["low"] == 0.003


def test_losses_path_is_relative_to_the_experiment_file():
    Path("setup").mkdir()
    write_file("setup/losses.csv", "id,price\na,3\n")
    toml = '[log]\nlosses = "losses.csv"\n[bidders.b]\npolicy = "column"\ncolumn = "4"\n'
    summary = replay_text("id,bid,won,pctr\na,2,0,0.1\n", write_file("setup/experiment.toml", toml))
    assert (summary["bidders"]["b"]["impressions"], summary["bidders"]["b"]["undetermined"]) == (1, 0)


def test_losses_are_an_error_when_wins_are_not_configured():
    write_file("losses.csv", "id,price\na,3\n")
    with pytest.raises(InputError, match=r"Set log\.wins"):
        read_price_intervals(write_file("log.csv", "id,bid\na,2\n"), {"losses": "losses.csv"})


@pytest.mark.parametrize("source", ["day-1.csv", "*.csv", "."])
def test_side_file_named_after_its_log_is_joined_and_not_read_as_a_log(source):
    write_file("day-1.csv", "id,bid\na,2\nb,2\n")
    write_file("day-1.wins.csv", "id,price\nb,1\n")
    write_file("day-1.clicks.jsonl", "")
    assert read_price_intervals(source, {}) == [(2, None), (1, 1)]


def test_side_file_named_after_its_log_may_be_compressed_with_xz():
    write_file("day-1.csv.xz", lzma.compress(b"id,bid\na,2\nb,2\n"))
    write_file("day-1.wins.csv.xz", lzma.compress(b"id,price\nb,1\n"))
    assert read_price_intervals("day-1.csv.xz", {}) == [(2, None), (1, 1)]


def test_side_file_named_after_its_log_is_required_for_every_log_file():
    paths = [write_file(f"day-{day}.csv", f"id,bid\n{day},2\n") for day in (1, 2)]
    write_file("day-1.wins.csv", "id,price\n1,1\n")
    with pytest.raises(InputError, match=r"day-2\.csv has no side file like day-1\.wins\.csv"):
        read_price_intervals(paths, {})
