"""A slow reference for campaign constraints, which settles one event at a time, and a driver for the engine's steps."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter, with_config

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.events import EventBatch, RowCounts
from bidreplay.engine.core.messages import EndOfStream
from bidreplay.engine.core.stored import STORED_FORMAT
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.pipeline.aggregate import AggregationState, MetricsAggregator
from bidreplay.engine.pipeline.decisions import iter_costs, iter_decisions
from bidreplay.engine.pipeline.score import score_batch
from bidreplay.engine.pipeline.settle import SettlementProcessor
from bidreplay.engine.pipeline.settle_state import SettlementState
from bidreplay.engine.policy.traffic import MICROSECONDS_PER_QUARTER_HOUR, TrafficProfile
from bidreplay.engine.policy.tuning_data import TrainingTotals, TuningData

HOUR_US = 3600 * 10**6
DAY_US = 24 * HOUR_US
THURSDAY_US = 1_804_118_400 * 10**6
"""Midnight in UTC on 4 March 2027."""


@dataclass
class ReferenceCampaign:
    """One campaign's settings and state. Money is in nanos, and a bid of None is no bid."""

    bids: list
    allowances: list | None = None
    window_budget: float = math.inf
    flight_budget: float = math.inf
    flight: tuple = (-math.inf, math.inf)
    max_impressions: float = math.inf
    period: float = math.inf
    when_short: str = "stop"

    window_spends: dict = field(default_factory=lambda: defaultdict(int))
    window_allowances: dict = field(default_factory=lambda: defaultdict(int))
    exhausted_windows: set = field(default_factory=set)
    win_times: dict = field(default_factory=lambda: defaultdict(list))
    submitted_bids: dict = field(default_factory=dict)
    costs: dict = field(default_factory=dict)

    def get_remaining_budget(self, window):
        flight_spend = sum(self.window_spends.values())
        return min(self.window_budget - self.window_spends[window], self.flight_budget - flight_spend)

    def propose_bid(self, position, time, window, user):
        bid, is_exhausted = self.bids[position], window in self.exhausted_windows
        recent_count = sum(win_time > time - self.period for win_time in self.win_times[user]) if user else 0
        if bid is None or not self.flight[0] <= time < self.flight[1] or recent_count >= self.max_impressions:
            return None
        if self.allowances is not None:
            bid = min(bid, self.allowances[position] + self.window_allowances[window] - self.window_spends[window])
        if is_exhausted:
            return None if self.when_short == "stop" else min(bid, self.get_remaining_budget(window))
        return bid


def settle_portfolio(campaigns, times, windows, users, prices, auction):
    """Fill in each campaign's `submitted_bids` and `costs`, by position. A window of None marks a late event."""
    for position, (time, window, user, price) in enumerate(zip(times, windows, users, prices, strict=True)):
        proposals = [(campaign.propose_bid(position, time, window, user), campaign) for campaign in campaigns]
        proposals = [proposal for proposal in proposals if proposal[0] is not None]
        if window is None or not proposals:
            continue
        proposed_bid, campaign = max(proposals, key=lambda proposal: proposal[0])
        campaign.submitted_bids[position] = bid = min(proposed_bid, campaign.get_remaining_budget(window))
        if bid >= price:
            campaign.costs[position] = cost = bid if auction == "first-price" else price
            campaign.window_spends[window] += cost
            campaign.window_allowances[window] += campaign.allowances[position] if campaign.allowances else 0
            campaign.win_times[user].append(time)
        elif proposed_bid >= price:
            campaign.exhausted_windows.add(window)


def create_events(prices, times, **columns):
    """Return events with exact prices in micros. A column's keyword has `_` in place of the colon of its group."""
    event_count = len(prices)
    defaults = {
        "time": times,
        "low": prices,
        "high": prices,
        "unsold": np.zeros(event_count, bool),
        "second": np.full(event_count, -1),
        "click": np.zeros(event_count, np.int8),
        "floor": np.zeros(event_count, np.int64),
    }
    return pa.record_batch(defaults | {name.replace("_", ":", 1): values for name, values in columns.items()})


def write_market(name, first_day, day_count, seed):
    """Write a second-price log of 1,000 events a day, whose first day is Thursday 4 March 2027 plus `first_day`."""
    rng = np.random.default_rng(seed)
    event_count = 1000 * day_count
    offsets_ms = np.sort(rng.integers(first_day * 86_400_000, (first_day + day_count) * 86_400_000, event_count))
    pctr, pcvr = rng.beta(2, 10, event_count), rng.beta(2, 6, event_count)
    is_clicked = rng.random(event_count) < pctr
    columns = {
        "time": np.datetime64("2027-03-04", "ms") + offsets_ms,
        "user": rng.integers(0, 500, event_count),
        "price": rng.lognormal(0, 0.7, event_count).round(3),
        "pctr": pctr,
        "pcvr": pcvr,
        "inflated_pctr": np.minimum(2 * pctr, 1),
        "click": is_clicked,
        "bought": is_clicked & (rng.random(event_count) < pcvr),
    }
    pq.write_table(pa.table(columns), name)
    return name


def create_tuning_data(rows):
    times = rows["time"].to_numpy()
    quarters, counts = np.unique(times // MICROSECONDS_PER_QUARTER_HOUR, return_counts=True)
    traffic = TrafficProfile(int(times[0]), int(times[-1]), dict(zip(quarters.tolist(), counts.tolist(), strict=True)))
    click_count = int(np.count_nonzero(rows["click"].to_numpy() == 1))
    totals = TrainingTotals(len(rows), int(rows["low"].to_numpy().sum()), click_count, len(rows), traffic)
    return TuningData(totals, rows, {})


def build_plan(tables, rows, training_rows=None):
    experiment = Experiment.parse(tables)
    schema = LogSchema(experiment.auction.type or "second-price", frozenset({"price", *rows.schema.names}))
    return ExecutionPlan.build(experiment, schema, None if training_rows is None else create_tuning_data(training_rows))


@with_config(STORED_FORMAT)
@dataclass
class Checkpoint:
    settlement: SettlementState = field(default_factory=SettlementState)
    aggregation: AggregationState = field(default_factory=AggregationState)


CHECKPOINT_ADAPTER = TypeAdapter(Checkpoint)


@dataclass
class StepResults:
    bids: dict
    """Each bidder's submitted bids in micros, by position."""
    costs: dict
    """Each bidder's costs in nanos, by position."""
    records: list

    def get_totals(self, name, side="bidders"):
        [record] = self.list_records("total", name, side)
        return record["figures"]

    def list_records(self, kind, name, side="bidders"):
        return [
            entry
            for entry in self.records
            if (entry["kind"], entry.get("side"), entry.get("policy")) == (kind, side, name)
        ]


def run_steps(plan, rows, cut_positions=(), *, restore_state=False):
    """Replay batches that end at `cut_positions`. With `restore_state`, state passes through JSON after each."""
    state, results = Checkpoint(), StepResults(defaultdict(dict), defaultdict(dict), [])
    for start, stop in pairwise(sorted({0, *cut_positions, len(rows)})):
        scored = score_batch(plan, lambda _: {}, EventBatch(start, rows[start:stop]))
        settled = SettlementProcessor(plan, state.settlement).settle_batch(scored)
        results.records += MetricsAggregator(plan, {}, state.aggregation).add_batch(settled)
        for target, iter_columns, unit in (results.bids, iter_decisions, 1e6), (results.costs, iter_costs, 1e9):
            for column in iter_columns(settled.rows):
                amounts = column.values.to_numpy(zero_copy_only=False)
                indices = np.flatnonzero(~np.isnan(amounts))
                nanos = np.rint(amounts[indices] * unit).astype(np.int64)
                target[column.policy.name].update(zip((start + indices).tolist(), nanos.tolist(), strict=True))
        if restore_state:
            state = CHECKPOINT_ADAPTER.validate_json(CHECKPOINT_ADAPTER.dump_json(state))
    end = EndOfStream(RowCounts(len(rows), len(rows), 0, 0))
    results.records += MetricsAggregator(plan, {}, state.aggregation).finish(end)
    return results
