"""A live run that an earlier version started continues with its budgets and totals."""

import hashlib
import json
import shutil
import zlib
from contextlib import closing

import numpy as np
import pytest
from kafka import KafkaAdminClient, KafkaProducer
from kafka_helpers import collect_totals, consume_json, create_topic, wait_for_live_totals, wait_until_ready
from stored_samples import (
    FLOAT_TOLERANCE,
    VERSION_DIRECTORIES,
    assert_metrics_match,
    assert_values_match,
    read_stored_records,
)

from bidreplay import replay
from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.base import ConsumerRecord
from bidreplay.agents.steps.live_scorer import LiveScorer
from bidreplay.agents.steps.live_settle import LiveSettleStep
from bidreplay.agents.steps.replay import AggregateStep
from bidreplay.replay.experiment_loader import load_experiment_and_model
from bidreplay.replay.ingest.stream import LiveReader, SourceRecords
from bidreplay.replay.transport.cluster import Cluster

EXPERIMENT_PATH = "live/experiment.toml"
SOURCE_TOPIC = "auctions"
CHECKPOINT_POSITION = 750
"""The number of events that the first checkpoints include. It falls inside a window."""
NETWORK_POLICIES = {("floors", "hazard"), ("bidders", "paced"), ("bidders", "custom")}
"""The custom bidder is listed because its expected clicks use the click network."""


@pytest.fixture(autouse=True, params=VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def _copy_stored_version(request, _use_temp_directory):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


@pytest.fixture
def plan_cache():
    return PlanCache(*load_experiment_and_model(EXPERIMENT_PATH, "model"))


@pytest.fixture
def source_topic(broker):
    """The live topic. Its name is part of the stored fingerprint, so it cannot be unique to a test."""
    yield create_topic(broker, SOURCE_TOPIC)
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        admin.delete_topics([SOURCE_TOPIC])


def read_records(role):
    return read_stored_records("live/topics.parquet", role)


def read_json_values(role):
    return [json.loads(record["value"]) for record in read_records(role)]


def read_first_state_record(key):
    return next(record for record in read_records("state") if record["key"] == key)


def read_first_snapshot(key):
    record = read_first_state_record(key)
    [(_, header)] = record["headers"]
    return Snapshot(json.loads(header)["offset"], zlib.decompress(record["value"]))


def read_consumer_records(role):
    return [
        ConsumerRecord(record["offset"], record["timestamp"] / 1000, record["headers"], record["value"])
        for record in read_records(role)
    ]


def resume_settle_step(plan_cache):
    """Restore the settle step from its first snapshot, and return its outputs for the remaining stored records."""
    snapshot = read_first_snapshot(b"settle/0")
    step = LiveSettleStep(plan_cache, snapshot)
    outputs = [step.apply_records([record]) for record in read_consumer_records("scored")[snapshot.offset :]]
    return [*outputs, step.flush_output()]


def test_settle_step_reproduces_stored_decisions_with_all_their_keys(plan_cache):
    decisions = [json.loads(value) for output in resume_settle_step(plan_cache) for value in output.decisions]
    stored_decisions = read_json_values("decisions")[CHECKPOINT_POSITION:]
    assert len(stored_decisions) == 751
    for decision, stored_decision in zip(decisions, stored_decisions, strict=True):
        assert_values_match(decision, stored_decision, tolerance=0)


@pytest.mark.parametrize("settled_by", ["stored version", "current version"])
def test_aggregate_step_reproduces_stored_windows_and_totals(plan_cache, settled_by):
    snapshot = read_first_snapshot(b"sum/0")
    records = read_consumer_records("settled")[snapshot.offset :]
    if settled_by == "current version":
        settled_records = [record for output in resume_settle_step(plan_cache) for record in output.records]
        records = [
            ConsumerRecord(offset, records[0].timestamp_seconds, record.headers, record.value)
            for offset, record in enumerate(settled_records, snapshot.offset)
        ]
    output = AggregateStep(plan_cache, snapshot).apply_records(records)

    metrics = [json.loads(record.value) for record in output.records]
    stored_metrics = [record for record in read_json_values("metrics") if record["position"] > CHECKPOINT_POSITION]
    assert_metrics_match(collect_totals(metrics), collect_totals(stored_metrics), FLOAT_TOLERANCE)
    for kind in ("window", "progress"):
        stored_records = [record for record in stored_metrics if record["kind"] == kind]
        actual_records = [record for record in metrics if record["kind"] == kind]
        assert stored_records
        for record, stored_record in zip(actual_records, stored_records, strict=True):
            assert_values_match(record, stored_record, FLOAT_TOLERANCE)


def test_scorer_writes_every_key_of_stored_rejected_record(plan_cache):
    [stored_rejection] = read_json_values("rejected")
    source_record = read_records(SOURCE_TOPIC)[stored_rejection["source"]["offset"]]
    reader = LiveReader(SOURCE_TOPIC, plan_cache.experiment, plan_cache.model_info)
    scorer = LiveScorer(plan_cache, reader, stored_rejection["run"], SOURCE_TOPIC)
    partitions, offsets, timestamps = np.array([[0], [source_record["offset"]], [source_record["timestamp"]]])
    scored = scorer.score_records(SourceRecords(partitions, offsets, timestamps, [source_record["value"]]))
    [value] = scored.rejected_values
    rejection = json.loads(value)
    assert "JSON" in rejection["reason"]  # Its wording is not part of the format.
    assert_values_match(rejection, stored_rejection | {"reason": rejection["reason"]}, tolerance=0)


def restore_first_checkpoints(broker, topics):
    """Fill the topics as they were at the first checkpoints, with all source records. Return the run id.

    The broker assigns topic ids, so the two stored values that derive from them are replaced.
    """
    cluster = Cluster(broker.address, topics.prefix)
    cluster.create_topics(topics.get_required_topics())
    state_topic_digest = hashlib.sha256(cluster.describe_topic(topics["state"]).id.encode()).hexdigest()
    stored_run_id = read_json_values("decisions")[0]["run"]
    run_id = stored_run_id[:-6] + state_topic_digest[:6]
    stored_source_id = json.loads(read_first_snapshot(b"intake/begun").state)["source_id"]
    source_id = cluster.describe_topic(SOURCE_TOPIC).id

    def replace_ids(data):
        return data.decode().replace(stored_run_id, run_id).replace(stored_source_id, source_id).encode()

    records = read_records(SOURCE_TOPIC)
    records += read_records("scored")[: read_first_snapshot(b"settle/0").offset]
    records += read_records("settled")[: read_first_snapshot(b"sum/0").offset]
    for key in (b"intake/begun", b"intake/0", b"settle/0", b"sum/0"):
        value = zlib.compress(replace_ids(read_first_snapshot(key).state))
        records.append(read_first_state_record(key) | {"value": value})
    with closing(KafkaProducer(bootstrap_servers=broker.address)) as producer:
        futures = []
        for record in records:
            topic = record["topic"].replace("bidreplay", topics.prefix)
            headers = [(name, replace_ids(value)) for name, value in record["headers"]]
            futures.append(producer.send(topic, record["value"], record["key"], headers))
        for future in futures:
            future.get(30)
    return run_id


@pytest.mark.training
def test_worker_continues_stored_live_run_with_its_budgets_and_totals(source_topic, broker, prefix, start_worker):
    topics = replay.topics(EXPERIMENT_PATH, "model", live=source_topic, prefix=prefix)
    run_id = restore_first_checkpoints(broker, topics)
    wait_until_ready(start_worker("-m", "model", "--live", source_topic, config=EXPERIMENT_PATH))
    progress, totals = wait_for_live_totals(broker, prefix, len(read_records(SOURCE_TOPIC)))

    assert progress["run"] == run_id
    assert progress["events"] == {"read": 1502, "replayed": 1501, "filtered": 0, "rejected": 1}
    assert progress["late"] == 1
    stored_totals = collect_totals(read_json_values("metrics"))
    # Version 1 counted a floor of 0 as a certain sale where the log shows no bid.
    del stored_totals["floors"]["hazard"]["fill"]["low"], stored_totals["floors"]["hazard"]["undetermined"]
    assert_metrics_match(totals, stored_totals, FLOAT_TOLERANCE, NETWORK_POLICIES)
    for key in ("budget", "spend", "impressions", "clicks"):
        assert totals["bidders"]["custom"][key] == stored_totals["bidders"]["custom"][key]

    def select_custom_decisions(decisions):
        return [(record["position"], record["floors"]["custom"], record["bids"]["custom"]) for record in decisions]

    expected_decisions = select_custom_decisions(read_json_values("decisions")[CHECKPOINT_POSITION:])
    assert select_custom_decisions(consume_json(broker, topics["decisions"])) == expected_decisions
