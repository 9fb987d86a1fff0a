"""Settles one bidder on one batch at one set of prices: runs its policy, clears its bids and charges its budgets."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from bidreplay.engine.auction.clearing import ClearingPrices
from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.bidders.base import BidPolicy
from bidreplay.engine.core.arrays import Floats, Mask
from bidreplay.engine.core.columns import LATE_COLUMN
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.money import MISSING, Micros
from bidreplay.engine.core.windows import RowSelector, Window, WindowAssigner
from bidreplay.engine.metrics.bidder_auctions import BidResults
from bidreplay.engine.pipeline.settle_state import BidderWindowState, get_or_open_window
from bidreplay.engine.policy.feedback import BidFeedback, BudgetProgress
from bidreplay.engine.policy.stateful import PolicyInputs, WindowInputs, run_policy


class WindowedBatch:
    """A batch with its division into windows, which all bidders share."""

    def __init__(self, batch: EventBatch, windows: WindowAssigner) -> None:
        self._batch = batch
        self._windows = windows
        self._parts = list(windows.split_by_window(batch))
        self.clock_values = windows.get_pacing_clock_values(batch)
        self.is_ordered = LATE_COLUMN not in batch.rows.schema.names

    def split_by_window(self, rows: slice) -> list[tuple[Window, RowSelector]]:
        """Return the windows of `rows`, each with its row indices relative to `rows`."""
        if rows.stop - rows.start == len(self._batch.rows):
            return self._parts
        return list(self._windows.split_by_window(self._batch.slice_rows(rows.start, rows.stop)))

    def iter_window_runs(self) -> Iterator[tuple[Window | None, slice]]:
        """Yield each range of consecutive rows of one window, in event order. The window of late events is None."""
        windows = list(dict.fromkeys(window for window, _ in self._parts))
        indices_by_window = {window: index for index, window in enumerate(windows)}
        window_indices = np.full(len(self.clock_values), MISSING)
        for window, rows in self._parts:
            window_indices[rows] = indices_by_window[window]
        run_starts = np.flatnonzero(np.diff(window_indices, prepend=MISSING - 1)).tolist()
        for start, stop in pairwise([*run_starts, len(window_indices)]):
            yield None if window_indices[start] == MISSING else windows[window_indices[start]], slice(start, stop)

    def compute_elapsed_shares(self, window: Window, rows: RowSelector) -> Floats:
        """Compute the share of `window` that has elapsed at each of `rows`."""
        return np.asarray((self.clock_values[rows] - window.start) / (window.end - window.start))


@dataclass(frozen=True)
class BidSettlement:
    bidder: BidPolicy
    auction: AuctionType
    batch: WindowedBatch
    inputs: PolicyInputs
    is_targeted: Mask
    prices: ClearingPrices
    window_states: list[BidderWindowState]

    def settle_bids(self, policy_state: Any) -> BidResults:
        """Settle every event. A late event gets no bid. `policy_state` is the state that is kept for the run."""
        row_count = len(self.inputs.positions)
        results = BidResults(np.full(row_count, MISSING), np.full(row_count, MISSING), np.zeros(row_count, bool))
        if self.bidder.selector.state_slot == "pacing":
            for window, rows in self.batch.split_by_window(slice(0, row_count)):
                self._run_within_window(self._get_window_state(window), rows, results)
        else:
            self._run_across_windows(policy_state, results)
        return results

    def _run_across_windows(self, policy_state: Any, results: BidResults) -> None:
        def clear_auctions(step_rows: slice, bids: Micros) -> BidFeedback:
            progress = None
            if self.bidder.generator is None:
                progress = BudgetProgress.create(self.inputs.get_requests()[step_rows])
            for window, rows in self.batch.split_by_window(step_rows):
                batch_rows, state = _offset_rows(rows, step_rows.start), self._get_window_state(window)
                self.clear_bids(state, batch_rows, bids[rows], results)
                if progress is not None:
                    elapsed_shares = self.batch.compute_elapsed_shares(window, batch_rows)
                    progress.record_rows(rows, elapsed_shares, results.costs[batch_rows], state.ledger.remaining_budget)
            return self._get_feedback(step_rows, results)._replace(progress=progress)

        run_policy(self.bidder.selector, policy_state, self.inputs, clear_auctions)

    def _run_within_window(self, state: BidderWindowState, rows: RowSelector, results: BidResults) -> None:
        clock_values = np.maximum.accumulate(np.maximum(self.batch.clock_values[rows], state.max_clock_value))
        state.max_clock_value = int(clock_values[-1])
        inputs = PolicyInputs(
            positions=self.inputs.positions[rows],
            candidates=self.inputs.candidates[rows],
            floors=self.inputs.floors[rows],
            window_inputs=WindowInputs(state.window, state.ledger, clock_values),
        )

        def clear_auctions(step_rows: slice, bids: Micros) -> BidFeedback:
            batch_rows = _offset_rows(step_rows, rows.start) if isinstance(rows, slice) else rows[step_rows]
            self.clear_bids(state, batch_rows, bids, results)
            return self._get_feedback(batch_rows, results)

        run_policy(self.bidder.selector, state.pacing, inputs, clear_auctions)

    def _get_window_state(self, window: Window) -> BidderWindowState:
        state = get_or_open_window(self.window_states, window, self.bidder)
        if self.batch.is_ordered:
            del self.window_states[:-1]
        return state

    def clear_bids(self, state: BidderWindowState, rows: RowSelector, bids: Micros, results: BidResults) -> None:
        """Limit the policy's `bids` for `rows` of one window, clear them and charge the budget."""
        campaign = self.bidder.campaign
        min_winning_bids, second_prices = self.prices
        results.bids[rows], results.costs[rows], stop_index = state.ledger.charge_bids(
            campaign.limit_bids(bids, self.is_targeted[rows]),
            min_winning_bids[rows],
            self.auction,
            stop_when_exhausted=campaign.stop_when_exhausted,
            cap_to_budget=state.pacing.is_final_phase,
            second_prices=None if second_prices is min_winning_bids else second_prices[rows],
        )
        if stop_index is not None:
            results.is_stop[rows.start + stop_index if isinstance(rows, slice) else rows[stop_index]] = True

    def _get_feedback(self, rows: RowSelector, results: BidResults) -> BidFeedback:
        return BidFeedback(self.inputs.positions[rows].item(-1) + 1, results.bids[rows], results.costs[rows])


def _offset_rows(rows: RowSelector, offset: int) -> RowSelector:
    return slice(rows.start + offset, rows.stop + offset) if isinstance(rows, slice) else rows + offset
