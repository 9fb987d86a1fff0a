"""The default bidder. It bids a paced multiple of an event's value, and shades that bid at first price."""

import hashlib
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from bidreplay.engine.auction.outcomes import AuctionType, LogSchema
from bidreplay.engine.bidders.base import BidderConfig, BidderMeasure, BidPolicy
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.bidders.pacing import PacingController, SpendCurve
from bidreplay.engine.bidders.shading import (
    SHADING_PREDICTOR,
    create_stages,
    list_shading_bids,
    select_win_rate_exponent,
)
from bidreplay.engine.bidders.spend_curves import SpendSimulator, build_multiplier_grid, tune_goal_weight
from bidreplay.engine.bidders.tuning import BidTuner
from bidreplay.engine.core.arrays import Floats
from bidreplay.engine.core.events import Requests
from bidreplay.engine.policy.base import PolicyParameters, PredictorSpec
from bidreplay.engine.policy.context import PolicyContext, TuningContext

_CANDIDATE_OFFSETS = np.array([-3, -1.5, -0.8, -0.4, -0.15, 0, 0.15, 0.4, 0.8, 1.5, 3])
"""The log multipliers at which shaded bids are computed, relative to the one that spends the budget."""
_PORTFOLIO_GRID_STRIDE = 4
"""The campaigns of a portfolio share their shaded bids, at every fourth multiplier of the spend curve."""


class PacedParameters(PolicyParameters):
    shading_bids: list[int] | None
    """The bids among which shading selects, or None if bids are not shaded."""
    win_rate_exponent: int = 1
    spend_curve: SpendCurve | None = None
    log_multiplier: float = 0
    """The log multiplier that holds the budget and the goal on the validation events."""
    goal_weight: float = 0
    """The weight of the goal's units in an event's value."""


class PacedBidderConfig(BidderConfig):
    """Values an event at a paced multiplier times its expected clicks, conversions or value.

    For profit, the multiplier is at most 1.
    """

    objective: BidderMeasure = "clicks"
    shade: bool = True

    parameters_type: ClassVar[type[PolicyParameters]] = PacedParameters

    @model_validator(mode="before")
    @classmethod
    def _infer_objective(cls, table: dict[str, Any]) -> dict[str, Any]:
        refers_to_conversions = "max_cpa" in table or "value_per_conversion" in table
        return {"objective": "conversions", **table} if refers_to_conversions else table

    @property
    def default_measure(self) -> BidderMeasure:
        return self.objective

    @property
    def requires_click_value(self) -> bool:
        return self.objective == "profit"

    @property
    def requires_budget(self) -> bool:
        return self.objective != "profit" and self.goal is None

    @property
    def is_adaptive(self) -> bool:
        return self.budget is not None or super().is_adaptive

    def get_required_predictors(self, schema: LogSchema) -> list[PredictorSpec]:
        shading_predictors = [SHADING_PREDICTOR] if self._is_shaded(schema.auction) else []
        return super().get_required_predictors(schema) + shading_predictors

    def requires_tuning_data(self, schema: LogSchema) -> bool:
        return self.has_budget or self.goal is not None or super().requires_tuning_data(schema)

    def tune_parameters(self, campaign: Campaign, tuning: TuningContext) -> PacedParameters:
        shading_bids = list_shading_bids(tuning.data) if self._is_shaded(tuning.policy_context.auction) else None
        if not campaign.has_budget and campaign.goal is None:
            return PacedParameters(shading_bids=shading_bids)

        shading_keys = [SHADING_PREDICTOR.key] if shading_bids else []
        tuner = BidTuner.from_campaign(campaign, tuning, *shading_keys, uses_pcvr=self.uses_pcvr)
        goal_weight = 0.0
        if campaign.goal and self.objective != "profit" and not campaign.is_goal_proportional(self.objective):
            goal_weight = tune_goal_weight(tuner, campaign.compute_expected_actions(tuner.requests, self.objective))
        simulator = self._get_simulator(tuner, tuning, goal_weight, shading_bids)
        spend_curve, log_multiplier = simulator.create_curve(tuner)
        return PacedParameters(
            shading_bids=shading_bids,
            win_rate_exponent=self._select_exponent(tuning),
            spend_curve=spend_curve,
            log_multiplier=log_multiplier,
            goal_weight=goal_weight,
        )

    def create_policy(self, campaign: Campaign, context: PolicyContext, parameters: PacedParameters) -> BidPolicy:
        curve = parameters.spend_curve
        grid = np.unique(np.minimum(parameters.log_multiplier + _CANDIDATE_OFFSETS, self._max_log_multiplier))
        if campaign.portfolio is not None and curve is not None:
            grid = np.array(curve.log_multipliers[::_PORTFOLIO_GRID_STRIDE])
        get_values = partial(self._compute_values, campaign, parameters.goal_weight)
        generator, compute_bids = create_stages(get_values, parameters.shading_bids, grid, parameters.win_rate_exponent)
        shading_grid = [] if parameters.shading_bids is None else grid.tolist()
        if campaign.portfolio is not None:
            description = repr((self._get_value_key(campaign, parameters.goal_weight), shading_grid))
            generator = replace(generator, shared_key="paced:" + hashlib.sha256(description.encode()).hexdigest()[:16])
        tuned_values = {"log_multiplier": parameters.log_multiplier} if curve else {}
        return BidPolicy(
            campaign, generator, PacingController(context, compute_bids, curve, shading_grid), tuned_values
        )

    @property
    def _max_log_multiplier(self) -> float:
        return 0 if self.objective == "profit" else np.inf

    def _select_exponent(self, tuning: TuningContext) -> int:
        # The multiplier for profit is capped, so it could not compensate for less shading.
        return 1 if self.objective == "profit" else select_win_rate_exponent(tuning.data)

    def _is_shaded(self, auction: AuctionType) -> bool:
        return self.shade and auction == "first-price"

    def _compute_values(self, campaign: Campaign, goal_weight: float, requests: Requests) -> Floats:
        if self.objective == "profit":
            return campaign.compute_impression_values(requests)
        actions = campaign.compute_expected_actions(requests, self.objective)
        return actions + goal_weight * campaign.compute_goal_units(requests) if goal_weight else actions

    def _get_value_key(self, campaign: Campaign, goal_weight: float) -> tuple[object, ...]:
        """Return a key that is equal for campaigns whose `_compute_values` is equal."""
        if self.objective == "profit" or goal_weight:
            return self.objective, campaign.valuation_key, goal_weight, campaign.goal and campaign.goal.key
        return self.objective, campaign.rate_columns

    def _get_simulator(
        self, tuner: BidTuner, tuning: TuningContext, goal_weight: float, shading_bids: list[int] | None
    ) -> SpendSimulator:
        """Return the campaign's simulator. It and its candidates are shared with campaigns that have the same ones."""
        campaign = tuner.campaign
        get_values = partial(self._compute_values, campaign, goal_weight)
        has_shared_grid = campaign.portfolio is not None and shading_bids is not None
        grid_where = None if has_shared_grid else campaign.where
        candidates_key = self._get_value_key(campaign, goal_weight), tuner.events_key, campaign.floor_policy, grid_where

        def create_untargeted_simulator() -> SpendSimulator:
            is_in_grid = np.ones(len(tuner.requests), bool) if has_shared_grid else tuner.is_targeted
            grid = build_multiplier_grid(tuner, get_values(tuner.requests), is_in_grid, self._max_log_multiplier)
            generator, compute_bids = create_stages(get_values, shading_bids, grid, self._select_exponent(tuning))
            return SpendSimulator(tuner, grid, generator.generate(tuner.requests), compute_bids)

        def create_simulator() -> SpendSimulator:
            if has_shared_grid:
                simulator = tuning.get_or_compute(repr(("paced", candidates_key)), create_untargeted_simulator)
            else:
                simulator = create_untargeted_simulator()
            return replace(simulator, tuner=tuner, candidates=simulator.candidates[tuner.is_targeted])

        if campaign.portfolio is None:
            return create_simulator()
        goal_key = campaign.goal and (campaign.goal.key, campaign.goal.key == "min_roas" and campaign.valuation_key)
        key = "paced", candidates_key, has_shared_grid, campaign.where, campaign.max_bid, goal_key
        return tuning.get_or_compute(repr(key), create_simulator)
