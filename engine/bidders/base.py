"""The base classes of bidders."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.bidders.campaign import Action, Campaign
from bidreplay.engine.bidders.constraints import CostGoal, FlightConfig, FrequencyCapConfig, GoalKey
from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.core.columns import CLICK_PREDICTION, CONVERSION_PREDICTION
from bidreplay.engine.core.money import MAX_CPM, to_micros, to_nanos
from bidreplay.engine.errors import InputError
from bidreplay.engine.policy.base import CandidateGenerator, PolicyConfig, PolicyParameters, PredictorSpec
from bidreplay.engine.policy.context import PolicyContext, TuningContext
from bidreplay.engine.policy.stateful import StatefulPolicy

MAX_CLICK_VALUE = 10**6
"""In currency."""
MAX_NAME_LENGTH = 100
_MAX_BUDGET_SHARE = 1000
_GOAL_KEYS: tuple[GoalKey, ...] = get_args(GoalKey)
_EXCLUSIVE_KEYS = {_GOAL_KEYS: "the cost goal", ("value_per_click", "value_per_conversion"): "the value of a win"}

BidderMeasure = Literal["clicks", "conversions", "profit"]


@dataclass(frozen=True)
class BidPolicy:
    campaign: Campaign
    generator: CandidateGenerator | None
    """The score stage, or None if the whole policy runs in the settle step."""
    selector: StatefulPolicy[Any, Any] = field(default_factory=StatefulPolicy)
    """The settle stage."""
    tuned_values: dict[str, float] = field(default_factory=dict)
    """The results of the parameter search, which are reported as `tuned`."""

    @property
    def is_adaptive(self) -> bool:
        """Whether the bids depend on earlier results, other than through the cap at the window's remaining budget."""
        return self.generator is None or self.is_paced or self.campaign.has_sequential_constraints

    @property
    def is_paced(self) -> bool:
        return self.selector.state_slot == "pacing" and (self.campaign.has_budget or self.campaign.goal is not None)


def create_formula_bidder(campaign: Campaign, formula: Callable[[Floats], Array], **tuned_values: float) -> BidPolicy:
    """Create a stateless bidder whose `formula` maps impression values to bids, both as CPMs."""
    generator = CandidateGenerator(lambda requests: to_micros(formula(campaign.compute_impression_values(requests))))
    return BidPolicy(campaign, generator, tuned_values=tuned_values)


class BidderConfig(PolicyConfig):
    budget: float | str | None = None
    """The budget of each window: an amount in currency, or a share of the training log's spend such as "1/8"."""
    value_per_click: float | None = Field(None, gt=0, le=MAX_CLICK_VALUE)
    when_short: Literal["stop", "cap"] = "stop"
    max_bid: float = Field(MAX_CPM, gt=0, le=MAX_CPM)
    where: str | None = None
    floor: str | None = None
    judge_by: BidderMeasure | None = None
    value_per_conversion: float | None = Field(None, ge=1e-9, le=MAX_CLICK_VALUE)
    max_cpa: float | None = Field(None, ge=1e-9, le=MAX_CLICK_VALUE)
    max_cpc: float | None = Field(None, ge=1e-9, le=MAX_CLICK_VALUE)
    min_roas: float | None = Field(None, ge=1e-6, le=1e6)
    pctr: str | None = Field(None, min_length=1)
    """A column or expression that replaces the run's pCTR for this bidder."""
    pcvr: str | None = Field(None, min_length=1)
    flight: FlightConfig | None = None
    frequency_cap: FrequencyCapConfig | None = None
    portfolio: str | None = None

    @field_validator("budget", mode="before")
    @classmethod
    def _validate_budget(cls, budget: object) -> object:
        if isinstance(budget, str):
            numerator, _, denominator = (part.strip() for part in budget.partition("/"))
            is_fraction = numerator.isdecimal() and denominator.isdecimal()
            if is_fraction and 0 < int(numerator) <= _MAX_BUDGET_SHARE * int(denominator):
                return f"{numerator}/{denominator}"
        elif isinstance(budget, int | float) and not isinstance(budget, bool) and 1e-9 <= budget <= 1e15:
            return budget
        raise ValueError('it must be a positive amount such as 250.0, or a share in quotes such as "1/8"')

    @field_validator("portfolio")
    @classmethod
    def _validate_portfolio(cls, name: str) -> str:
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise ValueError(f"it must be a name of 1 to {MAX_NAME_LENGTH} printable characters")
        return name

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        for exclusive_keys, subject in _EXCLUSIVE_KEYS.items():
            settings = [f"{key} = {getattr(self, key)}" for key in exclusive_keys if getattr(self, key) is not None]
            if len(settings) > 1:
                raise ValueError(f"{' and '.join(settings)} each set {subject}. Keep only one")
        return self

    @property
    def goal(self) -> CostGoal | None:
        goals = (CostGoal(key, limit) for key in _GOAL_KEYS if (limit := getattr(self, key)) is not None)
        return next(goals, None)

    @property
    def has_budget(self) -> bool:
        return self.budget is not None or (self.flight is not None and self.flight.budget is not None)

    @property
    def is_adaptive(self) -> bool:
        flight_budget = None if self.flight is None else self.flight.budget
        return any(term is not None for term in (self.goal, flight_budget, self.frequency_cap, self.portfolio))

    @property
    def default_measure(self) -> BidderMeasure:
        """The quantity that the bidder maximizes, by which it is compared with its baseline."""
        return self._valued_action

    @property
    def bids_by_pctr(self) -> bool:
        return True

    @property
    def uses_pcvr(self) -> bool:
        """Whether the bidder's bids or its goal need pCVR."""
        refers_to_conversions = "conversions" in {self.default_measure, self.judge_by, self._valued_action}
        has_conversion_goal = self.max_cpa is not None or (self.min_roas is not None and refers_to_conversions)
        return has_conversion_goal or (self.bids_by_pctr and refers_to_conversions)

    @property
    def requires_click_value(self) -> bool:
        return True

    @property
    def requires_budget(self) -> bool:
        return False

    def get_required_predictors(self, schema: LogSchema) -> list[PredictorSpec]:
        specs = []
        if (self.bids_by_pctr or self.goal) and self.pctr is None and "pctr" not in schema.roles:
            specs.append(PredictorSpec(CLICK_PREDICTION))
        if self.uses_pcvr and self.pcvr is None and "pcvr" not in schema.roles:
            specs.append(PredictorSpec(CONVERSION_PREDICTION))
        return specs

    def get_required_roles(self) -> set[str]:
        has_period = self.frequency_cap is not None and self.frequency_cap.period is not None
        return {"time"} if has_period or self.flight is not None else set()

    def get_text_columns(self) -> list[str]:
        return [] if self.frequency_cap is None else [self.frequency_cap.key]

    def get_rate_columns(self) -> list[str]:
        return [expression for expression in (self.pctr, self.pcvr) if expression is not None]

    def requires_tuning_data(self, schema: LogSchema) -> bool:
        """Return whether the bidder needs statistics or events of a training log."""
        has_value = self._has_stated_value(schema) or self.max_cpa is not None
        has_relative_budget = isinstance(self.budget, str)
        return self.requires_budget or has_relative_budget or (self.requires_click_value and not has_value)

    def create_campaign(self, tuning: TuningContext) -> Campaign:
        """Resolve the budgets, the values and the flight to amounts and times."""
        if self.requires_budget and not self.has_budget:
            raise InputError('it needs a budget, such as budget = 250.0 or budget = "1/8".')
        if self.min_roas is not None and not self._has_stated_value(tuning.schema):
            raise InputError(
                f"min_roas = {self.min_roas} needs the value of a win. Set value_per_conversion or value_per_click."
            )
        measure = self.judge_by or self.default_measure
        action = self._valued_action if measure == "profit" else measure
        value_per_click, value_per_conversion = self._resolve_values(tuning)
        return Campaign(
            budget=self._resolve_budget(tuning),
            value_per_click=value_per_click,
            max_bid=int(to_micros(self.max_bid)),
            stop_when_exhausted=self.when_short == "stop",
            where=self.where,
            floor_policy=self.floor,
            value_per_conversion=value_per_conversion,
            action=action,
            pctr_column=self.pctr,
            pcvr_column=self.pcvr,
            goal=self.goal,
            flight=None if self.flight is None else self.flight.create_flight(tuning.policy_context.timezone),
            frequency_cap=None if self.frequency_cap is None else self.frequency_cap.create_cap(),
            portfolio=self.portfolio,
            has_hindsight=self.portfolio is None,
        )

    def tune_parameters(self, campaign: Campaign, tuning: TuningContext) -> PolicyParameters:
        """Compute the bidder's parameters from the model's validation sample."""
        return PolicyParameters()

    @abstractmethod
    def create_policy(self, campaign: Campaign, context: PolicyContext, parameters: Any) -> BidPolicy:
        """Create the runnable bidder. `parameters` is an instance of `parameters_type`."""

    def _resolve_budget(self, tuning: TuningContext) -> int | None:
        if not isinstance(self.budget, str):
            return None if self.budget is None else to_nanos(self.budget)
        totals = tuning.data.totals
        if not totals.spend:
            raise InputError(
                f'budget "{self.budget}" is a share of the training log\'s spend, which is 0. Use an amount.'
            )
        window_spend = Fraction(totals.spend, totals.event_count) * Fraction(tuning.policy_context.events_per_window)
        return max(int(Fraction(self.budget) * window_spend), 1)

    @property
    def _valued_action(self) -> Action:
        return "clicks" if self.value_per_conversion is None and self.max_cpa is None else "conversions"

    def _has_stated_value(self, schema: LogSchema) -> bool:
        return self.value_per_click is not None or self.value_per_conversion is not None or "value" in schema.roles

    def _resolve_values(self, tuning: TuningContext) -> tuple[int | None, int | None]:
        """Return the value of a click and of a conversion in nanos. At most one of them is set."""
        if self.value_per_conversion is not None:
            return None, to_nanos(self.value_per_conversion)
        if self.value_per_click is not None:
            return to_nanos(self.value_per_click), None
        if "value" in tuning.schema.roles:
            return None, None
        if self.max_cpa is not None:
            return None, to_nanos(self.max_cpa)
        # Without a stated value, an action is worth what it cost in the training log.
        totals = None if tuning.data_or_none is None else tuning.data.totals
        if self.default_measure == "conversions":
            return None, _compute_mean_cost(totals.spend, totals.conversions) if totals else None
        value_per_click = _compute_mean_cost(totals.spend, totals.clicks) if totals else None
        if value_per_click is None and self.requires_click_value:
            raise InputError(
                "there is no training log with clicks to derive a click's value from. Set value_per_click."
            )
        return value_per_click, None


def _compute_mean_cost(spend: int, action_count: int) -> int | None:
    return min(spend // action_count, to_nanos(MAX_CLICK_VALUE)) if action_count else None


class TunedBidderConfig(BidderConfig):
    """A bidder whose parameters are fitted to its budget on the validation events."""

    @property
    def requires_budget(self) -> bool:
        return True
