"""The parts that the publisher's and the buyer's layouts share."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Floats
from bidreplay.replay.synthetic.market import AuctionChunk, SyntheticAuctions

_EXPLORATION_MULTIPLIERS = [0.5, 0.75, 1.0, 1.3]
_EXPLORATION_PROBABILITIES = [0.1, 0.25, 0.45, 0.2]


def draw_exploratory_prices(auctions: SyntheticAuctions, rng: np.random.Generator) -> Floats:
    """Draw a random multiple of each auction's typical top bid, given only its ad unit."""
    multipliers = rng.choice(_EXPLORATION_MULTIPLIERS, len(auctions.ad_unit_price), p=_EXPLORATION_PROBABILITIES)
    return np.asarray(auctions.ad_unit_price * multipliers)


def build_request_table(chunk: AuctionChunk, logged_columns: Mapping[str, pa.Array]) -> pa.Table:
    """Build one row for each auction: its id, time and features, then `logged_columns`, then the ground truth."""
    columns = {
        "id": pc.binary_join_element_wise("a", pc.cast(chunk.ids, pa.string()), ""),
        "time": pa.array(chunk.times_ms, pa.timestamp("ms")),
        **chunk.auctions.features,
        **logged_columns,
        "true_top_bid": chunk.auctions.top_bid,
        "true_ctr": chunk.auctions.ctr.round(7),
    }
    return pa.table(columns)
