"""Live traffic through a real broker."""

import json
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from urllib.request import urlopen

import jsonschema
import numpy as np
import pytest
from helpers import CLI_COMMAND, read_decisions, run_cli, wait_until, write_file, write_rows
from kafka import KafkaAdminClient, KafkaProducer
from kafka_helpers import (
    consume_json,
    consume_metrics,
    create_topic,
    select_policy_metrics,
    send_records,
    wait_for_live_totals,
    wait_until_ready,
)
from local_broker import find_free_port
from prometheus_client.parser import text_string_to_metric_families

from bidreplay import replay

PROJECT_DIRECTORY = Path(__file__).parents[2]
POLICIES = """\
[floors.flat]
policy = "fixed"
floor = 40
[bidders.b]
policy = "linear"
value_per_click = 1
budget = 2
"""
START_SECONDS = 1_700_000_040
"""A Unix time at the start of a minute."""


def create_event(price=50, **fields):
    """Return an event on which the bidder of `POLICIES` bids 60."""
    return {"price": price, "pctr": 0.06, "click": 0} | fields


@pytest.fixture
def source_topic(broker, prefix):
    return create_topic(broker, f"{prefix}-auctions")


def assert_matches_metrics_schema(records):
    schema = json.loads((PROJECT_DIRECTORY / "docs/metrics.schema.json").read_text())
    # The published schema allows new keys, but it must list every key that is written today.
    for definition in schema["$defs"].values():
        if "properties" in definition:
            definition["additionalProperties"] = False
    validator = jsonschema.Draft202012Validator(schema)
    for record in records:
        validator.validate(record)


def scrape_samples(port):
    """Return each Prometheus sample's value by its name and its label values, in label order and without `run`."""
    with urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = {}
    for family in families:
        for sample in family.samples:
            label_values = [value for name, value in sorted(sample.labels.items()) if value and name != "run"]
            samples[sample.name, *label_values] = sample.value
    return samples


def consume_run_coverages(broker, prefix):
    """Return the latest position and PICP of the floor "flat" for each run, sorted."""
    latest_by_run = {}
    for record in consume_metrics(broker, prefix):
        if record["kind"] == "total" and record["policy"] == "flat":
            latest_by_run[record["run"]] = (record["position"], record["figures"]["picp"])
    return sorted(latest_by_run.values())


def test_live_run_matches_local_run_on_real_log(
    week_logs, week_model, experiment_directory, source_topic, start_worker, broker, prefix
):
    experiment_path = experiment_directory / "week.toml"
    wait_until_ready(start_worker("-m", week_model, "--live", source_topic, config=experiment_path))
    assert run_cli("publish", week_logs[1], "--kafka", broker.address, "--live", source_topic).returncode == 0
    local_summary = replay.run(week_logs[1], experiment_path, week_model)
    progress, totals = wait_for_live_totals(broker, prefix, 6000)
    assert progress["events"] == local_summary["events"]
    assert totals == select_policy_metrics(local_summary)
    live_decisions = [
        (decision["id"], decision["source"]["offset"], decision["floors"]["paper"], decision["bids"]["rap"])
        for decision in consume_json(broker, f"{prefix}.decisions")
    ]
    local_rows = read_decisions(local_summary).to_pylist()
    assert live_decisions == [(row["id"], row["position"], row["floor:paper"], row["bid:rap"]) for row in local_rows]
    assert_matches_metrics_schema(consume_metrics(broker, prefix))


def test_live_run_matches_local_run_with_default_policies_and_time_windows(
    publisher_logs, publisher_model, start_worker, broker, prefix
):
    write_file("experiment.toml", '[window]\nduration = "1h"\n[floors.a]\n[bidders.b]\nbudget = "1/8"')
    log = write_file("log.csv", "".join(publisher_logs[1].read_text().splitlines(keepends=True)[:9001]))
    topic = f"{prefix}-auctions"
    replay.publish(log, kafka=broker.address, live=topic)
    wait_until_ready(start_worker("-m", publisher_model, "--live", topic, "--start", "beginning"))
    local_summary = replay.run(log, "experiment.toml", publisher_model)
    progress, totals = wait_for_live_totals(broker, prefix, 9000)
    assert progress["late"] == 0
    assert totals == select_policy_metrics(local_summary)
    assert_matches_metrics_schema(consume_metrics(broker, prefix))


def test_each_event_has_one_decision_within_budget_after_crash_with_several_partitions(start_worker, broker, prefix):
    write_file("experiment.toml", '[window]\nduration = "1s"\n' + POLICIES)
    rng = np.random.default_rng(0)
    topic = create_topic(broker, f"{prefix}-auctions", 5)
    rows = [create_event(rng.integers(1, 99), id=index, time=START_SECONDS * 1000 + index) for index in range(6000)]
    workers = [start_worker("--live", topic), start_worker("--live", topic)]
    for worker in workers:
        wait_until_ready(worker)
    options = ["--kafka", broker.address, "--live", topic, "--speed", "1"]
    with subprocess.Popen([*CLI_COMMAND, "publish", write_rows("log.csv", rows), *options]):
        wait_until(lambda: len(consume_json(broker, f"{prefix}.decisions")) > 1500)
        workers[0].kill()
    progress, totals = wait_for_live_totals(broker, prefix, 6000)
    assert (progress["events"]["replayed"], progress["late"]) == (6000, 0)

    decisions_by_id = defaultdict(set)
    for decision in consume_json(broker, f"{prefix}.decisions"):
        decisions_by_id[int(decision["id"])].add(json.dumps(decision))
    distinct_counts = {event_id: len(decisions) for event_id, decisions in decisions_by_id.items()}
    assert distinct_counts == dict.fromkeys(range(6000), 1)

    spend_nanos_by_window = Counter()
    for event_id, [decision_json] in decisions_by_id.items():
        bid = json.loads(decision_json)["bids"]["b"] or 0
        spend_nanos_by_window[event_id // 1000] += round(bid * 1e6) if bid >= rows[event_id]["price"] else 0
    assert 1.9e9 < min(spend_nanos_by_window.values()) <= max(spend_nanos_by_window.values()) <= 2e9
    assert totals["bidders"]["b"]["spend"] == spend_nanos_by_window.total() / 1e9


def test_invalid_records_are_rejected_without_affecting_valid_ones(source_topic, start_worker, broker, prefix):
    mapping = '[log]\nwhere = "CAST(site AS INT) > 0"\n[log.columns]\nprice = "\\"win.cpm\\" * 10"\nid = "Request.ID"\n'
    write_file("experiment.toml", mapping + POLICIES)

    def create_record(event_id, cpm, site="1"):
        return {"request": {"id": event_id}, "Win": {"CPM": cpm}, "site": site, "pctr": 0.06}

    send_records(broker, source_topic, [create_record("before the start offset", 1)])
    wait_until_ready(start_worker("--live", source_topic))
    invalid_records = [
        *((value, "not a JSON object") for value in [b"{broken", b"[1]", b"\xff\x00", b"", b"[" * 5000]),
        (create_record("x" * 600_000, 1), "bytes long"),
        (create_record("n", -1), "negative"),
        (create_record("n", "cheap"), "not a number"),
        (create_record("n", 1, site="unknown"), "fails on"),
        ({"other": 1}, "none of the fields"),
    ]
    values = [
        create_record('a"\n', 5),
        *(value for value, _ in invalid_records),
        create_record("b", "3.5"),
        create_record("no outcome", None),
        create_record("filtered", 5, site=0),
        None,
    ]
    send_records(broker, source_topic, values, compression_type="gzip")

    progress, totals = wait_for_live_totals(broker, prefix, 15)
    assert progress["events"] == {"read": 15, "replayed": 3, "filtered": 2, "rejected": 10}
    assert (totals["floors"]["flat"]["picp"], totals["floors"]["flat"]["undetermined"]) == (0.5, 1)
    assert totals["bidders"]["b"]["undetermined"] == 1
    bids = [(decision["id"], decision["bids"]) for decision in consume_json(broker, f"{prefix}.decisions")]
    assert bids == [(event_id, {"b": 60}) for event_id in ('a"\n', "b", "no outcome")]

    rejections = sorted(consume_json(broker, f"{prefix}.rejected"), key=lambda record: record["source"]["offset"])
    for offset, (rejection, (_, reason)) in enumerate(zip(rejections, invalid_records, strict=True), start=2):
        assert rejection["source"] == {"topic": source_topic, "partition": 0, "offset": offset}
        assert reason in rejection["reason"]
    assert rejections[0]["record"] == "{broken"


@pytest.mark.parametrize("is_sent_before_start", [True, False])
def test_worker_exits_when_topic_is_not_json(source_topic, start_worker, broker, is_sent_before_start):
    write_file("experiment.toml", POLICIES)
    worker = None if is_sent_before_start else wait_until_ready(start_worker("--live", source_topic))
    send_records(broker, source_topic, [b"\x00\x00\x00\x00\x07avro"] * 20)
    worker = worker or start_worker("--live", source_topic)
    assert worker.wait(30) == 2
    assert "is not JSON" in worker.stderr.read()


def test_window_closes_when_idle_and_prometheus_reports_next_window(source_topic, start_worker, broker, prefix):
    write_file("experiment.toml", '[window]\nduration = "1m"\ngrace = "1s"\n' + POLICIES)
    port = find_free_port()
    wait_until_ready(start_worker("--live", source_topic, "--metrics-port", port, "--no-decisions"))

    def consume_window_event_counts():
        records = consume_metrics(broker, prefix)
        window_records = [record for record in records if record["kind"] == "window" and record["policy"] == "flat"]
        return [record["window"]["events"] for record in window_records]

    future_outlier = create_event(time=START_SECONDS + 10**9)
    first_events = [create_event(time=START_SECONDS + 58)] * 10 + [future_outlier]
    first_events += [create_event(30, time=START_SECONDS + 58)] * 10
    send_records(broker, source_topic, first_events)
    wait_until(consume_window_event_counts)
    assert consume_window_event_counts() == [20]

    late_event = create_event(time=START_SECONDS + 59)
    next_events = [create_event(time=START_SECONDS + 61)] * 19 + [create_event(20, time=START_SECONDS + 62)]
    send_records(broker, source_topic, [late_event, b"?", *next_events])
    progress, totals = wait_for_live_totals(broker, prefix, 43)
    assert (progress["events"]["replayed"], progress["late"], totals["bidders"]["b"]["impressions"]) == (42, 2, 40)

    wait_until(lambda: scrape_samples(port).get(("bidreplay_run_records", "read")) == 43)
    expected_samples = {
        ("bidreplay_healthy",): 1,
        ("bidreplay_lag_records", "0", "score"): 0,
        ("bidreplay_events_total", "settle"): 42,
        ("bidreplay_rejected_total",): 1,
        ("bidreplay_run_records", "late"): 2,
        ("bidreplay_latency_seconds_count",): 42,
        ("bidreplay_picp", "flat", "window", "floors"): 0.95,
        ("bidreplay_corp", "flat", "window", "floors"): 38,
        ("bidreplay_fill", "low", "flat", "total", "floors"): 31 / 42,
        ("bidreplay_spend", "b", "window", "bidders"): 1.2,
        ("bidreplay_budget_left", "b", "window", "bidders"): 0.8,
        ("bidreplay_prices", "exact", "b", "total", "bidders"): 1,
    }
    assert {key: scrape_samples(port)[key] for key in expected_samples} == expected_samples
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        assert f"{prefix}.decisions" not in admin.list_topics()


def test_example_consumer_prints_closed_window(source_topic, start_worker, broker, prefix):
    write_file("experiment.toml", "[window]\nevents = 2\n" + POLICIES)
    send_records(broker, source_topic, [create_event(50), create_event(30)])
    wait_until_ready(start_worker("--live", source_topic, "--start", "beginning"))
    wait_for_live_totals(broker, prefix, 2)
    command = [sys.executable, PROJECT_DIRECTORY / "examples/consume_metrics.py", broker.address, f"{prefix}.metrics"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        first_line = process.stdout.readline()
        process.kill()
    assert first_line.split()[1:] == ["0", "flat", "0.5"]


def test_experiments_have_separate_runs_and_skip_aborted_transactions(source_topic, start_worker, broker, prefix):
    write_file("experiment.toml", POLICIES)
    write_file("other.toml", POLICIES.replace("40", "60"))
    for worker in [start_worker("--live", source_topic), start_worker("--live", source_topic, config="other.toml")]:
        wait_until_ready(worker)
    with closing(KafkaProducer(bootstrap_servers=broker.address, transactional_id=prefix)) as producer:
        producer.init_transactions()
        for end_transaction in (producer.abort_transaction, producer.commit_transaction):
            producer.begin_transaction()
            producer.send(source_topic, json.dumps(create_event()).encode()).get(10)
            end_transaction()
    wait_until(lambda: consume_run_coverages(broker, prefix) == [(1, 0), (1, 1)])


def test_run_resumes_after_restart_until_its_topics_are_removed(source_topic, start_worker, broker, prefix):
    write_file("experiment.toml", POLICIES)
    write_file("other.toml", POLICIES.replace("40", "60"))
    options = ["-c", "experiment.toml", "--live", source_topic, "--kafka", broker.address, "--prefix", prefix]
    worker = start_worker("--live", source_topic)
    wait_until_ready(start_worker("--live", source_topic, config="other.toml"))
    wait_until_ready(worker)
    send_records(broker, source_topic, [create_event()])
    wait_until(lambda: consume_run_coverages(broker, prefix) == [(1, 0), (1, 1)])
    assert "Stop them first" in run_cli("topics", *options, "--remove").stderr

    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    send_records(broker, source_topic, [create_event()] * 2)
    restarted_worker = wait_until_ready(start_worker("--live", source_topic))
    wait_until(lambda: consume_run_coverages(broker, prefix) == [(3, 0), (3, 1)])

    restarted_worker.terminate()
    restarted_worker.wait(30)
    assert run_cli("topics", *options, "--remove").stdout.count("Removed") == 3
    wait_until_ready(start_worker("--live", source_topic))
    send_records(broker, source_topic, [create_event()])
    wait_until(lambda: consume_run_coverages(broker, prefix) == [(1, 1), (3, 1), (4, 0)])


def test_worker_suggests_similar_name_and_creates_nothing_when_topic_is_missing(source_topic, start_worker, broker):
    write_file("experiment.toml", POLICIES)
    worker = start_worker("--live", source_topic + "z")
    assert worker.wait(30) == 2
    assert f'Did you mean "{source_topic}"' in worker.stderr.read()
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        assert source_topic + "z" not in admin.list_topics()
