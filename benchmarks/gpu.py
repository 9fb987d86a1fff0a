"""Compares a GPU with its host's CPU: training, scoring, outputs and whole replays, on all cores and on two.

On a machine without TensorFlow, set KERAS_BACKEND=jax. Each device and core count is measured in its own process.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
from harness import (
    SPEED_TRAINING_EVENTS,
    generate_ipinyou_log,
    measure_min_seconds,
    parse_options,
    prepare_speed_workload,
    print_table,
)

from bidreplay import replay
from bidreplay.engine.core.events import EventBatch, Requests, select_features
from bidreplay.engine.core.progress import ignore_progress
from bidreplay.engine.pipeline.score import score_batch
from bidreplay.models.features.encoder import PredictorInputs
from bidreplay.models.inference.predictor_set import PredictorSet, initialize_device
from bidreplay.replay.job import ReplayJob

PAPER_EXPERIMENT = {"floors": {name: {"policy": name, "risk": 0.2} for name in ("qd-cox", "bootstrap")}}
PAPER_TRAINING_EVENTS = 30_000
LARGE_BATCH_SIZE = 32_768
BATCH_SIZES = [64, 4096, LARGE_BATCH_SIZE]
BATCHES_PER_THREAD = 8
UNALIGNED_SLICE = slice(777, 2000)
"""Events that are scored again as a batch of their own, which must not change their outputs."""
CPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def create_scoring_functions(directory, config, model):
    """Return a large batch of events, and the functions of a batch whose speed and outputs are compared."""
    log = generate_ipinyou_log(directory / "training", SPEED_TRAINING_EVENTS)
    with ReplayJob.open(log, config, model).prepare_replay(directory, ignore_progress) as prepared:
        rows = pa.concat_batches([batch.rows for batch in prepared.iter_batches()])[:LARGE_BATCH_SIZE]
    plan, encoder = prepared.plan, prepared.model.encoder
    predictors = PredictorSet.from_model(prepared.model, prepared.required_predictors.values())
    inputs = PredictorInputs(select_features(rows), encoder)
    requests = Requests.from_batch(rows, predictors(inputs.features))

    def bind_network(predict, events):
        return partial(predict, PredictorInputs(inputs.features[events], encoder))

    def bind_search(events):
        selected_requests = requests[events]
        return lambda: predictors.search_curves(plan.curve_searches, selected_requests)[0]

    def bind_score_step(events):
        batch = EventBatch(0, rows[events])
        return lambda: score_batch(plan, predictors, batch).rows["pctr"].to_numpy()

    networks = {key.partition("[")[0]: predict for key, predict in predictors.predict_functions.items()}
    binders = {name: partial(bind_network, predict) for name, predict in networks.items() if "price" not in name}
    return binders | ({"hazard": bind_search, "score step": bind_score_step} if plan.curve_searches else {})


def measure_scoring(binders):
    """Return each function's outputs, and its events per second at each batch size and then with a thread per core."""
    outputs, rates = {}, {}
    thread_count = os.process_cpu_count()
    call_count = thread_count * BATCHES_PER_THREAD
    with ThreadPoolExecutor(thread_count) as executor:
        for name, bind in binders.items():
            run_batch = bind(slice(None))
            outputs[name] = run_batch()
            assert np.array_equal(bind(UNALIGNED_SLICE)(), outputs[name][UNALIGNED_SLICE]), (
                f"{name} depends on its batch"
            )
            rates[name] = [size / measure_min_seconds(bind(slice(size))) for size in BATCH_SIZES]
            seconds = measure_min_seconds(call_in_parallel, executor, run_batch, call_count, repeat_count=2)
            rates[name].append(call_count * LARGE_BATCH_SIZE / seconds)
    return outputs, rates


def call_in_parallel(executor, function, call_count):
    for future in [executor.submit(function) for _ in range(call_count)]:
        future.result()


def measure_process(options):
    """Measure `options.part` on this process's device and cores, and write the results into `options.results`."""
    directory = options.out / options.results
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    results = {"device": initialize_device(needs_backend=True)}
    workload = prepare_speed_workload(options.out, options.events)
    if options.part == "replay":
        results["seconds"] = min((time_replay(workload, directory / "run") for _ in range(3)), key=sum)
        results["summary"] = json.loads((directory / "run" / "summary.json").read_text())
    else:
        config, model = workload.config, workload.model
        if options.part == "paper":
            config, model = PAPER_EXPERIMENT, options.out / "paper-model"
            if not model.exists():
                replay.train(generate_ipinyou_log(options.out / "paper-log", PAPER_TRAINING_EVENTS), config, out=model)
        else:
            training_log = generate_ipinyou_log(options.out / "training", SPEED_TRAINING_EVENTS)
            start_time = time.perf_counter()
            replay.train(training_log, config, out=directory / "model")
            results["training_seconds"] = time.perf_counter() - start_time
        outputs, results["rates"] = measure_scoring(create_scoring_functions(options.out, config, model))
        np.savez(directory / "outputs.npz", **outputs)
    (directory / "results.json").write_text(json.dumps(results))


def time_replay(workload, output_directory):
    """Return the seconds that a replay takes before its first event is scored, and the seconds after that."""
    shutil.rmtree(output_directory, ignore_errors=True)
    task_start_times = {}
    start_time = time.perf_counter()
    replay.run(
        *workload,
        out=output_directory,
        progress=lambda task, *_: task_start_times.setdefault(task, time.perf_counter()),
    )
    return task_start_times["Replaying"] - start_time, time.perf_counter() - task_start_times["Replaying"]


def run_process(options, part, device, core_count):
    """Run `measure_process` in a new process, and return its results and their directory."""
    name = f"{part}-{device}-{core_count}"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:core_count]))
    command = ["taskset", "-c", cores, sys.executable, *sys.argv, f"--part={part}", f"--results={name}"]
    subprocess.run(command, env=os.environ | (CPU_ENVIRONMENT if device == "CPU" else {}), check=True)
    results = json.loads((options.out / name / "results.json").read_text())
    if results["device"] != device and not options.allow_cpu:
        sys.exit("No GPU was found. Pass --allow_cpu=1 to compare the CPU with itself.")
    return results, options.out / name


def compare_scoring(options, part):
    core_count = os.process_cpu_count()
    (gpu, gpu_directory), (cpu, cpu_directory) = (
        run_process(options, part, device, core_count) for device in ("GPU", "CPU")
    )
    if "training_seconds" in cpu:
        print(f"Training: {cpu['training_seconds']:.1f} s on the CPU, {gpu['training_seconds']:.1f} s on the GPU.")
    cpu_outputs, gpu_outputs = (np.load(directory / "outputs.npz") for directory in (cpu_directory, gpu_directory))
    rows = []
    for name, cpu_rates in cpu["rates"].items():
        expected, actual = cpu_outputs[name], gpu_outputs[name]
        difference = f"{np.abs(expected - actual).max() / np.abs(expected).max():.0e} of the largest output"
        if expected.dtype.kind == "i":
            difference = f"{np.count_nonzero(expected != actual)} of {expected.size:,} choices"
        rate_pairs = zip(cpu_rates, gpu["rates"][name], strict=True)
        rows.append([name, difference, *(f"{pair[0] / 1000:,.0f} / {pair[1] / 1000:,.0f}" for pair in rate_pairs)])
    columns = [*(f"Batch size {size:,}" for size in BATCH_SIZES), f"{LARGE_BATCH_SIZE:,} on {core_count} threads"]
    title = f"Thousands of events per second, CPU / GPU, through {os.environ['KERAS_BACKEND']}"
    print_table(title, ["Function", "Difference", *columns], rows)


def compare_replays(options):
    rows = []
    for device, core_count in (
        ("CPU", 2),
        ("CPU", os.process_cpu_count()),
        ("GPU", 2),
        ("GPU", os.process_cpu_count()),
    ):
        results, _ = run_process(options, "replay", device, core_count)
        summary = results["summary"]
        metrics = summary["floors"]["hazard"]["captured"], summary["bidders"]["paced"]["expected_clicks"]
        rate = options.events / sum(results["seconds"])
        rows.append([device, core_count, f"{rate:,.0f}", *(f"{part:.2f}" for part in results["seconds"]), *metrics])
    header = [
        "Device",
        "Cores",
        "Events/s",
        "Seconds to read and tune",
        "Seconds to replay",
        "`captured` of `hazard`",
        "`expected_clicks` of `paced`",
    ]
    print_table(f"A whole replay of {options.events:,} events, without start-up", header, rows)


def main():
    options = parse_options(
        __doc__, "gpu", events=4_000_000, parts=["default", "replay", "paper"], allow_cpu=0, part="", results=""
    )
    if options.part:
        measure_process(options)
        return
    for part in options.parts:
        if part == "replay":
            compare_replays(options)
        else:
            compare_scoring(options, part)


if __name__ == "__main__":
    main()
