"""Writes a sample of each stored format into a new directory.

Usage: python tests/compatibility/stored/make.py tests/compatibility/stored/VERSION
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bidreplay import replay
from bidreplay.replay.defaults import DEFAULT_PREFIX

sys.path += [str(Path(__file__).resolve().parents[3] / directory) for directory in ("broker", "tests/support")]

from helpers import CLI_COMMAND
from kafka_helpers import (
    consume_topic,
    create_topic,
    send_records,
    wait_for_final_totals,
    wait_for_live_totals,
    wait_until_ready,
)
from local_broker import LocalBroker

RECORD_SCHEMA = pa.schema(
    {
        "topic": pa.string(),
        "offset": pa.int64(),
        "timestamp": pa.int64(),
        "key": pa.binary(),
        "headers": pa.map_(pa.string(), pa.binary()),
        "value": pa.binary(),
    }
)

REPLAY_EXPERIMENT = """\
[log.columns]
price = "ceil(price)"
floor = "floor(floor)"

[log.features]
user = ["device"]
placement = ["size"]

[window]
events = 300

[report]
by = ["device"]

[floors.hazard]
risk = 0.2

[floors.by_size]
policy = "quantile"

[floors.paper]
policy = "qd-cox"

[bidders.rar]
policy = "rar"
budget = "1/8"

[bidders.paced]
budget = "1/8"
"""

LIVE_POLICY_MODULE = '''\
"""Stateful custom policies. The digest of this file is part of the stored topic names."""

import numpy as np

from bidreplay.engine import own


class CoverageFloor(own.Floor):
    step = 70

    def start(self):
        return {"floor": 0.5}

    def floors(self, events, state):
        return state["floor"]

    def learn(self, state, feedback):
        miss_rate = np.mean(feedback["covered"] == 0)
        return {"floor": state["floor"] * (1.25 if miss_rate < 0.1 else 0.75)}


class WinRateBidder(own.Bidder):
    step = 70
    uses_pctr = False

    def start(self):
        return 1.0

    def bids(self, events, state):
        return state

    def learn(self, state, feedback):
        return state * (1.125 - feedback["won"].mean() / 2)
'''

LIVE_EXPERIMENT = """\
[window]
duration = "2h"
grace = "10m"

[report]
by = ["device"]

[floors.hazard]
risk = 0.2

[floors.custom]
policy = "stored_policies:CoverageFloor"

[bidders.paced]
budget = "1/8"

[bidders.custom]
policy = "stored_policies:WinRateBidder"
budget = 0.05
floor = "custom"
"""


@contextmanager
def run_worker(broker, *options):
    # The variable keeps __pycache__ out of the sample.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    command = [*CLI_COMMAND, "serve", "-m", "model", "--kafka", broker.address, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as worker:
        try:
            yield wait_until_ready(worker)
        finally:
            worker.terminate()


def write_topics(broker, topic_names, path):
    records = [
        {field: getattr(record, field) for field in RECORD_SCHEMA.names}
        for topic in topic_names
        for record in consume_topic(broker, topic)
    ]
    pq.write_table(pa.Table.from_pylist(records, RECORD_SCHEMA), path, compression="zstd")


def write_model_and_run():
    """Train a model on one synthetic day and replay a second. Return the path of the second day's log."""
    training_log, replay_log = replay.synth("logs", 8000, days=2, file_format="parquet")
    Path("experiment.toml").write_text(REPLAY_EXPERIMENT)
    replay.train(training_log, "experiment.toml", out="model")
    training_log.unlink()
    replay.run(replay_log, model="model", out="run")
    return replay_log


def record_replay(log_path):
    with LocalBroker() as broker:
        with run_worker(broker):
            # The day takes five seconds, so that checkpoints fall in the middle of the run.
            run_id, _ = replay.publish(log_path, model="model", kafka=broker.address, speed=86_400 / 5)
            wait_for_final_totals(broker, DEFAULT_PREFIX, run_id)
        topics = replay.topics(model="model")
        write_topics(broker, [topics[role] for role in ("scored", "settled", "state", "metrics")], "topics.parquet")


def record_live_run(log_path):
    Path("live").mkdir()
    Path("live/stored_policies.py").write_text(LIVE_POLICY_MODULE)
    Path("live/experiment.toml").write_text(LIVE_EXPERIMENT)
    columns = ["id", "time", "device", "size", "floor", "sold", "price", "click"]
    rows = pq.read_table(log_path, columns=columns)[:1500].to_pylist()
    events = [row | {"time": row["time"].isoformat()} for row in rows]
    late_event = events[0]
    with LocalBroker() as broker:
        source_topic = create_topic(broker, "auctions")
        with run_worker(broker, "-c", "live/experiment.toml", "--live", source_topic):
            record_count = 0
            for records in ([*events[:750], b"not JSON"], [late_event, *events[750:]]):
                send_records(broker, source_topic, records)
                record_count += len(records)
                wait_for_live_totals(broker, DEFAULT_PREFIX, record_count)
                time.sleep(4)  # This is long enough for an idle heartbeat and a checkpoint.
        topics = replay.topics("live/experiment.toml", "model", live=source_topic)
        roles = ("scored", "settled", "state", "metrics", "decisions", "rejected")
        write_topics(broker, [source_topic, *(topics[role] for role in roles)], "live/topics.parquet")


def main():
    sys.dont_write_bytecode = True
    output_directory = Path(sys.argv[1])
    output_directory.mkdir()
    os.chdir(output_directory)
    log_path = write_model_and_run()
    record_replay(log_path)
    record_live_run(log_path)


if __name__ == "__main__":
    main()
