"""Custom policies on Kafka workers."""

from pathlib import Path

from helpers import get_comparable_summary, write_file

from bidreplay import agents, replay

EXAMPLE_EXPERIMENT = Path(__file__).parents[2] / "examples" / "own_policies.toml"
DATED_POLICY_SOURCE = """
from bidreplay.engine import own
class DayOfMonth(own.Floor):
    def __init__(self, since):
        self.floor = since.day
    def floors(self, events, state):
        return self.floor
"""


def test_example_policies_give_same_summary_on_kafka_as_locally(publisher_logs, broker, prefix):
    log = publisher_logs[0]
    expected_summary = replay.run(log, EXAMPLE_EXPERIMENT)
    summary = agents.run(log, EXAMPLE_EXPERIMENT, kafka=broker.address, prefix=prefix, workers=2)
    assert get_comparable_summary(summary) == get_comparable_summary(expected_summary)


def test_workers_receive_a_toml_date_and_report_matched_rules(broker, prefix):
    write_file("dated.py", DATED_POLICY_SOURCE)
    write_file("floors.json", '{"schema": {"fields": ["size"]}, "values": {"1x1": 1}, "skipRate": 0}')
    tables = '[floors.a]\npolicy = "dated:DayOfMonth"\nsince = 2026-01-03\n[floors.prebid]\nfile = "floors.json"\n'
    log = write_file("log.csv", "price,size\n5,1x1\n6,2x2\n")
    summary = agents.run(log, write_file("experiment.toml", tables), kafka=broker.address, prefix=prefix, workers=1)
    assert (summary["floors"]["a"]["captured"], summary["floors"]["prebid"]["matched"]) == (3, 0.5)
