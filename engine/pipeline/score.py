"""The score step runs the predictors and computes each policy's candidates. It is stateless, so it scales out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import pyarrow as pa

from bidreplay.engine.core.arrays import Array, to_arrow
from bidreplay.engine.core.columns import (
    CONVERSION_DELAY_COLUMN,
    PAID_COLUMN,
    PRICE_DISTRIBUTION_COLUMN,
    UNSEEN_COLUMN,
    ColumnGroup,
    exclude_groups,
)
from bidreplay.engine.core.events import EventBatch, Requests, select_features
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.policy.curve_search import BEST_CELLS_PREDICTION, CurveSearch


class Predictors(Protocol):
    """The predictors of a model."""

    def __call__(self, features: pa.RecordBatch, /) -> Mapping[str, Array]:
        """Return the predictions for a batch of features by predictor key, without the price curves."""

    def search_curves(self, searches: Sequence[CurveSearch], requests: Requests) -> list[Array]:
        """Return the best cells of each search, from one pass of the hazard network."""


def score_requests(
    plan: ExecutionPlan, predictors: Predictors, rows: pa.RecordBatch
) -> tuple[Requests, dict[str, Array]]:
    """Return the requests of `rows` with their predictions, and the policies' candidates by column name."""
    requests = Requests.from_batch(rows, predictors(select_features(rows)))
    return requests, dict(_generate_candidates(plan, predictors, requests))


def score_batch(plan: ExecutionPlan, predictors: Predictors, batch: EventBatch) -> EventBatch:
    """Return the events of `batch` with their features replaced by candidates."""
    rows = batch.rows
    requests, candidates = score_requests(plan, predictors, rows)
    consumed_groups = [ColumnGroup.FEATURE, ColumnGroup.AMOUNT]
    # A policy without a generator reads its text columns in the settle step.
    if all(policy.generator is not None for policy in plan.policies.values()):
        consumed_groups.append(ColumnGroup.TEXT)
    columns = {
        name: rows.column(name)
        for name in exclude_groups(rows.schema.names, consumed_groups)
        if name not in {PAID_COLUMN, CONVERSION_DELAY_COLUMN, "bid"}
    }
    if requests.pctr is not None:
        columns["pctr"] = to_arrow(requests.pctr)
    if requests.pcvr is not None:
        columns["pcvr"] = to_arrow(requests.pcvr)
    if UNSEEN_COLUMN in requests.predictions:
        columns[UNSEEN_COLUMN] = to_arrow(requests.predictions[UNSEEN_COLUMN])
    if plan.price_model is not None:
        columns[PRICE_DISTRIBUTION_COLUMN] = to_arrow(plan.price_model.compute_distributions(requests).to_matrix())
    columns |= {name: to_arrow(values) for name, values in candidates.items()}
    return EventBatch(batch.start, pa.RecordBatch.from_pydict(columns))


def _generate_candidates(
    plan: ExecutionPlan, predictors: Predictors, requests: Requests
) -> Iterator[tuple[str, Array]]:
    best_cells = iter(predictors.search_curves(plan.curve_searches, requests) if plan.curve_searches else ())
    for name, generator in plan.generators.items():
        own_requests = requests
        if generator.search is not None:
            predictions = {**requests.predictions, BEST_CELLS_PREDICTION: next(best_cells)}
            own_requests = replace(requests, predictions=predictions)
        yield name, generator.generate(own_requests)
