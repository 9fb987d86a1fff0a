"""The live join on a real broker. benchmarks/join_faults.py is the long form."""

from helpers import write_file
from join_cluster import JoinCluster, count_notices
from kafka_helpers import select_policy_metrics

from bidreplay import replay

EVENT_COUNT = 20_000
EXPERIMENT = """\
[auction]
type = "first-price"
[window]
events = 2000
[join]
win_timeout = "5s"
click_timeout = "10s"
# A conversion can follow its click by the whole duration of the publication.
conversion_timeout = "30s"
[bidders.b]
policy = "linear"
value_per_click = 2
budget = 3
"""


def test_buyer_day_on_separate_topics_matches_local_replay_after_kill_rebalance_and_broker_restart(broker, prefix):
    [log] = replay.synth("logs", EVENT_COUNT, layout="buyer", seed=3)
    config = write_file("experiment.toml", EXPERIMENT)
    summary = replay.run(log, config)
    with JoinCluster(broker, prefix, config) as cluster:
        cluster.add_worker()
        cluster.publish_log(log, speed=None, faults=[cluster.kill_worker], max_interval_seconds=3)
        cluster.rebalance()
        cluster.restart_broker()
        progress, totals, windows = cluster.wait_for_final_records(EVENT_COUNT, timeout=150)
    assert {name: counts["matched"] for name, counts in progress["join"]["notices"].items()} == count_notices(log)
    assert totals == select_policy_metrics(summary)
    assert totals["bidders"]["b"]["clicks"] > 0
    assert progress["events"] == summary["events"]
    assert [record["final"] for record in windows if record["policy"] == "b"] == [True] * 10
