"""Tunes an experiment's policies, and builds the plan that the score, settle and aggregate steps execute."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.bidders.base import BidPolicy
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.bidders.portfolio import (
    Overlaps,
    Portfolio,
    combine_campaigns,
    create_portfolios,
    estimate_overlaps,
)
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.core.windows import TimeWindowAssigner
from bidreplay.engine.errors import prefix_errors
from bidreplay.engine.experiment.baselines import (
    BaselineComparison,
    collect_bidders,
    get_version_1_baseline_ids,
    select_baselines,
)
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.floors.base import FloorPolicy
from bidreplay.engine.policy.base import CandidateGenerator
from bidreplay.engine.policy.context import PolicyContext, TuningContext
from bidreplay.engine.policy.curve_search import CurveSearch
from bidreplay.engine.policy.price_model import PriceModel
from bidreplay.engine.policy.traffic import HourlyRates
from bidreplay.engine.policy.tuning_data import TuningData


class PlanParameters(BaseModel, extra="forbid"):
    """Everything that a plan takes from the model's tuning data. It can be stored as JSON."""

    hourly_rates: HourlyRates | None = None
    feature_names: list[str] = []
    price_model: PriceModel | None = None
    campaigns: dict[str, Campaign] = {}
    floors: dict[str, dict[str, Any]] = {}
    """Each floor policy's serialized `PolicyParameters`, by `PolicyId.stored_name`."""
    bidders: dict[str, dict[str, Any]] = {}
    """Each bidder's serialized `PolicyParameters`, by `PolicyId.stored_name`."""
    overlaps: dict[str, Overlaps] = {}
    """The overlap of the campaigns' targeting, by portfolio."""


def tune_plan(
    experiment: Experiment, schema: LogSchema, data: TuningData | None, campaigns: Mapping[str, Campaign] | None = None
) -> PlanParameters:
    """Tune every policy of `experiment` for a log with `schema`. `data` is None if there is no model.

    `campaigns` holds the campaigns of a run that is in progress. They replace those that `data` would give.
    """
    parameters = PlanParameters(feature_names=list(data.feature_names) if data else [])
    if data and data.price_model and data.price_model.applies_to(schema):
        parameters.price_model = data.price_model
    windows = experiment.window.create_assigner()
    has_flight = any(config.flight for config in experiment.bidders.values())
    if data and data.totals.traffic and (has_flight or isinstance(windows, TimeWindowAssigner)):
        parameters.hourly_rates = data.totals.traffic.compute_hourly_rates(experiment.window.timezone)
    tuning = TuningContext(_create_context(experiment, schema, parameters), schema, data)

    for name, floor_config in experiment.floors.items():
        with _locate_errors(experiment, PolicyId("floors", name)):
            floor_parameters = floor_config.tune_parameters(tuning)
            policy = floor_config.create_policy(tuning.policy_context, floor_parameters)
        parameters.floors[name] = floor_parameters.model_dump()
        prediction_keys = policy.generator.prediction_keys if policy.generator else ()
        tuning.initial_floors[name] = CandidateGenerator(policy.compute_initial_floors, prediction_keys)

    for policy_id, config in collect_bidders(experiment, schema).items():
        with _locate_errors(experiment, policy_id):
            campaign = config.create_campaign(tuning) if campaigns is None else campaigns[policy_id.stored_name]
            parameters.campaigns[policy_id.stored_name] = campaign
            parameters.bidders[policy_id.stored_name] = config.tune_parameters(campaign, tuning).model_dump()
    if data:
        parameters.overlaps = estimate_overlaps(parameters.campaigns.values(), data)
    return parameters


@dataclass(frozen=True)
class ExecutionPlan:
    experiment: Experiment
    context: PolicyContext
    floors: Mapping[PolicyId, FloorPolicy]
    bidders: Mapping[PolicyId, BidPolicy]
    comparisons: Mapping[PolicyId, BaselineComparison]
    """The baseline of each bidder that has one."""
    feature_names: Sequence[str]
    price_model: PriceModel | None
    """None if hidden prices are not estimated."""
    portfolios: Mapping[PolicyId, Portfolio]
    """The portfolios, and each other bidder that is settled one event at a time, as a portfolio of one."""
    reported_bidders: Mapping[PolicyId, BidPolicy]
    """`bidders`, followed by each named portfolio as a whole."""

    @classmethod
    def build(cls, experiment: Experiment, schema: LogSchema, data: TuningData | None) -> Self:
        """Tune the experiment's policies on `data`, and create them."""
        return cls.from_parameters(experiment, schema, tune_plan(experiment, schema, data))

    @classmethod
    def from_parameters(cls, experiment: Experiment, schema: LogSchema, parameters: PlanParameters) -> Self:
        """Create the experiment's policies from the result of `tune_plan`."""
        context = _create_context(experiment, schema, parameters)
        floors = {}
        for name, floor_config in experiment.floors.items():
            floor_parameters = floor_config.parameters_type.model_validate(parameters.floors[name])
            floors[PolicyId("floors", name)] = floor_config.create_policy(context, floor_parameters)
        bidders = {}
        for policy_id, config in collect_bidders(experiment, schema).items():
            campaign = parameters.campaigns[policy_id.stored_name]
            bidder_parameters = config.parameters_type.model_validate(parameters.bidders[policy_id.stored_name])
            with _locate_errors(experiment, policy_id):
                bidders[policy_id] = config.create_policy(campaign, context, bidder_parameters)
        portfolios = create_portfolios(bidders, context, parameters.overlaps)
        reported_bidders = bidders | {
            policy_id: BidPolicy(combine_campaigns(portfolio.campaigns), generator=None)
            for policy_id, portfolio in portfolios.items()
            if policy_id.is_portfolio
        }
        comparisons = select_baselines(
            experiment, {policy_id: bidder.campaign for policy_id, bidder in reported_bidders.items()}
        )
        return cls(
            experiment,
            context,
            floors,
            bidders,
            comparisons,
            parameters.feature_names,
            parameters.price_model,
            portfolios,
            reported_bidders,
        )

    def get_floor(self, name: str) -> FloorPolicy:
        return self.floors[PolicyId("floors", name)]

    @cached_property
    def policies(self) -> dict[PolicyId, FloorPolicy | BidPolicy]:
        return {**self.floors, **self.bidders}

    @cached_property
    def settlement_order(self) -> list[PolicyId]:
        """The bidders outside portfolios, followed by the portfolios."""
        return [policy_id for policy_id, bidder in self.reported_bidders.items() if bidder.campaign.portfolio is None]

    @cached_property
    def version_1_baseline_ids(self) -> dict[PolicyId, PolicyId]:
        return get_version_1_baseline_ids(self.experiment, self.bidders)

    @cached_property
    def generators(self) -> dict[str, CandidateGenerator]:
        """The candidate generators that the score step runs, by the name of their output column."""
        match_generators = {
            policy_id.get_match_candidates_column(): policy.match_generator
            for policy_id, policy in self.floors.items()
            if policy.match_generator is not None
        }
        key_generators = {
            name: generator
            for portfolio in self.portfolios.values()
            for name, generator in portfolio.key_generators.items()
        }
        return (
            match_generators
            | key_generators
            | {
                policy_id.get_candidates_column(policy.generator.shared_key): policy.generator
                for policy_id, policy in self.policies.items()
                if policy.generator is not None
            }
        )

    @cached_property
    def curve_searches(self) -> tuple[CurveSearch, ...]:
        """The searches of `generators`, in the same order."""
        return tuple(generator.search for generator in self.generators.values() if generator.search is not None)


def _create_context(experiment: Experiment, schema: LogSchema, parameters: PlanParameters) -> PolicyContext:
    shading = experiment.auction.shading or 0
    window = experiment.window
    return PolicyContext(schema.auction, shading, window.create_assigner(), parameters.hourly_rates, window.timezone)


def _locate_errors(experiment: Experiment, policy_id: PolicyId) -> AbstractContextManager[None]:
    return prefix_errors(f"{experiment.origin}: {policy_id.side}.{policy_id.name}")
