"""Replays of the `prebid` floor policy."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import get_comparable_summary, read_decisions, write_file, write_rows

from bidreplay import replay

EXPERIMENT_TOML = """
[floors.all]
policy = "prebid"
file = "floors.json"

[floors.b]
policy = "prebid"
file = "floors.json"
group = "b"
"""


@pytest.fixture
def experiment_path():
    """An experiment outside the working directory, with its floors file in the same directory."""
    schema = {"fields": ["adUnitCode"]}
    groups = [
        {"modelVersion": "a", "modelWeight": 60, "skipRate": 50, "schema": schema, "values": {"TOP": 2}},
        {"modelVersion": "b", "modelWeight": 20, "schema": schema, "values": {"TOP": 3}},
    ]
    Path("config").mkdir()
    write_file("config/floors.json", json.dumps({"floorsSchemaVersion": 2, "modelGroups": groups}))
    return write_file("config/experiment.toml", EXPERIMENT_TOML)


@pytest.fixture
def log_path():
    return write_rows("log.csv", [{"Slot": "top", "price": 5}] * 4000)


def test_events_are_assigned_by_group_weight_and_skip_rate_unless_a_group_is_named(log_path, experiment_path):
    summary = replay.run(log_path, experiment_path)
    floors = read_decisions(summary)["floor:all"].to_numpy()
    assert [np.mean(floors == floor) for floor in (0, 2, 3)] == pytest.approx([0.375, 0.375, 0.25], abs=0.003)
    assert summary["floors"]["b"]["captured"] == 3


def test_group_assignment_does_not_depend_on_batch_size(log_path, experiment_path):
    expected_summary = get_comparable_summary(replay.run(log_path, experiment_path))
    assert get_comparable_summary(replay.run(log_path, experiment_path, batch_size=333)) == expected_summary


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("{", "not valid JSON"),
        ('{"schema": {"fields": ["size"]}, "values": {"a|b": 1}}', "no valid rule"),
        ('{"schema": {"fields": "size"}, "values": {"a": 1}}', "schema.fields is invalid"),
        ('{"schema": {"fields": ["country"]}, "values": {"a": 1}}', 'no column "country"'),
        ('{"schema": {"fields": ["price"]}, "values": {"a": 1}}', "not known before the auction"),
        ('{"default": 1, "currency": "EUR"}', "mix EUR and USD"),
    ],
)
def test_unusable_floors_file_is_rejected_with_its_cause(content, expected_message):
    write_file("log.csv", "size,price,currency\na,1,USD\n")
    write_file("floors.json", content)
    with pytest.raises(replay.InputError, match=expected_message):
        replay.run("log.csv", {"floors": {"a": {"policy": "prebid", "file": "floors.json"}}})


def test_disabled_file_sets_no_floor_and_needs_no_column(log_path):
    rules = {"enabled": False, "data": {"schema": {"fields": ["country"]}, "values": {"*": 2}}}
    summary = replay.run(log_path, {"floors": {"a": {"policy": "prebid", "rules": rules}}})
    assert summary["floors"]["a"]["captured"] == 0


def test_log_exchange_rates_convert_the_minimum_floor(log_path):
    rules = {"floorMin": 2, "floorMinCur": "EUR", "data": {"default": 1}}
    log_table = {"currency": "USD", "exchange_rates": {"EUR": 1.5}}
    summary = replay.run(log_path, {"log": log_table, "floors": {"a": {"policy": "prebid", "rules": rules}}})
    assert summary["floors"]["a"]["captured"] == 3


def test_matched_is_the_share_of_events_with_a_specific_rule():
    log_path = write_rows("log.csv", [{"slot": slot, "price": 5} for slot in ["top", "free", "rail", "other"]])
    rules = {"schema": {"fields": ["adUnitCode"]}, "values": {"top": 2, "free": 0, "*": 1}}
    floors = {"a": {"policy": "prebid", "rules": rules}, "flat": {"policy": "fixed", "floor": 1}}
    summary = replay.run(log_path, {"floors": floors})
    assert summary["floors"]["a"]["matched"] == 0.5
    assert "matched" not in summary["floors"]["flat"]


def test_matched_excludes_skipped_events(log_path, experiment_path):
    floors = replay.run(log_path, experiment_path)["floors"]
    assert [floors[name]["matched"] for name in ("all", "b")] == pytest.approx([0.625, 1], abs=0.003)


@pytest.mark.parametrize(
    ("field", "values", "expected_floors"),
    [
        ("mediaType", {"video-instream": 3}, [3, 3, 1]),
        ("mediaType", {"video": 2}, [2, 2, 1]),
        ("mediaType", {"video-instream": 3, "video": 2}, [2, 2, 1]),
        ("adUnitCode", {"video-instream": 3}, [1, 3, 1]),
    ],
)
def test_video_instream_is_an_alias_of_the_media_type_video(field, values, expected_floors):
    rows = [{field: value, "price": 5} for value in ("video", "video-instream", "video-outstream")]
    rules = {"modelGroups": [{"schema": {"fields": [field]}, "values": values, "default": 1}]}
    summary = replay.run(write_rows("log.csv", rows), {"floors": {"file": {"policy": "prebid", "rules": rules}}})
    assert read_decisions(summary)["floor:file"].to_pylist() == expected_floors
