"""Floors files that are exported from the iPinYou training days, evaluated on the following day."""

import csv
import json
from pathlib import Path

import pytest
from helpers import read_decisions, write_file
from prebid_server_rules import find_violations

from bidreplay import replay

TIMESTAMP_INDEX = 1
DOMAIN_INDEX = 9
SLOT_INDEX = 12
WIDTH_INDEX = 13
HEIGHT_INDEX = 14


def read_prebid_requests(log_path, count):
    """Return the first `count` events of an iPinYou log, in time order, as requests for Prebid.js."""
    rows = [line.split("\t") for line in log_path.read_text().splitlines()]
    rows.sort(key=lambda row: row[TIMESTAMP_INDEX])
    return [
        {"adUnitCode": row[SLOT_INDEX], "size": f"{row[WIDTH_INDEX]}x{row[HEIGHT_INDEX]}", "domain": row[DOMAIN_INDEX]}
        for row in rows[:count]
    ]


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("export")


@pytest.fixture(scope="module")
def hazard_export(week_logs, week_floor_model, export_directory):
    """The result of exporting `hazard` at risk 0.2 to floors.json and floors.csv in `export_directory`."""
    return replay.export(
        week_logs[0],
        model=week_floor_model,
        floor="ours[risk=0.2]",
        out=export_directory / "floors.json",
        target="prebid-js",
        csv_out=export_directory / "floors.csv",
    )


@pytest.fixture(scope="module")
def floors_data(hazard_export, export_directory):
    return json.loads((export_directory / "floors.json").read_text())


@pytest.fixture(scope="module")
def next_day_summary(hazard_export, week_logs, week_floor_model, export_directory):
    rules_policy = {"policy": "prebid", "file": str(export_directory / "floors.json")}
    experiment = {"floors": {"hazard": {"risk": 0.2}, "rules": rules_policy}}
    return replay.run(week_logs[1], experiment, week_floor_model, out=export_directory / "run")


@pytest.mark.parametrize("risk", [0.1, 0.3])
def test_exported_rules_meet_their_risk_on_the_next_day(week_logs, week_floor_model, risk):
    training_days, test_day = week_logs
    replay.export(training_days, model=week_floor_model, floor=f"ours[risk={risk}]", out="floors.json")
    assert find_violations(Path("floors.json").read_bytes()) == []
    summary = replay.run(test_day, {"floors": {"rules": {"policy": "prebid", "file": "floors.json"}}})
    assert summary["floors"]["rules"]["picp"] == pytest.approx(1 - risk, abs=0.03)


def test_export_for_prebid_js_uses_its_wider_rule_limit(hazard_export, floors_data):
    assert 100 < hazard_export.rules == len(floors_data["modelGroups"][0]["values"]) <= 1000


def test_exported_csv_has_the_same_rules_as_the_json(floors_data, export_directory):
    _, *rows = csv.reader((export_directory / "floors.csv").read_text().splitlines())
    assert {"|".join(key): float(floor) for *key, floor in rows} == floors_data["modelGroups"][0]["values"]


def test_exported_rules_capture_most_of_hazard_on_the_next_day(next_day_summary):
    floors = next_day_summary["floors"]
    assert floors["rules"]["captured"] >= 0.96 * floors["hazard"]["captured"]
    assert floors["rules"]["picp"] >= 0.78


def test_prebid_js_assigns_the_replayed_floors_from_an_exported_file(
    floors_data, next_day_summary, week_logs, prebid_js
):
    requests = read_prebid_requests(week_logs[1], 300)
    replayed_floors = read_decisions(next_day_summary)["floor:rules"][:300].to_pylist()
    assert prebid_js([{"config": {"data": floors_data}, "requests": requests}]) == [replayed_floors]


def test_export_with_test_share_writes_a_test_group_and_the_control(week_logs, week_floor_model, prebid_js):
    control_data = {"schema": {"fields": ["size"]}, "values": {"300x250": 1}, "default": 2, "floorMin": 1.5}
    result = replay.export(
        week_logs[0],
        model=week_floor_model,
        floor="slots[risk=0.2]",
        out="test.json",
        max_rules=20,
        fields={"gptSlot": "slot"},
        test_share=5,
        control=write_file("control.json", json.dumps(control_data)),
    )
    ab_test_data = json.loads(Path("test.json").read_text())
    test_group, control_group = ab_test_data["modelGroups"]
    assert (test_group["modelWeight"], control_group["modelWeight"]) == (5, 95)
    assert control_group["values"] == {"300x250": 1.5, "*": 2}
    assert 15 < len(test_group["values"]) <= 20

    policy_metrics, rules_metrics = result.summary["floors"].values()
    assert rules_metrics["picp"] >= policy_metrics["picp"]
    assert rules_metrics["captured"] > 0.7 * policy_metrics["captured"]
    assert prebid_js([{"config": {"data": ab_test_data}, "requests": []}]) == [[]]


def test_export_does_not_overwrite_an_earlier_export(floors_data, week_logs, week_floor_model, export_directory):
    output_path = export_directory / "floors.json"
    with pytest.raises(replay.InputError, match="never overwritten"):
        replay.export(week_logs[0], model=week_floor_model, floor="slots[risk=0.2]", out=output_path)
    assert json.loads(output_path.read_text()) == floors_data
