"""Measures live scoring at a steady rate: the latency from event to decision, memory, and the failover time."""

import asyncio
import itertools
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from harness import (
    build_serve_command,
    create_topic,
    iter_json_records,
    parse_options,
    prepare_speed_workload,
    print_table,
    start_local_broker,
)

BURSTS_PER_SECOND = 100
"""Simulates a producer that lingers for 10 ms."""
MAX_BURSTS_PER_BATCH = 20
"""Limits the batch with which the producer catches up after a delay."""
LOG_EVENT_COUNT = 200_000
PERIOD_COUNT = 5
BROKER_WARM_UP_SECONDS = 15
"""Lets the broker's JIT compiler settle."""
STANDBY_JOIN_SECONDS = 5
FAILOVER_OBSERVATION_SECONDS = 20


async def produce_forever(address, topic, rate, records_path):
    """Print the start time, and then send `rate` records per second in bursts. Event n is at offset n."""
    values = itertools.cycle(Path(records_path).read_bytes().splitlines())
    burst_size = rate // BURSTS_PER_SECOND
    async with AIOKafkaProducer(bootstrap_servers=address, max_batch_size=900_000) as producer:
        start_time = time.time()
        print(start_time, flush=True)
        sent_bursts = 0
        while True:
            await asyncio.sleep(start_time + sent_bursts / BURSTS_PER_SECOND - time.time())
            scheduled_bursts = int((time.time() - start_time) * BURSTS_PER_SECOND) + 1
            burst_count = min(max(scheduled_bursts - sent_bursts, 1), MAX_BURSTS_PER_BATCH)
            batch = producer.create_batch()
            for value in itertools.islice(values, burst_count * burst_size):
                batch.append(key=None, value=value, timestamp=None)
            await producer.send_batch(batch, topic, partition=0)
            sent_bursts += burst_count


class DecisionObserver:
    """Reads the decisions topic, and relates each decision to the time at which its event was scheduled."""

    def __init__(self, consumer, producer_start_time, rate):
        self._consumer = consumer
        self._producer_start_time = producer_start_time
        self._burst_size = rate // BURSTS_PER_SECOND

    async def collect_times(self, duration_seconds):
        """Return the scheduled send time and the arrival time of each decision that arrives during the duration."""
        scheduled_times = []
        arrival_times = []
        deadline = time.time() + duration_seconds
        while time.time() < deadline:
            for records in (await self._consumer.getmany(timeout_ms=100)).values():
                positions = json.loads(records[0].value)["position"] + np.arange(len(records))
                arrival_times.append(np.full(len(records), time.time()))
                scheduled_times.append(self._producer_start_time + positions // self._burst_size / BURSTS_PER_SECOND)
        return np.concatenate(scheduled_times), np.concatenate(arrival_times)


def start_process(stack, command, **pipes):
    """Start a process that is killed when the `ExitStack` closes."""
    process = subprocess.Popen(command, **pipes)
    stack.callback(process.kill)
    return process


def format_percentiles(latencies_ms):
    return [f"{latency:.0f}" for latency in np.percentile(latencies_ms, [50, 99])]


async def print_latencies(observer, workers, options):
    await observer.collect_times(BROKER_WARM_UP_SECONDS)
    period_minutes = options.minutes / PERIOD_COUNT
    period_latencies_ms = []
    rows = []
    for period in range(1, PERIOD_COUNT + 1):
        scheduled_times, arrival_times = await observer.collect_times(period_minutes * 60)
        latencies_ms = (arrival_times - scheduled_times) * 1000
        period_latencies_ms.append(latencies_ms)
        memory_mb = sum(psutil.Process(worker.pid).memory_info().rss for worker in workers) // 10**6
        rows.append([f"{period * period_minutes:g}", *format_percentiles(latencies_ms), memory_mb])
    rows.append(["All", *format_percentiles(np.concatenate(period_latencies_ms)), ""])
    header = ["Minute", "Median (ms)", "99th percentile (ms)", "Worker memory (MB)"]
    print_table(f"{options.rate:,} events/s", header, rows)


async def print_failover_time(observer, workers, standby_worker):
    await asyncio.to_thread(standby_worker.stderr.readline)
    await observer.collect_times(STANDBY_JOIN_SECONDS)
    for worker in workers:
        worker.kill()
    kill_time = time.time()
    scheduled_times, arrival_times = await observer.collect_times(FAILOVER_OBSERVATION_SECONDS)
    failover_seconds = arrival_times[scheduled_times > kill_time].min() - kill_time
    print(f"\nThe first decision for an event sent after kill -9 arrived {failover_seconds:.1f} s after the kill.")


async def run_scenario(stack, workload, address, options):
    prefix = f"live-{time.time_ns()}"
    source_topic = f"{prefix}-source"
    records_path = options.out / "records"
    records_path.write_bytes(b"\n".join(iter_json_records(workload.log)))
    create_topic(address, source_topic)

    serve_command = build_serve_command(workload, address, prefix, source_topic)
    workers = []
    for steps in options.workers:
        step_options = [f"--only={step}" for step in steps.split(",")]
        workers.append(start_process(stack, [*serve_command, *step_options], stderr=subprocess.PIPE))
    for worker in workers:
        worker.stderr.readline()  # A worker prints its first line when it is ready.
    producer_command = [sys.executable, __file__, "--produce", address, source_topic, str(options.rate), records_path]
    producer = start_process(stack, producer_command, stdout=subprocess.PIPE)
    producer_start_time = float(producer.stdout.readline())

    async with AIOKafkaConsumer(f"{prefix}.decisions", bootstrap_servers=address) as consumer:
        observer = DecisionObserver(consumer, producer_start_time, options.rate)
        await print_latencies(observer, workers, options)
        await print_failover_time(observer, workers, start_process(stack, serve_command, stderr=subprocess.PIPE))


def main():
    options = parse_options(__doc__, "live", rate=5000, minutes=20.0, workers=["score", "settle,sum"])
    workload = prepare_speed_workload(options.out, LOG_EVENT_COUNT)
    with start_local_broker() as address, ExitStack() as stack:
        asyncio.run(run_scenario(stack, workload, address, options))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--produce"]:
        asyncio.run(produce_forever(sys.argv[2], sys.argv[3], int(sys.argv[4]), sys.argv[5]))
    else:
        main()
