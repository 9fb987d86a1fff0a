"""The measures from which a floor policy's revenue under a measured buyer response is computed.

They cover only unfloored requests, because only there does the log show the bids to which the response applies.
"""

import numpy as np

from bidreplay.engine.auction.response import TERM_COUNT, compute_revenue_terms
from bidreplay.engine.core.arrays import Array, Mask
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.money import NANOS_PER_CURRENCY_UNIT, Micros

UNFLOORED_EVENTS = "unfloored_events"
UNFLOORED_REVENUE = "unfloored_revenue"
"""The revenue under the policy's floors if buyers do not respond."""
RESPONSE_TERMS = [f"response_term_{index}" for index in range(TERM_COUNT)]
RESPONSE_UNITS = {UNFLOORED_EVENTS: 1, **dict.fromkeys([UNFLOORED_REVENUE, *RESPONSE_TERMS], NANOS_PER_CURRENCY_UNIT)}


def compute_response_measures(
    floors: Micros, outcomes: Outcomes, fallbacks: Micros, is_unfloored: Mask
) -> dict[str, Array]:
    bids = np.where(outcomes.is_exact, outcomes.low, 0)
    revenues = np.where((bids > 0) & (bids >= floors), bids, fallbacks)
    terms = np.zeros((TERM_COUNT, len(floors)), np.int64)
    terms[:, is_unfloored] = compute_revenue_terms(bids[is_unfloored], floors[is_unfloored], fallbacks[is_unfloored])
    return {
        UNFLOORED_EVENTS: is_unfloored,
        UNFLOORED_REVENUE: revenues * is_unfloored,
        **dict(zip(RESPONSE_TERMS, terms, strict=True)),
    }
