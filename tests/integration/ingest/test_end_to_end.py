"""Ingestion in longer replays, in training and in `inspect`."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    FIXED_FLOOR_EXPERIMENT,
    get_comparable_summary,
    read_decisions,
    replay_text,
    run_cli,
    write_file,
    write_rows,
)
from sample_logs import format_json_lines

from bidreplay import replay
from bidreplay.replay import InputError

# Each case has the [log] keys, a time before 2026, and 14:00 on 1 January 2026.
TIME_NOTATIONS = {
    "iso": ({}, "2025-12-31T23:00:00Z", "2026-01-01T14:00:00Z"),
    "offset": ({}, "2026-01-01T13:00:00+14:00", "2026-01-01T04:00:00-10:00"),
    "day first": ({"time_format": "%d/%m/%Y %H:%M"}, "31/12/2025 23:00", "01/01/2026 14:00"),
    "month name": ({}, "31 Dec 2025 23:00", "1 Jan 2026 14:00"),
    "seconds": ({}, "1767222000", "1767276000"),
    "compact hours": ({}, "2025123123", "2026010114"),
    "compact minutes": ({}, "202512312300", "202601011400"),
    "time zone": ({"timezone": "America/New_York"}, "2025-12-31 23:00", "2026-01-01 14:00"),
}


@pytest.mark.parametrize("notation", TIME_NOTATIONS)
@pytest.mark.parametrize("condition", ["time >= '2026-01-01 12:00'", "time > DATE '2026-01-01'", "hour(time) = 14"])
def test_conditions_receive_a_timestamp_in_every_time_notation(notation, condition):
    config, earlier_time, later_time = TIME_NOTATIONS[notation]
    content = f"id,time,price,pctr\na,{earlier_time},1,0.1\nb,{later_time},2,0.1\n"

    filtered = replay_text(content, FIXED_FLOOR_EXPERIMENT | {"log": config | {"where": condition}})
    bidder = {"policy": "linear", "value_per_click": 1, "where": condition}
    targeted = replay_text(content, {"log": config, "bidders": {"b": bidder}})

    assert read_decisions(filtered)["id"].to_pylist() == ["b"]
    assert read_decisions(targeted)["bid:b"].to_pylist() == [None, 100]


def test_files_are_read_once_and_merged_by_time_with_ties_in_file_order():
    rng = random.Random(1)
    rows = [{"id": f"e{index}", "time": 1_700_000_000 + rng.randrange(300), "price": 1} for index in range(90_000)]
    Path("logs").mkdir()
    for day, start in zip((2, 9, 10), range(0, 90_000, 30_000), strict=True):
        write_rows(f"logs/day-{day}.csv", rows[start : start + 30_000])

    from_directory = replay.run("logs", FIXED_FLOOR_EXPERIMENT)
    from_overlapping_patterns = replay.run(["logs/*.csv", "logs/day-2.csv"], FIXED_FLOOR_EXPERIMENT)

    expected_ids = [row["id"] for row in sorted(rows, key=lambda row: row["time"])]
    assert read_decisions(from_directory)["id"].to_pylist() == expected_ids
    assert get_comparable_summary(from_overlapping_patterns) == get_comparable_summary(from_directory)


QUANTILE_EXPERIMENT = {"floors": {"a": {"policy": "quantile"}}}


def replay_with_rescaled_prices(price_expression):
    log_path = write_file("log.csv", "price\n" + "40\n70\n" * 200)
    replay.train(log_path, QUANTILE_EXPERIMENT, out="model")
    return replay.run(log_path, QUANTILE_EXPERIMENT | {"log": {"columns": {"price": price_expression}}}, "model")


@pytest.mark.parametrize("price_expression", ["price / 100", "price * 1000"])
def test_model_is_rejected_when_prices_are_in_another_unit(price_expression):
    with pytest.raises(InputError, match="in one unit"):
        replay_with_rescaled_prices(price_expression)


def test_model_is_accepted_when_prices_differ_by_a_small_factor():
    replay.train(write_file("training.csv", "price\n" + "45\n75\n" * 200), QUANTILE_EXPERIMENT, out="model")
    summary = replay.run(write_file("log.csv", "price\n" + "15\n25\n" * 200), QUANTILE_EXPERIMENT, "model")
    assert summary["events"]["replayed"] == 400


@pytest.mark.training
def test_model_learns_from_numeric_and_list_features():
    rng = np.random.default_rng(0)
    rows = [{"view": round(rng.random(), 6), "tags": rng.choice(40, 6, replace=False).tolist()} for _ in range(8000)]
    for row in rows:
        has_premium_tag = rng.random() < 0.5
        if has_premium_tag:
            row["tags"].append(99)
        row["price"] = 1 + 4 * row["view"] + 10 * has_premium_tag

    summary = replay.run(write_file("log.jsonl", format_json_lines(rows)), {"floors": {"a": {"risk": 0.1}}})

    assert summary["floors"]["a"]["captured"] > 0.82 * np.mean([row["price"] for row in rows])


def create_unmapped_rows():
    """Return rows whose column names are not roles. They have invalid prices, repeated ids and useless features."""
    rng = np.random.default_rng(0)
    return [
        {
            "TS": 1_700_000_000 + index,
            "Auction ID": index // 2,
            "CPM": "invalid" if index % 50 == 0 else index % 10 + 1,
            "session": f"s{index}",
            "winner": "x",
            "site": rng.integers(3),
        }
        for index in range(1000)
    ]


def test_inspect_reports_guessed_roles_rejections_and_suspect_features():
    result = json.loads(run_cli("inspect", write_rows("my log's.csv", create_unmapped_rows()), "--json").stdout)
    assert result["mapping"] == {"price": "cpm", "time": "ts", "id": "auction id"}
    assert result["events"]["rejected"] == result["rejected"][0]["rows"] == 20
    assert result["repeated_ids"] == 480
    assert result["price_quantiles"]["max"] == 10
    assert result["time_span"][0] == "2023-11-14T22:13:21+00:00"
    assert set(result["suspect_features"]) == {"session", "winner", "hour"}


@pytest.mark.training
def test_inspect_writes_an_experiment_that_runs():
    log_path = write_rows("log.csv", [row for row in create_unmapped_rows() if row["CPM"] != "invalid"])
    assert "a guess" in run_cli("inspect", log_path, "-o", "start.toml").stdout
    summary = replay.run(log_path, "start.toml")
    assert summary["floors"]["hazard[risk=0.3]"]["picp"] == pytest.approx(0.7, abs=0.1)


def test_model_remembers_the_roles_that_training_guessed():
    log_path = write_file("log.csv", "cpm\n" + "40\n70\n" * 200)
    model = replay.train(log_path, QUANTILE_EXPERIMENT, out="model")
    assert model.manifest.experiment["log"] == {"columns": {"price": "cpm"}}
    assert replay.run(log_path, model="model")["baselines"]["logged"]["revenue"]["low"] == 22
