"""The files in monitoring/, checked with a real Prometheus that scrapes the workers' collector."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import requests
from helpers import wait_until, write_file, write_rows
from live_workers import START_SECONDS, LiveRun, Worker
from local_broker import find_free_port

from bidreplay import replay
from bidreplay.agents.prometheus import PrometheusCollector

pytestmark = pytest.mark.usefixtures("_require_prometheus")

MONITORING_DIRECTORY = Path(__file__).parents[2] / "monitoring"
ALERTS_PATH = MONITORING_DIRECTORY / "alerts.yml"
EXPERIMENT = {
    "window": {"duration": "1d"},
    "floors": {"flat": {"policy": "fixed", "floor": 2}},
    "bidders": {"column": {"policy": "column", "column": "3", "budget": 9.0}},
}
NOTICE_COUNTS = {"read": 21, "matched": 10, "early": 1, "repeated": 2, "orphaned": 3, "rejected": 1, "pending": 5}

# These are in promtool's notation, where "a+bxN" starts at a and grows by b in each of N minutes.
HEALTHY_SERIES = {
    'up{job="bidreplay"}': "1x60",
    "bidreplay_healthy": "1x60",
    'bidreplay_lag_records{step="score"}': "90000-1000x60",
    'bidreplay_run_records{run="r", fate="read"}': "0+10000x60",
    'bidreplay_run_records{run="r", fate="replayed"}': "0+9000x60",
    'bidreplay_run_records{run="r", fate="rejected"}': "9000+10x60",
    'bidreplay_run_records{run="r", fate="late"}': "9000+10x60",
    'bidreplay_run_records{run="r", fate="expired"}': "500x60",
    'bidreplay_watermark_delay_seconds{run="r"}': "400x60",
    'bidreplay_run_notices{run="r", kind="wins", fate="read"}': "0+1000x60",
    'bidreplay_run_notices{run="r", kind="wins", fate="orphaned"}': "0+10x60",
    'bidreplay_join_backlog_records{run="r"}': "10000x60",
    'bidreplay_run_join_evictions{run="r"}': "5x60",
    "bidreplay_learning_errors_total": "3x60",
    'bidreplay_model_age_seconds{model="m"}': "86400+60x60",
}
FAULTY_SERIES_BY_ALERT = {
    "BidreplayWorkerDown": {'up{job="bidreplay"}': "1x50 0x10"},
    "BidreplayBrokerUnreachable": {"bidreplay_healthy": "1x50 0x10"},
    "BidreplayLagGrowing": {'bidreplay_lag_records{step="score"}': "0+1000x60"},
    "BidreplayNoTraffic": {
        'bidreplay_run_records{run="r", fate="read"}': "70000x60",
        'bidreplay_run_records{run="r", fate="rejected"}': "9000x60",
        'bidreplay_join_backlog_records{run="r"}': "0x60",
    },
    "BidreplayWatermarkDelayed": {'bidreplay_watermark_delay_seconds{run="r"}': "0+60x60"},
    "BidreplayRecordsRejected": {'bidreplay_run_records{run="r", fate="rejected"}': "0+200x60"},
    "BidreplayEventsLate": {'bidreplay_run_records{run="r", fate="late"}': "0+200x60"},
    "BidreplayRecordsExpired": {'bidreplay_run_records{run="r", fate="expired"}': "0x50 7x10"},
    "BidreplayNoticesOrphaned": {'bidreplay_run_notices{run="r", kind="wins", fate="orphaned"}': "0+100x60"},
    "BidreplayJoinBacklogGrowing": {'bidreplay_join_backlog_records{run="r"}': "0+10000x60"},
    "BidreplayJoinBufferFull": {'bidreplay_run_join_evictions{run="r"}': "0x50 7x10"},
    "BidreplayPolicyCannotLearn": {"bidreplay_learning_errors_total": "0+1x60"},
    "BidreplayModelOld": {'bidreplay_model_age_seconds{model="m"}': "700000+60x60"},
}


def create_collector():
    """Return a collector with the metrics of a live run, to whose progress a watermark and a join are added."""
    rows = [{"time": START_SECONDS + index, "price": 1 + index % 4} for index in range(100)]
    model = replay.train(write_rows("log.csv", rows), EXPERIMENT, out="model")
    worker = Worker(LiveRun(), EXPERIMENT)
    worker.score_rows([*rows, {"time": START_SECONDS + 100, "id": "no outcome"}])
    worker.settle_backlog()
    join = {"backlog": 7, "final_position": 0, "evicted": 0, "notices": {"wins": NOTICE_COUNTS | {"expired": 0}}}
    worker.run.metrics[-1].record.update(watermark="2023-12-09T00:00:39+00:00", expired=4, join=join)
    collector = PrometheusCollector(model)
    collector.set_assignment("settle", [("", 0)])
    collector.observe_latencies(np.zeros(1))
    collector.update_run_metrics(worker.run.metrics)
    return collector


@pytest.fixture
def call_prometheus():
    """A function that calls the HTTP API of a Prometheus that has scraped the collector several times."""
    collector, collector_port, address = create_collector(), find_free_port(), f"127.0.0.1:{find_free_port()}"
    config = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(ALERTS_PATH)],
        "scrape_configs": [{"job_name": "bidreplay", "static_configs": [{"targets": [f"127.0.0.1:{collector_port}"]}]}],
    }
    write_file("prometheus.yml", json.dumps(config))

    def call_api(path, **parameters):
        response = requests.get(f"http://{address}/api/v1/{path}", parameters)
        response.raise_for_status()
        return response.json()["data"]

    def has_samples():
        with suppress(requests.RequestException):
            return call_api("query", query="count_over_time(bidreplay_healthy[1m]) > 4")["result"]

    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    with collector.start_server("127.0.0.1", collector_port), subprocess.Popen(command) as process:
        try:
            wait_until(has_samples, poll_interval=0.3)
            yield call_api
        finally:
            process.kill()


def test_prometheus_answers_every_query_from_metrics_that_workers_export(call_prometheus):
    def query_values(expression):
        return [float(series["value"][1]) for series in call_prometheus("query", query=expression)["result"]]

    panels = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    assert len(expressions) == 20
    for expression in expressions:
        assert query_values(expression.replace("$run", ".*").replace("$__rate_interval", "1m")), expression

    [group] = call_prometheus("rules")["groups"]
    assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(FAULTY_SERIES_BY_ALERT, "ok")
    for rule in group["rules"]:
        for selector in re.findall(r"(?:bidreplay_\w+|\bup)(?:\{.*?\})?", rule["query"]):
            assert query_values(selector), selector

    expected_values = {
        "bidreplay_join_backlog_records": 7,
        'bidreplay_join_pending_notices{kind="wins"}': 5,
        'bidreplay_run_notices{kind="wins", fate="orphaned"}': 3,
        'bidreplay_run_records{fate="expired"}': 4,
        'bidreplay_undetermined{policy="flat", scope="total"}': 1,
        # The model's last training event is 60 seconds after the watermark.
        "round(bidreplay_watermark_delay_seconds - on (instance) bidreplay_model_age_seconds, 10)": 60,
    }
    assert {query: query_values(query)[0] for query in expected_values} == expected_values


def test_each_alert_fires_for_its_own_fault_only():
    def create_case(series, alert_names):
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alert_names]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in (HEALTHY_SERIES | series).items()],
            "promql_expr_test": [{"expr": query, "eval_time": "60m", "exp_samples": samples}],
        }

    cases = [create_case({}, []), *(create_case(series, [name]) for name, series in FAULTY_SERIES_BY_ALERT.items())]
    path = write_file("cases.yml", json.dumps({"rule_files": [str(ALERTS_PATH)], "tests": cases}))
    result = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
