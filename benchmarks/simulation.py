"""Runs the live steps without a broker under seeded schedules of interleaving, duplication and crashes.

Each seed checks one schedule for exactly-once totals with notices, and one for the watermark property.
"""

import sys
import tempfile
import traceback
from collections import Counter

from harness import REPOSITORY_ROOT, parse_options, print_table

sys.path.append(str(REPOSITORY_ROOT / "tests/support"))
from simulation_checks import check_join_schedule, check_watermark_schedule

PROGRESS_INTERVAL = 25


def check_totals(seed):
    with tempfile.TemporaryDirectory(prefix="bidreplay-") as directory:
        return check_join_schedule(seed, directory)


def main():
    options = parse_options(__doc__, "simulation", seeds=500, first=0)
    checks = {"Totals with notices": check_totals, "Watermarks": check_watermark_schedule}
    fault_counts = {title: Counter() for title in checks}
    failure_counts = Counter()
    for seed_count, seed in enumerate(range(options.first, options.first + options.seeds), 1):
        for title, check_schedule in checks.items():
            try:
                fault_counts[title] += check_schedule(seed)
            except AssertionError:
                failure_counts[title] += 1
                print(f"{title}: seed {seed} failed.", traceback.format_exc(), sep="\n", flush=True)
        if seed_count % PROGRESS_INTERVAL == 0:
            print(f"{seed_count} seeds, {failure_counts.total()} failures", flush=True)
    rows = []
    for title, counts in fault_counts.items():
        faults = ", ".join(f"{fault}: {count:,}" for fault, count in sorted(counts.items()))
        rows.append([title, options.seeds, faults, failure_counts[title]])
    print_table("Simulated schedules", ["Check", "Schedules", "Faults", "Failed"], rows)
    sys.exit(bool(failure_counts))


if __name__ == "__main__":
    main()
