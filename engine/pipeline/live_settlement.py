"""Settles live events under the revisions that scored them, and rejects those on which a custom policy fails."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.experiment.revisions import PlanRevision
from bidreplay.engine.pipeline.revisions import settle_with_revision, split_by_revision
from bidreplay.engine.pipeline.settle_state import SettlementState
from bidreplay.engine.policy.failures import PolicyEventError

_RETRY_ROW_COUNT = 512
"""The batch size after a failure, which bounds the work that the next failure discards."""


class FailedEvent(NamedTuple):
    row: pa.RecordBatch
    """The scored event, as a batch of one row."""
    reason: str


@dataclass
class LiveSettlement:
    """The result of `settle_live_batch`.

    Attributes:
        stop_position: The position after the last settled event.
        batches: The settled events, at consecutive positions. A failed event has no position.
        failures: The events on which a stateful custom policy failed. No policy's state includes them.
        learning_errors: The message of each failed call of a custom policy's `learn`. The policy kept its state.
    """

    stop_position: int
    batches: list[EventBatch] = field(default_factory=list)
    failures: list[FailedEvent] = field(default_factory=list)
    learning_errors: list[str] = field(default_factory=list)


def settle_live_batch(
    get_revision: Callable[[int | None], PlanRevision], state: SettlementState, batch: EventBatch
) -> LiveSettlement:
    """Settle `batch` as if it did not contain the events on which a custom policy fails.

    Args:
        get_revision: Returns the revision with the given id, or the run's first revision for None.
        state: The state to update.
        batch: Scored events.
    """
    result = LiveSettlement(batch.start)
    for revision_id, revision_batch in split_by_revision(batch):
        _RevisionSettler(get_revision(revision_id), state, result).settle_rows(revision_batch.rows)
    return result


@dataclass(frozen=True)
class _RevisionSettler:
    revision: PlanRevision
    state: SettlementState
    result: LiveSettlement

    def settle_rows(self, rows: pa.RecordBatch) -> None:
        max_row_count = len(rows)
        while len(rows):
            start_position = self.result.stop_position
            try:
                self._settle_atomically(rows[:max_row_count])
            except PolicyEventError as error:
                reasons = {position - start_position: reason for position, reason in error.find_failures().items()}
                if reasons:
                    rows = self._reject_rows(rows, reasons)
                    max_row_count = min(max_row_count, _RETRY_ROW_COUNT)
                else:
                    max_row_count = min(max_row_count, len(rows)) // 2
            else:
                rows = rows[max_row_count:]

    def _reject_rows(self, rows: pa.RecordBatch, reasons: dict[int, str]) -> pa.RecordBatch:
        """Settle the rows before the first index in `reasons`, and return the rows that remain to be settled."""
        first_index = min(reasons)
        failure_count = len(self.result.failures)
        self.settle_rows(rows[:first_index])
        if len(self.result.failures) > failure_count:
            # Another policy failed on an earlier event, so these events may now meet another state.
            return rows[first_index:]
        self.result.failures.extend(FailedEvent(rows[index : index + 1], reason) for index, reason in reasons.items())
        return rows.take(np.setdiff1d(np.arange(first_index, len(rows)), list(reasons)))

    def _settle_atomically(self, rows: pa.RecordBatch) -> None:
        """Settle `rows`. If a policy fails on one of them, restore the state and raise its error."""
        policies = self.revision.plan.policies.values()
        can_fail = any(policy.generator is None for policy in policies)
        previous_state = deepcopy(self.state) if can_fail else self.state
        batch = EventBatch(self.result.stop_position, rows)
        learning_errors: list[str] = []
        try:
            settled_batch = settle_with_revision(self.revision, self.state, batch, learning_errors.append)
        except PolicyEventError:
            vars(self.state).update(vars(previous_state))
            raise
        self.result.batches.append(settled_batch)
        self.result.stop_position = settled_batch.stop
        self.result.learning_errors.extend(learning_errors)
