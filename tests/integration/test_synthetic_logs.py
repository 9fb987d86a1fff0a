"""Synthetic logs have the statistical properties of real ones, and can be replayed."""

import numpy as np
import pyarrow.csv as arrow_csv
import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, get_comparable_summary, read_column
from sample_logs import read_file_events

from bidreplay import replay
from bidreplay.engine.experiment.schema import Experiment


def read_columns(path):
    table = arrow_csv.read_csv(path)
    return {name: table[name].to_numpy() for name in table.column_names}


def compute_mean_log_price(columns, ad_unit):
    return np.log(columns["true_top_bid"][columns["ad_unit"] == ad_unit]).mean()


@pytest.fixture(scope="module")
def first_day(publisher_logs):
    return read_columns(publisher_logs[0])


def test_csv_and_parquet_logs_of_one_seed_replay_identically():
    csv_summary = replay.run(replay.synth("csv", 1001, seed=1), FIXED_FLOOR_EXPERIMENT)
    parquet_summary = replay.run(replay.synth("parquet", 1001, seed=1, file_format="parquet"), FIXED_FLOOR_EXPERIMENT)
    assert get_comparable_summary(parquet_summary) == get_comparable_summary(csv_summary)


def test_event_count_is_exact_when_the_days_do_not_divide_it():
    summary = replay.run(replay.synth("logs", 1001, days=3), FIXED_FLOOR_EXPERIMENT)
    assert summary["events"]["replayed"] == 1001


@pytest.mark.parametrize("seed", range(6))
def test_publisher_fill_rate_is_60_percent_for_any_seed(seed):
    [log_path] = replay.synth("logs", 10_000, seed=seed)
    assert read_column(log_path, "sold").mean() == pytest.approx(0.6, abs=0.03)


def test_publisher_log_reveals_outcomes_only_when_the_top_bid_meets_the_floor(first_day):
    top_bids = first_day["true_top_bid"]
    is_sold = first_day["sold"] == 1
    assert (is_sold == (top_bids >= first_day["floor"])).all()
    assert (first_day["price"][is_sold] == top_bids[is_sold]).all()
    assert np.isnan(first_day["price"][~is_sold]).all()
    assert np.isnan(first_day["click"][~is_sold]).all()


def test_top_bids_are_skewed_with_point_masses_at_round_values(first_day):
    top_bids = first_day["true_top_bid"]
    assert top_bids.mean() > 1.2 * np.median(top_bids)
    assert (top_bids == 2).sum() > 5 * (top_bids == 2.01).sum()


def test_click_rate_matches_true_ctr(first_day):
    is_sold = first_day["sold"] == 1
    assert first_day["click"][is_sold].mean() == pytest.approx(first_day["true_ctr"][is_sold].mean(), rel=0.2)


def test_traffic_peaks_in_the_afternoon(first_day):
    counts_by_hour = np.bincount(first_day["time"].astype("datetime64[h]").astype(int) % 24)
    assert counts_by_hour[15] > 3 * counts_by_hour[3]


def test_ad_unit_prices_drift_between_days(first_day, publisher_logs):
    second_day = read_columns(publisher_logs[1])
    ad_units = [f"ad-unit-{index}" for index in range(8)]
    drifts = [compute_mean_log_price(second_day, unit) - compute_mean_log_price(first_day, unit) for unit in ad_units]
    assert np.std(drifts) > 0.02


def test_ipinyou_layout_is_detected_and_joined_with_its_clicks():
    event_count = 20_000
    [log_path] = replay.synth("logs", event_count, layout="ipinyou")
    assert log_path.stat().st_size / event_count == pytest.approx(390, abs=25)

    experiment = {"log": {"columns": {"pctr": "1"}}, "bidders": {"all": {"policy": "linear", "value_per_click": 1}}}
    summary = replay.run(log_path, experiment)
    click_count = len(log_path.with_name("clk.20250303.txt").read_text().splitlines())
    assert (summary["auction"], summary["events"]["replayed"]) == ("second-price", event_count)
    assert summary["bidders"]["all"]["clicks"] == click_count > 50


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_buyer_log_is_joined_with_its_notices_without_configuration(file_format):
    paths = replay.synth("logs", 40_000, days=2, layout="buyer", file_format=file_format)
    events, counts = read_file_events("logs", Experiment.parse({}), ["true_top_bid"])
    low, high, bids = (np.array(events[name]) for name in ("low", "high", "bid"))
    top_bids = np.rint(np.array(events["feature:true_top_bid"], float) * 1e6)

    assert [path.name for path in paths] == [f"day-1.{file_format}", f"day-2.{file_format}"]
    assert counts.replayed == counts.read == 40_000
    assert ((low <= top_bids) & (top_bids <= high)).all()
    assert (np.array(events["paid"]) == np.where(bids >= top_bids, bids, 0)).all()
    assert (bids > 0).mean() == pytest.approx(0.15, abs=0.015)
    assert (low == high).mean() == pytest.approx(0.07, abs=0.01)
    assert events["click"].count(1) > 10


def test_buyer_bids_on_requests_of_high_value():
    columns = read_columns(replay.synth("logs", 20_000, layout="buyer")[0])
    has_bid = ~np.isnan(columns["bid"])
    assert columns["pctr"][has_bid].mean() > 2 * columns["pctr"][~has_bid].mean()
    assert columns["pctr"].mean() == pytest.approx(columns["true_ctr"].mean(), rel=0.02)


def test_buyer_log_replays_when_its_side_files_are_empty():
    paths = replay.synth("logs", 2, days=2, layout="buyer")
    assert replay.run(paths, {"bidders": {"us": {"policy": "logged"}}})["events"]["replayed"] == 2
