"""Publishes a buyer's day as separate topics under kills, rebalances and broker restarts, and compares its totals."""

import itertools
import random
import sys
import time

from buyer_workload import prepare_buyer_workload
from harness import REPOSITORY_ROOT, parse_options, print_table

sys.path.extend([str(REPOSITORY_ROOT / "tests/support"), str(REPOSITORY_ROOT / "broker")])
from join_cluster import JoinCluster
from kafka_helpers import select_policy_metrics
from local_broker import LocalBroker

from bidreplay import replay

SECONDS_PER_DAY = 86_400
MAX_FAULT_INTERVAL_SECONDS = 10


def main():
    options = parse_options(__doc__, "join_faults", events=200_000, seconds=120, faults=9, seed=0)
    # A conversion can follow its request by a day of the log, and by the outage of the broker.
    workload = prepare_buyer_workload(options.out, options.events, "60s", f"{options.seconds + 60}s")
    summary = replay.run(*workload, out=options.out / f"run-{time.time_ns()}")
    with LocalBroker() as broker, JoinCluster(broker, "faults", workload.config, workload.model) as cluster:
        cluster.add_worker()
        fault_types = [cluster.kill_worker, cluster.rebalance, cluster.restart_broker]
        faults = list(itertools.islice(itertools.cycle(fault_types), options.faults))
        random.Random(options.seed).shuffle(faults)
        speed = SECONDS_PER_DAY / options.seconds
        cluster.publish_log(workload.log, speed, faults, MAX_FAULT_INTERVAL_SECONDS, options.seed)
        progress, totals, _ = cluster.wait_for_final_records(summary["events"]["replayed"], options.seconds + 600)

    notices = progress["join"]["notices"]
    rows = [[notice_type, *counts.values()] for notice_type, counts in notices.items()]
    print_table(", ".join(fault.__name__ for fault in faults), ["Notices", *notices["wins"]], rows)
    is_equal = totals == select_policy_metrics(summary) and progress["events"] == summary["events"]
    print(f"\nThe totals of {options.events:,} requests {'equal' if is_equal else 'DIFFER FROM'} the local replay's.")
    sys.exit(not is_equal)


if __name__ == "__main__":
    main()
