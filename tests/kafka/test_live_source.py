"""Changes to a live topic under a running worker: transactions, added partitions, expiry, recreation and backlogs."""

import json
import time
from contextlib import closing

from helpers import wait_until, write_file
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition
from kafka_helpers import (
    consume_metrics,
    consume_topic,
    create_topic,
    send_records,
    wait_for_live_totals,
    wait_until_ready,
)

from bidreplay import replay

EXPERIMENT = """\
[window]
duration = "1s"
grace = "2s"
idle_timeout = "1s"
[floors.flat]
policy = "fixed"
floor = 40
"""


def open_admin(broker):
    return closing(KafkaAdminClient(bootstrap_servers=broker.address))


def delete_all_records(broker, topic):
    with open_admin(broker) as admin:
        admin.delete_records({TopicPartition(topic, 0): -1})


def count_events_in_closed_windows(broker, prefix):
    windows = [record for record in consume_metrics(broker, prefix) if record["kind"] == "window"]
    return sum({record["window"]["index"]: record["window"]["events"] for record in windows}.values())


def test_no_event_is_late_after_a_wrong_clock_an_open_transaction_or_an_added_partition(start_worker, broker, prefix):
    write_file("experiment.toml", EXPERIMENT)
    topic = create_topic(broker, f"{prefix}-auctions", 3)
    wait_until_ready(start_worker("--live", topic))
    send_records(broker, topic, [{"price": 50, "time": time.time() + 7200}] * 16)
    event_count = 0

    def send_events(producers_by_partition, duration_seconds):
        nonlocal event_count
        for _ in range(5 * duration_seconds):
            for partition, producer in producers_by_partition.items():
                value = json.dumps({"price": 50, "time": time.time()}).encode()
                producer.send(topic, value, partition=partition).get(30)
                event_count += 1
            time.sleep(0.2)

    with (
        closing(KafkaProducer(bootstrap_servers=broker.address)) as producer,
        closing(KafkaProducer(bootstrap_servers=broker.address, transactional_id=prefix)) as transactional_producer,
    ):
        transactional_producer.init_transactions()
        transactional_producer.begin_transaction()
        send_events({0: producer, 1: transactional_producer}, 8)
        transactional_producer.commit_transaction()
    with open_admin(broker) as admin:
        admin.create_partitions({topic: 4})
        admin.wait_for_topics([topic])
    with closing(KafkaProducer(bootstrap_servers=broker.address)) as producer:
        send_events({0: producer, 3: producer}, 6)

    progress, _ = wait_for_live_totals(broker, prefix, 16 + event_count)
    assert progress["late"] == 0
    wait_until(lambda: count_events_in_closed_windows(broker, prefix) == event_count, poll_interval=1)


def test_run_continues_after_expired_records_only_if_gaps_are_accepted(start_worker, broker, prefix):
    write_file("experiment.toml", EXPERIMENT)
    topic = create_topic(broker, f"{prefix}-auctions")
    worker = wait_until_ready(start_worker("--live", topic))
    send_records(broker, topic, [{"price": 50}] * 10)
    wait_for_live_totals(broker, prefix, 10)
    worker.terminate()
    assert worker.wait(30) == 0
    send_records(broker, topic, [{"price": 50}] * 3)
    delete_all_records(broker, topic)
    send_records(broker, topic, [{"price": 50}] * 5)

    worker = start_worker("--live", topic, "--only", "score")
    assert worker.wait(60) == 1
    message = worker.stderr.read()
    assert "offsets 10 to 12 of partition 0" in message
    assert "--accept-gaps" in message

    # After a long outage, the last records of the internal topics have expired too.
    topics = replay.topics("experiment.toml", live=topic, prefix=prefix)
    for role in ("scored", "settled"):
        send_records(broker, topics[role], [b"unread"])
        delete_all_records(broker, topics[role])
    start_worker("--live", topic, "--accept-gaps")
    progress, _ = wait_for_live_totals(broker, prefix, 15)
    assert (progress["events"]["read"], progress["expired"]) == (15, 3)


def test_worker_exits_when_its_topic_is_recreated(start_worker, broker, prefix):
    write_file("experiment.toml", EXPERIMENT)
    topic = create_topic(broker, f"{prefix}-auctions")
    worker = wait_until_ready(start_worker("--live", topic))
    send_records(broker, topic, [{"price": 50}] * 10)
    wait_for_live_totals(broker, prefix, 10)
    with open_admin(broker) as admin:
        admin.delete_topics([topic])
        wait_until(lambda: topic not in admin.list_topics())
    send_records(broker, create_topic(broker, topic), [{"price": 50}] * 30)
    assert worker.wait(60) == 2
    assert "it was recreated" in worker.stderr.read()


def test_sigterm_stops_a_worker_during_a_backlog_of_many_windows(start_worker, broker, prefix):
    floors = "".join(f'[floors.f{index}]\npolicy = "fixed"\nfloor = {index}\n' for index in range(50))
    write_file("experiment.toml", EXPERIMENT + floors)
    topic = create_topic(broker, f"{prefix}-auctions")
    send_records(broker, topic, [{"price": 50, "time": 1_700_000_000 + second} for second in range(7200)])
    worker = wait_until_ready(start_worker("--live", topic, "--start", "beginning", "--no-decisions"))
    settled_topic = replay.topics("experiment.toml", live=topic, prefix=prefix)["settled"]
    wait_until(lambda: consume_topic(broker, settled_topic), poll_interval=0.5)
    worker.terminate()
    assert worker.wait(30) == 0
