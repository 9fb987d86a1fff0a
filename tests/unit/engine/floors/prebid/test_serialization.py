"""The JSON structure of exported floors files."""

from bidreplay.engine.floors.prebid.parsing import parse_rule_sets
from bidreplay.engine.floors.prebid.serialization import serialize_control_group, serialize_floors_file, serialize_rules


def get_model_version(*arguments):
    return serialize_floors_file("ours", *arguments)["modelGroups"][0]["modelVersion"]


def test_serialize_rules_rounds_floors_down_to_four_decimals():
    assert serialize_rules(["size", "domain"], {("1x1", "*"): 1_234_599, ("*", "*"): 99}) == {
        "schema": {"fields": ["size", "domain"], "delimiter": "|"},
        "values": {"*|*": 0, "1x1|*": 1.2345},
    }


def test_control_group_has_no_floors_without_a_file_or_with_a_disabled_one():
    [disabled] = parse_rule_sets({"enabled": False, "data": {"default": 2}})
    assert serialize_control_group(None)["values"] == serialize_control_group(disabled)["values"] == {"*": 0}


def test_control_group_with_only_a_default_gets_a_built_in_field():
    assert serialize_control_group(*parse_rule_sets({"default": 2, "skipRate": 7})) == {
        "currency": "USD",
        "skipRate": 7,
        "schema": {"fields": ["mediaType"], "delimiter": "|"},
        "values": {"*": 2},
    }


def test_control_group_keeps_a_delimiter_that_its_values_depend_on():
    document = {"schema": {"fields": ["adUnitCode", "size"], "delimiter": "^"}, "values": {"a|b^1x1": 2}}
    [rule_set] = parse_rule_sets(serialize_control_group(*parse_rule_sets(document)))
    assert rule_set.floors == {("a|b", "1x1"): 2}


def test_floors_file_splits_the_weight_between_test_and_control():
    floors_data = serialize_floors_file("ours", "EUR", {"values": {"*": 1}}, {"values": {"*": 0}}, 5)
    assert floors_data["modelGroups"][0].pop("modelVersion").startswith("ours ")
    assert floors_data == {
        "floorsSchemaVersion": 2,
        "currency": "EUR",
        "modelGroups": [
            {"values": {"*": 1}, "modelWeight": 5},
            {"values": {"*": 0}, "modelVersion": "control", "modelWeight": 95},
        ],
    }


def test_model_version_changes_only_with_the_content():
    low, high = {"values": {"*": 1}}, {"values": {"*": 2}}
    deployments = [("USD", low), ("USD", high), ("EUR", low), ("USD", low, high, 5), ("USD", low, high, 50)]
    assert len({get_model_version(*deployment) for deployment in deployments * 2}) == len(deployments)
