"""What all workers of a live run must agree on, and the check that a worker can continue the run. It does no I/O."""

import hashlib
from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.stored import STORED_FORMAT
from bidreplay.engine.core.tagged_json import encode_tagged_json
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.requirements import infer_live_schema
from bidreplay.engine.experiment.revisions import RevisionParameters
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.policy.custom import CustomPolicyConfig
from bidreplay.replay.transport.topics import dump_fingerprinted_sections

_MUTABLE_LOG_KEYS = {"log.columns", "log.features", "log.lists"}
"""The keys that a retrained model or a renamed field changes. They affect only the score step, which has no state."""
_DIGEST_LENGTH = 16
_MAX_REPORTED_KEYS = 5


class RunDefinition(BaseModel):
    """The record on the state topic that a live run's first worker writes.

    Attributes:
        run_id: The id of a named run, or None if the id is derived from the state topic.
        fingerprint: The fingerprint of the first worker's experiment, model and live topic.
        setting_digests: A digest of each setting that cannot change, by the setting's name in error messages.
        policy_order: The keys of `Experiment.policies`. The fingerprint ignores their order.
    """

    model_config = STORED_FORMAT

    run_id: str | None = None
    fingerprint: str
    setting_digests: dict[str, str]
    policy_order: tuple[str, ...]
    first_revision: RevisionParameters

    @classmethod
    def from_worker(
        cls,
        experiment: Experiment,
        schema: LogSchema,
        source_topic: str,
        currency: str | None,
        fingerprint: str,
        revision: RevisionParameters,
        notice_topics: Mapping[str, str] | None = None,
    ) -> Self:
        """Return the definition of the run that a worker with these inputs would start."""
        settings = _collect_experiment_settings(experiment, schema) | {
            "--live": source_topic,
            "the currency": currency,
            "the auction type": schema.auction,
            "the presence of logged bids": schema.has_buyer_bids,
        }
        settings |= {f"--{notice_type}": topic for notice_type, topic in (notice_topics or {}).items()}
        default_roles = infer_live_schema(Experiment.parse({}), None).roles
        settings |= {f"the presence of a {role} column": True for role in schema.roles - default_roles}
        return cls(
            fingerprint=fingerprint,
            setting_digests={name: _compute_digest(value) for name, value in settings.items()},
            policy_order=tuple(experiment.policies),
            first_revision=revision,
        )

    def check_successor(self, successor: RunDefinition, run_name: str) -> None:
        """Raise `InputError` if `successor` differs in anything but its model, policy code and column mapping."""
        if successor.fingerprint == self.fingerprint:
            return
        names = sorted({name for name, _ in self.setting_digests.items() ^ successor.setting_digests.items()})
        if names:
            listed_names = ", ".join(names[:_MAX_REPORTED_KEYS]) + (", ..." if len(names) > _MAX_REPORTED_KEYS else "")
            raise InputError(
                f"--run {run_name} cannot continue, because these settings differ from the run's: {listed_names}. "
                "Only the model, the code of custom policies and the column mapping may change. "
                "Restore the settings, or start a new run with another --run."
            )


def _collect_experiment_settings(experiment: Experiment, schema: LogSchema) -> dict[str, object]:
    settings: dict[str, object] = {}
    for section_name, values in dump_fingerprinted_sections(experiment, is_live=True).items():
        settings |= {f"{section_name}.{key}": value for key, value in values.items() if key != "module_digest"}
    for key, config in experiment.policies.items():
        settings[key] = True
        if isinstance(config, CustomPolicyConfig):
            # These settings decide which columns the score step passes to the later steps.
            settings[f"whether {key} has a state"] = config.adapter.has_state
            if config.adapter.has_state:
                settings[f"the columns of {key}"] = sorted(config.get_text_columns())
            settings[f"the predictions that {key} uses"] = [spec.key for spec in config.get_required_predictors(schema)]
    return {name: value for name, value in settings.items() if name not in _MUTABLE_LOG_KEYS}


def _compute_digest(value: object) -> str:
    return hashlib.sha256(encode_tagged_json(value, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]
