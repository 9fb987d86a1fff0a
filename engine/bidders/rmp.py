"""Risk management of profit (Zhang et al., 2017): the bid that maximizes E[profit] - aversion x Std[profit]."""

from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy.special import expit

from bidreplay.engine.auction.outcomes import AuctionType, LogSchema
from bidreplay.engine.bidders.base import BidderMeasure, BidPolicy, TunedBidderConfig
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.bidders.tuning import BidTuner
from bidreplay.engine.core.arrays import Floats
from bidreplay.engine.core.events import Requests
from bidreplay.engine.core.money import MAX_CPM, MICROS_PER_CPM, Micros, to_micros
from bidreplay.engine.policy.base import CandidateGenerator, PolicyParameters, PredictorSpec
from bidreplay.engine.policy.context import PolicyContext, TuningContext

CLICK_POSTERIOR_PREDICTOR = PredictorSpec("click-posterior")
"""Predicts the mean and standard deviation of the click logit, by Bayesian logistic regression."""

_AVERSIONS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8)
_SCALES = np.geomspace(0.02, 2.5, 22).tolist()
_CANDIDATE_BID_COUNT = 200
# Bids are precomputed on a grid of the log of value over mean price, and of the click logit's standard deviation.
_LOG_VALUE_STEP = 0.01
_LOG_VALUE_STEPS_PER_SIDE = 700
_DEVIATION_STEP = 0.1
_DEVIATION_STEP_COUNT = 20


class RmpParameters(PolicyParameters):
    aversion: float
    scale: float
    mean_price: float
    uses_logged_pctr: bool
    """Whether the log's pCTR replaces the posterior mean, as it replaces any click model."""
    bid_table: list[list[float]]
    """Unscaled bids as CPMs, indexed by deviation step and then by value step."""


class RmpBidderConfig(TunedBidderConfig):
    """Tuning selects whichever of `aversion` and `scale` is None."""

    aversion: float | None = Field(None, ge=0, le=1e3)
    scale: float | None = Field(None, gt=0, le=1e9)
    """A factor on every bid."""

    parameters_type: ClassVar[type[PolicyParameters]] = RmpParameters

    @property
    def default_measure(self) -> BidderMeasure:
        return "profit"

    def get_required_predictors(self, schema: LogSchema) -> list[PredictorSpec]:
        return [*super().get_required_predictors(schema), CLICK_POSTERIOR_PREDICTOR]

    def tune_parameters(self, campaign: Campaign, tuning: TuningContext) -> RmpParameters:
        tuner = BidTuner.from_campaign(campaign, tuning, CLICK_POSTERIOR_PREDICTOR.key, uses_pcvr=self.uses_pcvr)
        candidates = []
        for aversion in _AVERSIONS if self.aversion is None else [self.aversion]:
            unscaled = RmpParameters(
                aversion=aversion,
                scale=1,
                mean_price=tuner.mean_price,
                uses_logged_pctr=tuning.data.has_logged_pctr or self.pctr is not None,
                bid_table=_compute_bid_table(tuner, aversion),
            )
            scales = _SCALES if self.scale is None else [self.scale]
            candidates += [unscaled.model_copy(update={"scale": scale}) for scale in scales]
        create_policy = partial(self.create_policy, campaign, tuning.policy_context)
        return tuner.select_best_candidate(candidates, create_policy, "profit")

    def create_policy(self, campaign: Campaign, context: PolicyContext, parameters: RmpParameters) -> BidPolicy:
        bid_table = np.array(parameters.bid_table)

        def generate_bids(requests: Requests) -> Micros:
            logits, deviations = requests.predictions[CLICK_POSTERIOR_PREDICTOR.key].T
            pctr = None if parameters.uses_logged_pctr else expit(logits / np.sqrt(1 + np.pi * deviations**2 / 8))
            relative_values = campaign.compute_impression_values(requests, pctr) / parameters.mean_price
            value_steps = np.log(relative_values + 1e-12) / _LOG_VALUE_STEP + _LOG_VALUE_STEPS_PER_SIDE
            value_indices = np.clip(value_steps + 0.5, 0, 2 * _LOG_VALUE_STEPS_PER_SIDE).astype(np.intp)
            deviation_indices = np.minimum(deviations / _DEVIATION_STEP + 0.5, _DEVIATION_STEP_COUNT).astype(np.intp)
            return to_micros(bid_table[deviation_indices, value_indices] * parameters.scale)

        generator = CandidateGenerator(generate_bids, (CLICK_POSTERIOR_PREDICTOR.key,))
        return BidPolicy(campaign, generator, tuned_values={"aversion": parameters.aversion, "scale": parameters.scale})


def compute_risk_adjusted_bids(
    values: Floats, value_deviations: Floats, sorted_prices: Floats, aversion: float, auction: AuctionType
) -> Floats:
    """Compute the bids that maximize E[profit] - aversion x Std[profit]. All amounts are CPMs.

    Args:
        values: The mean of each impression's value.
        value_deviations: The standard deviation of each impression's value.
        sorted_prices: A sample of the price distribution, in increasing order.
        aversion: The weight of the standard deviation of profit.
        auction: Determines what a winner pays.
    """
    quantiles = np.linspace(0, 1, _CANDIDATE_BID_COUNT)
    bids = np.unique(np.quantile(sorted_prices[sorted_prices <= MAX_CPM], quantiles, method="lower"))
    win_counts = sorted_prices.searchsorted(bids, "right")
    win_rates = win_counts / len(sorted_prices)

    def compute_cost_moment(order: int) -> Floats:
        if auction == "first-price":
            return np.asarray(bids**order * win_rates)
        return np.asarray((sorted_prices**order).cumsum()[win_counts - 1] / len(sorted_prices))

    mean_costs, mean_squared_costs = compute_cost_moment(1), compute_cost_moment(2)
    values, value_deviations = values[:, None], value_deviations[:, None]
    mean_profits = values * win_rates - mean_costs
    mean_squared_profits = (values**2 + value_deviations**2) * win_rates - 2 * values * mean_costs + mean_squared_costs
    scores = mean_profits - aversion * np.sqrt(np.maximum(mean_squared_profits - mean_profits**2, 0))
    return np.where(scores.max(axis=1) > 0, bids[scores.argmax(axis=1)], 0)


def _compute_bid_table(tuner: BidTuner, aversion: float) -> list[list[float]]:
    prices = np.sort(np.append(tuner.min_winning_bids[tuner.is_targeted], 0)) / MICROS_PER_CPM
    value_steps = np.arange(-_LOG_VALUE_STEPS_PER_SIDE, _LOG_VALUE_STEPS_PER_SIDE + 1)
    values = tuner.mean_price * np.exp(value_steps * _LOG_VALUE_STEP)
    # A small rate with a Gaussian logit is log-normal, and these are its coefficients of variation.
    relative_deviations = np.sqrt(np.expm1((np.arange(_DEVIATION_STEP_COUNT + 1) * _DEVIATION_STEP) ** 2))
    return [
        compute_risk_adjusted_bids(values, values * deviation, prices, aversion, tuner.context.auction).tolist()
        for deviation in relative_deviations
    ]
