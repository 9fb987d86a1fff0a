"""Tests the state and the indicators of a run, on records with hand-picked times."""

import pytest
from live_health import START_TIME, add_progress, add_status, advance_time, create_registry, read_released_messages

from bidreplay.engine.metrics.records import MetricsMessage
from bidreplay.report.live.overview import Overview


def describe_run(registry, now, run_id="shadow"):
    health = Overview.from_registry(registry, run_id, now).health
    return f"{health.state.value}. {health.explanation}"


def read_indicators(registry, now):
    overview = Overview.from_registry(registry, "shadow", now)
    return {indicator.label: indicator.value for indicator in overview.indicators}


@pytest.fixture
def registry():
    """A live run with one worker, whose last report and last event were at START_TIME."""
    registry = create_registry()
    add_status(registry, "shadow")
    add_progress(registry, "shadow", 100)
    return registry


@pytest.mark.parametrize(
    ("status", "expected_text"),
    [
        ({}, "Running."),
        ({"step": {"idle_seconds": 58}}, 'Idle. The workers are running, but the topic "auctions" has had no new'),
        ({"step": {"lag": 9, "idle_seconds": 58, "stalled_seconds": 45}}, "Stalled. The score step has unread records"),
        ({"step": {"lag": None, "idle_seconds": 58}}, "Source unreachable."),
        ({"stopped": True}, "Workers stopped. No worker is running. The last one was shut down 0 s ago."),
        ({"stopped": True, "error": "records expired"}, "Workers stopped. No worker is running. The last one failed"),
    ],
)
def test_state_follows_status_when_metrics_are_a_minute_old(registry, status, expected_text):
    now = advance_time(registry, START_TIME + 60)
    add_status(registry, "shadow", now, **status)
    assert describe_run(registry, now).startswith(expected_text)


def test_killed_worker_counts_as_stopped_after_timeout(registry):
    assert describe_run(registry, advance_time(registry, START_TIME + 10)).startswith("Running")
    assert "has not reported for 11 s" in describe_run(registry, advance_time(registry, START_TIME + 11))


def test_state_names_step_whose_only_worker_is_missing_or_stopped():
    registry = create_registry()
    add_status(registry, "shadow", steps=("score", "sum"))
    assert describe_run(registry, START_TIME).endswith("No worker runs the settle step. Start one with --only settle.")
    add_status(registry, "shadow", steps=("settle",), stopped=True)
    assert describe_run(registry, START_TIME).startswith("Workers stopped. No worker runs the settle step.")


def test_replay_counts_stateless_worker_of_its_group_only():
    registry = create_registry()
    add_status(registry, "replay", steps=("settle", "sum"), source=None)
    add_status(registry, None, steps=("score",), source=None, group="other", worker="other")
    assert describe_run(registry, START_TIME, "replay").startswith("Worker missing")
    add_status(registry, None, steps=("score",), source=None)
    assert describe_run(registry, START_TIME, "replay").startswith("Waiting for events")


def test_outage_of_broker_is_not_blamed_on_workers(registry):
    now = START_TIME + 300
    assert describe_run(registry, now).startswith("Broker unreachable. Kafka at 127.0.0.1:9092 has not responded for 5")
    assert read_indicators(registry, now) == {"Last update": "5 min ago", "Events": "-", "Lag": "-", "Workers": "-"}
    registry.record_contact(now)
    assert read_indicators(registry, now)["Workers"] == "1 running"
    assert describe_run(registry, advance_time(registry, now + 11)).startswith("Workers stopped")


def test_outage_of_broker_does_not_revive_stopped_worker(registry):
    advance_time(registry, START_TIME + 20)
    registry.record_contact(START_TIME + 300)
    assert describe_run(registry, START_TIME + 300).startswith("Workers stopped")


def test_run_without_events_reports_rejected_records():
    registry = create_registry()
    add_status(registry, "shadow")
    add_progress(registry, "shadow", 0, events={"read": 7, "replayed": 0, "filtered": 2, "rejected": 5})
    assert describe_run(registry, START_TIME).endswith("7 records, of which 2 were filtered out and 5 rejected.")


def test_indicators_have_recent_rate_and_sum_of_source_lags(registry):
    for second in range(1, 31):
        add_progress(registry, "shadow", 100 + 1000 * min(second, 15) + 250 * max(second - 15, 0), START_TIME + second)
    now = advance_time(registry, START_TIME + 32)
    add_status(registry, "shadow", now, step={"lag": 1200})
    add_status(registry, "shadow", now, steps=("score",), step={"lag": 34})
    expected = {"Last update": "2 s ago", "Events": "250 per second", "Lag": "1,234 records", "Workers": "2 running"}
    assert read_indicators(registry, now) == expected
    assert read_indicators(registry, advance_time(registry, now + 9))["Events"] == "0 per second"


def test_remaining_budget_covers_window_and_flight_and_names_estimate(registry):
    messages = read_released_messages("topics.parquet")
    total = next(
        message.record
        for message in messages
        if message.record["kind"] == "total" and "spend" in message.record["figures"]
    )
    figures = total["figures"] | {"budget": 10.0, "spend": 70.0, "prices": "estimated", "flight": {"budget": 100.0}}
    record = total | {"policy": "spring", "figures": figures, "open_window": figures | {"spend": 4.0}}
    registry.add_message(MetricsMessage("shadow", False, record))
    assert Overview.from_registry(registry, "shadow", START_TIME).budgets == [
        ("spring (estimate)", "this window", 6, 10),
        ("spring (estimate)", "the flight", 30, 100),
    ]


def test_released_run_without_status_is_judged_by_its_updates():
    registry = create_registry()
    for message in read_released_messages("live/topics.parquet"):
        registry.add_message(message, START_TIME, START_TIME)
    assert Overview.from_registry(registry, message.run, START_TIME).has_results
    assert describe_run(registry, START_TIME, message.run).startswith("Running")
    assert describe_run(registry, advance_time(registry, START_TIME + 60), message.run).startswith("No updates")


@pytest.mark.parametrize(
    ("lag", "expected_text"), [(0, "Idle. The workers are running, but the publisher"), (3, "Running")]
)
def test_replay_without_recent_events_is_idle_only_without_backlog(lag, expected_text):
    registry = create_registry()
    add_progress(registry, "replay", 100)
    now = advance_time(registry, START_TIME + 20)
    add_status(registry, "replay", now, source=None, step={"lag": lag})
    assert describe_run(registry, now, "replay").startswith(expected_text)


def test_run_has_no_results_while_a_policy_lacks_its_detail_record():
    registry = create_registry()
    for message in read_released_messages("live/topics.parquet"):
        if not message.key.endswith("detail/baselines/logged"):
            registry.add_message(message, START_TIME, START_TIME)
    assert not Overview.from_registry(registry, message.run, START_TIME).has_results
