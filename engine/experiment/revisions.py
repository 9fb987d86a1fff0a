"""The revisions of a run's plan. A run has one revision for each model with which it has scored events."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from pydantic import BaseModel

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.plan import ExecutionPlan, PlanParameters, tune_plan
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.policy.tuning_data import TuningData

_ID_BYTES = 6
"""An id of this size is exact in every JSON parser."""


class IncompatibleModelError(InputError):
    """A model cannot continue a run that another model started."""


class RevisionParameters(BaseModel, extra="forbid", frozen=True):
    """Everything that the settle step needs of a model. A live run stores it as JSON on its state topic."""

    model_id: str | None
    parameters: PlanParameters
    feature_names: list[str]
    """The features of this and all earlier revisions. The aggregate step counts unseen values by index in this list."""

    @classmethod
    def tune(
        cls,
        experiment: Experiment,
        schema: LogSchema,
        model_id: str | None,
        data: TuningData | None,
        previous: RevisionParameters | None = None,
    ) -> Self:
        """Tune the policies on `data`, as the successor of `previous` or as the first revision of a run.

        A successor keeps the run's campaigns, so a budget or a click value that came from the first model's totals does
        not change. It estimates hidden prices only if the run does, so that every total covers all of the run's events.

        Raises:
            IncompatibleModelError: The run estimates hidden prices, and `data` has no price model.
        """
        if previous is None:
            parameters = tune_plan(experiment, schema, data)
            return cls(model_id=model_id, parameters=parameters, feature_names=parameters.feature_names)
        parameters = tune_plan(experiment, schema, data, previous.parameters.campaigns)
        if previous.parameters.price_model is None:
            parameters.price_model = None
        elif parameters.price_model is None:
            raise IncompatibleModelError(
                "the run estimates hidden prices, but the new model has no price model, because its training log hides "
                "no price or shows too few. Train it on more of the run's traffic."
            )
        feature_names = list(dict.fromkeys([*previous.feature_names, *parameters.feature_names]))
        return cls(model_id=model_id, parameters=parameters, feature_names=feature_names)

    @cached_property
    def id(self) -> int:
        """A digest of the content."""
        return int.from_bytes(hashlib.sha256(self.model_dump_json().encode()).digest()[:_ID_BYTES])


@dataclass(frozen=True)
class PlanRevision:
    """The plan of one revision.

    Attributes:
        id: The value of `REVISION_COLUMN` for the events that this revision scores.
        model_feature_names: The model's features, in the order of the bits of `UNSEEN_COLUMN` that it predicts.
    """

    id: int
    model_id: str | None
    plan: ExecutionPlan
    model_feature_names: Sequence[str]

    @classmethod
    def from_parameters(
        cls, experiment: Experiment, schema: LogSchema, revision_id: int, revision: RevisionParameters
    ) -> Self:
        parameters = revision.parameters.model_copy(update={"feature_names": revision.feature_names})
        plan = ExecutionPlan.from_parameters(experiment, schema, parameters)
        return cls(revision_id, revision.model_id, plan, revision.parameters.feature_names)
