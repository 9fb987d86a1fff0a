"""What an experiment requires of a model, and the log schema to assume where no log can be inspected."""

from collections.abc import Sequence
from dataclasses import dataclass

from bidreplay.engine.auction.outcomes import AuctionType, LogSchema
from bidreplay.engine.errors import MissingModelError
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.experiment.sections import EXPLICIT_ROLES, ROLES
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.engine.policy.price_model import PRICE_MODEL_PREDICTOR, PriceModel

_MODEL_SUBSTITUTE_ROLES = frozenset({"pctr", "value"})
"""Roles that replace a trained quantity. A live record may supply them only if they are expected."""


@dataclass(frozen=True)
class ModelInfo:
    """The properties of a trained model that its callers need without loading its weights."""

    id: str
    auction: AuctionType
    roles: frozenset[str]
    """The roles of the training log."""
    currency: str | None
    input_columns: Sequence[str]
    """The log columns that its predictors read."""
    price_model: PriceModel | None = None


def check_model_present(experiment: Experiment, schema: LogSchema, model: ModelInfo | None) -> None:
    """Raise `MissingModelError` if `model` is None and the experiment requires one for a log with `schema`."""
    if model is None and experiment.requires_model(schema):
        raise MissingModelError(experiment.origin)


def get_replay_predictors(
    experiment: Experiment, schema: LogSchema, model: ModelInfo | None
) -> dict[str, PredictorSpec]:
    """Return the predictors that the policies need and, if it applies to the log, the price model, by key."""
    specs = experiment.get_required_predictors(schema)
    if model is not None and model.price_model is not None and model.price_model.applies_to(schema):
        specs[PRICE_MODEL_PREDICTOR.key] = PRICE_MODEL_PREDICTOR
    return specs


def get_served_features(experiment: Experiment, schema: LogSchema, model: ModelInfo | None) -> list[str]:
    """Return the log columns that the score step needs. There are none unless it runs a predictor."""
    runs_predictor = any(spec.is_served for spec in get_replay_predictors(experiment, schema, model).values())
    return list(model.input_columns) if model is not None and runs_predictor else []


def get_schema_with_all_roles(experiment: Experiment) -> LogSchema:
    """Return the schema for which the experiment requires the fewest predictors."""
    return LogSchema(experiment.auction.type or "second-price", frozenset({*ROLES, *EXPLICIT_ROLES}))


def get_schema_without_roles(experiment: Experiment) -> LogSchema:
    """Return the schema for which the experiment requires the most predictors."""
    return LogSchema(experiment.auction.type or "first-price", frozenset({"won"}))


def infer_live_schema(experiment: Experiment, model: ModelInfo | None) -> LogSchema:
    """Infer the schema of a live topic, which has no header, from the experiment and the model's training log."""
    auction = experiment.auction.type or (model.auction if model else "first-price")
    named_roles = {*ROLES, "floor_currency"}  # A file's column of that name has the role too.
    declared_roles = {*experiment.log.columns, *(model.roles & named_roles if model else ())}
    roles = frozenset(ROLES) - _MODEL_SUBSTITUTE_ROLES | declared_roles
    if model is None:
        # Without a model, the records must supply whatever the policies cannot do without.
        for role in _MODEL_SUBSTITUTE_ROLES - roles:
            if experiment.requires_model(LogSchema(auction, (frozenset(ROLES) | roles) - {role})):
                roles |= {role}
    return LogSchema(auction, roles, LogSchema.from_roles(auction, declared_roles).has_buyer_bids)
