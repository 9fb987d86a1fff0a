"""Scores and settles the events of a run whose model can change.

Candidates have a meaning only under the plan that generated them, so each scored event carries the id of its revision.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import get_optional_column, to_arrow, to_numpy
from bidreplay.engine.core.columns import MODEL_COLUMN, REVISION_COLUMN, UNSEEN_COLUMN
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.experiment.revisions import PlanRevision
from bidreplay.engine.pipeline.score import Predictors, score_batch
from bidreplay.engine.pipeline.settle import LearningErrorHandler, SettlementProcessor, raise_learning_error
from bidreplay.engine.pipeline.settle_state import SettlementState


def score_with_revision(revision: PlanRevision, predictors: Predictors, batch: EventBatch) -> EventBatch:
    """Return the result of `score_batch`, with `REVISION_COLUMN`."""
    rows = score_batch(revision.plan, predictors, batch).rows
    if UNSEEN_COLUMN in rows.schema.names and revision.model_feature_names != revision.plan.feature_names:
        rows = _reindex_unseen_bits(revision, rows)
    return EventBatch(batch.start, rows.append_column(REVISION_COLUMN, pa.array(np.full(len(rows), revision.id))))


def split_by_revision(batch: EventBatch) -> Iterator[tuple[int | None, EventBatch]]:
    """Yield each range of consecutive events of one revision. The id is None for a batch of state format 1."""
    revision_ids = get_optional_column(batch.rows, REVISION_COLUMN)
    if revision_ids is None:
        yield None, batch
        return
    change_indices = (np.flatnonzero(np.diff(revision_ids)) + 1).tolist()
    for start, stop in pairwise([0, *change_indices, len(revision_ids)]):
        yield int(revision_ids[start]), batch.slice_rows(start, stop)


def settle_with_revision(
    revision: PlanRevision,
    state: SettlementState,
    batch: EventBatch,
    on_learning_error: LearningErrorHandler = raise_learning_error,
) -> EventBatch:
    """Settle events that `revision` has scored, and return them with `MODEL_COLUMN`."""
    state.activate_revision(revision.id)
    rows = SettlementProcessor(revision.plan, state, on_learning_error).settle_batch(batch).rows
    if REVISION_COLUMN in rows.schema.names:
        rows = rows.drop_columns([REVISION_COLUMN])
    model_ids = pa.repeat(pa.scalar(revision.model_id, pa.string()), len(rows))
    return EventBatch(batch.start, rows.append_column(MODEL_COLUMN, model_ids))


def _reindex_unseen_bits(revision: PlanRevision, rows: pa.RecordBatch) -> pa.RecordBatch:
    """Move each bit of `UNSEEN_COLUMN` from its feature's index in the model to its index in the run."""
    run_names = list(revision.plan.feature_names)
    model_names = revision.model_feature_names
    bits = np.zeros((len(rows), len(run_names)), np.uint8)
    model_bits = np.unpackbits(to_numpy(rows, UNSEEN_COLUMN), axis=1, count=len(model_names))
    bits[:, [run_names.index(name) for name in model_names]] = model_bits
    column_index = rows.schema.get_field_index(UNSEEN_COLUMN)
    return rows.set_column(column_index, UNSEEN_COLUMN, to_arrow(np.packbits(bits, axis=1)))
