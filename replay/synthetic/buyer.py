"""The log of one first-price buyer: its requests and bids, and its notices in side files."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import expit

from bidreplay.engine.core.arrays import Floats, Mask
from bidreplay.replay.synthetic.market import MIN_BID_CPM, AuctionChunk, SyntheticAuctions
from bidreplay.replay.synthetic.requests import build_request_table, draw_exploratory_prices

_BID_SHARE = 0.15
_WIN_SHARE = 0.35
"""The share of the bids that win."""
_PCTR_NOISE_STD = 0.25
_THROTTLE_NOISE_SCALE = 0.3
"""The scale of the logistic noise on the log of the pCTR, which lets a few requests of low value receive a bid."""
_BID_ELASTICITY = 0.5
"""The exponent with which a bid grows with the pCTR."""
_EXCHANGES = pa.array([f"exchange-{index}" for index in range(4)])
_EXCHANGE_SHARES = [0.3, 0.27, 0.23, 0.2]
_DISCLOSES_MIN_BID = np.array([False, True, False, True])
_NOTICE_DELAYS_MS = {"wins": (50, 2000), "losses": (50, 2000), "clicks": (2000, 60_000)}
_BASE_CONVERSION_LOGIT = -1.4
_CONVERSION_LOGIT_EFFECTS = {
    "device": np.array([-0.5, 0.6, 0.0]),
    "channel": np.array([0.2, 0.4, 0.6, -0.2, -0.4, -0.8, 0.3, -0.3]),
}
"""The effect of each value of a feature, in the market's order of values."""
_SAME_VISIT_SHARE = 0.4
"""The share of conversions that happen in the visit that the click started. The others follow a later visit."""
_SAME_VISIT_MEDIAN_DELAY_MS = 6 * 60_000
_LATER_VISIT_MEDIAN_DELAY_MS = 4 * 3_600_000
_LOG_DELAY_STD = 1.0


class _Valuations(NamedTuple):
    pctr: Floats
    priority: Floats
    """The buyer bids on the requests that have the highest priority."""
    unscaled_bid: Floats


def build_buyer_tables(chunk: AuctionChunk) -> dict[str, pa.Table]:
    """Build a log with bids on about 15% of the requests, and a minimum bid to win for about half of the bids."""
    auctions = chunk.auctions
    min_priority, bid_scale = _calibrate_bidding(chunk.market.reference_auctions)
    valuations = _draw_valuations(auctions, chunk.rng)
    has_bid = valuations.priority > min_priority
    bids = np.maximum((bid_scale * valuations.unscaled_bid).round(2), MIN_BID_CPM)
    is_won = has_bid & (bids >= auctions.top_bid)
    exchange_indices = chunk.rng.choice(len(_EXCHANGES), len(bids), p=_EXCHANGE_SHARES)
    min_bids = pa.array(auctions.top_bid, mask=~_DISCLOSES_MIN_BID[exchange_indices])

    logged_columns = {
        "exchange": _EXCHANGES.take(exchange_indices),
        "pctr": pa.array(valuations.pctr),
        "bid": pa.array(bids, mask=~has_bid),
    }
    requests = build_request_table(chunk, logged_columns)
    tables = {"day-{day}.{format}": requests}
    for notice_type, has_notice, payload in (
        ("wins", is_won, {"price": bids, "min_bid_to_win": min_bids}),
        ("losses", has_bid & ~is_won, {"min_bid_to_win": min_bids}),
        ("clicks", is_won & auctions.is_clicked, {}),
    ):
        times_ms = chunk.times_ms + chunk.rng.integers(*_NOTICE_DELAYS_MS[notice_type], len(bids))
        notices = pa.table({"id": requests["id"], "time": pa.array(times_ms, pa.timestamp("ms")), **payload})
        tables[f"day-{{day}}.{notice_type}.{{format}}"] = notices.filter(has_notice).sort_by("time")
    tables["day-{day}.conversions.{format}"] = _draw_conversions(chunk, requests, is_won & auctions.is_clicked)
    return tables


def _draw_conversions(chunk: AuctionChunk, requests: pa.Table, is_clicked: Mask) -> pa.Table:
    """Draw the conversion notices. Each names both its auction and its user, and may be dated after the day."""
    # Spawning leaves the day's own sequence of draws unchanged.
    [rng] = chunk.rng.spawn(1)
    value_indices = chunk.auctions.value_indices
    effect = sum(effects[value_indices[feature]] for feature, effects in _CONVERSION_LOGIT_EFFECTS.items())
    is_converted = is_clicked & (rng.random(len(requests)) < expit(_BASE_CONVERSION_LOGIT + effect))
    is_same_visit = rng.random(len(requests)) < _SAME_VISIT_SHARE
    median_delays_ms = np.where(is_same_visit, _SAME_VISIT_MEDIAN_DELAY_MS, _LATER_VISIT_MEDIAN_DELAY_MS)
    delays_ms = _NOTICE_DELAYS_MS["clicks"][1] + rng.lognormal(np.log(median_delays_ms), _LOG_DELAY_STD)
    times = pa.array(chunk.times_ms + delays_ms.astype(np.int64), pa.timestamp("ms"))
    return (
        pa.table({"id": requests["id"], "time": times, "user": requests["user"]}).filter(is_converted).sort_by("time")
    )


def _draw_valuations(auctions: SyntheticAuctions, rng: np.random.Generator) -> _Valuations:
    event_count = len(auctions.ctr)
    errors = rng.lognormal(-(_PCTR_NOISE_STD**2) / 2, _PCTR_NOISE_STD, event_count)
    pctr = np.clip((auctions.ctr * errors).round(7), 1e-7, 1)
    priority = np.log(pctr) + rng.logistic(0, _THROTTLE_NOISE_SCALE, event_count)
    return _Valuations(pctr, priority, draw_exploratory_prices(auctions, rng) * pctr**_BID_ELASTICITY)


def _calibrate_bidding(reference: SyntheticAuctions) -> tuple[float, float]:
    """Return the priority above which the buyer bids, and the scale of its bids."""
    valuations = _draw_valuations(reference, np.random.default_rng(0))
    min_priority = float(np.quantile(valuations.priority, 1 - _BID_SHARE))
    winning_scales = (reference.top_bid / valuations.unscaled_bid)[valuations.priority > min_priority]
    return min_priority, float(np.quantile(winning_scales, _WIN_SHARE))
