"""Migrates the checkpoints and batches of a run that was started with version 1 of the state format.

In version 1, an implicit baseline had its challenger's budget, which was part of its stored name. Its state continues
under the current name, and without a budget. Version 1 also had no watermarks.
"""

from copy import deepcopy
from typing import Any

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import to_numpy
from bidreplay.engine.core.columns import (
    FETCH_TIME_COLUMN,
    PARTITION_COLUMN,
    RECORD_TIMESTAMP_COLUMN,
    PolicyId,
    Scenario,
)
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import SourceHeartbeat
from bidreplay.engine.experiment.plan import ExecutionPlan

_OBSOLETE_TRACKER_KEYS = {"now", "recent", "quiet", "lull", "heard", "ahead"}


def migrate_bidder_keys(plan: ExecutionPlan, entries: dict[str, Any]) -> list[str]:
    """Rename the version 1 keys of `entries`, which is indexed by stored name. Return the new keys."""
    new_keys = []
    for policy_id, old_id in plan.version_1_baseline_ids.items():
        if policy_id.stored_name not in entries and old_id.stored_name in entries:
            entries[policy_id.stored_name] = deepcopy(entries[old_id.stored_name])
            new_keys.append(policy_id.stored_name)
    if plan.version_1_baseline_ids:
        for key in entries.keys() - {policy_id.stored_name for policy_id in (*plan.bidders, *plan.reported_bidders)}:
            del entries[key]
    return new_keys


def migrate_columns(plan: ExecutionPlan, rows: pa.RecordBatch) -> pa.RecordBatch:
    """Return `rows` with each version 1 column of an implicit baseline also under its current name."""
    for policy_id, old_id in plan.version_1_baseline_ids.items():
        names = set(rows.schema.names)
        for name, old_name in zip(_list_columns(policy_id), _list_columns(old_id), strict=True):
            if name not in names and old_name in names:
                rows = rows.append_column(name, rows.column(old_name))
    return rows


def migrate_tracker(stored: Any) -> Any:
    """Convert a version 1 document to that of a `WatermarkTracker`. Unknown keys remain, so that validation fails."""
    if not isinstance(stored, dict) or "reached" not in stored:
        return stored
    document = {key: value for key, value in stored.items() if key not in _OBSOLETE_TRACKER_KEYS}
    partitions = {index: {"time": time, "last_event_time": time} for index, time in document.pop("reached").items()}
    closed_before, late_count = document.pop("open_from", None), document.pop("late", None)
    return document | {"partitions": partitions, "closed_before": closed_before, "late_count": late_count}


def migrate_batch(batch: EventBatch, partition_count: int, scored_offset: int) -> tuple[EventBatch, SourceHeartbeat]:
    """Return `batch` with its Kafka timestamps as fetch times, and a heartbeat that advances its partitions."""
    rows = batch.rows.append_column(FETCH_TIME_COLUMN, batch.rows.column(RECORD_TIMESTAMP_COLUMN))
    time_ms = int(to_numpy(rows, FETCH_TIME_COLUMN).max())
    check_times_ms = dict.fromkeys(np.unique(to_numpy(rows, PARTITION_COLUMN)).tolist(), time_ms)
    heartbeat = SourceHeartbeat("", "version 1", scored_offset, check_times_ms, partition_count, time_ms)
    return EventBatch(batch.start, rows), heartbeat


def _list_columns(policy_id: PolicyId) -> list[str]:
    get_names = policy_id.get_decision_column, policy_id.get_cost_column, policy_id.get_stop_column
    return [policy_id.get_candidates_column(), *(get_name(scenario) for get_name in get_names for scenario in Scenario)]
