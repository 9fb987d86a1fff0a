"""Sweeps and validation errors of experiment files."""

import pytest
from helpers import write_file

from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay import InputError
from bidreplay.replay.experiment_loader import load_experiment


def test_list_values_expand_to_named_policies():
    experiment = Experiment.parse(
        {
            "floors": {"safe": {"policy": "qd-cox", "risk": [0.1, 0.3]}},
            "bidders": {"x": {"policy": "rap", "budget": ["1/8", 250.0], "aversion": [0.1], "floor": "safe[risk=0.1]"}},
        }
    )
    assert list(experiment.floors) == ["safe[risk=0.1]", "safe[risk=0.3]"]
    assert list(experiment.bidders) == ["x[budget=1/8,aversion=0.1]", "x[budget=250.0,aversion=0.1]"]


@pytest.mark.parametrize(
    ("toml", "expected_message"),
    [
        ("[flors.a]", 'flors is not a known key.*Did you mean "floors"'),
        ('[floors.a]\npolicy = "fixed"\nflor = 1', 'floors.a.flor is not a known key.*Did you mean "floor"'),
        ('[floors.a]\npolicy = "fixd"', 'Did you mean "fixed"'),
        ('[floors.a]\npolicy = "fixed"', "floors.a.floor is missing"),
        ('[floors.a]\npolicy = "fixed"\nfloor = nan', "floors.a.floor is nan"),
        ('[floors.a]\npolicy = "fixed"\nfloor = []', "must make 1 to"),
        ('[floors.a]\npolicy = "fixed"\nfloor = [1, 1]', "defined twice"),
        ('[floors.a]\npolicy = "qd-cox"\nrisk = 30', "floors.a.risk is 30: it should be less than 1"),
        ('[floors]\npolicy = "fixed"', "should be a table"),
        ('[bidders.a]\npolicy = "rap"\nbudget = "1/0"', 'a share in quotes such as "1/8"'),
        ('[bidders.a]\npolicy = "rap"\nbudget = -5', "a positive amount"),
        ('[bidders.a]\npolicy = "rap"\nfloor = "nope"', "not one of the experiment.s floor policies"),
        ('[log.columns]\nprize = "x"', 'Did you mean "price"'),
        ('[window]\nevents = 5\nduration = "1h"', "not both"),
        ('[window]\nduration = "7h"', "divides a day"),
        ('[window]\ntimezone = "Europe/Pariss"', 'Did you mean "Europe/Paris"'),
        ("[window", "not valid TOML"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="nesting"),
    ],
)
def test_invalid_experiment_error_names_the_file_the_key_and_the_remedy(toml, expected_message):
    with pytest.raises(InputError, match=f"^my.toml.*{expected_message}"):
        load_experiment(write_file("my.toml", toml))
