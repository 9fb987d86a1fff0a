"""Replays and exports of logs that were recorded under tested floors."""

import json
from pathlib import Path

import pytest
from floor_markets import ProductMarket
from helpers import write_file

from bidreplay import replay
from bidreplay.engine.floors.prebid.parsing import parse_rule_sets
from bidreplay.replay.synthetic.header_bidding import AD_UNITS

SEED = 4
QUANTILE_EXPERIMENT = {"floors": {"low": {"policy": "quantile", "by": "adUnitCode", "risk": 0.1}}}


def generate_day(day, request_count, floors=None, responsiveness=0.0):
    options = {"first_day": day, "floors": floors, "responsiveness": responsiveness, "seed": SEED}
    return replay.synth(f"day-{day}", request_count, layout="prebid", file_format="parquet", **options)


def retrain_and_export(log, day, **options):
    replay.train(log, QUANTILE_EXPERIMENT, out=f"model-{day}")
    fields = {"adUnitCode": "adUnitCode"}
    replay.export(log, model=f"model-{day}", floor="low", out=f"floors-{day}.json", fields=fields, **options)
    return f"floors-{day}.json"


def measure_rules(path, responsiveness=0.0, day_index=0):
    """Return the true lift and fill loss of a file's first group."""
    rules = parse_rule_sets(json.loads(Path(path).read_text()))[0]
    return ProductMarket(SEED, responsiveness).draw_day(day_index, 60_000).measure_rules(rules)


@pytest.mark.parametrize("options", [{}, {"test_share": 70}], ids=["no control", "control"])
def test_retraining_under_exported_floors_does_not_lose_fill_again(options):
    first_file = retrain_and_export(generate_day(1, 10_000), 1, **options)
    second_file = retrain_and_export(generate_day(2, 10_000, first_file), 2, **options)
    first_loss, second_loss = (measure_rules(path, day_index=1)[1] for path in (first_file, second_file))
    assert first_loss == pytest.approx(0.1, abs=0.025)
    assert second_loss == (pytest.approx(0.1, abs=0.02) if options else pytest.approx(first_loss, abs=0.002))


def test_replay_of_a_test_judges_other_floors_under_the_measured_response():
    def write_rules(name, multiple):
        values = {unit.code: multiple * unit.median_value for unit in AD_UNITS}
        group = {"modelVersion": name, "schema": {"fields": ["adUnitCode"]}, "values": values}
        write_file(f"{name}.json", json.dumps(group))
        return group

    groups = [write_rules("control", 0), write_rules("a", 0.3), write_rules("b", 0.6)]
    write_rules("untested", 0.4)
    floors = write_file("test.json", json.dumps({"floorsSchemaVersion": 2, "modelGroups": groups}))
    policies = {name: {"policy": "prebid", "file": f"{name}.json"} for name in ("a", "untested")}
    summary = replay.run(generate_day(1, 60_000, floors, responsiveness=1.0), {"floors": policies})

    assert "bidreplay analyze" in summary["note"]
    [(name, verdict)] = summary["verdicts"]["floors"].items()
    assert (name, verdict["basis"], verdict["verdict"]) == ("untested", "response", "likely better")
    assert (
        verdict["relative_interval"]["low"]
        < measure_rules("untested.json", 1.0)[0]
        < verdict["relative_interval"]["high"]
    )
    assert measure_rules("untested.json")[0] < 0
