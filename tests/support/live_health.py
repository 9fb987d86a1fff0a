"""Builds the records from which `watch` derives the health of runs, without a broker."""

import json

from stored_samples import STORED_DIRECTORY, read_stored_records

from bidreplay.engine.metrics.records import MetricsMessage
from bidreplay.report.live.run_registry import RunRegistry

START_TIME = 1_800_000_000


def create_registry(now=START_TIME, **options):
    registry = RunRegistry("127.0.0.1:9092", is_loading=False, **options)
    registry.record_contact(now)
    return registry


def advance_time(registry, now):
    """Let the broker respond once a second until `now`, and return `now`."""
    for contact_time in range(int(registry.contact_time), int(now) + 1):
        registry.record_contact(contact_time)
    return now


def add_progress(registry, run_id, position, now=START_TIME, **fields):
    record = {"kind": "progress", "position": position, "final": False, "events": None, "late": 0, "device": None}
    return registry.add_message(MetricsMessage(run_id, False, record | fields), now, now)


def add_status(registry, run_id, now=START_TIME, *, steps=("score", "settle", "sum"), step=None, **fields):
    """Add the status of a live worker. `step` overrides the fields of each of its steps."""
    step_status = {"partitions": 1, "lag": 0, "idle_seconds": 0, "stalled_seconds": 0} | (step or {})
    status = {
        "version": 1,
        "worker": f"{run_id} {steps}",
        "group": "group",
        "source": "auctions",
        "runs": [run_id] if run_id else [],
        "steps": dict.fromkeys(steps, step_status),
        "stopped": False,
        "error": None,
    }
    registry.add_status(status | fields, now)


def read_released_messages(relative_path):
    """Return the messages of a metrics topic that version 0.1.0 wrote."""
    records = read_stored_records(STORED_DIRECTORY / "1" / relative_path, "metrics")
    return [MetricsMessage.from_json(json.loads(record["value"])) for record in records]
