"""Exported files against the limits and the fields of Prebid.js and Prebid Server."""

import json
import random
from pathlib import Path

import pytest
from helpers import write_file, write_rows
from prebid_server_rules import find_violations

from bidreplay import replay

SIZE_PRICES = {"300x250": 1, "970x250": 4}
COUNTRY_PRICES = {"USA": 3, "FRA": 1}


def generate_rows(get_price, row_count=6000):
    rng = random.Random(3)
    rows = [
        {
            "ad_unit": f"unit{rng.randrange(150)}",
            "size": rng.choice(list(SIZE_PRICES)),
            "domain": rng.choice(["a.example", "b.example"]),
            "gpt_slot": rng.choice(["/1/a", "/1/b"]),
            "media_type": rng.choice(["banner", "video"]),
            "country": rng.choice(list(COUNTRY_PRICES)),
        }
        for _ in range(row_count)
    ]
    return [row | {"price": get_price(row)} for row in rows]


def export_log(rows, by, log_table=None, **options):
    """Export a quantile policy that is grouped by the columns `by` to floors.json."""
    log_path = write_rows("log.csv", rows)
    experiment = {"log": log_table or {}, "floors": {"ours": {"policy": "quantile", "by": by}}}
    if not Path("model").exists():
        replay.train(log_path, experiment, out="model")
    return replay.export(log_path, experiment, "model", floor="ours", out="floors.json", **options)


def read_floors_data():
    return json.loads(Path("floors.json").read_text())


@pytest.fixture
def unit_rows():
    """A log with a different price for each of 150 ad units."""
    return generate_rows(lambda row: 1 + int(row["ad_unit"].removeprefix("unit")), 15_000)


@pytest.fixture
def country_rows():
    return generate_rows(lambda row: COUNTRY_PRICES[row["country"]])


@pytest.mark.parametrize("options", [{}, {"max_rules": 500}, {"test_share": 1}, {"target": "prebid-server"}])
def test_export_meets_every_rule_of_prebid_server(unit_rows, options):
    result = export_log(unit_rows, ["ad_unit"], **options)
    assert 90 < result.rules <= 100
    assert find_violations(Path("floors.json").read_bytes()) == result.setup == []


def test_default_export_is_accepted_by_prebid_js(unit_rows, prebid_js):
    export_log(unit_rows, ["ad_unit"])
    floors_data = read_floors_data()
    unit, floor = max(floors_data["modelGroups"][0]["values"].items())
    assert prebid_js([{"config": {"data": floors_data}, "requests": [{"adUnitCode": unit}]}]) == [[floor]]


@pytest.mark.parametrize(("target", "instruction_count"), [("prebid-js", 0), ("prebid-server", 1)])
def test_target_allows_more_rules(unit_rows, target, instruction_count):
    result = export_log(unit_rows, ["ad_unit"], target=target, max_rules=500)
    assert result.rules > 100
    assert ["price_floors.max_rules" in text for text in result.setup] == [True] * instruction_count


def test_fields_are_selected_by_gain_among_those_of_the_target(country_rows):
    result = export_log(country_rows, ["country"], target="prebid-server")
    assert result.fields == {"country": "country"}
    assert result.summary["floors"]["static rules"]["captured"] == pytest.approx(2, abs=0.05)


def test_last_preferred_field_is_selected_if_it_gains_most():
    rows = generate_rows(lambda row: 9 if row["media_type"] == "video" else 1)
    rows = [row | {"ad_unit": row["ad_unit"] + row["media_type"]} for row in rows]
    assert export_log(rows, ["media_type"]).fields == {"mediaType": "media_type"}


def test_printed_page_configuration_makes_prebid_js_accept_an_additional_field(country_rows, prebid_js):
    [instruction] = export_log(country_rows, ["country"], fields={"country": "country"}).setup
    case = {"config": {"data": read_floors_data()}, "requests": [{"country": "USA"}, {"country": "FRA"}]}
    configured_case = case | {"pageConfig": instruction.partition("\n")[2]}
    assert prebid_js([case, configured_case]) == [None, pytest.approx([3, 1], abs=0.01)]


def test_size_is_not_selected_if_it_varies_within_ad_units():
    assert "size" not in export_log(generate_rows(lambda row: SIZE_PRICES[row["size"]]), ["size"]).fields


@pytest.mark.parametrize("log_table", [{}, {"features": {"placement": ["ad_unit"]}}])
def test_size_of_the_winning_bid_is_not_selected(log_table):
    rows = generate_rows(lambda row: SIZE_PRICES[row["size"]])
    unsold = {"sold": 0, "price": "", "size": ""}
    rows = [row | {"sold": 1, "floor": 0.5} | ({} if index % 3 else unsold) for index, row in enumerate(rows)]
    assert "size" not in export_log(rows, ["ad_unit"], log_table).fields


def test_size_is_selected_if_auctions_without_a_bid_have_one():
    rows = generate_rows(lambda row: SIZE_PRICES[row["size"]])
    rows = [row | {"sold": int(index % 5 > 0)} for index, row in enumerate(rows)]
    rows = [row if row["sold"] else row | {"price": ""} for row in rows]
    assert export_log(rows, ["size"]).fields == {"size": "size"}


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"size": "size"}, '"size", which is not known before the auction'),
        ({"adUnitCode": "price > 1"}, "not known before the auction"),
        ({"adUnitCode": "bidder"}, "known only after the auction"),
        ({"deviceType": "country"}, r"phone\|tablet\|desktop"),
    ],
)
def test_field_that_no_request_can_match_is_rejected(country_rows, fields, expected_message):
    sold_rows = [row | {"sold": 1, "floor": 0.5, "bidder": "a"} for row in country_rows[:500]]
    unsold_rows = [row | {"sold": 0, "price": "", "size": ""} for row in sold_rows]
    rows = random.Random(0).sample(sold_rows + unsold_rows, 1000)
    with pytest.raises(replay.InputError, match=expected_message):
        export_log(rows, ["country"], fields=fields)


def test_field_with_an_outcome_name_is_accepted_once_it_is_a_declared_feature(country_rows):
    rows = [row | {"price_zone": row["country"]} for row in country_rows]
    log_table = {"features": {"user": ["country", "price_zone"]}}
    assert export_log(rows, ["country"], log_table, fields={"country": "price_zone"}).rules > 1


def test_default_currency_comes_from_the_currency_column(country_rows):
    experiment = {"floors": {"ours": {"policy": "quantile"}}}
    replay.train(write_rows("training.csv", country_rows), experiment, out="model")
    log_path = write_rows("log.csv", [row | {"currency": "EUR"} for row in country_rows])
    replay.export(log_path, model="model", floor="ours", out="floors.json")
    assert read_floors_data()["currency"] == "EUR"
    with pytest.raises(replay.InputError, match="currency is USD, but the prices are in EUR"):
        replay.export(log_path, model="model", floor="ours", out="other.json", currency="usd")


@pytest.mark.parametrize(
    ("control_data", "expected_message"),
    [
        ({"schema": {"fields": ["domain"]}, "values": dict.fromkeys(range(101), 1)}, "it has 101 rules"),
        ({"schema": {"fields": ["browser"]}, "values": {"edge": 1}}, '"browser" is not a Prebid field'),
    ],
)
def test_control_that_prebid_server_would_drop_needs_the_prebid_js_target(country_rows, control_data, expected_message):
    options = {"test_share": 50, "control": write_file("control.json", json.dumps(control_data))}
    with pytest.raises(replay.InputError, match=expected_message):
        export_log(country_rows, ["country"], **options)
    export_log(country_rows, ["country"], target="prebid-js", **options)
    assert len(read_floors_data()["modelGroups"][1]["values"]) == len(control_data["values"])


def test_control_with_two_model_groups_is_rejected(country_rows):
    control = write_file("control.json", json.dumps({"modelGroups": [{"default": 1}, {"default": 2}]}))
    with pytest.raises(replay.InputError, match="one model group, got 2"):
        export_log(country_rows, ["country"], test_share=50, control=control)


def test_export_guesses_roles_and_writes_instream_video_as_video():
    rows = [{"media_type": "video-instream", "cpm": 9}, {"media_type": "banner", "cpm": 1}] * 500
    result = export_log(rows, ["media_type"])
    assert "video-instream" not in read_floors_data()["modelGroups"][0]["values"]
    assert result.summary["floors"]["static rules"]["captured"] == pytest.approx(5, abs=0.05)
