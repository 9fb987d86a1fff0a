"""Replays of the iPinYou samples, checked against published results and against the raw files."""

import shutil

import pytest
from helpers import get_comparable_summary, read_decisions, write_file

from bidreplay import replay

WIN_ALL_EXPERIMENT = {
    "log": {"columns": {"pctr": "1"}},
    "floors": {"flat": {"policy": "fixed", "floor": 50}},
    "bidders": {"all": {"policy": "linear", "value_per_click": 100}},
}
"""Its bidder wins every auction, so the bidder's totals equal the log's."""
ID_INDEX = 0
TIMESTAMP_INDEX = 1
"""The index of the timestamp column in the 24-column layout."""
PRICE_INDEX = 20
"""The index of the price column in the 24-column layout."""


def read_tsv_rows(path):
    return [line.split("\t") for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def week_summary(week_logs, week_model, experiment_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("week") / "run"
    return replay.run(week_logs[1], experiment_directory / "week.toml", week_model, out=output_directory)


def test_bidders_reproduce_the_published_results_of_cai_et_al(data_directory, experiment_directory):
    bidders = replay.run(data_directory / "scored/2997.test.txt", experiment_directory / "rlb.toml")["bidders"]
    totals = {name: (metrics["impressions"], metrics["clicks"], metrics["spend"]) for name, metrics in bidders.items()}
    assert totals == {
        "mcpc": (14_752, 48, 307.751),
        "lin": (32_208, 71, 203.610),
        "mcpc_stop": (14_489, 47, 305.379),
    }


def test_real_day_is_replayed_completely_as_second_price_and_out_of_sample(week_summary):
    assert week_summary["events"] == {"read": 6000, "replayed": 6000, "filtered": 0, "rejected": 0}
    assert (week_summary["auction"], week_summary["in_sample"]) == ("second-price", False)


def test_floors_reach_their_expected_coverage_on_a_real_day(week_summary):
    assert week_summary["floors"]["flat"]["picp"] == 4343 / 6000
    assert week_summary["floors"]["paper"]["picp"] >= 0.67
    assert week_summary["floors"]["paper"]["captured"] > 33.6


def test_fractional_budget_is_a_share_of_the_training_spend(week_summary, week_logs):
    prices = [int(row[PRICE_INDEX]) for path in week_logs[0] for row in read_tsv_rows(path)]
    assert week_summary["bidders"]["rap"]["budget"] == pytest.approx(sum(prices) / len(prices) / 8)


@pytest.mark.parametrize("batch_size", [1000, 333])
def test_real_day_results_do_not_depend_on_batch_size(
    week_summary, week_logs, week_model, experiment_directory, batch_size
):
    summary = replay.run(week_logs[1], experiment_directory / "week.toml", week_model, batch_size=batch_size)
    assert get_comparable_summary(summary) == get_comparable_summary(week_summary)
    assert read_decisions(summary) == read_decisions(week_summary)


def test_replay_of_a_training_day_is_marked_in_sample(week_logs, week_model):
    assert replay.run(week_logs[0][2], model=week_model)["in_sample"]


@pytest.mark.parametrize("log_pattern", ["ipinyou-week", "ipinyou-week/*"])
def test_clicks_are_joined_from_files_in_the_same_directory(data_directory, log_pattern):
    summary = replay.run(data_directory / log_pattern, WIN_ALL_EXPERIMENT)
    assert (summary["events"]["replayed"], summary["bidders"]["all"]["clicks"]) == (42_000, 32)


def test_clicks_are_unknown_when_only_another_days_click_file_exists(week_logs):
    shutil.copy(week_logs[1], ".")
    shutil.copy(week_logs[1].with_name("clk.20130606.txt"), ".")
    assert replay.run(week_logs[1].name, WIN_ALL_EXPERIMENT)["bidders"]["all"]["clicks"] is None


def test_click_file_is_rejected_as_a_log(week_logs):
    shutil.copy(week_logs[1].with_name("clk.20130606.txt"), ".")
    with pytest.raises(replay.InputError, match="holds clicks"):
        replay.run("clk.20130606.txt", WIN_ALL_EXPERIMENT)


def test_rows_with_a_repeated_id_are_distinct_auctions(data_directory):
    summary = replay.run(data_directory / "ipinyou-burst", WIN_ALL_EXPERIMENT)
    rows = read_tsv_rows(data_directory / "ipinyou-burst/imp.20130606.txt")
    rows.sort(key=lambda row: row[TIMESTAMP_INDEX])
    assert read_decisions(summary)["id"].to_pylist() == [row[ID_INDEX] for row in rows]


@pytest.mark.parametrize("column_count", [24, 26, 27, 29])
def test_each_ipinyou_layout_gives_the_same_spend(data_directory, column_count):
    # The 27-column layout is a click flag, the weekday and the hour, followed by the 24-column layout.
    prefix_length = 3
    click_count = 3
    header, *source_rows = read_tsv_rows(data_directory / "layouts/ipinyou-27-header.txt")
    rows = [["1" if index < click_count else "0", *row[1:]] for index, row in enumerate(source_rows * 2)]
    layout_rows = {
        24: [row[prefix_length:] for row in rows],
        26: [[*row[prefix_length:], str(2 * int(row[0])), "0"] for row in rows],
        27: [header, *rows],
        29: [[*row, row[0], "0"] for row in rows],
    }[column_count]
    truncated_row = layout_rows[5][:-1]
    layout_rows.insert(5, truncated_row)
    log_path = write_file("log.txt", "".join("\t".join(row) + "\r\n" for row in layout_rows))

    summary = replay.run(log_path, WIN_ALL_EXPERIMENT)
    assert summary["events"] == {"read": 199, "replayed": 198, "filtered": 0, "rejected": 1}
    assert summary["bidders"]["all"]["spend"] == sum(int(row[prefix_length + PRICE_INDEX]) for row in rows) / 1000
    assert summary["bidders"]["all"]["clicks"] == (None if column_count == 24 else click_count)


@pytest.mark.parametrize("column", ["advertiser", "creative", "key_page", "bid", "price", "click"])
def test_train_rejects_a_feature_that_a_publisher_does_not_know(week_logs, column):
    with pytest.raises(replay.InputError, match="not known before the auction"):
        replay.train(week_logs[1], {"log": {"features": {"context": [column]}}}, out="model")
