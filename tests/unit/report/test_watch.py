"""Tests which run the terminal view of `watch` displays, and what it announces."""

import re

from live_health import START_TIME, add_progress, add_status, advance_time, create_registry, read_released_messages
from rich.console import Console

from bidreplay.report.terminal.watch import WatchView, render_run


def render_text(renderable):
    console = Console(color_system=None, width=200)
    with console.capture() as capture:
        console.print(renderable)
    return capture.get().strip()


def announce_changes(view, now=START_TIME):
    """Return the announced lines without their times."""
    return [line.plain.split("  ", 1)[1] for line in view.announce_changes(now)]


def start_run(registry, run_id, now=START_TIME):
    add_status(registry, run_id, now)
    add_progress(registry, run_id, 100, now)


def test_view_keeps_active_run_and_announces_second_run():
    view = WatchView(create_registry())
    start_run(view.registry, "first")
    view.announce_changes(START_TIME)
    start_run(view.registry, "second")
    assert announce_changes(view) == ["second: Running. The workers are processing events."]
    text = render_text(view.render_overview(START_TIME))
    assert text.startswith("first: Running.")
    assert "Other runs: second (running)" in text


def test_view_announces_change_from_stopped_run_to_running_run():
    view = WatchView(create_registry())
    start_run(view.registry, "first")
    view.announce_changes(START_TIME)
    now = advance_time(view.registry, START_TIME + 20)
    assert announce_changes(view, now)[0].startswith("first: Workers stopped.")
    start_run(view.registry, "second", now)
    assert announce_changes(view, now)[0] == "Now showing second in place of first (workers stopped)."
    assert render_text(view.render_overview(now)).startswith("second: Running.")
    assert announce_changes(view, now) == []


def test_view_announces_outage_once_and_then_its_end():
    view = WatchView(create_registry())
    add_progress(view.registry, "first", 100, final=True)
    assert announce_changes(view, START_TIME + 6)[0].startswith("Broker unreachable.")
    assert announce_changes(view, START_TIME + 7) == []
    view.registry.record_contact(START_TIME + 8)
    assert announce_changes(view, START_TIME + 8) == ["Kafka at 127.0.0.1:9092 responds again."]
    assert render_text(view.render_overview(START_TIME + 8)) == "Waiting for the next run..."


def test_view_lists_remaining_budgets_of_unfinished_run():
    view = WatchView(create_registry())
    messages = [message for message in read_released_messages("topics.parquet") if message.record["position"] <= 3223]
    for message in messages:
        view.registry.add_message(message, START_TIME, START_TIME)
    view.announce_changes(START_TIME)
    window = next(message.record for message in reversed(messages) if message.key.endswith("total/bidders/rar"))[
        "open_window"
    ]
    remaining = window["budget"] - window["spend"]
    assert re.search(rf"{remaining:.3f} of 0\.093 +rar, for this window", render_text(view.render_overview(START_TIME)))


def test_view_reports_unknown_run():
    view = WatchView(create_registry(only_run_id="missing"))
    start_run(view.registry, "first")
    assert announce_changes(view)[0].startswith('Unknown run. No run has the id "missing".')


def test_registry_returns_finished_run_once_when_final_record_repeats():
    registry = create_registry()
    assert add_progress(registry, "first", 100) is None
    assert add_progress(registry, "first", 100, final=True).id == "first"
    assert add_progress(registry, "first", 100, final=True) is None


def test_terminal_shows_error_of_failed_replay():
    failed_run = add_progress(create_registry(), "first", 100, final=True, error="the policy [a] failed")
    assert render_text(render_run(failed_run.metrics)) == "Run first failed: the policy [a] failed"


def test_view_shows_records_of_accepted_gap():
    registry = create_registry()
    add_progress(registry, "first", 8, events={"read": 9, "replayed": 8, "filtered": 0, "rejected": 1}, expired=1200)
    assert "1,200 expired" in render_text(render_run(registry.runs["first"].metrics))
