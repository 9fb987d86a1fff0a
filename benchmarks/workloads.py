"""Times every local command, log format and policy on a small and a large log, and replays of the real logs.

Each time is stored in seconds.json under --out, and is not measured again. Delete that file to start over. The
commands that need Kafka are timed by speed.py and live.py.
"""

import json
import shutil
import time
from functools import partial

from harness import DATA_DIRECTORY, SPEED_EXPERIMENT, find_week_logs, measure_command, parse_options, print_table
from workload_logs import (
    AD_MANAGER_COLUMNS,
    COPY_OPTIONS_BY_SUFFIX,
    OPENRTB_COLUMNS,
    convert_log,
    generate_log,
    generate_prebid_week,
)

from bidreplay import replay
from bidreplay.engine.bidders import BIDDERS
from bidreplay.engine.floors import FLOORS

TRAINING_EVENT_COUNT = 20_000
MAX_EVENT_COUNTS = {"OpenRTB": 200_000, "Floor `bootstrap`": 200_000}
"""The slowest cases are limited, so that a full run takes minutes."""
MIN_BID_ROW_COUNT = 60_000
"""A week of fewer rows has too few bids on its first day to plan a floors file."""
REQUIRED_POLICY_KEYS = {
    "fixed": {"floor": 1},
    "column": {"column": "floor * 2"},
    "prebid": {"rules": {"schema": {"fields": ["size"]}, "values": {"300x250": 1, "*": 0.5}}},
}
FIXED_FLOOR = {"floors": {"flat": {"policy": "fixed", "floor": 1}}}
HAZARD_FLOOR_TOML = "[floors.a]\nrisk = 0.2\n"
BUYER_EXPERIMENT = {"bidders": {"a": {"policy": "paced", "budget": "1/2"}}}


class Workloads:
    """Each `list_*` method returns functions by title, which take an event count and return seconds."""

    def __init__(self, directory):
        self.directory = directory
        self.config = directory / "hazard.toml"
        self.config.write_text(HAZARD_FLOOR_TOML)

    def list_commands(self):
        return {
            "`--help`": lambda _: measure_command("--help").wall_seconds,
            "`synth`": lambda count: self.time_command("synth", "--events", count),
            "`inspect`": lambda count: measure_command("inspect", generate_log(self.directory, count)).wall_seconds,
            "`train`, with `hazard`": lambda count: self.time_log_command("train", count, has_model=False),
            "`run`, with `hazard`": partial(self.time_log_command, "run"),
            "`predict`, with `hazard`": partial(self.time_log_command, "predict", name="decisions.parquet"),
            "`export`, with `hazard`": lambda count: self.time_log_command("export", count, "--floor", "a"),
            "`report`": self.time_report,
            "`analyze`, of bid rows": partial(self.time_floor_test, "analyze"),
            "`optimize`, of bid rows": partial(self.time_floor_test, "optimize"),
        }

    def list_formats(self):
        logs = {"`.csv`": generate_log}
        for suffix, options in COPY_OPTIONS_BY_SUFFIX.items():
            logs[f"`.{suffix}`"] = partial(convert_log, name=f"log.{suffix}", copy_options=options)
        logs |= {
            "iPinYou": partial(generate_log, layout="ipinyou"),
            "A buyer's CSV with side files": partial(generate_log, layout="buyer"),
            "Ad Manager": partial(convert_log, name="bids.csv", copy_options="HEADER", columns=AD_MANAGER_COLUMNS),
            "Prebid analytics, a test of bid rows": lambda *arguments: generate_prebid_week(*arguments)[0],
            "OpenRTB": partial(convert_log, name="requests.jsonl", copy_options="FORMAT json", columns=OPENRTB_COLUMNS),
        }
        return {title: partial(self.time_format, create_log) for title, create_log in logs.items()}

    def list_policies(self):
        cases = {title: partial(self.time_policy, {side: {"a": table}}) for title, side, table in iter_policies()}
        return cases | {
            "`paced`, with estimates for a buyer's hidden prices": self.time_buyer_estimates,
            "A portfolio of 100 campaigns with frequency caps": partial(self.time_policy, create_portfolio()),
        }

    def list_real_logs(self):
        training_days, test_day = find_week_logs()
        config = self.directory / "speed.toml"
        config.write_text(SPEED_EXPERIMENT)
        cases = {
            "iPinYou, `inspect` of 42,000 rows": lambda: (
                measure_command("inspect", *training_days, test_day).wall_seconds
            ),
            "iPinYou, `train` on 36,000 rows": lambda: self.time_command("train", *training_days, "-c", config),
            "iPinYou, `run` of 6,000 rows with two networks": lambda: self.time_command(
                "run", test_day, "-m", self.train_model("real", training_days, config)
            ),
        }
        configs_by_path = {
            "scored/2997.test.txt": {"names": ["click", "price", "pctr"]},
            "criteo/impressions.csv.gz": {"columns": {"price": "cost * 1000"}},
            "prebid-crawl/bids.csv.gz": {"columns": {"price": "cpm"}},
        }
        for path, log_config in configs_by_path.items():
            experiment = FIXED_FLOOR | {"log": log_config}
            cases[f"`{path}` under a fixed floor"] = partial(self.time_replay, DATA_DIRECTORY / path, experiment)
        return cases

    def time_command(self, *arguments, name="output"):
        return measure_command(*arguments, "-o", self.clear_output(name)).wall_seconds

    def time_log_command(self, command, event_count, *options, has_model=True, name="output"):
        model_options = ["-m", self.train_all_policies()] if has_model else []
        log = generate_log(self.directory, event_count)
        return self.time_command(command, log, "-c", self.config, *model_options, *options, name=name)

    def time_report(self, event_count):
        output_directory = self.clear_output()
        replay.run(generate_log(self.directory, event_count), FIXED_FLOOR, out=output_directory)
        return measure_command("report", output_directory).wall_seconds

    def time_floor_test(self, command, row_count):
        logs, loop = generate_prebid_week(self.directory, row_count)
        output_directory = self.clear_output()
        if command == "optimize":
            shutil.copytree(loop, output_directory)
        return measure_command(command, logs, "-o", output_directory).wall_seconds

    def time_format(self, create_log, event_count):
        return self.time_replay(create_log(self.directory, event_count), FIXED_FLOOR)

    def time_policy(self, experiment, event_count):
        return self.time_replay(generate_log(self.directory, event_count), experiment, self.train_all_policies())

    def time_buyer_estimates(self, event_count):
        model = self.train_model("buyer", generate_log(self.directory, TRAINING_EVENT_COUNT, "buyer"), BUYER_EXPERIMENT)
        return self.time_replay(generate_log(self.directory, event_count, "buyer"), BUYER_EXPERIMENT, model)

    def time_replay(self, *arguments):
        output_directory = self.clear_output()
        start_time = time.perf_counter()
        replay.run(*arguments, out=output_directory)
        return time.perf_counter() - start_time

    def train_all_policies(self):
        experiment = {"floors": {}, "bidders": {}}
        for index, (_, side, table) in enumerate(iter_policies()):
            experiment[side][f"p{index}"] = table
        return self.train_model("publisher", generate_log(self.directory, TRAINING_EVENT_COUNT), experiment)

    def train_model(self, name, log, experiment):
        model = self.directory / f"model-{name}"
        if not model.exists():
            replay.train(log, experiment, out=model)
        return model

    def clear_output(self, name="output"):
        """Return the path `name` in an empty directory."""
        shutil.rmtree(self.directory / "scratch", ignore_errors=True)
        (self.directory / "scratch").mkdir()
        return self.directory / "scratch" / name


def iter_policies():
    """Yield the title, the side and the experiment table of every built-in policy except the logged bidder."""
    for name in FLOORS:
        yield f"Floor `{name}`", "floors", {"policy": name, **REQUIRED_POLICY_KEYS.get(name, {})}
    for name in BIDDERS:
        if name != "logged":
            yield f"Bidder `{name}`", "bidders", {"policy": name, "budget": "1/8", **REQUIRED_POLICY_KEYS.get(name, {})}


def create_portfolio():
    campaign = {
        "budget": "1/800",
        "frequency_cap": {"key": "user", "impressions": 3, "period": "1d"},
        "portfolio": "ours",
    }
    return {"bidders": {f"c{index}": campaign for index in range(100)}}


def load_or_measure(path, key, measure):
    """Return the seconds that the JSON file `path` has under `key`, after adding the result of `measure` if needed."""
    seconds_by_key = json.loads(path.read_text()) if path.exists() else {}
    if key not in seconds_by_key:
        seconds_by_key[key] = measure()
        path.write_text(json.dumps(seconds_by_key, indent=1))
    return seconds_by_key[key]


def main():
    options = parse_options(
        __doc__, "workloads", events=[10_000, 2_000_000], parts=["commands", "formats", "policies", "real"]
    )
    workloads = Workloads(options.out)
    get_seconds = partial(load_or_measure, options.out / "seconds.json")
    # Imports are not part of a replay from Python.
    workloads.time_policy({"floors": {"a": {}}} | create_portfolio(), min(options.events))

    def format_cell(title, measure, event_count):
        measured_count = min(event_count, MAX_EVENT_COUNTS.get(title, event_count))
        if title.endswith("bid rows"):
            measured_count = max(measured_count, MIN_BID_ROW_COUNT)
        seconds = get_seconds(f"{title}, {measured_count}", partial(measure, measured_count))
        return f"{seconds:.1f}" if measured_count == event_count else f"{seconds:.1f} for {measured_count:,}"

    parts = {
        "commands": workloads.list_commands,
        "formats": workloads.list_formats,
        "policies": workloads.list_policies,
    }
    for part in filter(parts.__contains__, options.parts):
        rows = (
            [title, *(format_cell(title, measure, event_count) for event_count in options.events)]
            for title, measure in parts[part]().items()
        )
        print_table(f"Seconds for {part}", ["", *(f"{event_count:,} events" for event_count in options.events)], rows)
    if "real" in options.parts:
        rows = ([title, f"{get_seconds(title, measure):.1f}"] for title, measure in workloads.list_real_logs().items())
        print_table("Real logs", ["", "Seconds"], rows)


if __name__ == "__main__":
    main()
