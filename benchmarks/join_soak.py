"""Sends a buyer's requests and notices at a steady rate, and reports the throughput, lag and memory of the join."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
import psutil
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from buyer_workload import prepare_buyer_workload
from harness import build_serve_command, create_topic, parse_options, print_table, start_local_broker

from bidreplay.engine.core.notices import NOTICE_TYPES

LOG_EVENT_COUNT = 200_000
BURST_SECONDS = 0.05
WIN_TIMEOUT_SECONDS = 60
MAX_DELAY_SECONDS = 100
"""Conversions are sent after at most this long, so that they occur within a short run."""
PERIOD_COUNT = 10
ID_PREFIX = b'{"id":"'


class Stream(NamedTuple):
    """The records of one topic in one cycle through the log, in sending order."""

    slots: np.ndarray
    """The index of the request with which each record is sent."""
    cycle_delays: list[int]
    """The number of cycles by which each record follows its request."""
    suffixes: list[bytes]
    """Each record without the start of its id, which is the cycle. Records have no time but their Kafka timestamp."""


def read_streams(log, rate):
    """Return the stream of the requests and of each notice type, with the delays that the log's side files have."""
    requests = arrow_csv.read_csv(log)
    request_times = requests["time"].to_numpy()
    streams = {}
    for name in ("requests", *NOTICE_TYPES):
        table = requests if name == "requests" else arrow_csv.read_csv(log.with_suffix(f".{name}.csv"))
        request_indices = pc.index_in(table["id"], requests["id"]).to_numpy()
        delays_seconds = (table["time"].to_numpy() - request_times[request_indices]) / np.timedelta64(1, "s")
        delays = (np.minimum(delays_seconds, MAX_DELAY_SECONDS) * rate).astype(np.int64)
        cycle_delays, slots = np.divmod(request_indices + delays, len(requests))
        order = slots.argsort(kind="stable")
        names = [name for name in table.column_names if name not in {"id", "time"} and not name.startswith("true_")]
        ids = [f"-{index}" for index in request_indices.tolist()]
        records = table.select(names).add_column(0, "id", [ids]).to_pylist()
        suffixes = [orjson.dumps(record).removeprefix(ID_PREFIX) for record in records]
        streams[name] = Stream(slots[order], cycle_delays[order].tolist(), [suffixes[index] for index in order])
    return streams


async def produce_forever(address, prefix, rate, log):
    """Print the start time, and then send `rate` requests per second and their notices."""
    streams = read_streams(log, rate)
    cycle_length = len(streams["requests"].slots)
    async with AIOKafkaProducer(bootstrap_servers=address, max_batch_size=900_000) as producer:
        start_time = time.time()
        print(start_time, flush=True)
        sent_count = 0
        while True:
            await asyncio.sleep(start_time + sent_count / rate + BURST_SECONDS - time.time())
            cycle, start_slot = divmod(sent_count, cycle_length)
            stop_slot = min(start_slot + min(int(rate * BURST_SECONDS), 2000), cycle_length)
            for name, stream in streams.items():
                batch = producer.create_batch()
                for index in range(*stream.slots.searchsorted([start_slot, stop_slot])):
                    if (request_cycle := cycle - stream.cycle_delays[index]) >= 0:
                        value = b"%s%d%s" % (ID_PREFIX, request_cycle, stream.suffixes[index])
                        batch.append(key=None, value=value, timestamp=None)
                if batch.record_count():
                    await producer.send_batch(batch, f"{prefix}-{name}", partition=0)
            sent_count += stop_slot - start_slot


class Sample(NamedTuple):
    elapsed_seconds: float
    progress: dict
    cpu_seconds: float
    memory_bytes: int


async def take_sample(consumer, workers, start_time, elapsed_seconds):
    """Return the state at the first progress record with totals after `elapsed_seconds`."""
    processes = [psutil.Process(worker.pid) for worker in workers]
    position = None
    while True:
        assert all(worker.poll() is None for worker in workers), "a worker has exited"
        for records in (await consumer.getmany(timeout_ms=500)).values():
            for record in (record for record in records if record.key.endswith(b"/progress")):
                progress = json.loads(record.value)
                has_advanced = position is not None and progress["position"] > position
                position = progress["position"]
                if has_advanced and time.time() >= start_time + elapsed_seconds:
                    cpu_seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
                    memory_bytes = sum(process.memory_info().rss for process in processes)
                    return Sample(time.time() - start_time, progress, cpu_seconds, memory_bytes)


async def report_periods(consumer, workers, start_time, options):
    """Print a row for each period. The first starts once the first requests have waited for their notices."""
    first_seconds = WIN_TIMEOUT_SECONDS + 10
    period_seconds = (options.minutes * 60) / PERIOD_COUNT
    previous = first = await take_sample(consumer, workers, start_time, first_seconds)
    header = ["Minute", "Requests/s", "Lag beyond win_timeout (s)", "Backlog", "CPU (µs/request)", "Memory (MB)"]
    print_table(f"{options.rate:,} requests/s", header, [])
    for period in range(1, PERIOD_COUNT + 1):
        sample = await take_sample(consumer, workers, start_time, first_seconds + period * period_seconds)
        event_count = sample.progress["position"] - previous.progress["position"]
        lag_seconds = sample.elapsed_seconds - sample.progress["position"] / options.rate - WIN_TIMEOUT_SECONDS
        row = [
            f"{period * period_seconds / 60:.3g}",
            f"{event_count / (sample.elapsed_seconds - previous.elapsed_seconds):,.0f}",
            f"{lag_seconds:.1f}",
            f"{sample.progress['join']['backlog']:,}",
            f"{(sample.cpu_seconds - previous.cpu_seconds) / event_count * 1e6:.1f}",
            sample.memory_bytes // 10**6,
        ]
        print("|", " | ".join(map(str, row)), "|", flush=True)
        previous = sample
    event_count = sample.progress["position"] - first.progress["position"]
    print(f"\nSustained: {event_count / (sample.elapsed_seconds - first.elapsed_seconds):,.0f} requests/s.")
    notices = sample.progress["join"]["notices"]
    print_table("Notices", ["Type", *notices["wins"]], [[name, *counts.values()] for name, counts in notices.items()])


async def run_scenario(stack, workload, address, options):
    prefix = f"soak-{time.time_ns()}"
    for name in ("requests", *NOTICE_TYPES):
        create_topic(address, f"{prefix}-{name}")
    command = build_serve_command(workload, address, prefix, f"{prefix}-requests")
    command += [f"--{name}={prefix}-{name}" for name in NOTICE_TYPES]
    workers = []
    for steps in options.workers:
        step_options = [f"--only={step}" for step in steps.split(",")]
        workers.append(subprocess.Popen([*command, *step_options], stderr=subprocess.PIPE, text=True))
        stack.callback(workers[-1].kill)
    for worker in workers:
        line = worker.stderr.readline()
        assert line.startswith("Serving"), line + worker.stderr.read()
    producer_command = [sys.executable, __file__, "--produce", address, prefix, str(options.rate), workload.log]
    producer = subprocess.Popen(producer_command, stdout=subprocess.PIPE)
    stack.callback(producer.kill)
    start_time = float(producer.stdout.readline())
    async with AIOKafkaConsumer(f"{prefix}.metrics", bootstrap_servers=address) as consumer:
        await report_periods(consumer, workers, start_time, options)


def main():
    options = parse_options(
        __doc__, "join_soak", rate=20_000, minutes=20.0, timeout="3m", workers=["score", "settle,sum"]
    )
    # --timeout applies to clicks and conversions. Memory can be flat only in a run that is longer than both.
    workload = prepare_buyer_workload(options.out, LOG_EVENT_COUNT, options.timeout, options.timeout)
    with start_local_broker() as address, ExitStack() as stack:
        asyncio.run(run_scenario(stack, workload, address, options))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--produce"]:
        asyncio.run(produce_forever(sys.argv[2], sys.argv[3], int(sys.argv[4]), Path(sys.argv[5])))
    else:
        main()
