"""Which code and which arguments a custom policy runs with."""

import json
import os
import sys
from datetime import UTC, date, datetime, time
from pathlib import Path

import pytest
from helpers import write_file

from bidreplay import replay
from bidreplay.replay.experiment_loader import load_experiment

POLICY_SOURCE = """
from bidreplay.engine import own
{imports}
class Flat(own.Floor):
    def __init__(self, **arguments):
        self.arguments = arguments
    def floors(self, events, state):
        return {floor}
"""
LAYOUTS = {
    "module": lambda floor: ("pol", {"pol.py": POLICY_SOURCE.format(imports="", floor=floor)}),
    "helper": lambda floor: (
        "pol",
        {"pol.py": POLICY_SOURCE.format(imports="import level", floor="level.CPM"), "level.py": f"CPM = {floor}"},
    ),
    "lazy import": lambda floor: (
        "pol",
        {"pol.py": POLICY_SOURCE.format(imports="", floor="__import__('level').CPM"), "level.py": f"CPM = {floor}"},
    ),
    "package": lambda floor: (
        "pol.flat",
        {"pol/__init__.py": "", "pol/flat.py": POLICY_SOURCE.format(imports="", floor=floor)},
    ),
    "namespace package": lambda floor: ("pol.flat", {"pol/flat.py": POLICY_SOURCE.format(imports="", floor=floor)}),
}


def write_experiment(directory, floor=1, layout="module", arguments=""):
    module_name, sources = LAYOUTS[layout](floor)
    for name, source in sources.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        # With an equal size and time, Python would reuse the bytecode of the earlier source.
        os.utime(write_file(Path(directory, name), source), (10**9, 10**9))
    return write_file(Path(directory, "experiment.toml"), f'[floors.a]\npolicy = "{module_name}:Flat"\n{arguments}')


def replay_floor(experiment_path):
    return replay.run(write_file("log.csv", "price\n5\n6\n"), experiment_path)["floors"]["a"]["captured"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_experiments_with_modules_of_one_name_each_run_their_own(layout):
    first_path, second_path = write_experiment("first", 1, layout), write_experiment("second", 2, layout)
    assert [replay_floor(path) for path in (first_path, second_path, first_path)] == [1, 2, 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_module_that_is_edited_between_runs_is_imported_again(layout):
    assert [replay_floor(write_experiment("policies", floor, layout)) for floor in (1, 2)] == [1, 2]


def test_experiment_directory_takes_precedence_over_an_imported_module(monkeypatch):
    replay_floor(write_experiment("earlier", 3))
    monkeypatch.delitem(sys.modules, "pol")
    monkeypatch.syspath_prepend(write_experiment("script", 1).parent.resolve())
    __import__("pol")
    assert replay_floor(write_experiment("policies", 2)) == 2


def test_experiment_directory_does_not_shadow_the_standard_library(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    experiment_path = write_experiment("policies", "__import__('colorsys').ONE_THIRD * 3")
    write_file("policies/colorsys.py", "ONE_THIRD = 0")
    assert replay_floor(experiment_path) == 1


DATE_ARGUMENTS = "day = 2026-01-02\nlimit = inf\nhours = { start = 08:30:00, end = 2026-01-02T03:04:05Z }\n"


def test_toml_dates_and_times_reach_the_constructor():
    experiment = load_experiment(write_experiment("policies", arguments=DATE_ARGUMENTS))
    assert experiment.floors["a"].adapter.policy.arguments == {
        "day": date(2026, 1, 2),
        "limit": float("inf"),
        "hours": {"start": time(8, 30), "end": datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)},
    }


def test_toml_dates_and_times_are_stored_as_iso_text():
    experiment_path = write_experiment("policies", arguments=DATE_ARGUMENTS)
    log_path = write_file("log.csv", "price\n" + "5\n" * 100)
    summary = replay.run(log_path, experiment_path, out="run")
    assert summary == json.loads(Path("run/summary.json").read_text())
    model = replay.train(log_path, experiment_path, out="model")
    for tables in (summary["experiment"], model.manifest.experiment):
        assert tables["floors"]["a"]["day"] == "2026-01-02"
        assert tables["floors"]["a"]["hours"] == {"start": "08:30:00", "end": "2026-01-02T03:04:05Z"}


def test_topic_fingerprint_depends_on_a_date_and_its_type():
    values = ["2026-01-02", "2026-01-03", '"2026-01-02"', "2026-01-02"]
    paths = (write_experiment("policies", arguments=f"day = {value}") for value in values)
    assert len({replay.topics(path).fingerprint for path in paths}) == 3
