"""Compares bidreplay with DuckDB, pandas, Quix Streams and Faust on the same log and models, excluding start-up."""

import asyncio
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import duckdb
import psutil
from aiokafka import AIOKafkaProducer
from harness import (
    build_serve_command,
    create_topic,
    iter_json_records,
    parse_options,
    prepare_resampled_workload,
    prepare_speed_workload,
    print_table,
    start_local_broker,
)
from workload_logs import COPY_OPTIONS_BY_SUFFIX, convert_log

from bidreplay import agents, replay

IPINYOU_COLUMN_INDICES = [0, 1, 4, 6, 7, 8, 9, 10, 12, 13, 14, 15, 16, 17, 19, 20]
"""The columns that a replay reads."""
FAUST_EVENT_COUNT = 20_000
MAX_RELATIVE_DIFFERENCE = 0.005
PRODUCER_BATCH_SIZE = 1000


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    totals: dict[str, float] | None
    """The results, by which implementations are checked against each other."""


class Implementation(NamedTuple):
    event_count: int
    measure: Callable[[], Measurement]


class TaskTimer:
    """Measures the wall time of tasks, and the CPU time of this process and its children, including the broker."""

    def __init__(self):
        self._start_readings = {}
        self._end_readings = {}

    def record_progress(self, task, completed_count, total_count):
        """Read the clocks when `task` first reports progress, and whenever it reports completion."""
        if task not in self._start_readings or completed_count >= total_count:
            processes = [psutil.Process(), *psutil.Process().children()]
            # The first four CPU times are user and system time, of the process and of its finished children.
            reading = time.perf_counter(), sum(sum(process.cpu_times()[:4]) for process in processes)
            self._start_readings.setdefault(task, reading)
            self._end_readings[task] = reading

    def build_measurement(self, tasks, totals):
        wall_seconds = cpu_seconds = 0
        for task in tasks:
            wall_start, cpu_start = self._start_readings[task]
            wall_end, cpu_end = self._end_readings[task]
            wall_seconds += wall_end - wall_start
            cpu_seconds += cpu_end - cpu_start
        return Measurement(wall_seconds, cpu_seconds, totals)


def measure_call(function, *arguments):
    timer = TaskTimer()
    timer.record_progress("call", 0, 1)
    totals = function(*arguments)
    timer.record_progress("call", 1, 1)
    return timer.build_measurement(["call"], totals)


@contextmanager
def start_process(*command):
    """Yield a process once it reports that it is ready, and stop it afterward."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(list(map(str, command)), text=True, bufsize=1, **pipes) as process:
        try:
            wait_for_line(process, ("ready", "Serving"))
            yield process
        finally:
            if "serve" in command:
                process.terminate()
            else:
                process.kill()


def wait_for_line(process, prefix):
    """Return the next output line that starts with `prefix`. If the process exits first, raise its output."""
    skipped_lines = []
    for line in process.stdout:
        if line.startswith(prefix):
            return line
        skipped_lines.append(line)
    raise RuntimeError("".join(skipped_lines))


def measure_alternative(*argument_lists):
    """Start alternatives.py once for each argument list, and measure until the first process prints its totals."""
    script = Path(__file__).with_name("alternatives.py")
    with ExitStack() as stack:
        processes = [
            stack.enter_context(start_process(sys.executable, script, *arguments)) for arguments in argument_lists
        ]

        def run_processes():
            for process in processes:
                print(file=process.stdin)  # The start signal.
            return json.loads(wait_for_line(processes[0], "{"))

        return measure_call(run_processes)


def extract_totals(metrics, event_count):
    """Convert bidreplay's metrics, by side and policy, into the totals that the alternatives print."""
    floor_metrics = metrics["floors"]["hazard"]
    totals = {
        "covered": floor_metrics["picp"] * event_count,
        "captured": floor_metrics["captured"] * event_count,
        "hindsight": metrics["bidders"]["paced"]["hindsight_clicks"],
    }
    for bidder_name, bidder_metrics in metrics["bidders"].items():
        for metric in ("impressions", "expected_clicks", "spend"):
            totals[f"{bidder_name} {metric}"] = bidder_metrics[metric]
    return totals


def read_and_sort_with_duckdb(log):
    columns = ", ".join(f"column{index:02}" for index in IPINYOU_COLUMN_INDICES)
    source = f"read_csv('{log}', delim='\t', header=false, quote='', all_varchar=true)"
    for _ in duckdb.sql(f"SELECT {columns} FROM {source} ORDER BY column01").to_arrow_reader(100_000):
        pass


def measure_replay(run_function, workload, output_directory, **options):
    timer = TaskTimer()
    shutil.rmtree(output_directory, ignore_errors=True)
    summary = run_function(*workload, out=output_directory, progress=timer.record_progress, **options)
    return timer.build_measurement(["Reading", "Replaying"], extract_totals(summary, summary["events"]["replayed"]))


def create_unique_topics(address):
    """Create a source topic with its output topics, and return the source topic's name."""
    topic = f"speed-{time.time_ns()}"
    for suffix in ("", ".encoded", ".decisions", ".metrics"):
        create_topic(address, topic + suffix)
    return topic


def measure_streaming_alternative(name, workload, address, event_count, *arguments_by_consumer):
    topic = create_unique_topics(address)
    common_arguments = [name, workload.config, workload.model, address, topic, event_count]
    consumers = [[*common_arguments, *arguments] for arguments in arguments_by_consumer]
    return measure_alternative(*consumers, ["producer", address, topic, workload.log, event_count])


async def produce_records(address, topic, records):
    async with AIOKafkaProducer(bootstrap_servers=address, max_batch_size=900_000) as producer:
        for start in range(0, len(records), PRODUCER_BATCH_SIZE):
            batch = producer.create_batch()
            for value in records[start : start + PRODUCER_BATCH_SIZE]:
                assert batch.append(key=None, value=value, timestamp=None)
            await (await producer.send_batch(batch, topic, partition=0))


def measure_live_quix(workload, address, records, stages):
    topic = create_unique_topics(address)
    asyncio.run(produce_records(address, topic, records))
    common_arguments = ["quix", workload.config, workload.model, address, topic, len(records), "decisions"]
    return measure_alternative(*([*common_arguments, stage] for stage in stages))


def measure_live_bidreplay(workload, address, records, steps_by_worker):
    """Measure workers that consume a backlog. The first one, which scores, is suspended while the topic fills."""
    topic = create_unique_topics(address)
    serve_command = build_serve_command(workload, address, topic, topic)

    def iter_metrics_records():
        return (message.record for message in replay.watch(kafka=address, prefix=topic))

    with ExitStack() as stack:
        workers = [
            stack.enter_context(start_process(*serve_command, *(f"--only={step}" for step in steps)))
            for steps in steps_by_worker
        ]
        score_worker = psutil.Process(workers[0].pid)
        score_worker.suspend()
        asyncio.run(produce_records(address, topic, records))

        def consume_backlog():
            score_worker.resume()
            for record in iter_metrics_records():
                if record["kind"] == "window" and record["position"] == len(records):
                    return

        measurement = measure_call(consume_backlog)
        metrics = {"floors": {}, "bidders": {}, "baselines": {}}
        for record in iter_metrics_records():
            if record["kind"] == "total":
                metrics[record["side"]][record["policy"]] = record["figures"]
            elif record["kind"] == "progress" and record["position"] == len(records):
                break
    return measurement._replace(totals=extract_totals(metrics, len(records)))


def print_comparison(title, implementations, repeat_count):
    """Measure the implementations in interleaved rounds, and compare each with the first, which is bidreplay."""
    measurements = {name: [] for name in implementations}
    for _ in range(repeat_count):
        for name, implementation in implementations.items():
            measurements[name].append(implementation.measure())

    baseline_name = next(iter(implementations))
    baseline_event_count = implementations[baseline_name].event_count
    baseline_runs = measurements[baseline_name]
    rows = []
    for name, runs in measurements.items():
        event_count = implementations[name].event_count
        events_per_second = event_count / statistics.median(run.wall_seconds for run in runs)
        cpu_seconds_per_million = statistics.median(run.cpu_seconds for run in runs) / event_count * 1e6
        ratios = [
            (run.wall_seconds / event_count) / (baseline_run.wall_seconds / baseline_event_count)
            for run, baseline_run in zip(runs, baseline_runs, strict=True)
        ]
        ratio_text = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        difference_text = ""
        if runs[0].totals and event_count == baseline_event_count:
            actual = runs[0].totals
            expected = baseline_runs[0].totals
            difference = max(abs(actual[key] / expected[key] - 1) for key in expected)
            assert difference < MAX_RELATIVE_DIFFERENCE, (name, actual, expected)
            difference_text = f"{difference:.0e}"
        rows.append(
            [
                name,
                f"{round(events_per_second, -2):,.0f}",
                f"{cpu_seconds_per_million:.1f}",
                ratio_text,
                difference_text,
            ]
        )
    header = ["Implementation", "Events/s", "CPU seconds per million", "Relative time (range)", "Largest difference"]
    print_table(title, header, rows)


def compare_local_replays(title, workload, options):
    pandas_arguments = ["pandas", workload.config, workload.model, workload.log, options.out / "decisions.parquet"]
    functions = {
        "bidreplay": partial(measure_replay, replay.run, workload, options.out / "run"),
        "DuckDB, only reading and sorting": partial(measure_call, read_and_sort_with_duckdb, workload.log),
        "pandas": partial(measure_alternative, pandas_arguments),
    }
    implementations = {name: Implementation(options.events, function) for name, function in functions.items()}
    print_comparison(f"Local, {options.events:,} {title}", implementations, options.repeats)


def compare_json_reads(options):
    log = convert_log(options.out, options.events, "log.jsonl", COPY_OPTIONS_BY_SUFFIX["jsonl"])

    def replay_fixed_floor():
        shutil.rmtree(options.out / "run", ignore_errors=True)
        replay.run(log, {"floors": {"flat": {"policy": "fixed", "floor": 1}}}, out=options.out / "run")

    def read_with_duckdb():
        for _ in duckdb.sql(f"FROM read_json('{log}')").to_arrow_reader(100_000):
            pass

    functions = {"bidreplay": replay_fixed_floor, "DuckDB, only `read_json`": read_with_duckdb}
    implementations = {
        name: Implementation(options.events, partial(measure_call, function)) for name, function in functions.items()
    }
    print_comparison(f"JSON Lines under a fixed floor, {options.events:,} events", implementations, options.repeats)


def compare_kafka_replays(workload, address, options):
    measure_bidreplay = partial(measure_replay, agents.run, workload, options.out / "run", kafka=address)
    measure_quix = partial(measure_streaming_alternative, "quix", workload, address, options.events)
    measure_faust = partial(
        measure_streaming_alternative, "faust", workload, address, FAUST_EVENT_COUNT, [options.out / "faust"]
    )
    implementations = {
        "bidreplay, 1 worker": Implementation(options.events, measure_bidreplay),
        "bidreplay, 2 workers": Implementation(options.events, partial(measure_bidreplay, workers=2)),
        "Quix Streams, 1 consumer": Implementation(options.events, partial(measure_quix, ["metrics", "all"])),
        "Quix Streams, 2 consumers": Implementation(
            options.events, partial(measure_quix, ["metrics", "decide"], ["metrics", "encode"])
        ),
        "Faust": Implementation(FAUST_EVENT_COUNT, measure_faust),
    }
    print_comparison(f"Kafka replay, {options.events:,} events", implementations, options.repeats)


def compare_live_scoring(workload, address, options):
    records = list(itertools.islice(iter_json_records(workload.log), options.live))
    measure_bidreplay = partial(measure_live_bidreplay, workload, address, records)
    functions = {
        "bidreplay, 2 workers": partial(measure_bidreplay, [["score"], ["settle", "sum"]]),
        "bidreplay, 1 worker": partial(measure_bidreplay, [["score", "settle", "sum"]]),
        "Quix Streams, 2 processes": partial(measure_live_quix, workload, address, records, ["decide", "encode"]),
        "Quix Streams, 1 process": partial(measure_live_quix, workload, address, records, ["all"]),
    }
    implementations = {name: Implementation(options.live, function) for name, function in functions.items()}
    print_comparison(f"Live, a backlog of {options.live:,} records", implementations, options.repeats)


def main():
    options = parse_options(
        __doc__, "speed", events=2_000_000, live=500_000, repeats=3, parts=["local", "real", "json", "kafka", "live"]
    )
    workload = prepare_speed_workload(options.out, options.events)
    if "local" in options.parts:
        compare_local_replays("generated events", workload, options)
    if "real" in options.parts:
        compare_local_replays("resampled real rows", prepare_resampled_workload(options.out, options.events), options)
    if "json" in options.parts:
        compare_json_reads(options)
    if not {"kafka", "live"} & set(options.parts):
        return
    with start_local_broker() as address:
        if "kafka" in options.parts:
            compare_kafka_replays(workload, address, options)
        if "live" in options.parts:
            compare_live_scoring(workload, address, options)


if __name__ == "__main__":
    main()
