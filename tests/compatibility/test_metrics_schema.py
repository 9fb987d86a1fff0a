"""Tests the published JSON Schema of metrics records."""

import json
from pathlib import Path

import jsonschema
import pyarrow.parquet as pq
import pytest
from metrics_schema import SCHEMA_PATH, build_metrics_schema

STORED_DIRECTORY = Path(__file__).parent / "stored" / "1"
ENVELOPE = {"version": 1, "run": "example", "in_sample": False}


def create_validator(*, allow_unknown_keys):
    schema = json.loads(SCHEMA_PATH.read_text())
    for definition in schema["$defs"].values():
        definition["additionalProperties"] = allow_unknown_keys
    return jsonschema.Draft202012Validator(schema)


def read_run_records():
    return [ENVELOPE | record for record in json.loads((STORED_DIRECTORY / "run/metrics.json").read_text())]


def test_schema_file_matches_record_types():
    assert json.loads(SCHEMA_PATH.read_text()) == build_metrics_schema(), "run python tests/support/metrics_schema.py"


@pytest.mark.parametrize("path", ["topics.parquet", "live/topics.parquet"])
def test_schema_declares_every_key_of_stored_topic_records(path):
    messages = pq.read_table(STORED_DIRECTORY / path).to_pylist()
    records = [json.loads(message["value"]) for message in messages if message["topic"].endswith(".metrics")]
    assert {record["kind"] for record in records} == {"window", "total", "detail", "about", "progress"}
    validator = create_validator(allow_unknown_keys=False)
    for record in records:
        validator.validate(record)


def test_schema_declares_every_key_of_stored_run_records():
    validator = create_validator(allow_unknown_keys=False)
    assert {validator.is_valid(record) for record in read_run_records()} == {True}


def test_schema_accepts_keys_added_within_a_version():
    assert jsonschema.Draft202012Validator(build_metrics_schema()).is_valid(read_run_records()[0] | {"new_key": 1})


@pytest.mark.parametrize("override", [{"version": 2}, {"position": -1}, {"side": "sellers"}, {"figures": {"picp": 1}}])
def test_schema_rejects_invalid_record(override):
    total_record = next(record for record in read_run_records() if record["kind"] == "total")
    assert not create_validator(allow_unknown_keys=True).is_valid(total_record | override)
