"""Compares `paced` with a tuned linear bidder and a PID controller, as shares of the hindsight optimum.

The alternatives get every advantage: their parameters are the best of a grid on the replayed events themselves, and
they need to meet a cost cap only over the whole run and to within 2%.
"""

import json
import shutil
from pathlib import Path

import duckdb
import numpy as np
from harness import DATA_DIRECTORY, iter_advertisers, parse_options, print_table

from bidreplay import replay

WINDOW_SIZES = [10_000, 1000]
CAP_TOLERANCE = 1.02
LINEAR_SCALES = np.exp(np.linspace(-0.6, 0.6, 25)).tolist()
"""Relative to the multiplier that `paced` finds on the training log."""
PID_GAINS = [1, 3, 10, 30]
PID_INTEGRAL_GAINS = [1, 10]
PID_STEPS_PER_WINDOW = 50

CRITEO_LOG = {
    "columns": {"time": "timestamp + 1700006400", "price": "cost * 1000", "conversion": "attribution"},
    "features": {"context": ["campaign", "cat1", "cat2"]},
}
CRITEO_CASES = {
    "budget 1/8, loose cap": {"budget": "1/8", "max_cpa": 0.01},
    "budget 1/32, loose cap": {"budget": "1/32", "max_cpa": 0.01},
    "cap 0.004, budget 1/1": {"budget": "1/1", "max_cpa": 0.004},
    "cap 0.001, budget 1/2": {"budget": "1/2", "max_cpa": 0.001},
}
CRITEO_SPLITS = {
    "second half": ("share < 0.5", "share >= 0.5"),
    "last quarter": ("share >= 0.5 AND share < 0.733", "share >= 0.733"),
    "other campaigns": ("share < 0.5 AND campaign % 2 = 0", "share >= 0.5 AND campaign % 2 = 1"),
    "other users": ("share < 0.5 AND uid % 2 = 0", "share >= 0.5 AND uid % 2 = 1"),
}
"""The rows that train and the rows that are replayed. `share` is a row's position in the file, from 0 to 1."""
IPINYOU_CASES = {f"budget {budget}": {"budget": budget} for budget in ("1/2", "1/8", "1/32")}


class Workload:
    """A training log and a replayed log, with a cache of their model and runs."""

    def __init__(self, directory, training_log, log, log_table, cases):
        self.directory, self.log, self.cases = directory, log, cases
        self.tables = {"log": log_table, "auction": {"type": "second-price"}}
        self.action = "conversions" if "conversion" in log_table.get("columns", ()) else "clicks"
        directory.mkdir(exist_ok=True)
        if not (directory / "model").exists():
            replay.train(training_log, self.tables | {"bidders": cases}, out=directory / "model")

    def run_bidders(self, name, window_size, bidders):
        summary_path = self.directory / f"{name}-{window_size}.json"
        if not summary_path.exists():
            experiment = self.tables | {"window": {"events": window_size}, "bidders": bidders}
            summary = replay.run(self.log, experiment, self.directory / "model", out=self.directory / "run")
            summary_path.write_text(json.dumps(summary["bidders"]))
            shutil.rmtree(self.directory / "run")
        return json.loads(summary_path.read_text())

    def get_share(self, metrics, paced_metrics):
        return metrics[f"expected_{self.action}"] / paced_metrics[f"hindsight_{self.action}"]

    def format_paced(self, metrics):
        goal = metrics.get("goal")
        cap_text = f" ({goal['expected'] / goal['limit']:.2f})" if goal else ""
        return f"{self.get_share(metrics, metrics):.1%}{cap_text}"

    def compare_bidders(self, window_size):
        """Yield each case's name, and the shares of `paced`, of the best linear bidder and of the best controller."""
        for index, (case_name, paced) in enumerate(self.run_bidders("paced", window_size, self.cases).items()):
            cost_cap = self.cases[case_name].get("max_cpa")
            campaign = {"budget": paced["budget"], "when_short": "cap"}
            multiplier = float(np.exp(paced["tuned"]["log_multiplier"]))
            value_key = "value_per_conversion" if self.action == "conversions" else "value_per_click"
            linear_table = campaign | {"policy": "linear", value_key: multiplier / 1000}
            linear_tables = {str(scale): linear_table | {"scale": scale} for scale in LINEAR_SCALES}
            scale, linear_share = self._select_best(
                self.run_bidders(f"linear-{index}", window_size, linear_tables), paced
            )
            pid_table = campaign | {
                "policy": "pid_bidder:PidBidder",
                "module_folder": str(Path(__file__).parent),
                "scale": multiplier * float(scale),
                "gain": PID_GAINS,
                "integral_gain": PID_INTEGRAL_GAINS,
                "window_budget": paced["budget"],
                "step": window_size // PID_STEPS_PER_WINDOW,
                "counts_conversions": self.action == "conversions",
                **({"cost_cap": cost_cap} if cost_cap else {}),
            }
            _, pid_share = self._select_best(self.run_bidders(f"pid-{index}", window_size, {"pid": pid_table}), paced)
            yield case_name, self.format_paced(paced), f"{linear_share:.1%}", f"{pid_share:.1%}"

    def _select_best(self, metrics_by_name, paced):
        max_cpa = paced["goal"]["limit"] * CAP_TOLERANCE if "goal" in paced else None
        shares = {
            name: self.get_share(metrics, paced)
            for name, metrics in metrics_by_name.items()
            if max_cpa is None or metrics["expected_cpa"] <= max_cpa
        }
        return max(shares.items(), key=lambda item: item[1], default=("1", 0))


def create_criteo_workload(directory, split_name):
    paths = [directory / f"{split_name} {part}.parquet" for part in ("training", "replay")]
    rows = duckdb.read_csv(DATA_DIRECTORY / "criteo/impressions.csv.gz")
    rows = rows.select("*, (row_number() OVER () - 1) / count(*) OVER () AS share")
    for path, condition in zip(paths, CRITEO_SPLITS[split_name], strict=True):
        if not path.exists():
            selected_rows = rows.filter(condition).order("share").select("* EXCLUDE (share)")
            if path == paths[1] and split_name.startswith("other"):
                # Hindsight would spend a whole budget on the half window at the end of these rows.
                selected_rows = selected_rows.limit(len(selected_rows) // WINDOW_SIZES[0] * WINDOW_SIZES[0])
            selected_rows.write_parquet(str(path))
    return Workload(directory / split_name, *paths, CRITEO_LOG, CRITEO_CASES)


def main():
    directory = parse_options(__doc__, "campaigns").out
    criteo_workloads = {name: create_criteo_workload(directory, name) for name in CRITEO_SPLITS}
    rows = [
        [name, *map(workload.format_paced, workload.run_bidders("paced", WINDOW_SIZES[0], CRITEO_CASES).values())]
        for name, workload in criteo_workloads.items()
    ]
    print_table("`paced` on Criteo: share of hindsight (expected CPA / cap)", ["Replayed rows", *CRITEO_CASES], rows)

    workloads = {"Criteo": criteo_workloads["second half"]}
    for advertiser, training_log, log, names in iter_advertisers(directory):
        workloads[advertiser] = Workload(directory / advertiser, training_log, log, {"names": names}, IPINYOU_CASES)
    for window_size in WINDOW_SIZES:
        rows = [
            [name, *cells] for name, workload in workloads.items() for cells in workload.compare_bidders(window_size)
        ]
        print_table(f"Windows of {window_size:,} events", ["Log", "Case", "`paced`", "Linear", "PID"], rows)


if __name__ == "__main__":
    main()
