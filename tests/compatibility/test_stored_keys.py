"""Every key of every stored record is read, kept and written again under the same name."""

import json
import zlib

import pytest
from pydantic import TypeAdapter, ValidationError
from stored_samples import STORED_DIRECTORY, read_stored_records

from bidreplay import replay
from bidreplay.agents.state.schema import StepState
from bidreplay.models.storage import ModelManifest
from bidreplay.replay.transport import wire

SAMPLE_DIRECTORY = STORED_DIRECTORY / "1"
STATE_ADAPTER = TypeAdapter(StepState)


def read_records(*roles):
    paths = [SAMPLE_DIRECTORY / "topics.parquet", SAMPLE_DIRECTORY / "live/topics.parquet"]
    return [record for path in paths for role in roles for record in read_stored_records(path, role)]


def read_snapshots():
    records = [record for record in read_records("state") if record["key"].startswith((b"settle/", b"sum/"))]
    return [zlib.decompress(record["value"]) for record in records]


def assert_preserved(stored, written, path=""):
    """Assert that `written` has every key and value of `stored`. It may have more keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in written, f"{path}.{key} was lost"
            assert_preserved(value, written[key], f"{path}.{key}")
    elif path.endswith(".roles"):
        assert set(written) == set(stored)
    elif isinstance(stored, list):
        # A bidder's accumulators are a list, to which later versions append.
        assert len(written) >= len(stored) if ".bidders." in path or ".full." in path else len(written) == len(stored)
        for index, (value, written_value) in enumerate(zip(stored, written, strict=False)):
            assert_preserved(value, written_value, f"{path}[{index}]")
    else:
        assert written == stored, path


def describe_migrated_tracker(stored):
    """Return what must survive of the event-time state of version 1, which is migrated to watermarks."""
    partitions = {key: {"time": time, "last_event_time": time} for key, time in stored["reached"].items()}
    return {"closed_before": stored["open_from"], "late_count": stored["late"], "partitions": partitions}


def test_snapshot_round_trip_preserves_every_key():
    snapshots = read_snapshots()
    assert any(b'"best_bid:custom"' in snapshot for snapshot in snapshots)
    for snapshot in snapshots:
        written = STATE_ADAPTER.dump_json(STATE_ADAPTER.validate_json(snapshot))
        stored_state, written_state = json.loads(snapshot), json.loads(written)
        for run in stored_state["runs"].values():
            run["live"]["clock"] = describe_migrated_tracker(run["live"]["clock"])
        assert_preserved(stored_state, written_state)


@pytest.mark.parametrize("key", ["runs", "accounts", "left", "until_moment", "lull", "marks", "as_bid", "feedback"])
def test_snapshot_with_unknown_key_is_rejected(key):
    quoted_key = f'"{key}":'.encode()
    snapshot = next(snapshot for snapshot in read_snapshots() if quoted_key in snapshot)
    with pytest.raises(ValidationError, match="renamed"):
        STATE_ADAPTER.validate_json(snapshot.replace(quoted_key, b'"renamed":'))


def test_wire_round_trip_preserves_every_key_and_payload_type():
    payload_types = set()
    for record in read_records("scored", "settled"):
        run, message = wire.decode_message(record["headers"], record["value"])
        [(headers, value)] = wire.encode_message(run, message)
        assert_preserved(json.loads(record["headers"][0][1]), json.loads(headers[0][1]))
        assert wire.decode_message(headers, value) == (run, message)
        payload_types.add(type(message))
    assert len(payload_types) == 4


def test_model_manifest_round_trip_preserves_every_key():
    stored = (SAMPLE_DIRECTORY / "model/model.json").read_text()
    assert_preserved(json.loads(stored), json.loads(ModelManifest.model_validate_json(stored).model_dump_json()))


def test_topic_fingerprints_match_stored_topic_names(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    replay_topics = replay.topics(model=SAMPLE_DIRECTORY / "model")
    live_topics = replay.topics(SAMPLE_DIRECTORY / "live/experiment.toml", SAMPLE_DIRECTORY / "model", live="auctions")
    assert {record["topic"] for record in read_records("state")} == {replay_topics["state"], live_topics["state"]}
