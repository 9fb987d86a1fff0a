"""Policies that are implied by the names of their tables."""

import pytest
from helpers import write_file

from bidreplay.replay.experiment_loader import load_experiment


@pytest.mark.parametrize(
    ("side", "name", "table", "expected_policy"),
    [
        ("bidders", "rap", {}, "rap"),
        ("bidders", "RAP", {}, "rap"),
        ("bidders", "rap", {"policy": "paced"}, "paced"),
        ("bidders", "quantile", {}, "paced"),
        ("floors", "qd-cox", {}, "qd-cox"),
        ("floors", "ours", {}, "hazard"),
        ("floors", "prebid", {"file": "floors.json"}, "prebid"),
    ],
)
def test_table_without_a_policy_runs_the_one_that_it_is_named_after(side, name, table, expected_policy):
    write_file("floors.json", '{"default": 1}')
    assert load_experiment({side: {name: table}}).policies[f"{side}.{name}"].policy == expected_policy
