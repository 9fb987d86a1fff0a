"""Settlement of live events that arrive out of order."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import write_rows

from bidreplay.engine.core.columns import LATE_COLUMN, TIME_COLUMN, PolicyId
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.progress import ignore_progress
from bidreplay.engine.core.windows import MICROSECONDS_PER_SECOND
from bidreplay.engine.pipeline.score import score_batch
from bidreplay.engine.pipeline.settle import SettlementProcessor
from bidreplay.replay.job import ReplayJob

START_SECONDS = 1_700_000_040
EVENT_COUNT = 2000
BIDDER_ID = PolicyId("bidders", "b")
EXPERIMENT = {"window": {"duration": "1m"}, "bidders": {"b": {"budget": "1/4", "shade": False}}}


def settle_in_batches(plan, events, batch_size):
    processor = SettlementProcessor(plan)
    batches = [events.slice_rows(start, start + batch_size) for start in range(0, EVENT_COUNT, batch_size)]
    return pa.concat_batches([processor.settle_batch(batch).rows for batch in batches])


@pytest.mark.parametrize("seed", range(3))
def test_settlement_of_out_of_order_events_stays_within_budget_at_any_batch_size(seed):
    rng = np.random.default_rng(seed)
    # The first half of the log tunes the bidder, and the second half is replayed.
    rows = [
        {"time": START_SECONDS + index / 10, "price": rng.integers(1, 99), "pctr": rng.random()}
        for index in range(2 * EVENT_COUNT)
    ]
    job = ReplayJob.open(write_rows("log.csv", rows), EXPERIMENT, None)
    with job.prepare_replay(Path(), ignore_progress) as prepared:
        plan = prepared.plan
        scored = score_batch(plan, lambda features: {}, next(prepared.iter_batches())).rows
    shuffled = scored.take(np.argsort(np.arange(EVENT_COUNT) + rng.normal(0, 200, EVENT_COUNT)))
    events = EventBatch(0, shuffled.append_column(LATE_COLUMN, pa.array(rng.random(EVENT_COUNT) < 0.02)))

    settled = settle_in_batches(plan, events, EVENT_COUNT)

    assert settled == settle_in_batches(plan, events, 7) == settle_in_batches(plan, events, 300)
    window_indices = np.asarray(settled[TIME_COLUMN]) // (60 * MICROSECONDS_PER_SECOND) - START_SECONDS // 60
    costs = np.maximum(settled[BIDDER_ID.get_cost_column()], 0)
    spend_by_window = np.bincount(window_indices, costs)
    assert 0.9 < spend_by_window.max() / plan.bidders[BIDDER_ID].campaign.budget <= 1
