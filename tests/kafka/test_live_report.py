"""Tests the page that `watch --web` serves, through a replay, a second run, a stopped worker and a stopped broker."""

import subprocess
from contextlib import contextmanager

import pytest
from helpers import CLI_COMMAND, write_file
from kafka_helpers import create_topic, send_records, wait_until_ready
from local_broker import LocalBroker
from playwright.sync_api import expect
from report_page import assert_page_matches_summary, write_report_inputs

from bidreplay import replay

TIMEOUT_MS = 60_000
LIVE_EXPERIMENT = """
[auction]
type = "second-price"
[window]
events = 1000
[bidders.steady]
policy = "column"
column = "5"
budget = 1
"""


@pytest.fixture(scope="module")
def broker(broker):
    """A broker of its own, because the test stops it. Requesting the shared one skips the test if there is none."""
    with LocalBroker() as own_broker:
        yield own_broker


@contextmanager
def start_watch(broker, prefix):
    """Run `watch --web`, and yield its process and its URL."""
    command = [*CLI_COMMAND, "watch", "--web", "--port", "0", "--kafka", broker.address, "--prefix", prefix]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def wait_for_text(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text, timeout=TIMEOUT_MS)


def test_live_page_follows_runs_and_shows_each_failure(page, publisher_logs, broker, prefix, start_worker):
    log = write_report_inputs(publisher_logs)
    write_file("live.toml", LIVE_EXPERIMENT)
    replay_worker = start_worker()
    with start_watch(broker, prefix) as (_, url):
        summary = replay.run(log, "experiment.toml", out="run")
        page.goto(url)
        wait_for_text(page, "#health", "1 worker is ready")
        replay.publish(log, "experiment.toml", kafka=broker.address, prefix=prefix)
        wait_for_text(page, "#run-state", "Finished")
        assert_page_matches_summary(page, summary)
        replay_worker.terminate()

        # A second run is announced, and does not replace the finished replay.
        topic = create_topic(broker, f"{prefix}-auctions")
        live_worker = wait_until_ready(start_worker("--live", topic, "--run", "shadow", config="live.toml"))
        wait_for_text(page, "#other-run", "shadow")
        expect(page.locator("#run-name")).to_have_text("day.parquet")
        page.get_by_role("link", name="Show it").click()
        wait_for_text(page, "#run-state", "Waiting for events")
        expect(page.locator("#run-list .run-name")).to_have_text(["shadow", "day.parquet"])
        expect(page.locator("#run-list .live-state")).to_have_text(["Waiting for events", "Finished"])
        expect(page.locator("main")).to_be_empty()

        # 100 wins at a CPM of 2 cost 0.2.
        send_records(broker, topic, [{"price": 2}] * 100)
        wait_for_text(page, "#budgets", "0.80 of 1.00 for this window")
        wait_for_text(page, "#indicators", "0 records")
        wait_for_text(page, "#run-state", "Idle")

        live_worker.kill()
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        wait_for_text(page, "#health", "No worker is running. The last one has not reported for")
        expect(page.locator("#run-state")).to_be_in_viewport()

        broker.kill()
        wait_for_text(page, "#run-state", "Broker unreachable")
        wait_for_text(page, "#budgets", "0.80 of 1.00")
        page.close()
