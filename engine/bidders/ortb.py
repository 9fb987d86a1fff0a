"""Optimal real-time bidding (Zhang et al., 2014): a concave bid function derived from a fitted win-rate curve."""

from functools import partial
from typing import ClassVar, Literal

import numpy as np

from bidreplay.engine.bidders.base import BidPolicy, TunedBidderConfig, create_formula_bidder
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.bidders.tuning import BidTuner
from bidreplay.engine.core.arrays import Floats
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.policy.base import PolicyParameters
from bidreplay.engine.policy.context import PolicyContext, TuningContext


def compute_ortb_bids(values: Floats, log_multiplier: float, median_price: float, form: int) -> Floats:
    """Compute the bids for a win rate of b^form / (c^form + b^form), where c is `median_price`. Amounts are CPMs."""
    relative_values = values * np.exp(-log_multiplier) / median_price
    # These expressions equal the paper's, which suffer cancellation for small values.
    if form == 1:
        return np.asarray(median_price * relative_values / (np.sqrt(relative_values + 1) + 1))
    return np.asarray(2 * median_price * np.sinh(np.arcsinh(relative_values) / 3))


class OrtbParameters(PolicyParameters):
    log_multiplier: float
    median_price: float


class OrtbBidderConfig(TunedBidderConfig):
    form: Literal[1, 2] = 1

    parameters_type: ClassVar[type[PolicyParameters]] = OrtbParameters

    def tune_parameters(self, campaign: Campaign, tuning: TuningContext) -> OrtbParameters:
        tuner = BidTuner.from_campaign(campaign, tuning, uses_pcvr=self.uses_pcvr)
        median_price = self._fit_win_rate_curve(tuner)
        formula = partial(compute_ortb_bids, median_price=median_price, form=self.form)
        return OrtbParameters(log_multiplier=tuner.find_min_multiplier(formula), median_price=median_price)

    def create_policy(self, campaign: Campaign, context: PolicyContext, parameters: OrtbParameters) -> BidPolicy:
        formula = partial(compute_ortb_bids, form=self.form, **parameters.model_dump())
        return create_formula_bidder(
            campaign, formula, log_multiplier=parameters.log_multiplier, c=parameters.median_price
        )

    def _fit_win_rate_curve(self, tuner: BidTuner) -> float:
        """Return the c that fits the empirical win rates best, by a grid search on the squared error."""
        prices = np.sort(tuner.min_winning_bids[tuner.is_targeted]) / MICROS_PER_CPM
        bids = np.linspace(0, 4, 201)[1:] * tuner.mean_price
        win_rates = prices.searchsorted(bids, "right") / len(prices)
        candidates = np.geomspace(0.02, 50, 400) * tuner.mean_price
        squared_errors = (1 / (1 + np.divide.outer(candidates, bids) ** self.form) - win_rates) ** 2
        return float(candidates[squared_errors.sum(axis=1).argmin()])
