"""Argument validation in `export`."""

import pytest

from bidreplay import replay


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"max_rules": 0}, "max_rules must be at least 1, got 0"),
        ({"test_share": 0}, "test_share must be between 1 and 99, got 0"),
        ({"test_share": 100}, "test_share must be between 1 and 99, got 100"),
        ({"control": "current.json"}, "control requires test_share"),
        ({"csv_out": "./floors.json"}, "csv_out must differ from out"),
        ({"floor": "saf"}, 'no floor policy "saf".*Did you mean "safe"'),
        ({"target": "prebid"}, 'target must be prebid-server or prebid-js, got "prebid"'),
        ({"fields": {"adunitcode": "slot"}}, 'not a Prebid field.*Did you mean "adUnitCode"'),
        ({"fields": {"ad_unit_code": "slot"}, "target": "prebid-js"}, "not a Prebid field"),
        ({"fields": {"browser": "browser"}}, "needs --target prebid-js"),
        ({"fields": dict.fromkeys(["size", "domain", "gptSlot", "country"], "a")}, "at most 3 entries, got 4"),
        ({}, "export needs a model"),
    ],
)
def test_export_names_the_invalid_argument(options, expected_message):
    with pytest.raises(replay.InputError, match=expected_message):
        replay.export("log.csv", {"floors": {"safe": {}}}, **{"floor": "safe", "out": "floors.json"} | options)
