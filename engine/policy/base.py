"""The configuration and the scoring interface that floor policies and bidders share.

A policy is built in two stages. `tune_parameters` reads the model's validation sample and returns serializable
parameters. `create_policy` builds the runnable policy from the configuration and those parameters alone.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.config import BaseConfig
from bidreplay.engine.core.events import Requests
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.policy.curve_search import CurveSearch


@dataclass(frozen=True)
class PredictorSpec:
    """Identifies a predictor that training must fit for a policy."""

    kind: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_served: Annotated[bool, stored_as("served")] = True
    """False if the predictor is used only for tuning, and never runs on replayed events."""

    @property
    def key(self) -> str:
        """The name of the predictor within a model, such as `quantile[by=slot+size,risk=0.1]`."""
        settings = ",".join(
            f"{name}={'+'.join(value) if isinstance(value, list) else value}" for name, value in self.settings.items()
        )
        return f"{self.kind}[{settings}]" if settings else self.kind


@dataclass(frozen=True)
class CandidateGenerator:
    """The stateless part of a policy, which the score step runs."""

    generate: Callable[[Requests], Array]
    """Returns one floor or bid for each event, or a row of candidates from which the settle step selects."""
    prediction_keys: tuple[str, ...] = ()
    """The predictions that `generate` reads, other than pCTR."""
    shared_key: str | None = None
    """Policies with the same key have the same candidates, which are then computed once."""
    search: CurveSearch | None = None
    """The search of the price curves whose result `generate` reads."""


class PolicyParameters(BaseModel):
    """The result of tuning a policy. This base class is the result for a policy that needs no tuning."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class PolicyConfig(BaseConfig):
    """The table of one floor policy or bidder."""

    policy: str
    baseline: str | None = None
    """The name of the policy to compare with, in place of the default baseline."""

    parameters_type: ClassVar[type[PolicyParameters]] = PolicyParameters
    """The type that `tune_parameters` returns and `create_policy` accepts."""

    @property
    def is_adaptive(self) -> bool:
        """Whether the policy's decisions depend on feedback that a hidden price can change."""
        return False

    def get_required_predictors(self, schema: LogSchema) -> list[PredictorSpec]:
        """Return the predictors that the policy needs for a log with `schema`."""
        return []

    def get_required_roles(self) -> set[str]:
        """Return the roles that the log must have."""
        return set()

    def get_text_columns(self) -> list[str]:
        """Return the columns or expressions that the policy reads as text."""
        return []

    def get_amount_columns(self) -> list[str]:
        """Return the columns or expressions that the policy reads as CPMs."""
        return []

    def get_rate_columns(self) -> list[str]:
        """Return the columns or expressions that the policy reads as probabilities."""
        return []

    def get_currencies(self) -> set[str]:
        """Return the currency codes that the policy declares for its own amounts."""
        return set()
