"""The bidders of Fan's thesis. Each bids by a closed-form formula whose multiplier is tuned to the budget."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.bidders import formulas
from bidreplay.engine.bidders.base import BidderMeasure, BidPolicy, TunedBidderConfig, create_formula_bidder
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.bidders.gaussian import PRICE_PREDICTOR, GaussianBidTuner
from bidreplay.engine.bidders.tuning import BidTuner, Objective, compute_event_budget
from bidreplay.engine.core.arrays import Floats
from bidreplay.engine.core.parallel import map_parallel
from bidreplay.engine.policy.base import PolicyParameters, PredictorSpec
from bidreplay.engine.policy.context import PolicyContext, TuningContext

_RELATIVE_AVERSIONS = np.geomspace(0.01, 30, 12)
"""The aversions to evaluate, multiplied by the mean price."""


class RiskNeutralParameters(PolicyParameters):
    log_multiplier: float


class RiskAverseParameters(RiskNeutralParameters):
    aversion: float


class _ClosedFormBidderConfig(TunedBidderConfig):
    tune: Literal["recorded", "gaussian"] = "recorded"
    """Whether the multiplier is tuned on the validation prices or on the thesis's Gaussian model of them."""

    objective: ClassVar[Objective] = "profit"
    formula: ClassVar[Callable[..., Floats]]

    @property
    def default_measure(self) -> BidderMeasure:
        return "profit" if self.objective == "profit" else super().default_measure

    def get_required_predictors(self, schema: LogSchema) -> list[PredictorSpec]:
        return super().get_required_predictors(schema) + ([PRICE_PREDICTOR] if self.tune == "gaussian" else [])

    def _create_tuner(self, campaign: Campaign, tuning: TuningContext) -> BidTuner:
        if self.tune == "gaussian":
            return GaussianBidTuner.from_campaign(campaign, tuning, PRICE_PREDICTOR.key, uses_pcvr=self.uses_pcvr)
        return BidTuner.from_campaign(campaign, tuning, uses_pcvr=self.uses_pcvr)


class RiskNeutralProfitConfig(_ClosedFormBidderConfig):
    """The `rnp` bidder."""

    formula: ClassVar[Callable[..., Floats]] = formulas.compute_neutral_profit_bids
    parameters_type: ClassVar[type[PolicyParameters]] = RiskNeutralParameters

    def tune_parameters(self, campaign: Campaign, tuning: TuningContext) -> RiskNeutralParameters:
        tuner = self._create_tuner(campaign, tuning)
        return RiskNeutralParameters(log_multiplier=tuner.find_min_multiplier(type(self).formula))

    def create_policy(self, campaign: Campaign, context: PolicyContext, parameters: RiskNeutralParameters) -> BidPolicy:
        formula = partial(type(self).formula, log_multiplier=parameters.log_multiplier)
        return create_formula_bidder(campaign, formula, **parameters.model_dump())


class RiskNeutralRevenueConfig(RiskNeutralProfitConfig):
    """The `rnr` bidder."""

    formula: ClassVar[Callable[..., Floats]] = formulas.compute_neutral_revenue_bids
    objective: ClassVar[Objective] = "revenue"


class RiskAverseProfitConfig(_ClosedFormBidderConfig):
    """The `rap` bidder."""

    aversion: float | None = Field(None, ge=1e-9, le=1e3)
    """The thesis's alpha', per CPM. If it is None, tuning selects it."""

    formula: ClassVar[Callable[..., Floats]] = formulas.compute_averse_profit_bids
    parameters_type: ClassVar[type[PolicyParameters]] = RiskAverseParameters

    def tune_parameters(self, campaign: Campaign, tuning: TuningContext) -> RiskAverseParameters:
        tuner = self._create_tuner(campaign, tuning)

        def tune_multiplier(aversion: float) -> RiskAverseParameters:
            formula = partial(type(self).formula, aversion=aversion, event_budget=tuner.event_budget)
            return RiskAverseParameters(log_multiplier=tuner.find_min_multiplier(formula, aversion), aversion=aversion)

        if self.aversion is not None:
            return tune_multiplier(self.aversion)
        candidates = list(map_parallel(tune_multiplier, (_RELATIVE_AVERSIONS / tuner.mean_price).tolist()))
        create_policy = partial(self.create_policy, campaign, tuning.policy_context)
        return tuner.select_best_candidate(candidates, create_policy, self.objective)

    def create_policy(self, campaign: Campaign, context: PolicyContext, parameters: RiskAverseParameters) -> BidPolicy:
        tuned_values = parameters.model_dump()
        formula = partial(type(self).formula, event_budget=compute_event_budget(campaign, context), **tuned_values)
        return create_formula_bidder(campaign, formula, **tuned_values)


class RiskAverseRevenueConfig(RiskAverseProfitConfig):
    """The `rar` bidder."""

    formula: ClassVar[Callable[..., Floats]] = formulas.compute_averse_revenue_bids
    objective: ClassVar[Objective] = "revenue"
