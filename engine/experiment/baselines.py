"""Selects the baseline that each policy is compared with, and the measure of the comparison."""

from collections.abc import Container, Mapping, Sequence, Set
from typing import Any, NamedTuple

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.bidders.base import BidderConfig, BidderMeasure
from bidreplay.engine.bidders.campaign import Action, Campaign
from bidreplay.engine.bidders.static import LoggedBidderConfig
from bidreplay.engine.core.columns import LOGGED_FLOORS, PolicyId
from bidreplay.engine.experiment.schema import Experiment

_IMPLICIT_TERMS = frozenset({"value_per_click", "where", "floor", "value_per_conversion", "pctr", "pcvr", "flight"})
"""The settings of a campaign that its implicit baseline shares. Of a flight, it shares only the dates."""
_VERSION_1_TERMS = frozenset({"budget", "where", "floor"})


class BaselineComparison(NamedTuple):
    baseline: PolicyId
    measure: BidderMeasure
    equal_spend_measure: Action | None
    """The measure that replaces `measure` if the bidder and its baseline have nearly equal spend."""
    differing_rates: tuple[str, ...] = ()
    """The rates, of "pctr" and "pcvr", that the two read from different columns, and that cannot compare them."""


def get_floor_baseline(experiment: Experiment, policy_id: PolicyId) -> PolicyId:
    """Return the baseline of a floor policy. The logged floors are their own baseline."""
    baseline_name = None if policy_id.is_implicit else experiment.floors[policy_id.name].baseline
    return PolicyId("floors", baseline_name) if baseline_name else LOGGED_FLOORS


def collect_bidders(experiment: Experiment, schema: LogSchema) -> dict[PolicyId, BidderConfig]:
    """Return the experiment's bidders, followed by the implicit bidders that serve as their baselines.

    An implicit bidder replays the buyer's logged bids without a budget, under a campaign's targeting, floor, rates and
    values. A campaign needs none if it names its baseline, or if a `logged` bidder has the same targeting.
    """
    bidders = {PolicyId("bidders", name): config for name, config in experiment.bidders.items()}
    if not schema.has_buyer_bids:
        return bidders
    groups = [
        [config]
        for config in experiment.bidders.values()
        if config.baseline is None and not _find_logged_bidders(experiment, config)
    ]
    groups += [members for members in _group_portfolios(experiment).values() if _has_one_valuation(members)]
    for configs in groups:
        bidders[_get_implicit_id(configs)] = LoggedBidderConfig.model_validate(
            {"policy": "logged", **_get_terms(configs)}
        )
    return bidders


def select_baselines(
    experiment: Experiment, campaigns: Mapping[PolicyId, Campaign]
) -> dict[PolicyId, BaselineComparison]:
    """Return the comparison for each bidder and portfolio that has a baseline other than itself."""
    comparisons = {}
    for name, config in experiment.bidders.items():
        policy_id = PolicyId("bidders", name)
        baseline = _select_baseline(experiment, campaigns, policy_id)
        if baseline != policy_id and (config.policy != "logged" or config.baseline):
            comparisons[policy_id] = _create_comparison([config], campaigns, policy_id, baseline)
    portfolios = _group_portfolios(experiment)
    for policy_id, members in portfolios.items():
        baseline = _get_implicit_id(members)
        if not (baseline in campaigns and _has_one_valuation(members)):
            baseline = next(iter(portfolios))
        if baseline != policy_id:
            comparison = _create_comparison(members, campaigns, policy_id, baseline)
            rates = _find_differing_rates([*members, *portfolios.get(baseline, ())])
            comparisons[policy_id] = comparison._replace(differing_rates=rates)
    return comparisons


def _create_comparison(
    configs: Sequence[BidderConfig], campaigns: Mapping[PolicyId, Campaign], policy_id: PolicyId, baseline: PolicyId
) -> BaselineComparison:
    """Select the measure for one bidder, or for the campaigns of a portfolio."""
    campaign, baseline_campaign = campaigns[policy_id], campaigns[baseline]
    objectives = {config.judge_by or config.default_measure for config in configs}
    objective: BidderMeasure = objectives.pop() if len(objectives) == 1 else "profit"
    has_same_budget = all(
        getattr(campaign, name) == getattr(baseline_campaign, name) for name in ("budget", "flight_budget")
    )
    is_limited = campaign.has_budget or (campaign.goal is not None and campaign.goal == baseline_campaign.goal)
    rate_pairs = zip(campaign.rate_columns._asdict().items(), baseline_campaign.rate_columns, strict=True)
    differing_rates = tuple(name for (name, column), baseline_column in rate_pairs if column != baseline_column)
    if objective == "profit" or (has_same_budget and is_limited) or all(config.judge_by for config in configs):
        return BaselineComparison(baseline, objective, None, differing_rates)
    if all(config.goal and not (config.value_per_click or config.value_per_conversion) for config in configs):
        # A binding goal spends the whole value that it implies, so profit would rank it below any smaller spender.
        return BaselineComparison(baseline, objective, objective, differing_rates)
    # With different budgets, more actions may only reflect more spend, so profit is compared instead.
    return BaselineComparison(baseline, "profit", objective, differing_rates)


def _select_baseline(experiment: Experiment, campaigns: Mapping[PolicyId, Campaign], policy_id: PolicyId) -> PolicyId:
    config, campaign = experiment.bidders[policy_id.name], campaigns[policy_id]
    if config.baseline:
        return PolicyId("bidders", config.baseline)
    if logged_bidders := _find_logged_bidders(experiment, config):
        return min(logged_bidders, key=lambda logged_id: campaigns[logged_id].budget != campaign.budget)
    if (implicit_id := _get_implicit_id([config])) in campaigns:
        return implicit_id
    if campaign.portfolio is not None:
        return policy_id
    terms = campaign.budget, campaign.where, campaign.flight, None
    return next(
        other_id
        for other_id, other in campaigns.items()
        if (other.budget, other.where, other.flight, other.portfolio) == terms
    )


def _find_logged_bidders(experiment: Experiment, config: BidderConfig) -> list[PolicyId]:
    """Return the experiment's `logged` bidders outside portfolios that have the targeting and dates of `config`."""
    return [
        PolicyId("bidders", name)
        for name, other in experiment.bidders.items()
        if other.policy == "logged"
        and other.portfolio is None
        and _get_terms([other], {"where", "flight"}) == _get_terms([config], {"where", "flight"})
    ]


def _group_portfolios(experiment: Experiment) -> dict[PolicyId, list[BidderConfig]]:
    portfolios: dict[PolicyId, list[BidderConfig]] = {}
    for config in experiment.bidders.values():
        if config.portfolio is not None:
            portfolios.setdefault(PolicyId("bidders", config.portfolio, is_portfolio=True), []).append(config)
    return portfolios


def _has_one_valuation(configs: Sequence[BidderConfig]) -> bool:
    """Return whether the logged bids can be valued as every one of `configs` values its wins."""
    valuations = {
        (config.value_per_click, config.value_per_conversion or config.max_cpa, config.default_measure == "conversions")
        for config in configs
    }
    return len(valuations) == 1 and not _find_differing_rates(configs)


def _find_differing_rates(configs: Sequence[BidderConfig]) -> tuple[str, ...]:
    return tuple(name for name in ("pctr", "pcvr") if len({getattr(config, name) for config in configs}) > 1)


def get_version_1_baseline_ids(experiment: Experiment, policy_ids: Container[PolicyId]) -> dict[PolicyId, PolicyId]:
    """Map each implicit baseline in `policy_ids` to its id in version 1 of the state format, if the ids differ."""
    ids = {
        _get_implicit_id([config]): _get_implicit_id([config], _VERSION_1_TERMS)
        for config in experiment.bidders.values()
    }
    return {policy_id: old_id for policy_id, old_id in ids.items() if policy_id in policy_ids and policy_id != old_id}


def _get_terms(configs: Sequence[BidderConfig], term_names: Set[str] = _IMPLICIT_TERMS) -> dict[str, Any]:
    """Return the settings among `term_names` on which all of `configs` agree."""
    first_table, *other_tables = (
        config.model_dump(include=set(term_names), exclude={"flight": {"budget"}}, exclude_none=True)
        for config in configs
    )
    # A key that went to the constructor of a custom bidder is not a setting.
    return {
        key: value
        for key, value in first_table.items()
        if getattr(configs[0], key) is not None and all(table.get(key) == value for table in other_tables)
    }


def _get_implicit_id(configs: Sequence[BidderConfig], term_names: Set[str] = _IMPLICIT_TERMS) -> PolicyId:
    label = ",".join(
        f"{key}={'/'.join(map(str, value.values())) if key == 'flight' else value}"
        for key, value in _get_terms(configs, term_names).items()
    )
    return PolicyId("bidders", f"logged bids[{label}]" if label else "logged bids", is_implicit=True)
