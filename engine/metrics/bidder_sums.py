"""Sums events and results into the fields of a `BidderAccumulator`, for one bidder or for a portfolio's campaigns."""

from typing import Any

import numpy as np

from bidreplay.engine.core.arrays import Array, Floats, count_true
from bidreplay.engine.core.money import MISSING
from bidreplay.engine.metrics.accumulators import Histogram, sum_groups_exactly
from bidreplay.engine.metrics.bidder_auctions import AvailableInputs, BidResults, CampaignAuctions

SPEND_INTERVAL_COUNT = 24
"""The number of equal intervals of a window by which spend is summed."""
UNITS_PER_WINDOW = 10**9
"""The fixed-point scale at which fractions of a window are summed as integers."""


def count_events(auctions: CampaignAuctions, inputs: AvailableInputs) -> dict[str, Any]:
    """Return the fields of a `BidderAccumulator` that depend neither on its bids nor on a campaign's own targeting."""
    event_count, conversions = len(auctions.min_price), auctions.outcomes.conversion
    return {
        "event_count": event_count,
        "hidden_price_count": count_true(auctions.has_hidden_price),
        "click_label_count": count_true(auctions.outcomes.is_shown),
        "conversion_label_count": 0 if conversions is None else count_true(conversions != MISSING),
        "pctr_count": event_count * inputs.has_pctr,
        "pcvr_count": event_count * inputs.has_pcvr,
        "click_value_count": event_count * inputs.has_values,
        "conversion_value_count": event_count * inputs.has_conversion_values,
    }


def sum_results_by_member(
    auctions: CampaignAuctions, results: BidResults, window_fractions: Floats, member_indices: Array, member_count: int
) -> list[dict[str, Any]]:
    """Return the fields of each campaign's `BidderAccumulator` that its bids determine.

    `member_indices` holds the index of the campaign that bid on each event.
    """
    win_rows = np.flatnonzero(results.costs != MISSING)
    winner_indices = member_indices[win_rows]
    paths = np.zeros((member_count, 2, SPEND_INTERVAL_COUNT), np.int64)
    paths[:, 0] = np.arange(SPEND_INTERVAL_COUNT)
    interval_indices = (window_fractions[win_rows] * SPEND_INTERVAL_COUNT).astype(np.intp)
    np.add.at(
        paths.reshape(-1), (2 * winner_indices + 1) * SPEND_INTERVAL_COUNT + interval_indices, results.costs[win_rows]
    )
    is_undetermined = (
        (auctions.min_price <= results.bids) & (results.bids < auctions.max_price) & (results.bids != MISSING)
    )
    stop_fractions = (window_fractions[results.is_stop] * UNITS_PER_WINDOW).astype(np.int64)
    columns: dict[str, list[Any]] = {
        name: sum_groups_exactly(amounts, winner_indices, member_count)
        for name, amounts in auctions[win_rows].compute_win_amounts().items()
    }
    columns |= {
        "impressions": np.bincount(winner_indices, minlength=member_count).tolist(),
        "spend": paths[:, 1].sum(axis=1).tolist(),
        "undetermined": np.bincount(member_indices[is_undetermined], minlength=member_count).tolist(),
        "stop_count": np.bincount(member_indices[results.is_stop], minlength=member_count).tolist(),
        "stop_fraction_total": sum_groups_exactly(stop_fractions, member_indices[results.is_stop], member_count),
        "spend_by_interval": list(map(Histogram.from_merged, paths)),
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
