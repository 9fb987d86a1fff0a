"""Measures how fast a portfolio of 100 frequency-capped campaigns replays, beside one campaign."""

import os
import shutil
import subprocess
import sys
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w
from harness import parse_options, print_table

from bidreplay import replay

CAMPAIGN_COUNT = 100
EVENTS_PER_DAY = 500_000
REPLAYED_DAYS = 4
USER_COUNT = 200_000
WINDOWS = {"1 day": {"duration": "1d"}, "10,000 events": {"events": 10_000}}
FREQUENCY_CAP = {"key": "user_id", "impressions": 3, "period": "1d"}
SPEND_SHARE_DIVISOR = 8


def write_log(path, first_day, day_count):
    """Write a second-price log with pCTR and pCVR, so that no network hides the cost of settlement."""
    rng = np.random.default_rng(first_day)
    event_count = day_count * EVENTS_PER_DAY
    seconds = 86_400 * (20_000 + first_day + np.sort(rng.random(event_count)) * day_count)
    pctr, pcvr = rng.beta(2, 200, event_count), rng.beta(2, 18, event_count)
    is_clicked = rng.random(event_count) < pctr
    columns = {
        "time": (seconds * 1000).astype("datetime64[ms]"),
        "user_id": (USER_COUNT * rng.random(event_count) ** 3).astype(np.int64).astype(str),
        "segment": rng.integers(0, CAMPAIGN_COUNT, event_count),
        "price": np.sqrt(pctr / pctr.mean()) * rng.lognormal(0, 0.7, event_count),
        "pctr": pctr,
        "pcvr": pcvr,
        "click": is_clicked,
        "conversion": is_clicked & (rng.random(event_count) < pcvr),
    }
    pq.write_table(pa.table(columns), path)


def create_bidders():
    """Return the bidders of each case. Every case has the same total budget."""
    single = {"objective": "conversions", "budget": f"1/{SPEND_SHARE_DIVISOR}"}
    member = single | {
        "budget": f"1/{SPEND_SHARE_DIVISOR * CAMPAIGN_COUNT}",
        "frequency_cap": FREQUENCY_CAP,
        "portfolio": "ours",
    }
    indices = range(CAMPAIGN_COUNT)
    return {
        "One campaign": {"only": single},
        "One campaign with a cap": {"only": single | {"frequency_cap": FREQUENCY_CAP}},
        "100 campaigns, all on every request": {f"c{index}": member for index in indices},
        "100 campaigns, each on its own segment": {
            f"c{index}": member | {"where": f"segment = {index}"} for index in indices
        },
    }


def create_experiment(bidders, window):
    log = {"columns": {"pcvr": "pcvr", "conversion": "conversion"}, "features": {}}
    return {"log": log, "auction": {"type": "second-price"}, "window": window, "bidders": bidders}


def main():
    options = parse_options(__doc__, "portfolio_speed", repeats=3)
    directory = options.out
    training_log, log, model = directory / "training.parquet", directory / "log.parquet", directory / "model"
    cases = create_bidders()
    if not model.exists():
        write_log(training_log, 0, 1)
        write_log(log, 1, REPLAYED_DAYS)
        replay.train(training_log, create_experiment([*cases.values()][-1], WINDOWS["1 day"]), out=model)

    def run_in_process(experiment):
        replay.run(log, experiment, model, out=directory / "run")

    def run_command(experiment):
        (directory / "experiment.toml").write_text(tomli_w.dumps(experiment))
        arguments = ["run", log, "-c", directory / "experiment.toml", "-m", model, "-o", directory / "run"]
        subprocess.run([sys.executable, "-m", "bidreplay.cli", *arguments], check=True, capture_output=True)

    # The first run compiles the kernels, which later runs load from a cache.
    shutil.rmtree(directory / "run", ignore_errors=True)
    run_in_process(create_experiment(cases["One campaign with a cap"], WINDOWS["1 day"]))
    for title, run in {"A warm process": run_in_process, "The command, with its start-up": run_command}.items():
        seconds = {}
        for _, (window_name, window), (case_name, bidders) in product(
            range(options.repeats), WINDOWS.items(), cases.items()
        ):
            shutil.rmtree(directory / "run", ignore_errors=True)
            start = get_cpu_seconds()
            run(create_experiment(bidders, window))
            seconds[case_name, window_name] = min(
                seconds.get((case_name, window_name), np.inf), get_cpu_seconds() - start
            )
        rows = [
            [
                case_name,
                *(
                    f"{seconds[case_name, name]:.2f} s ({seconds['One campaign', name] / seconds[case_name, name]:.2f})"
                    for name in WINDOWS
                ),
            ]
            for case_name in cases
        ]
        print_table(f"{title}: CPU time (relative speed), by window", ["Bidders", *WINDOWS], rows)


def get_cpu_seconds():
    """Return the CPU time of this process and of its finished subprocesses."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    main()
