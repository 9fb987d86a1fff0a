"""Tunes a multiplier against a Gaussian model of the price, as Fan's thesis does."""

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtr

from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.bidders.tuning import BidTuner
from bidreplay.engine.core.arrays import Floats, subsample_evenly
from bidreplay.engine.core.money import MICROS_PER_CPM, MISSING, Micros
from bidreplay.engine.policy.base import PredictorSpec

PRICE_PREDICTOR = PredictorSpec("price", is_served=False)
"""Predicts the mean and standard deviation of each validation event's price."""

_MAX_EVENTS = 20_000


class GaussianBidTuner(BidTuner):
    def estimate_spend(self, bids: Micros, aversion: float = 0) -> float:
        sampled_rows = subsample_evenly(np.arange(len(bids)), _MAX_EVENTS)
        bid_rows = sampled_rows[bids[sampled_rows] != MISSING]
        cpm_bids = bids[bid_rows] / MICROS_PER_CPM
        means, deviations = self.requests.predictions[PRICE_PREDICTOR.key][bid_rows].T.astype(np.float64)
        auction, event_count = self.context.auction, len(sampled_rows)
        if not aversion:
            return float(compute_expected_spend(cpm_bids, means, deviations, auction=auction).sum() / event_count)
        log_mgfs = compute_log_spend_mgf(cpm_bids, means, deviations, aversion=aversion, auction=auction)
        # An event without a bid spends 0, so its log moment-generating function is 0.
        return float(logsumexp(np.pad(log_mgfs, (0, event_count - len(bid_rows)))) - np.log(event_count)) / aversion


def compute_expected_spend(bids: Floats, means: Floats, deviations: Floats, *, auction: AuctionType) -> Floats:
    """Compute each bid's expected cost against a Gaussian price. All amounts are CPMs."""
    z = (bids - means) / deviations
    if auction == "first-price":
        return bids * ndtr(z)
    return np.asarray(means * ndtr(z) - deviations * np.exp(-z * z / 2) / np.sqrt(2 * np.pi))


def compute_log_spend_mgf(
    bids: Floats, means: Floats, deviations: Floats, *, aversion: float, auction: AuctionType
) -> Floats:
    """Compute log E[exp(aversion x cost)] for each bid exactly, where the thesis approximates the Gaussian tail."""
    z = (bids - means) / deviations
    tilt = aversion * deviations
    if auction == "first-price":
        log_win_term = aversion * bids + log_ndtr(z)
    else:
        log_win_term = aversion * means + tilt**2 / 2 + log_ndtr(z - tilt)
    return np.asarray(np.logaddexp(log_win_term, log_ndtr(-z)))
