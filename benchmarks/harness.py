"""Helpers that the benchmarks share: options, synthetic logs, a local broker, timers and Markdown tables."""

import argparse
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bidreplay import replay
from bidreplay.engine.core.progress import ignore_progress
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.log import LogReader
from bidreplay.replay.ingest.rejections import RejectionWriter
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.topics import TopicSpec

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
DATA_DIRECTORY = Path(os.environ.get("BIDREPLAY_TEST_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))
CLI_COMMAND = [sys.executable, "-m", "bidreplay.cli"]

TRAINING_ROWS_2997 = 56_063
"""Advertiser 2997 has only a test log, so its first rows are used for training."""
SPEED_TRAINING_EVENTS = 200_000
SPEED_EXPERIMENT = """\
[window]
events = 10000
[floors.hazard]
policy = "hazard"
risk = 0.2
[bidders.rap]
policy = "rap"
budget = "1/8"
[bidders.paced]
policy = "paced"
budget = "1/8"
"""


class Workload(NamedTuple):
    """The paths of a replay's inputs, in the order that `replay.run` takes them."""

    log: Path
    config: Path
    model: Path


class CommandUsage(NamedTuple):
    wall_seconds: float
    peak_memory_bytes: int


def parse_options(description, benchmark_name, **defaults):
    """Parse `--out` and one option for each of `defaults`, and create the `--out` directory.

    A benchmark keeps its results and working files there and reuses them, so an interrupted run can be resumed.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("runs", "benchmarks", benchmark_name))
    for name, default in defaults.items():
        typing = {"nargs": "+", "type": type(default[0])} if isinstance(default, list) else {"type": type(default)}
        parser.add_argument(f"--{name}", default=default, help=f"default: {default}", **typing)
    options = parser.parse_args()
    options.out = options.out.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    return options


def prepare_speed_workload(directory, event_count):
    """Return a synthetic iPinYou log, `SPEED_EXPERIMENT` and its model, which has two networks."""
    config = directory / "speed.toml"
    config.write_text(SPEED_EXPERIMENT)
    model = directory / "model"
    if not model.exists():
        replay.train(generate_ipinyou_log(directory / "training", SPEED_TRAINING_EVENTS), config, out=model)
    return Workload(generate_ipinyou_log(directory / f"log-{event_count}", event_count), config, model)


def prepare_resampled_workload(directory, event_count):
    """Return a day of rows drawn from the iPinYou week, `SPEED_EXPERIMENT` and a model of the week's training days."""
    config = directory / "speed.toml"
    config.write_text(SPEED_EXPERIMENT)
    training_days, test_day = find_week_logs()
    model = directory / "real-model"
    if not model.exists():
        replay.train(training_days, config, out=model)
    log = directory / f"real-{event_count}" / test_day.name
    if not log.exists():
        write_resampled_log([*training_days, test_day], log, event_count)
    return Workload(log, config, model)


def write_resampled_log(source_logs, log, event_count):
    """Write random rows of `source_logs` and their clicks. Each has a new id, and its time of day on `log`'s date."""
    rows = [line.split(b"\t", 2) for path in source_logs for line in path.read_bytes().splitlines()]
    click_logs = [path.with_name(path.name.replace("imp.", "clk.")) for path in [log, *source_logs]]
    clicks = [line.split(b"\t", 2) for path in click_logs[1:] for line in path.read_bytes().splitlines()]
    click_fields_by_id = {event_id: fields for event_id, _, fields in clicks}
    date = log.name.split(".")[1].encode()
    rng = random.Random(1)
    log.parent.mkdir(exist_ok=True)
    with log.open("wb") as impression_file, click_logs[0].open("wb") as click_file:
        for event_id, timestamp, fields in rng.choices(rows, k=event_count):
            prefix = b"%032x\t%s%s\t" % (rng.getrandbits(128), date, timestamp[len(date) :])
            impression_file.write(prefix + fields + b"\n")
            if event_id in click_fields_by_id:
                click_file.write(prefix + click_fields_by_id[event_id] + b"\n")


def generate_ipinyou_log(directory, event_count):
    """Return the impressions file of a synthetic day in `directory`, generating it unless the directory exists."""
    if not directory.exists():
        replay.synth(directory, event_count, layout="ipinyou", seed=1)
    return next(directory.glob("imp.*"))


def find_week_logs():
    """Return the paths of the iPinYou week's six training days, and the path of the day to replay."""
    *training_days, test_day = sorted((DATA_DIRECTORY / "ipinyou-week").glob("imp.*"))
    return training_days, test_day


@contextmanager
def start_local_broker():
    """Run a temporary Kafka broker, and yield its address."""
    sys.path.append(str(REPOSITORY_ROOT / "broker"))
    from local_broker import LocalBroker

    with LocalBroker() as broker:
        yield broker.address


def create_topic(address, name):
    """Create a topic with one partition."""
    Cluster(address).create_topics([TopicSpec(name, {}, 1)])


def build_serve_command(workload, address, prefix, source_topic):
    """Return the command line of a live worker that runs every step."""
    model_options = ["-c", workload.config, "-m", workload.model]
    return [*CLI_COMMAND, "serve", *model_options, "--kafka", address, "--prefix", prefix, "--live", source_topic]


def iter_json_records(log):
    """Yield each event of `log` as the bytes that `publish --live` sends."""
    reader = LogReader.open(log, Experiment.parse({}))
    with reader.read_events([], RejectionWriter(None), ignore_progress, include_json_records=True) as events:
        for batch in events.iter_batches():
            yield from batch.rows["record"].cast("binary").to_pylist()


def measure_command(*arguments):
    """Run a bidreplay command, and return its `CommandUsage`, including start-up."""
    start_time = time.perf_counter()
    command = [*CLI_COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        error_output = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, error_output
    return CommandUsage(time.perf_counter() - start_time, usage.ru_maxrss * 1024)


def measure_min_seconds(function, *arguments, repeat_count=5):
    """Return the shortest wall time of `repeat_count` calls, after one warm-up call."""
    function(*arguments)
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function(*arguments)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def iter_advertisers(directory):
    """Yield the id, the training log, the test log and the column names of each advertiser."""
    scored_directory = DATA_DIRECTORY / "scored"
    column_names = ["click", "price", "pctr"]
    yield "1458", scored_directory / "1458.train.txt", scored_directory / "1458.test.txt", [*column_names, "hour"]

    lines = (scored_directory / "2997.test.txt").read_text().splitlines(keepends=True)
    training_log = directory / "2997.train.txt"
    training_log.write_text("".join(lines[:TRAINING_ROWS_2997]))
    test_log = directory / "2997.test.txt"
    test_log.write_text("".join(lines[TRAINING_ROWS_2997:]))
    yield "2997", training_log, test_log, column_names


def print_table(title, header, rows):
    """Print a Markdown table."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
