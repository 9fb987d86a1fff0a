"""Replays through a real broker."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from helpers import get_comparable_summary, read_decisions, read_windows, run_cli, wait_until, write_file, write_rows
from kafka import KafkaAdminClient, TopicPartition
from kafka_helpers import consume_topic, select_policy_metrics, send_records, wait_for_final_totals, wait_until_ready
from local_broker import find_free_port

from bidreplay import agents, replay
from bidreplay.replay import InputError, ReplayFailedError, publisher

EXPERIMENT = """\
[window]
events = 700
[floors.flat]
policy = "fixed"
floor = 40
[bidders.b]
policy = "linear"
value_per_click = 1
budget = 20
"""

# The test process imports this module too, and must not exit.
EXITING_POLICY = """\
import os

from bidreplay.engine import own


class ExitingFloor(own.Floor):
    def floors(self, events, state):
        return 1.0


if os.getpid() != {test_pid}:
    print("Serving is only a word here", flush=True)
    os._exit(3)
"""


@pytest.fixture
def log():
    """The path of a log with 8,000 events over eight seconds. The fixture also writes experiment.toml."""
    rng = np.random.default_rng(5)
    write_file("experiment.toml", EXPERIMENT)
    rows = [
        {
            "time": 1_700_000_000_000 + index,
            "price": rng.integers(1, 99),
            "pctr": rng.random() / 10,
            "click": rng.integers(2),
        }
        for index in range(8000)
    ]
    return write_rows("log.csv", rows)


def assert_matches_local_run(summary, local_summary, broker, prefix):
    assert get_comparable_summary(summary) == get_comparable_summary(local_summary)
    assert read_decisions(summary) == read_decisions(local_summary)
    assert read_windows(summary) == read_windows(local_summary)
    assert wait_for_final_totals(broker, prefix, summary["run"]["id"]) == select_policy_metrics(local_summary)


def test_run_matches_local_run_on_rlb_benchmark(data_directory, experiment_directory, broker, prefix):
    log_path = data_directory / "scored/2997.test.txt"
    experiment_path = experiment_directory / "rlb.toml"
    summary = agents.run(log_path, experiment_path, kafka=broker.address, prefix=prefix, workers=1)
    assert_matches_local_run(summary, replay.run(log_path, experiment_path), broker, prefix)


def test_cli_run_matches_local_run_with_trained_model_and_two_workers(
    week_logs, week_model, experiment_directory, broker, prefix
):
    experiment_path = experiment_directory / "week.toml"
    options = ["--kafka", broker.address, "--prefix", prefix, "--workers", 2, "--json"]
    summary = json.loads(run_cli("run", week_logs[1], "-c", experiment_path, "-m", week_model, *options).stdout)
    assert_matches_local_run(summary, replay.run(week_logs[1], experiment_path, week_model), broker, prefix)


def test_run_reports_last_output_line_when_worker_exits_during_startup(broker, prefix):
    write_file("exiting_policy.py", EXITING_POLICY.format(test_pid=os.getpid()))
    experiment = {"floors": {"a": {"policy": "exiting_policy:ExitingFloor"}}}
    with pytest.raises(ReplayFailedError, match="a worker exited with status 3: Serving is only a word here"):
        agents.run(write_file("log.csv", "price\n1\n"), experiment, kafka=broker.address, prefix=prefix)


def test_workers_process_concurrent_replays_and_exit_cleanly_on_sigterm(log, start_worker, broker, prefix):
    workers = [start_worker("--only", "score"), start_worker("--only", "settle", "--only", "sum")]
    for worker in workers:
        wait_until_ready(worker)
    send_records(broker, replay.topics("experiment.toml", prefix=prefix)["events"], [b"not a bidreplay record"])
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(agents.run, log, "experiment.toml", kafka=broker.address, prefix=prefix, workers=0)
            for _ in range(3)
        ]
    local_summary = replay.run(log, "experiment.toml")
    for future in futures:
        assert_matches_local_run(future.result(), local_summary, broker, prefix)
    for worker in workers:
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(30) == 0


def test_watch_follows_published_run_to_its_end(log, start_worker, broker, prefix):
    wait_until_ready(start_worker())
    options = ["--kafka", broker.address, "--prefix", prefix]
    run_id = run_cli("publish", log, "-c", "experiment.toml", *options).stdout.strip()
    json_lines = run_cli("watch", *options, "--run", run_id, "--json").stdout.splitlines()
    assert json.loads(json_lines[-1])["events"]["replayed"] == 8000
    table = run_cli("watch", *options, "--run", run_id).stdout
    assert "8,000 events, finished" in table
    assert f"{replay.run(log, 'experiment.toml')['bidders']['b']['impressions']:,}" in table


def test_worker_fails_when_its_input_has_expired(log, start_worker, broker, prefix):
    wait_until_ready(start_worker("--only", "score"))
    settle_worker = wait_until_ready(start_worker("--only", "settle"))
    topics = replay.topics("experiment.toml", prefix=prefix)
    with ThreadPoolExecutor() as executor:
        executor.submit(replay.publish, log, "experiment.toml", kafka=broker.address, prefix=prefix, speed=2)
        wait_until(lambda: any(record.key == b"settle/0" for record in consume_topic(broker, topics["state"])))
        settle_worker.terminate()
    last_offset = consume_topic(broker, topics["scored"])[-1].offset
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        admin.delete_records({TopicPartition(topics["scored"], 0): last_offset})
    restarted_worker = start_worker("--only", "settle")
    assert restarted_worker.wait(60) == 1
    assert "expired before they were applied" in restarted_worker.stderr.read()


def test_run_times_out_and_leaves_no_directory_without_workers(log, broker, prefix):
    with pytest.raises(ReplayFailedError, match="bidreplay serve"):
        agents.run(log, "experiment.toml", kafka=broker.address, prefix=prefix, workers=0, patience=1, out="out")
    assert not list(Path().glob("*out*"))


def test_publish_times_out_at_in_flight_limit_without_workers(log, broker, prefix, monkeypatch):
    monkeypatch.setattr(publisher, "MAX_IN_FLIGHT_EVENTS", 100)
    with pytest.raises(ReplayFailedError, match="position 0 did not advance for 1 s"):
        replay.publish(log, "experiment.toml", kafka=broker.address, prefix=prefix, patience=1)


def test_run_rejects_replication_factor_above_broker_count(log, broker, prefix):
    with pytest.raises(InputError, match=r"too few brokers for the replication factor \(3\)"):
        agents.run(log, "experiment.toml", kafka=broker.address, prefix=prefix, replication_factor=3)


@pytest.mark.parametrize("step_name", ["settle", "sum"])
def test_worker_without_partition_is_healthy(step_name, start_worker):
    write_file("experiment.toml", EXPERIMENT)
    ports = [find_free_port(), find_free_port()]
    for port in ports:
        wait_until_ready(start_worker("--only", step_name, "--metrics-port", port))

    def has_one_owner_and_two_healthy_workers():
        pages = [urlopen(f"http://127.0.0.1:{port}/metrics").read().decode() for port in ports]
        return all("bidreplay_healthy 1" in page for page in pages) and "".join(pages).count("lag_records{") == 1

    wait_until(has_one_owner_and_two_healthy_workers, 20)
