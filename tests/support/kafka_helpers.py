"""Plain Kafka clients, with which tests produce input and inspect what the product has written."""

import json
import select
from contextlib import closing

from helpers import wait_until
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

SIDES = ("floors", "bidders", "baselines")
METRICS_POLL_INTERVAL_SECONDS = 0.3


def wait_until_ready(process):
    """Wait until `bidreplay serve` prints its "Serving" line, and return `process`."""
    assert select.select([process.stderr], [], [], 120)[0], "the worker printed nothing within 120 s"
    line = process.stderr.readline()
    while "Retrying in" in line:  # The broker may still be recovering from a restart.
        line = process.stderr.readline()
    assert line.startswith("Serving"), line + process.stderr.read()
    return process


def create_topic(broker, topic, partitions=1):
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        admin.create_topics({topic: {"num_partitions": partitions}})
        admin.wait_for_topics([topic])
    return topic


def send_records(broker, topic, values, partition=0, **producer_config):
    """Send `values` and wait for their acknowledgments. A dict is encoded as JSON."""
    with closing(KafkaProducer(bootstrap_servers=broker.address, **producer_config)) as producer:
        encoded_values = (json.dumps(value).encode() if isinstance(value, dict) else value for value in values)
        futures = [producer.send(topic, value, key=b"k", partition=partition) for value in encoded_values]
        for future in futures:
            future.get(30)


def consume_topic(broker, topic, partition=0):
    """Return every record that a partition currently has."""
    topic_partition = TopicPartition(topic, partition)
    with closing(KafkaConsumer(bootstrap_servers=broker.address, fetch_max_wait_ms=20)) as consumer:
        consumer.assign([topic_partition])
        consumer.seek_to_beginning()
        end_offset = consumer.end_offsets([topic_partition])[topic_partition]
        records = []
        while consumer.position(topic_partition) < end_offset:
            records += consumer.poll(100).get(topic_partition, [])
        return records


def consume_json(broker, topic):
    return [json.loads(record.value) for record in consume_topic(broker, topic)]


def consume_metrics(broker, prefix):
    return consume_json(broker, f"{prefix}.metrics")


def collect_totals(metrics_records):
    """Return the metrics of each policy's last "total" record, in the structure of `select_policy_metrics`."""
    totals = {side: {} for side in SIDES}
    for record in metrics_records:
        if record["kind"] == "total":
            totals.setdefault(record["side"], {})[record["policy"]] = record["figures"]
    return totals


def select_policy_metrics(summary):
    return {side: summary[side] for side in (*SIDES, "portfolios") if side in SIDES or summary.get(side)}


def wait_for_final_totals(broker, prefix, run_id):
    """Wait until the replay `run_id` has finished, and return its totals."""

    def consume_final_records():
        return [record for record in consume_metrics(broker, prefix) if record["run"] == run_id and record.get("final")]

    def has_finished():
        return any(record["kind"] == "progress" for record in consume_final_records())

    wait_until(has_finished, poll_interval=METRICS_POLL_INTERVAL_SECONDS)
    return collect_totals(consume_final_records())


def wait_for_live_totals(broker, prefix, read_count, timeout=90):
    """Wait until a live run has read `read_count` records, and return its latest progress record and totals."""

    def has_read_enough():
        progress_records = (record for record in consume_metrics(broker, prefix) if record["kind"] == "progress")
        return any(record["events"]["read"] >= read_count for record in progress_records)

    wait_until(has_read_enough, timeout, poll_interval=METRICS_POLL_INTERVAL_SECONDS)
    records = consume_metrics(broker, prefix)
    progress_records = (record for record in records if record["kind"] == "progress")
    progress = max(progress_records, key=lambda record: record["events"]["read"])
    return progress, collect_totals(
        record for record in records if (record["run"], record["position"]) == (progress["run"], progress["position"])
    )
