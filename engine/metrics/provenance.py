"""Describes the source of a run's events, and builds the run's metadata from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Annotated, Any

import tomli_w

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.stored import stored_as
from bidreplay.engine.experiment.requirements import ModelInfo
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.metrics.records import LoggedTestMetadata, RunMetadata

_MAX_EXPERIMENT_LENGTH = 100_000
_INJECTED_POLICY_KEYS = {"rules", "module_folder", "log_currency", "exchange_rates"}
"""The keys that the experiment loader adds to a policy's table. The user did not write them."""


@dataclass(frozen=True)
class Provenance:
    """The facts about a log that only its reader knows. The field names are stored in message headers."""

    log: str = ""
    """A description of the log for display."""
    currency: str | None = None
    note: str | None = None
    training_event_count: Annotated[int, stored_as("trained_on")] = 0
    """The number of events at the start of the log that trained the model and are not replayed."""
    test: LoggedTestMetadata | None = field(default=None, hash=False)

    def to_run_metadata(self, experiment: Experiment, schema: LogSchema, model_info: ModelInfo | None) -> RunMetadata:
        experiment_toml = tomli_w.dumps(_select_user_keys(experiment.tables))
        metadata = RunMetadata(
            auction=schema.auction,
            shading=experiment.auction.shading,
            currency=self.currency,
            timezone=experiment.window.timezone,
            log=self.log,
            note=self.note,
            trained_on=self.training_event_count,
            experiment=experiment_toml[:_MAX_EXPERIMENT_LENGTH],
            model=model_info.id if model_info else None,
            bidreplay=version("bidreplay"),
        )
        if self.test is not None:
            metadata["test"] = self.test
        return metadata


def _select_user_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `table` recursively, without injected keys and without None, which TOML cannot represent."""
    excluded_keys = _INJECTED_POLICY_KEYS if isinstance(table.get("policy"), str) else set()
    return {
        key: _select_user_keys(value) if isinstance(value, Mapping) else value
        for key, value in table.items()
        if value is not None and key not in excluded_keys
    }
