"""Settlement of scored batches, against the reference implementation."""

import numpy as np
import pyarrow as pa
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from bidreplay.engine.auction.outcomes import LoggedAuctions, LogSchema
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.money import MAX_MICROS, MISSING, NANOS_PER_CURRENCY_UNIT
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.pipeline.aggregate import MetricsAggregator
from bidreplay.engine.pipeline.settle import SettlementProcessor


def encode_missing(amounts):
    return [MISSING if amount is None else amount for amount in amounts]


def create_scored_rows(bids, prices):
    """Return events with exact `prices` and no floor, whose candidates for the bidder `b` are `bids`."""
    missing = np.full(len(prices), MISSING)
    auctions = LoggedAuctions(
        price=np.array(prices),
        floor=missing,
        bid=missing,
        second=missing,
        sold=missing,
        won=missing,
        click=missing.astype(np.int8),
    )
    outcomes = auctions.to_outcomes("second-price")
    return pa.record_batch(
        {**outcomes.to_columns(), "floor": np.zeros_like(missing), "offer:bid:b": encode_missing(bids)}
    )


def build_plan(budget_nanos, window_size, auction, when_short):
    budget = budget_nanos / NANOS_PER_CURRENCY_UNIT
    bidder = {"policy": "linear", "value_per_click": 1, "budget": budget, "when_short": when_short}
    experiment = Experiment.parse({"window": {"events": window_size}, "bidders": {"b": bidder}})
    return ExecutionPlan.build(experiment, LogSchema(auction, frozenset()), None)


@settings(max_examples=400)
@given(
    events=st.lists(st.tuples(st.none() | st.integers(0, 40), st.integers(0, 30)), min_size=1, max_size=80),
    budget=st.integers(1, 200),
    window_size=st.integers(1, 50),
    batch_size=st.integers(1, 90),
    auction=st.sampled_from(["first-price", "second-price"]),
    when_short=st.sampled_from(["stop", "cap"]),
)
def test_settlement_matches_reference_at_any_batch_size(events, budget, window_size, batch_size, auction, when_short):
    bids, prices = zip(*events, strict=True)
    rows = create_scored_rows(bids, prices)
    processor = SettlementProcessor(build_plan(budget, window_size, auction, when_short))
    batches = [EventBatch(start, rows[start : start + batch_size]) for start in range(0, len(rows), batch_size)]
    settled = pa.concat_batches([processor.settle_batch(batch).rows for batch in batches]).to_pydict()

    windows = reference.settle_windows(bids, prices, budget, window_size, auction, when_short)
    assert settled["bid:b"] == encode_missing(bid for window in windows for bid in window.bids)
    assert settled["cost:b"] == encode_missing(cost for window in windows for cost in window.costs)
    assert settled["stop:b"] == [index == window.stop_index for window in windows for index in range(len(window.bids))]
    for start in range(0, len(rows), window_size):
        assert sum(cost for cost in settled["cost:b"][start : start + window_size] if cost > 0) <= budget


def test_total_spend_is_exact_beyond_64_bits():
    batch_size = 500_000
    event_count = 20 * batch_size
    assert event_count * MAX_MICROS > 2**63
    plan = build_plan(budget_nanos=10**24, window_size=10**9, auction="second-price", when_short="stop")
    rows = create_scored_rows([MAX_MICROS] * batch_size, [MAX_MICROS] * batch_size)
    processor = SettlementProcessor(plan)
    aggregator = MetricsAggregator(plan, run_metadata={})
    for start in range(0, event_count, batch_size):
        assert not list(aggregator.add_batch(processor.settle_batch(EventBatch(start, rows))))
    # A win at the maximum CPM of 1,000,000 costs 1,000 currency units.
    assert next(aggregator.emit_totals())["figures"]["spend"] == event_count * 1000
