"""The compiled pass that settles campaigns one event at a time, and the hash table that counts their impressions.

Importing this module imports Numba, so import it only where a kernel is called. Compiled code is cached on disk.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
import numpy as np
from numba.extending import register_jitable

from bidreplay.engine.bidders import pacing_rules
from bidreplay.engine.core.arrays import Array, Integers

# Numba's cache does not notice changes in other files, so the kernels use no constant of another module.
_NONE = -1
_MAX_AMOUNT = 2.0**61
_MIN_MULTIPLIER_FACTOR = 0.5
_RANKS_PER_CAMPAIGN = 1024
_HORIZON_ENTRIES = 256
"""The eviction horizon is the earliest event time among this many last insertions, so one wrong clock cannot set it."""
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
"""No kernel allocates an array, so the reference counting of Numba's runtime would only slow it down."""


def _compile_helper[F: Callable[..., Any]](function: F) -> F:
    """Let kernels call `function`. It gets no wrapper for Python, which halves the time to compile it."""
    return cast(F, register_jitable(**_OPTIONS)(function))


def _compile[F: Callable[..., Any]](function: F) -> F:
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # No cache directory is writable.
        dispatcher.enable_caching()
    return cast(F, dispatcher)


for _function in (
    pacing_rules.compute_correction,
    pacing_rules.compute_decay,
    pacing_rules.is_final_phase,
    pacing_rules.compute_spend_rate,
    pacing_rules.find_grid_position,
    pacing_rules.interpolate_grid,
    pacing_rules.find_goal_position,
    pacing_rules.compute_max_slack,
    pacing_rules.record_step,
):
    _compile_helper(_function)

update_multipliers = _compile(pacing_rules.update_multipliers)


@_compile_helper
def _mix_bits(value: int) -> int:
    """Return a nonzero hash of `value`, from the finalizer of SplitMix64."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64((bits ^ (bits >> np.uint64(31))) | np.uint64(1)))


@_compile
def hash_strings(offsets: Integers, data: Array, hashes: Integers) -> None:
    """Write a hash of each string of an Arrow array to `hashes`. The hash of an empty string is 0."""
    for row in range(len(hashes)):
        value = 0
        for index in range(offsets[row], offsets[row + 1]):
            value = _mix_bits(value + 2 * (int(data[index]) + 1))
        hashes[row] = value


@_compile_helper
def _find_slot(slots: Integers, entry_key: int) -> int:
    """Return the index of the slot that holds `entry_key`, or of the empty slot at which it would be inserted."""
    mask = len(slots) - 1
    index = (entry_key >> 1) & mask
    while slots[index, 0] != entry_key and slots[index, 0] != 0:
        index = (index + 1) & mask
    return index


@_compile
def insert_entries(slots: Integers, entries: Integers) -> None:
    for row in range(len(entries)):
        index = _find_slot(slots, entries[row, 0])
        slots[index, 0], slots[index, 1] = entries[row, 0], entries[row, 1]


@_compile_helper
def _get_entry_key(key: int, campaign_index: int, rank: int) -> int:
    return _mix_bits(key + campaign_index * _RANKS_PER_CAMPAIGN + rank)


@_compile_helper
def _record_impression(slots: Integers, key: int, campaign_index: int, limit: int, expiry: int) -> int:
    """Insert `expiry` among the latest `limit` expiries of a key, in descending order. Return the entries added."""
    for rank in range(limit):
        entry_key = _get_entry_key(key, campaign_index, rank)
        index = _find_slot(slots, entry_key)
        if slots[index, 0] == 0:
            slots[index, 0], slots[index, 1] = entry_key, expiry
            return 1
        if slots[index, 1] < expiry:
            slots[index, 1], expiry = expiry, slots[index, 1]
    return 0


@_compile_helper
def _is_capped(
    campaign: Any, campaign_index: int, keys: Integers, row: int, time: int, slots: Integers, table: Any
) -> bool:
    """Return whether an impression at `row` could exceed the campaign's frequency cap."""
    key = keys[campaign.key_index, row] if campaign.max_impressions else 0
    if key == 0:
        return False
    # A full table cannot count the impression, and an evicted entry could still count against an earlier event.
    if table.entry_count >= len(slots) // 2 or (campaign.period > 0 and time < table.evicted_before):
        return True
    index = _find_slot(slots, _get_entry_key(key, campaign_index, campaign.max_impressions - 1))
    return bool(slots[index, 0] != 0 and slots[index, 1] > time)


@_compile_helper
def _compute_allowance(campaign: Any, amounts: Array, row: int) -> int:
    return int(min(amounts[campaign.goal_index, row] * campaign.allowance_per_unit, _MAX_AMOUNT))


@_compile_helper
def _shade_bid(amounts: Array, column: int, row: int, grid: Array, multiplier: float) -> int:
    """Interpolate between the shaded bids that follow `column`, as `ShadedBidding.interpolate_bids` does."""
    log_multiplier = math.log(multiplier)
    upper_index = 1
    while upper_index < len(grid) - 1 and grid[upper_index] <= log_multiplier:
        upper_index += 1
    lower, upper = grid[upper_index - 1], grid[upper_index]
    weight = min(max((log_multiplier - lower) / (upper - lower), 0.0), 1.0)
    return int(
        amounts[column + upper_index, row] * (1 - weight) + amounts[column + upper_index + 1, row] * weight + 0.5
    )


@_compile_helper
def _clear_bid(
    campaign: Any,
    index: int,
    state: Any,
    flight_budgets: Integers,
    slots: Integers,
    table: Any,
    bid_amounts: tuple[int, int, int],
    auction: tuple[int, int, int, int],
) -> int:
    """Charge a campaign if its bid wins, and return the cost or `_NONE`.

    `bid_amounts` holds the bid, the bid before the cap at the budgets, and the goal's allowance. `auction` holds the
    minimum winning bid, the maximum cost, the frequency key and the time.
    """
    bid, uncapped_bid, allowance = bid_amounts
    price, max_cost, key, time = auction
    if bid < price:
        if uncapped_bid >= price:
            state.is_exhausted = True
        return _NONE
    cost = min(bid, max_cost)
    state.remaining_budget -= cost
    flight_budgets[index] -= cost
    state.slack = min(state.slack + allowance - cost, int(_MAX_AMOUNT))
    state.step_spend += cost
    state.step_allowance += allowance
    if state.share < 1 and state.planned_spend > 0:
        # Lowering the winner's multiplier lets campaigns with equal bids take turns within a step.
        factor = 1 - (1 - state.share) * cost / state.planned_spend
        state.multiplier *= max(factor, _MIN_MULTIPLIER_FACTOR)
    if key != 0:
        expiry = time + campaign.period if campaign.period else 2**63 - 1
        table.entry_count += _record_impression(slots, key, index, campaign.max_impressions, expiry)
    return cost


@_compile
def settle_events(
    start: int,
    stop: int,
    settings: Array,
    shading_grids: Array,
    states: Array,
    flight_budgets: Integers,
    slots: Integers,
    counters: Array,
    is_targeted: Array,
    amounts: Array,
    keys: Integers,
    auctions: Integers,
    results: Integers,
) -> int:
    """Select the campaign that bids on each event of one window, clear the auction and charge the campaign.

    Args:
        start: The first row to settle.
        stop: The row after the last one.
        settings: Each campaign's `SETTINGS_TYPE` record, which indexes `is_targeted`, `amounts` and `keys`.
        shading_grids: Each campaign's log multipliers of shaded bids.
        states: Each campaign's `STATE_TYPE` record in the window.
        flight_budgets: Each campaign's remaining lifetime budget.
        slots: The slots of the `FrequencyTable`.
        counters: Its one `COUNTERS_TYPE` record.
        is_targeted: Targeting masks, shape (mask_count, row_count).
        amounts: Candidates and the units of goals, shape (column_count, row_count).
        keys: The hashes of frequency keys, shape (key_count, row_count).
        auctions: The time, floor, minimum winning bid and maximum cost of each event, shape (4, row_count).
        results: Receives the campaign index, bid, cost, stop flag and overflow flag, shape (5, row_count). If it
            has two more rows, they receive the bid before it is capped at the budgets, and the goal's allowance.

    Returns:
        `stop`, or an earlier row if the frequency table must be compacted before it.
    """
    table = counters[0]
    max_entry_count = len(slots) // 2
    for row in range(start, stop):
        time, price = auctions[0, row], auctions[2, row]
        is_table_full = table.entry_count >= max_entry_count
        if is_table_full and table.retry_countdown == 0:
            return row
        if is_table_full:
            table.retry_countdown -= 1
        if table.entry_count >= max_entry_count - _HORIZON_ENTRIES:
            table.earliest_time = min(table.earliest_time, time)

        # A lookup in the frequency table is slow, so the first pass checks only the cap of its winner.
        best_index, best_bid = _NONE, _NONE
        for checks_every_cap in (False, True):
            best_index, best_bid = _NONE, _NONE
            for index in range(len(settings)):
                campaign, state = settings[index], states[index]
                if not is_targeted[campaign.mask_index, row]:
                    continue
                amount = amounts[campaign.candidate_index, row] * state.multiplier * campaign.micros_per_unit
                if amount < best_bid + 1 or (state.is_exhausted and campaign.stop_when_exhausted):
                    continue
                bid = int(min(amount, campaign.max_bid))
                # A paced campaign competes with its paced bid. Otherwise it could never win the slack to match it.
                if campaign.allowance_per_unit > 0 and not campaign.is_paced:
                    bid = min(bid, _compute_allowance(campaign, amounts, row) + state.slack)
                if state.is_exhausted or state.is_final_phase:
                    bid = min(bid, state.remaining_budget, flight_budgets[index])
                if bid > best_bid and not (
                    checks_every_cap and _is_capped(campaign, index, keys, row, time, slots, table)
                ):
                    best_index, best_bid = index, bid
            if best_index == _NONE or not _is_capped(settings[best_index], best_index, keys, row, time, slots, table):
                break
            results[4, row] = is_table_full
        if best_index == _NONE:
            continue

        campaign, state = settings[best_index], states[best_index]
        best_allowance = 0
        if campaign.allowance_per_unit > 0:
            best_allowance = _compute_allowance(campaign, amounts, row)
            best_bid = min(best_bid, best_allowance + state.slack)
        if campaign.grid_size:
            grid = shading_grids[best_index, : campaign.grid_size]
            shaded_bid = _shade_bid(amounts, campaign.candidate_index, row, grid, state.multiplier)
            best_bid = min(max(shaded_bid, auctions[1, row]), best_bid)
        bid = min(best_bid, state.remaining_budget, flight_budgets[best_index])
        results[0, row], results[1, row] = best_index, bid
        if len(results) > 5:
            results[5, row], results[6, row] = best_bid, best_allowance
        # Most bids lose, and the frequency key need not be read for them.
        if best_bid >= price:
            key = keys[campaign.key_index, row] if campaign.max_impressions else 0
            auction = price, auctions[3, row], key, time
            results[2, row] = cost = _clear_bid(
                campaign, best_index, state, flight_budgets, slots, table, (bid, best_bid, best_allowance), auction
            )
            results[3, row] = cost == _NONE
    return stop


@_compile
def clear_bid(
    settings: Array,
    states: Array,
    flight_budgets: Integers,
    slots: Integers,
    counters: Array,
    index: int,
    bid_amounts: tuple[int, int, int],
    auction: tuple[int, int, int, int],
) -> int:
    """Clear a bid of the campaign `index` whose price became known after `settle_events`, like `_clear_bid`."""
    return _clear_bid(settings[index], index, states[index], flight_budgets, slots, counters[0], bid_amounts, auction)
