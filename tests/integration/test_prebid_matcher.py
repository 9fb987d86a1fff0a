"""Compares the rule matcher with the priceFloors module of Prebid.js on generated floors files."""

import json
import random

import pyarrow as pa
import pytest

from bidreplay.engine.floors.prebid.parsing import parse_rule_sets

CASE_COUNT = 3000
REQUESTS_PER_CASE = 12
FIELD_VALUES = {
    "adUnitCode": ["top", "Top", "rail", "a*", "ÉTÉ"],
    "gptSlot": ["/1/home", "/1/NEWS"],
    "size": ["300x250", "728x90", "1x1"],
    "domain": ["a.com", "B.com", "c.org"],
    "mediaType": ["banner", "video"],
}
RULE_FLOORS = [0, None, "1", *(eighths / 8 for eighths in range(1, 30))]


def generate_model_group(rng):
    fields = rng.sample(list(FIELD_VALUES), rng.randint(1, 4))
    delimiter = rng.choice("||^~")
    rules = {}
    for _ in range(rng.randint(1, 14)):
        key_parts = [rng.choice([*FIELD_VALUES[field], "*", "*"]) for field in fields]
        if rng.random() < 0.05:
            del key_parts[0]  # Makes the rule invalid.
        key = delimiter.join(key_parts)
        rules[rng.choice([key, key.upper()])] = rng.choice(RULE_FLOORS)
    group = {"schema": {"fields": fields}, "values": rules}
    if delimiter != "|":
        group["schema"]["delimiter"] = delimiter
    if rng.random() < 0.5:
        group["default"] = rng.choice([0, 0.3])
    return group


def generate_config(rng):
    group = generate_model_group(rng)
    config = {"data": rng.choice([group, {"floorsSchemaVersion": 2, "modelGroups": [group | {"modelWeight": 7}]}])}
    if rng.random() < 0.3:
        config["data"]["floorMin"] = 0.9
    if rng.random() < 0.3:
        config["floorMin"] = 1.4
    return config


def generate_request(rng):
    request = {field: rng.choice([*values, "9x9"]) for field, values in FIELD_VALUES.items()}
    if rng.random() < 0.5:
        request["size"] = None
    return request


def test_matcher_agrees_with_prebid_js_on_generated_files(prebid_js):
    rng = random.Random(0)
    cases = [
        {"config": generate_config(rng), "requests": [generate_request(rng) for _ in range(REQUESTS_PER_CASE)]}
        for _ in range(CASE_COUNT)
    ]
    floors_by_case = prebid_js(cases)
    assert 0 < floors_by_case.count(None) < CASE_COUNT / 10

    for case, expected_floors in zip(cases, floors_by_case, strict=True):
        if expected_floors is None:
            with pytest.raises(ValueError, match="no valid rule"):
                parse_rule_sets(case["config"])
            continue
        [rule_set] = parse_rule_sets(case["config"])
        columns = [pa.array([request[field] for request in case["requests"]], pa.string()) for field in rule_set.fields]
        floors, _ = rule_set.match_columns(columns, REQUESTS_PER_CASE)
        assert floors.tolist() == expected_floors, json.dumps(case["config"])
