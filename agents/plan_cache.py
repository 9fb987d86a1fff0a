"""Caches what a worker derives from its experiment and model for each log schema that it receives."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, lru_cache

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.errors import ReplayFailedError
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.experiment.requirements import ModelInfo, get_replay_predictors, get_schema_without_roles
from bidreplay.engine.experiment.revisions import PlanRevision, RevisionParameters
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.metrics.provenance import Provenance
from bidreplay.engine.metrics.records import RunMetadata
from bidreplay.models.inference.predictor_set import PredictorSet
from bidreplay.models.storage import Model

_RUN_METADATA_CACHE_SIZE = 8
_STORED_REVISION_CACHE_SIZE = 8

PolicyOrder = tuple[str, ...]
"""The keys of `Experiment.policies` in the order that a run uses. An empty tuple means the worker's own order."""


class PlanCache:
    """Holds a worker's experiment and model. `publish_decisions` enables the decisions topic of a live run.

    For a live run it also holds the revisions of other models, so that the worker can settle the events that they
    scored. Its methods are thread-safe.
    """

    def __init__(self, experiment: Experiment, model: Model | None, *, publish_decisions: bool = True) -> None:
        self.experiment = experiment
        self.model = model
        self.publish_decisions = publish_decisions
        self.get_run_metadata = lru_cache(_RUN_METADATA_CACHE_SIZE)(self._create_run_metadata)
        self.get_predictors = cache(self._select_predictors)
        self._get_stored_revision = lru_cache(_STORED_REVISION_CACHE_SIZE)(self._create_stored_revision)
        self._own_revisions: dict[tuple[LogSchema, PolicyOrder], tuple[RevisionParameters, PlanRevision]] = {}
        self._revision_documents: dict[int, bytes] = {}
        self._previous_parameters: RevisionParameters | None = None
        self._lock = threading.Lock()

    @property
    def model_info(self) -> ModelInfo | None:
        return self.model.info if self.model else None

    def get_plan(self, schema: LogSchema, policy_order: PolicyOrder = ()) -> ExecutionPlan:
        """Return the plan of this worker's model for `schema`, and build it on first use."""
        return self._tune_model(schema, policy_order)[1].plan

    def get_own_revision(self, schema: LogSchema) -> PlanRevision:
        """Return the revision with which this worker scores live events."""
        return self._tune_model(schema)[1]

    def get_own_parameters(self, schema: LogSchema) -> RevisionParameters:
        """Return the parameters from which other workers rebuild the result of `get_own_revision`."""
        return self._tune_model(schema)[0]

    def get_revision(self, schema: LogSchema, revision_id: int | None) -> PlanRevision:
        """Return the live run's revision `revision_id`, or its first revision for None."""
        if revision_id is None:
            revision_id = next(iter(self._revision_documents), None)
        if revision_id in self._revision_documents:
            return self._get_stored_revision(schema, revision_id)
        own_revision = self.get_own_revision(schema)
        if revision_id not in {None, own_revision.id}:
            raise ReplayFailedError(
                f"the state topic lacks the plan revision {revision_id}, so its events cannot be settled. "
                "Check that the topic has cleanup.policy=compact, and start a new run."
            )
        return own_revision

    def has_revision(self, revision_id: int) -> bool:
        return revision_id in self._revision_documents

    def add_revisions(self, documents: Mapping[int, bytes]) -> None:
        """Add the JSON of `RevisionParameters` by id. The first that is ever added must be the run's first."""
        self._revision_documents = self._revision_documents | dict(documents)

    def continue_run(self, policy_order: PolicyOrder, previous_parameters: RevisionParameters) -> None:
        """Adopt the policy order and the campaigns of a live run, whose latest revision is `previous_parameters`."""
        with self._lock:
            self.experiment = _reorder_policies(self.experiment, policy_order)
            self._previous_parameters = previous_parameters
            self._own_revisions = {
                key: entry for key, entry in self._own_revisions.items() if entry[1].id == previous_parameters.id
            }

    def warm_up(self, schema: LogSchema | None) -> str:
        """Compile the networks, and the searches of the plan for `schema`. Return the name of their device."""
        self._all_predictors.warm_up(searches=() if schema is None else self.get_plan(schema).curve_searches)
        return self._all_predictors.device

    def _tune_model(self, schema: LogSchema, policy_order: PolicyOrder = ()) -> tuple[RevisionParameters, PlanRevision]:
        with self._lock:
            key = schema, policy_order or tuple(self.experiment.policies)
            if key not in self._own_revisions:
                experiment = _reorder_policies(self.experiment, policy_order)
                model_id, data = (self.model.manifest.id, self.model.tuning_data) if self.model else (None, None)
                parameters = RevisionParameters.tune(experiment, schema, model_id, data, self._previous_parameters)
                revision = PlanRevision.from_parameters(experiment, schema, parameters.id, parameters)
                self._own_revisions[key] = parameters, revision
            return self._own_revisions[key]

    def _create_stored_revision(self, schema: LogSchema, revision_id: int) -> PlanRevision:
        parameters = RevisionParameters.model_validate_json(self._revision_documents[revision_id])
        return PlanRevision.from_parameters(self.experiment, schema, revision_id, parameters)

    def _select_predictors(self, schema: LogSchema) -> PredictorSet:
        """Return the predictors that the experiment requires for a log with `schema`."""
        return self._all_predictors.select_keys(get_replay_predictors(self.experiment, schema, self.model_info))

    def _create_run_metadata(self, schema: LogSchema, provenance: Provenance) -> RunMetadata:
        return provenance.to_run_metadata(self.experiment, schema, self.model_info)

    @cached_property
    def _all_predictors(self) -> PredictorSet:
        """The model's predictors that the experiment could require for any log schema."""
        specs = get_replay_predictors(self.experiment, get_schema_without_roles(self.experiment), self.model_info)
        trained_keys = self.model.tuning_data.predictions if self.model else {}
        return PredictorSet.from_model(self.model, [spec for key, spec in specs.items() if key in trained_keys])


def _reorder_policies(experiment: Experiment, policy_order: PolicyOrder) -> Experiment:
    """Return `experiment` with its policies in `policy_order`, which decides column order and default baselines."""
    if not policy_order:
        return experiment
    sides_and_names = [key.split(".", 1) for key in policy_order]
    floors = {name: experiment.floors[name] for side, name in sides_and_names if side == "floors"}
    bidders = {name: experiment.bidders[name] for side, name in sides_and_names if side == "bidders"}
    return replace(experiment, floors=floors, bidders=bidders)
