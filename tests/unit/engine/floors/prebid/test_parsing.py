"""The dialects of floors files, and the keys that affect a floor."""

import json

import pytest

from bidreplay.engine.floors.prebid.parsing import ExchangeRates, parse_rule_sets

GROUP = {"modelWeight": 10, "schema": {"fields": ["adUnitCode"]}, "values": {"top": 2, "rail": 0}, "default": 0.5}
DATA = {"floorsSchemaVersion": 2, "modelGroups": [GROUP]}
FLOORS = {("top",): 2, ("rail",): 0, ("*",): 0.5}


def to_lower_case_keys(document):
    return json.loads(json.dumps(document), object_hook=lambda pairs: {key.lower(): pairs[key] for key in pairs})


@pytest.mark.parametrize(
    "document",
    [
        GROUP,
        DATA,
        {"modelGroups": [GROUP]},
        DATA | {"floorsSchemaVersion": "2"},
        DATA | {"currency": None, "skipRate": None, "modelTimestamp": 1, "useFetchDataRate": 100},
        to_lower_case_keys({"data": DATA}),
        {"ext": {"prebid": {"floors": {"data": DATA, "enabled": True}}}},
        {"data": DATA, "auctionDelay": 100, "enforcement": {"enforcePBS": False, "floorDeals": True}},
        {"data": DATA, "enforcement": {"enforceJS": False, "enforcePBS": True, "enforceBidders": ["*"]}},
    ],
)
def test_every_dialect_gives_the_same_rules(document):
    [rule_set] = parse_rule_sets(document)
    assert (rule_set.fields, rule_set.floors, rule_set.currency) == (["adUnitCode"], FLOORS, "USD")


def test_only_prebid_js_raises_a_zero_floor_to_the_minimum():
    document = {"floorMin": 1, "data": DATA}
    assert parse_rule_sets(document)[0].floors == {("top",): 2, ("rail",): 1, ("*",): 1}
    assert parse_rule_sets(to_lower_case_keys(document))[0].floors == {("top",): 2, ("rail",): 0, ("*",): 1}


def test_only_prebid_js_lets_a_zero_skip_rate_override_the_outer_one():
    document = DATA | {"skipRate": 30, "modelGroups": [GROUP | {"skipRate": 0}]}
    assert parse_rule_sets(document)[0].skip_rate == 0
    assert parse_rule_sets(to_lower_case_keys(document))[0].skip_rate == 0.3


@pytest.mark.parametrize("document", [{"enabled": False, "data": DATA}, {"enabled": False}, GROUP | {"enabled": False}])
def test_disabled_file_has_no_floors_fields_or_currency(document):
    [rule_set] = parse_rule_sets(document)
    assert (rule_set.fields, rule_set.floors, rule_set.currency) == ([], {}, None)


def test_minimum_and_rules_are_converted_to_the_base_currency():
    document = {"floorMin": 300, "floorMinCur": "JPY", "data": DATA | {"currency": "EUR"}}
    [rule_set] = parse_rule_sets(document, ExchangeRates("USD", {"JPY": 0.005, "EUR": 1.25}))
    assert rule_set.currency == "USD"
    assert rule_set.floors == pytest.approx({("top",): 2.5, ("rail",): 1.5, ("*",): 1.5})


@pytest.mark.parametrize(
    ("document", "expected_message"),
    [
        ({"data": DATA, "floorMin": 1, "floorMinCur": "GBP"}, "in GBP .* rules are in USD"),
        ({"data": DATA, "enforcement": {"enforceJS": False}}, "enforceJS"),
        (to_lower_case_keys({"data": DATA, "enforcement": {"enforcePBS": False}}), "enforcePBS"),
        ({"data": DATA, "enforcement": {"enforceRate": 50}}, "enforceRate"),
        ({"data": DATA, "enforcement": {"enforceBidders": ["a"]}}, "enforceBidders"),
        ({"data": DATA, "enforcement": {"noFloorSignalBidders": ["a"]}}, "noFloorSignalBidders"),
        (DATA | {"modelGroups": [GROUP | {"noFloorSignalBidders": ["a"]}]}, "noFloorSignalBidders"),
        (DATA | {"useFetchDataRate": 40}, "useFetchDataRate is 40"),
        ({"data": DATA, "endpoint": {"url": "/floors.json"}}, "endpoint.url"),
        ({"floorendpoint": {"url": "/floors.json"}}, "floorEndpoint.url"),
        ({"modelGroups": [GROUP | {"values": {"top": "2"}}]}, "rule \"top\" must be a number, got '2'"),
        ({"data": DATA, "enabled": "false"}, "enabled is invalid"),
    ],
)
def test_setting_that_cannot_be_replayed_is_named(document, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        parse_rule_sets(document)
