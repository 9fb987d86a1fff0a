"""Converts synthetic auctions to the log that a publisher or a buyer would have recorded."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Floats
from bidreplay.replay.synthetic.buyer import build_buyer_tables
from bidreplay.replay.synthetic.ipinyou import build_ipinyou_tables
from bidreplay.replay.synthetic.market import AuctionChunk
from bidreplay.replay.synthetic.requests import build_request_table, draw_exploratory_prices

_UNSOLD_SHARE = 0.41
_FLOOR_STEPS_PER_CPM = 20


def _build_publisher_tables(chunk: AuctionChunk) -> dict[str, pa.Table]:
    """Build a log of first-price sales, in which about 40% of the auctions have no bid above the floor."""
    auctions = chunk.auctions
    floor_steps = (_estimate_top_bids(chunk, _UNSOLD_SHARE) * _FLOOR_STEPS_PER_CPM).round()
    floors = np.maximum(floor_steps, 1) / _FLOOR_STEPS_PER_CPM
    is_sold = auctions.top_bid >= floors
    outcome_columns = {
        "floor": pa.array(floors),
        "sold": pa.array(is_sold.astype(np.int8)),
        "price": pa.array(auctions.top_bid, mask=~is_sold),
        "second": pa.array(auctions.second_bid, mask=~is_sold),
        "click": pa.array(auctions.is_clicked.astype(np.int8), mask=~is_sold),
    }
    return {"day-{day}.{format}": build_request_table(chunk, outcome_columns)}


def _estimate_top_bids(chunk: AuctionChunk, overestimate_share: float) -> Floats:
    """Estimate each top bid from its ad unit, scaled so that `overestimate_share` of the estimates are too high."""
    reference = chunk.market.reference_auctions
    reference_estimates = draw_exploratory_prices(reference, np.random.default_rng(0))
    scale = np.quantile(reference.top_bid / reference_estimates, overestimate_share)
    return np.asarray(scale * draw_exploratory_prices(chunk.auctions, chunk.rng))


LAYOUTS: dict[str, Callable[[AuctionChunk], dict[str, pa.Table]]] = {
    "publisher": _build_publisher_tables,
    "buyer": build_buyer_tables,
    "ipinyou": build_ipinyou_tables,
}
"""Each function returns a chunk's rows by file name pattern. The first entry is the log; any other is a side file."""
