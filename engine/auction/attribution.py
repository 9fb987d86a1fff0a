"""Last-click attribution of conversion notices."""

import numpy as np

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.money import MISSING

OUTSIDE_WINDOW = -2
"""The result for a notice whose last click is older than the window."""


def find_last_clicks(
    click_keys: Array, click_times: Array, notice_keys: Array, notice_times: Array, window_us: int, *, is_id: bool
) -> Array:
    """Find the click that each conversion notice is credited to: the last one with its key, at or before its time.

    Args:
        click_keys: An integer key for each click, shape (click_count,). Of two clicks with the same key and time, the
            one with the higher index is the later.
        click_times: The event time of each click's auction, in microseconds.
        notice_keys: The key of each notice, shape (notice_count,).
        notice_times: The time of each conversion, in microseconds.
        window_us: The longest time from a click to a conversion that is credited to it.
        is_id: Whether the keys are auction ids. A notice that precedes every click with its id is then credited to the
            first, because only a clock or a truncated time can explain that order.

    Returns:
        The index of each notice's click, or `OUTSIDE_WINDOW`, or `MISSING` if it has none. Shape (notice_count,).
    """
    click_count = len(click_keys)
    if not click_count:
        return np.full(len(notice_keys), MISSING)
    # The sort is stable, so a notice follows the clicks that have its key and its time.
    order = np.lexsort((np.concatenate([click_times, notice_times]), np.concatenate([click_keys, notice_keys])))
    is_click = order < click_count
    click_order = order[is_click]
    preceding_counts = np.empty(len(notice_keys), np.int64)
    preceding_counts[order[~is_click] - click_count] = np.cumsum(is_click)[~is_click]

    click_indices = click_order[np.maximum(preceding_counts - 1, 0)]
    has_click = (preceding_counts > 0) & (click_keys[click_indices] == notice_keys)
    if is_id:
        following_indices = click_order[np.minimum(preceding_counts, click_count - 1)]
        click_indices = np.where(has_click, click_indices, following_indices)
        has_click = click_keys[click_indices] == notice_keys
    is_in_window = notice_times - click_times[click_indices] <= window_us
    return np.select([~has_click, ~is_in_window], [MISSING, OUTSIDE_WINDOW], click_indices)
