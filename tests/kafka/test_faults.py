"""Injects seeded faults into workers and a real broker, and compares the results with a local run.

By default each fault is injected once in each mode. BIDREPLAY_FAULTS sets the number of faults in each mode, and
BIDREPLAY_SEED sets the seed.
"""

import itertools
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from helpers import get_comparable_summary, read_decisions, read_windows, wait_until, write_file, write_rows
from kafka import KafkaAdminClient, KafkaProducer
from kafka.admin import ConfigResource, ConfigResourceType
from kafka_helpers import (
    consume_json,
    consume_topic,
    create_topic,
    select_policy_metrics,
    send_records,
    wait_for_final_totals,
    wait_for_live_totals,
    wait_until_ready,
)
from local_broker import LocalBroker

from bidreplay import agents, replay

pytestmark = pytest.mark.training

STEP_NAMES = ["score", "settle", "sum"]
EVENTS_PER_LOG = 4000
FAULTS_PER_LOG = 2
EXPERIMENT = """\
[window]
events = 700
[floors.calibrated]
policy = "quantile"
by = ["slot"]
calibrate = true
[bidders.paced]
budget = "1/4"
shade = false
[bidders.rap]
policy = "rap"
budget = "1/4"
"""


class FaultInjector:
    """Runs one worker for each step, and publishes logs to them while it injects faults."""

    def __init__(self, broker, start_worker, topics):
        self.broker = broker
        self.topics = topics
        self.rng = random.Random(int(os.environ.get("BIDREPLAY_SEED", 0)))
        live_options = ["--live", topics.source] if topics.is_live else []
        self.start_process = partial(start_worker, "-m", "model", *live_options, kafka=broker.address)
        self.starting_workers = []
        self.workers = {step_name: self.start_worker("--only", step_name) for step_name in STEP_NAMES}
        self.extra_worker = None
        self.wait_for_workers()

    def publish_logs(self):
        """Publish consecutive logs until every fault has been injected, and yield each log's path and run id."""
        for log_index, faults in enumerate(itertools.batched(self.select_faults(), FAULTS_PER_LOG, strict=False), 1):
            log_path = write_rows(f"log-{log_index}.csv", generate_rows(log_index))
            yield log_path, self.publish_with_faults(log_path, faults)

    def select_faults(self):
        fault_types = [partial(self.kill_worker, step_name) for step_name in STEP_NAMES]
        fault_types += [
            self.toggle_extra_worker,
            self.suspend_worker,
            self.restart_broker,
            self.duplicate_records,
            self.compact_state_topic,
        ]
        fault_count = int(os.environ.get("BIDREPLAY_FAULTS", 0)) or len(fault_types)
        faults = list(itertools.islice(itertools.cycle(fault_types), fault_count))
        self.rng.shuffle(faults)
        return faults

    def publish_with_faults(self, log_path, faults):
        task_names = set()
        with ThreadPoolExecutor() as executor:
            future = executor.submit(
                replay.publish,
                log_path,
                model="model",
                kafka=self.broker.address,
                live=self.topics.source,
                prefix=self.topics.prefix,
                speed=1,
                patience=90,
                progress=lambda task_name, done, total: task_names.add(task_name),
            )
            wait_until(lambda: "Publishing" in task_names or future.done())
            for inject_fault in faults:
                time.sleep(self.rng.uniform(0.5, 2))
                inject_fault()
        run_id, _ = future.result()
        return run_id

    def start_worker(self, *options):
        worker = self.start_process(*options)
        self.starting_workers.append(worker)
        return worker

    def wait_for_workers(self):
        for worker in self.starting_workers:
            if worker in (self.extra_worker, *self.workers.values()):
                wait_until_ready(worker)
        self.starting_workers.clear()

    def assert_workers_running(self):
        assert {name: worker.poll() for name, worker in self.workers.items()} == dict.fromkeys(STEP_NAMES)

    def kill_worker(self, step_name):
        self.workers[step_name].kill()
        self.workers[step_name] = self.start_worker("--only", step_name)

    def toggle_extra_worker(self):
        if self.extra_worker is None:
            self.extra_worker = self.start_worker()
        else:
            self.extra_worker.terminate()
            self.extra_worker = None

    def suspend_worker(self):
        """Suspend a worker beyond its session timeout while a replacement takes over, and then resume it briefly."""
        step_name = self.rng.choice(STEP_NAMES)
        suspended_worker = self.workers[step_name]
        self.workers[step_name] = self.start_worker("--only", step_name)
        suspended_worker.send_signal(signal.SIGSTOP)
        time.sleep(9)
        suspended_worker.send_signal(signal.SIGCONT)
        time.sleep(2)
        suspended_worker.terminate()

    def restart_broker(self):
        self.wait_for_workers()  # By design, a worker exits if the broker is down during its startup.
        self.broker.kill()
        self.broker.start()

    def duplicate_records(self):
        topic_names = [spec.name for spec in self.topics.internal if spec.name != self.topics["state"]]
        with closing(KafkaProducer(bootstrap_servers=self.broker.address)) as producer:
            for topic in topic_names:
                records = consume_topic(self.broker, topic)
                for record in self.rng.sample(records, min(len(records), 20)):
                    producer.send(topic, record.value, headers=record.headers, partition=0).get(30)

    def compact_state_topic(self):
        """Force a compaction, and then kill a stateful worker so that its replacement reads the compacted topic."""
        topic = self.topics["state"]
        config = {"segment.ms": "500", "min.cleanable.dirty.ratio": "0"}
        with closing(KafkaAdminClient(bootstrap_servers=self.broker.address)) as admin:
            admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, topic, config)])

        def is_compacted():
            send_records(self.broker, topic, [b"rolls the segment"])
            records = consume_topic(self.broker, topic)
            return len(records) <= records[-1].offset

        wait_until(is_compacted, poll_interval=0.6)
        self.kill_worker(self.rng.choice(["settle", "sum"]))


def generate_rows(log_index):
    """Return the rows of a log that continues the log with the previous index, at one event per millisecond."""
    rng = np.random.default_rng(log_index)
    rows = []
    for index in range(EVENTS_PER_LOG):
        slot = rng.integers(5)
        price = rng.integers(1, 50 + 20 * slot)
        rows.append(
            {
                "time": 1_700_000_000_000 + log_index * EVENTS_PER_LOG + index,
                "slot": slot,
                "floor": 20,
                "price": price,
                "sold": int(price >= 20),
                "pctr": round(rng.random() / 10, 4),
                "click": rng.integers(2),
            }
        )
    return rows


@pytest.fixture(scope="module")
def restartable_broker(broker):
    """A broker that no other module uses. The dependency on `broker` skips the tests if Kafka is unavailable."""
    with LocalBroker() as local_broker:
        yield local_broker


@pytest.fixture(autouse=True)
def _train_model(_use_temp_directory):
    replay.train(write_rows("training.csv", generate_rows(0)), write_file("experiment.toml", EXPERIMENT), out="model")


def test_replay_matches_local_run_after_every_fault(restartable_broker, start_worker, prefix):
    broker = restartable_broker
    injector = FaultInjector(broker, start_worker, replay.topics(model="model", prefix=prefix))
    for log_path, run_id in injector.publish_logs():
        local_summary = replay.run(log_path, model="model")
        assert wait_for_final_totals(broker, prefix, run_id) == select_policy_metrics(local_summary)
    summary = agents.run(log_path, model="model", kafka=broker.address, prefix=prefix, workers=0)
    assert get_comparable_summary(summary) == get_comparable_summary(local_summary)
    assert read_windows(summary) == read_windows(local_summary)
    injector.assert_workers_running()


def test_live_run_matches_local_run_after_every_fault(restartable_broker, start_worker, prefix):
    broker = restartable_broker
    source_topic = create_topic(broker, f"{prefix}-auctions")
    injector = FaultInjector(broker, start_worker, replay.topics(model="model", live=source_topic, prefix=prefix))
    log_paths = []
    for log_path, _ in injector.publish_logs():
        log_paths.append(log_path)
        local_summary = replay.run(log_paths, model="model")
        progress, totals = wait_for_live_totals(broker, prefix, len(log_paths) * EVENTS_PER_LOG)
        assert progress["events"] == local_summary["events"]
        assert totals == select_policy_metrics(local_summary)
    decisions = consume_json(broker, f"{prefix}.decisions")
    distinct_bids = {(decision["position"], decision["bids"]["paced"]) for decision in decisions}
    assert sorted(distinct_bids) == list(enumerate(read_decisions(local_summary)["bid:paced"].to_pylist()))
    injector.assert_workers_running()
