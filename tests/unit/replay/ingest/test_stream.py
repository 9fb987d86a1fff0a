"""`LiveReader`, and its parity with the file reader, without a broker."""

import json

import numpy as np
import pytest
from helpers import write_file, write_rows
from sample_logs import BID_REQUESTS, PREBID_FLOORS, format_json_lines, read_file_events

from bidreplay import replay
from bidreplay.engine.core.columns import WAIVED_COLUMN, ColumnGroup
from bidreplay.engine.core.events import RowCounts
from bidreplay.engine.experiment.requirements import ModelInfo
from bidreplay.engine.pipeline.deduplicate import RecordStatus
from bidreplay.replay.compatibility import check_role_meanings
from bidreplay.replay.experiment_loader import load_experiment, load_experiment_and_model
from bidreplay.replay.ingest.converter import EventConverter
from bidreplay.replay.ingest.stream import LiveReader, SourceRecords

FIELDS = ("id", "time", "price", "floor", "sold", "pctr", "ad_unit", "size", "width", "offer", "country")
ROWS = [
    dict(zip(FIELDS, values, strict=True))
    for values in [
        ("a", 1_700_000_000, 2.5, 1, 1, 0.1, "top", "300x250", 300, 1.25, "US"),
        ("b", 1_700_000_001, None, 0.5, 0, 0.2, "rail", "728x90", 728, None, "US"),
        ("filtered", 1_700_000_002, 4, 1, 1, 0.1, "top", "300x250", 300, 2, "FR"),
        ("rejected", 1_700_000_003, -1, 1, 1, 0.1, "top", "300x250", 300, 2, "US"),
        ("c", 1_700_000_004, 0.75, 1, 1, 0.3, None, "970x250", 1000, 3, "US"),
    ]
]
CUSTOM_FLOOR_MODULE = """
from bidreplay.engine import own

class SizeFloor(own.Floor):
    columns = ("size",)

    def floors(self, events, state):
        return 1
"""
BIDDER_CONDITION = "width > 500 AND size <> '728x90'"
SIZES = ["300x250", "728x90", "970x250"]
# Each case has a policy, and the columns that it must receive for the events a, b and c.
POLICY_CASES = {
    "fixed": ("floors", {"policy": "fixed", "floor": 2}, {"floor": [1_000_000, 500_000, 1_000_000]}),
    "column": (
        "floors",
        {"policy": "column", "column": "offer"},
        {ColumnGroup.AMOUNT.format_name("offer"): [1_250_000, -1, 3_000_000]},
    ),
    "column expression": (
        "floors",
        {"policy": "column", "column": "offer * 2"},
        {ColumnGroup.AMOUNT.format_name("offer * 2"): [2_500_000, -1, 6_000_000]},
    ),
    "prebid": (
        "floors",
        {"policy": "prebid", "rules": PREBID_FLOORS},
        {
            ColumnGroup.TEXT.format_name("adUnitCode"): ["top", "rail", None],
            ColumnGroup.TEXT.format_name("size"): SIZES,
        },
    ),
    "custom": ("floors", {"policy": "parity_policies:SizeFloor"}, {ColumnGroup.TEXT.format_name("size"): SIZES}),
    "bidder with where": (
        "bidders",
        {"policy": "linear", "value_per_click": 1, "where": BIDDER_CONDITION},
        {ColumnGroup.TARGETING.format_name(BIDDER_CONDITION): [False, False, True], "pctr": [0.1, 0.2, 0.3]},
    ),
}


def read_live_events(documents, experiment, model=None):
    values = [json.dumps(document).encode() for document in documents]
    zeros = np.zeros(len(values), np.int64)
    records = SourceRecords(zeros, np.arange(len(values)), zeros, values).expand_impressions()
    result, statuses = LiveReader("topic", experiment, model).convert_records(records)
    replayed, filtered, rejected = (
        np.count_nonzero(statuses == status)
        for status in (RecordStatus.REPLAYED, RecordStatus.FILTERED, RecordStatus.REJECTED)
    )
    return result.events.to_pydict(), RowCounts(len(statuses), replayed, filtered, rejected)


def assert_same_events(live_events, file_events):
    # A topic has no header, so its schema also has the roles that the records omit.
    assert {name: live_events[name] for name in file_events} == file_events
    assert live_events.keys() - file_events.keys() <= {"bid", WAIVED_COLUMN}


@pytest.mark.parametrize("case", POLICY_CASES)
def test_live_reader_matches_file_reader_for_each_policy_type(case):
    side, policy, expected_columns = POLICY_CASES[case]
    write_file("parity_policies.py", CUSTOM_FLOOR_MODULE)
    experiment = load_experiment({"log": {"where": "country = 'US'", "columns": {"pctr": "pctr"}}, side: {"p": policy}})

    file_events, file_counts = read_file_events(write_rows("log.csv", ROWS), experiment)
    live_events, live_counts = read_live_events(ROWS, experiment)

    assert live_counts == file_counts == RowCounts(read=5, replayed=3, filtered=1, rejected=1)
    assert_same_events(live_events, file_events)
    assert {name: live_events[name] for name in expected_columns} == expected_columns


@pytest.mark.parametrize(("field", "feature"), [("domain", "site"), ("adUnitCode", "adunitcode")])
def test_live_reader_matches_file_reader_when_a_prebid_field_is_a_model_feature(field, feature):
    rows = [{"id": "a", "time": 1_700_000_000, "price": 2, feature: "top"}]
    rules = {"schema": {"fields": [field]}, "values": {"top": 2}}
    experiment = load_experiment({"floors": {"p": {"policy": "prebid", "rules": rules}, "learned": {}}})
    model = ModelInfo("model", "first-price", frozenset({"price"}), None, [feature])

    file_events, _ = read_file_events(write_rows("log.csv", rows), experiment, [feature])
    live_events, _ = read_live_events(rows, experiment, model)

    assert_same_events(live_events, file_events)
    assert live_events[ColumnGroup.TEXT.format_name(field)] == ["top"]


@pytest.mark.parametrize(
    ("field", "name"),
    [("adUnitCode", "adUnitCode"), ("adUnitCode", "slot"), ("mediaType", "mediaType"), ("domain", "site")],
)
def test_live_reader_finds_a_prebid_field_under_the_same_names_as_a_file(field, name):
    rows = [{"id": "a", "time": 1_700_000_000, "price": 2, name: "top"}]
    rules = {"schema": {"fields": [field]}, "values": {"top": 2}}
    experiment = load_experiment({"floors": {"p": {"policy": "prebid", "rules": rules}}})

    file_events, _ = read_file_events(write_rows("log.csv", rows), experiment)
    live_events, _ = read_live_events(rows, experiment)

    assert_same_events(live_events, file_events)
    assert live_events[ColumnGroup.TEXT.format_name(field)] == ["top"]


def test_live_reader_filters_a_test_request():
    record = BID_REQUESTS[0] | {"request": BID_REQUESTS[0]["request"] | {"test": 1}}
    experiment = load_experiment({"floors": {"a": {"policy": "fixed", "floor": 1}}})
    assert read_live_events([record], experiment)[1] == RowCounts(read=1, replayed=0, filtered=1, rejected=0)


def test_live_reader_matches_file_reader_for_openrtb():
    experiment = load_experiment({"floors": {"p": {"policy": "prebid", "rules": PREBID_FLOORS}}})

    file_events, file_counts = read_file_events(write_file("log.jsonl", format_json_lines(BID_REQUESTS)), experiment)
    live_events, live_counts = read_live_events(BID_REQUESTS, experiment)

    assert live_counts == file_counts == RowCounts(read=407, replayed=405, filtered=0, rejected=2)
    assert_same_events(live_events, file_events)


def test_live_reader_warns_about_a_mapped_field_that_no_record_has(caplog):
    tables = {"log": {"columns": {"price": "revnue"}}, "floors": {"a": {"policy": "fixed", "floor": 1}}}
    read_live_events([{"id": 1}] * 1000, load_experiment(tables))
    assert "has these fields: revnue" in caplog.text


@pytest.mark.parametrize("names", [("ts", "cpm", "Floor Price"), ("timestamp", "price", "floor")])
def test_live_reader_inherits_the_roles_that_training_guessed(names):
    tables = {"floors": {"p": {"policy": "quantile"}}}
    training_rows = [{"ts": 1_700_000_000 + index, "cpm": 2 + index % 3, "Floor Price": 1} for index in range(200)]
    replay.train(write_rows("log.csv", training_rows), tables, out="model")
    experiment, model = load_experiment_and_model(tables, "model")

    events, _ = read_live_events([dict(zip(names, [1_700_000_500, 3, 1.5], strict=True))], experiment, model.info)

    check_role_meanings(experiment, LiveReader("topic", experiment, model.info).schema, model)
    assert (events["time"], events["low"], events["floor"]) == ([1_700_000_500 * 10**6], [3_000_000], [1_500_000])
    mapped_tables = tables | {"log": {"columns": {"price": "amount"}}}
    assert load_experiment_and_model(mapped_tables, "model")[0].log.columns == {"price": "amount"}


def test_features_and_segments_are_normalized_to_nfc_in_files_and_live_records():
    rows = [{"id": "a", "time": 1_700_000_000, "price": 2, "city": city} for city in ("Z\u00fcrich", "Zu\u0308rich")]
    experiment = load_experiment({"floors": {"learned": {}}, "report": {"by": ["city"]}})
    model = ModelInfo("model", "first-price", frozenset({"price"}), None, ["city"])

    file_events, _ = read_file_events(write_rows("log.csv", rows), experiment, ["city"])
    live_events, _ = read_live_events(rows, experiment, model)

    assert_same_events(live_events, file_events)
    for group in (ColumnGroup.FEATURE, ColumnGroup.SEGMENT):
        assert file_events[group.format_name("city")] == ["Z\u00fcrich"] * 2


@pytest.mark.parametrize(
    "condition",
    [
        "CAST(site AS INT) > 0",
        "CASE WHEN site LIKE 'x%' THEN error('unknown site') ELSE true END",
        "time > '2020-01-01' AND CAST(site AS INT) > 0",
    ],
)
@pytest.mark.parametrize("valid_interval", [3, 1000])
def test_live_reader_rejects_records_that_sql_fails_on_without_a_query_for_each(condition, valid_interval, monkeypatch):
    experiment = load_experiment({"log": {"where": condition}, "floors": {"a": {"policy": "fixed", "floor": 1}}})
    sites = ["1" if index % valid_interval == 0 else f"x{index}" for index in range(300)]
    rows = [{"id": index, "time": 1_700_000_000, "price": 2, "site": site} for index, site in enumerate(sites)]
    block_sizes = []
    convert_block = EventConverter.convert_block

    def convert_and_count(converter, block):
        block_sizes.append(len(block.rows))
        return convert_block(converter, block)

    monkeypatch.setattr(EventConverter, "convert_block", convert_and_count)
    events, counts = read_live_events(rows, experiment)

    assert events["id"] == [str(index) for index in range(0, 300, valid_interval)]
    assert counts.rejected == 300 - sites.count("1")
    assert block_sizes == [0, 300, sites.count("1")]
