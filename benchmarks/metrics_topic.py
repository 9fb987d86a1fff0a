"""Measures the metrics traffic of 50 live policies in windows of one second, and how soon `watch` is up to date."""

import asyncio
import itertools
import secrets
import subprocess
import time
from collections import Counter
from contextlib import ExitStack

import numpy as np
import orjson
from aiokafka import AIOKafkaProducer
from harness import CLI_COMMAND, create_topic, parse_options, print_table, start_local_broker

from bidreplay import replay
from bidreplay.engine.metrics.records import MetricsMessage
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.producer import open_producer
from bidreplay.report.live.run_registry import RunRegistry

EXPERIMENT = f"""\
[window]
duration = "1s"
grace = "1s"
[report]
by = ["slot"]
[floors.flat]
policy = "fixed"
floor = {list(range(1, 51))}
"""
EVENTS_PER_SECOND = 200
TRAFFIC_SECONDS = 60


def record_live_metrics(address, prefix, config):
    """Run a worker on `TRAFFIC_SECONDS` of traffic, and return the messages that it published in that time."""
    topic = f"{prefix}-auctions"
    create_topic(address, topic)
    rng = np.random.default_rng(0)
    command = [*CLI_COMMAND, "serve", "-c", config, "--kafka", address, "--prefix", prefix, "--live", topic]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as worker, ExitStack() as exit_stack:
        exit_stack.callback(worker.terminate)
        assert worker.stderr.readline().startswith(b"Serving")
        producer = exit_stack.enter_context(open_producer(Cluster(address), topic, 30, 0))
        for _ in range(TRAFFIC_SECONDS):
            events = ({"price": int(price), "slot": f"s{price}"} for price in rng.integers(1, 60, EVENTS_PER_SECOND))
            producer.send_records(([], orjson.dumps(event)) for event in events)
            time.sleep(1 - time.time() % 1)
        messages = []
        for message in replay.watch(kafka=address, prefix=prefix):
            messages.append(message)
            if message.record["kind"] == "progress" and is_last_update(message):
                return messages
    raise AssertionError("watch ended")


def is_last_update(message):
    return message.record["position"] == TRAFFIC_SECONDS * EVENTS_PER_SECOND


async def append_history(address, prefix, messages, window_record_count):
    """Append another run, as compaction leaves it: `window_record_count` window records, followed by `messages`."""
    windows = [message.record for message in messages if message.record["kind"] == "window"]
    first_windows = [record for record in windows if record["window"]["index"] == 0]
    history = (
        record | {"window": record["window"] | {"index": index}}
        for index in itertools.count()
        for record in first_windows
    )
    records = itertools.chain(itertools.islice(history, window_record_count), (message.record for message in messages))
    async with AIOKafkaProducer(bootstrap_servers=address, max_batch_size=900_000, linger_ms=50) as producer:
        for record in records:
            message = MetricsMessage("history", False, record)
            await producer.send(f"{prefix}.metrics", orjson.dumps(message.as_json()), message.key.encode())


def measure_watch_cpu_seconds(address, prefix, *, from_beginning):
    start_seconds = time.process_time()
    registry = RunRegistry()
    for message in replay.watch(kafka=address, prefix=prefix, from_beginning=from_beginning):
        registry.add_message(message)
        if message.run == "history" and message.record["kind"] == "progress" and is_last_update(message):
            return time.process_time() - start_seconds
    raise AssertionError("watch ended")


def main():
    options = parse_options(__doc__, "metrics_topic", windows=500_000, kafka="")
    config = options.out / "experiment.toml"
    config.write_text(EXPERIMENT)
    prefix = f"metrics-{secrets.token_hex(4)}"
    with ExitStack() as exit_stack:
        address = options.kafka or exit_stack.enter_context(start_local_broker())
        messages = record_live_metrics(address, prefix, config)
        bytes_by_kind = Counter()
        for message in messages:
            bytes_by_kind[message.record["kind"]] += len(orjson.dumps(message.as_json()))
        rows = [(kind, f"{byte_count / 1e6:.1f}") for kind, byte_count in bytes_by_kind.items()]
        print_table("Metrics traffic in the first minute", ["Kind", "MB"], rows)

        asyncio.run(append_history(address, prefix, messages, options.windows))
        rows = [
            (name, f"{measure_watch_cpu_seconds(address, prefix, from_beginning=from_beginning):.1f}")
            for name, from_beginning in [("watch", False), ("watch --from-beginning", True)]
        ]
        print_table(f"Catching up with {options.windows:,} window records", ["Command", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
