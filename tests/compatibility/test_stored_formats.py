"""The model directories, run directories and replay topics of every stored version still open completely."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from kafka import KafkaProducer
from kafka_helpers import collect_totals, consume_metrics, wait_for_final_totals, wait_until_ready
from stored_samples import FLOAT_TOLERANCE, VERSION_DIRECTORIES, assert_metrics_match, read_stored_records

from bidreplay import replay
from bidreplay.replay import InputError
from bidreplay.replay.transport.cluster import Cluster

NETWORK_POLICIES = {("floors", "hazard"), ("floors", "paper"), ("bidders", "rar"), ("bidders", "paced")}


@pytest.fixture(params=VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def stored_summary(request):
    """The summary of a stored run. The fixture copies the version's files into the working directory."""
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("run/summary.json").read_text())


def read_records(role):
    return read_stored_records("topics.parquet", role)


def read_run_id():
    return json.loads(read_records("metrics")[0]["value"])["run"]


def restore_topics(broker, prefix, records):
    Cluster(broker.address, prefix).create_topics(replay.topics(model="model", prefix=prefix).get_required_topics())
    with closing(KafkaProducer(bootstrap_servers=broker.address)) as producer:
        for record in records:
            topic = record["topic"].replace("bidreplay", prefix)
            producer.send(topic, record["value"], record["key"], record["headers"]).get(30)


@pytest.mark.training
def test_stored_model_reproduces_stored_run(stored_summary):
    summary = replay.run("logs", model="model")
    assert summary["events"] == stored_summary["events"]
    assert_metrics_match(summary, stored_summary, FLOAT_TOLERANCE, NETWORK_POLICIES)


def test_report_renders_stored_run(stored_summary):
    Path("run/report.html").unlink()
    html = replay.report("run").read_text()
    assert all(name in html for name in [*stored_summary["floors"], *stored_summary["bidders"]])
    assert all(f"{metrics['picp']:.1%}" in html for metrics in stored_summary["floors"].values())


def test_watch_reads_stored_metrics_topic(stored_summary, broker, prefix):
    restore_topics(broker, prefix, read_records("metrics"))
    messages = replay.watch(kafka=broker.address, prefix=prefix, run=read_run_id())
    assert_metrics_match(collect_totals(message.record for message in messages), stored_summary, tolerance=0)


def test_worker_finishes_replay_from_stored_snapshots(stored_summary, broker, prefix, start_worker):
    # The second snapshot of each step is in the middle of the run.
    snapshots = [
        [record for record in read_records("state") if record["key"] == key][1] for key in (b"settle/0", b"sum/0")
    ]
    restore_topics(broker, prefix, [*snapshots, *read_records("scored"), *read_records("settled")])
    wait_until_ready(start_worker("-m", "model", "--only", "settle", "--only", "sum"))
    assert_metrics_match(wait_for_final_totals(broker, prefix, read_run_id()), stored_summary, FLOAT_TOLERANCE)
    first_position = min(record["position"] for record in consume_metrics(broker, prefix))
    assert first_position > 300, "the worker ignored the snapshots and restarted from position 0"


@pytest.mark.parametrize(
    ("filename", "open_directory"),
    [
        ("model/model.json", lambda: replay.run("logs", model="model")),
        ("run/summary.json", lambda: replay.report("run")),
    ],
)
def test_newer_format_version_is_rejected(stored_summary, filename, open_directory):
    path = Path(filename)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 999}))
    with pytest.raises(InputError, match="Upgrade"):
        open_directory()
