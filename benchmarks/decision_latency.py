"""Measures a warm call of `Decider` for one request, and the time of `predict` beside that of `run`."""

import shutil
import time
import tomllib

import numpy as np
from harness import SPEED_EXPERIMENT, measure_command, parse_options, print_table

from bidreplay import replay
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.formats import open_log_file

TRAINING_EVENTS = 30_000
WARM_UP_CALLS = 100
BATCH_SIZE = 100
CASES = {
    "Default policies": ("publisher", None),
    "A floor and two bidders": ("ipinyou", tomllib.loads(SPEED_EXPERIMENT)),
}


def generate_log(directory, event_count, layout, first_day):
    if not directory.exists():
        replay.synth(directory, event_count, layout=layout, first_day=first_day)
    return max(directory.iterdir(), key=lambda path: path.stat().st_size)


def read_requests(path, count):
    file = open_log_file(path, LogConfig(), {"price"})
    return next(file.read_blocks(file.columns)).rows[:count].to_pylist()


def measure_calls(model, requests):
    """Return the median and p99 of `decide`, the median of `record_outcome`, and a batch's time for each request."""
    decider = replay.Decider(model=model)
    decide_seconds, outcome_seconds = [], []
    for request in requests:
        start = time.perf_counter()
        [decision] = decider.decide(request)
        decided = time.perf_counter()
        decider.record_outcome(decision.key, {"price": request["price"]})
        outcome_seconds.append(time.perf_counter() - decided)
        decide_seconds.append(decided - start)
    start = time.perf_counter()
    for index in range(0, len(requests), BATCH_SIZE):
        decider.decide_batch(requests[index : index + BATCH_SIZE])
    batch_seconds = (time.perf_counter() - start) / len(requests)
    return *np.percentile(decide_seconds[WARM_UP_CALLS:], [50, 99]), np.median(outcome_seconds), batch_seconds


def main():
    options = parse_options(__doc__, "decision_latency", calls=2000, rows=[10_000, 500_000])
    call_rows, predict_rows = [], []
    for name, (layout, experiment) in CASES.items():
        directory = options.out / layout
        training_log = generate_log(directory / "training", TRAINING_EVENTS, layout, first_day=1)
        if not (model := directory / "model").exists():
            replay.train(training_log, experiment, out=model)
        seconds = measure_calls(model, read_requests(training_log, options.calls))
        call_rows.append([name, *(f"{value * 1000:.2f}" for value in seconds)])
        for row_count in options.rows:
            log = generate_log(directory / str(row_count), row_count, layout, first_day=2)
            output_directory = directory / "output"
            shutil.rmtree(output_directory, ignore_errors=True)
            output_directory.mkdir()
            commands = [("predict", "out.parquet"), ("predict", "out.csv"), ("run", "run")]
            usages = [
                measure_command(command, log, "-m", model, "-o", output_directory / out) for command, out in commands
            ]
            predict_rows.append([name, f"{row_count:,}", *(f"{usage.wall_seconds:.1f}" for usage in usages)])
    call_headings = ["`decide`, median", "p99", "`record_outcome`", f"Each request in a batch of {BATCH_SIZE}"]
    print_table("Milliseconds for one request", ["Experiment", *call_headings], call_rows)
    print_table(
        "Seconds, with start-up", ["Experiment", "Rows", "`predict` to Parquet", "To CSV", "`run`"], predict_rows
    )


if __name__ == "__main__":
    main()
