"""Loads an experiment, together with the floors files and Python modules that it refers to."""

import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import orjson

from bidreplay.engine.core.notices import NOTICE_TYPES
from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.engine.experiment.parsing import DEFAULT_POLICIES, infer_policy, parse_table
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.engine.floors.prebid.rules import DEFAULT_CURRENCY
from bidreplay.models.storage import Model
from bidreplay.replay.ingest.role_guessing import inherit_guessed_roles
from bidreplay.replay.policy_loader import compute_module_digest

ExperimentSource = str | os.PathLike[str] | Mapping[str, Any] | None
"""The path of a TOML file, or a dictionary of its tables. None selects the model's experiment."""

_BYTES_PER_MEGABYTE = 2**20
_MAX_EXPERIMENT_MEGABYTES = 1
_MAX_FLOORS_FILE_MEGABYTES = 16


def load_experiment(source: ExperimentSource, model: Model | None = None) -> Experiment:
    """Load and validate an experiment. If `source` is None, use the experiment of `model`, or else an empty one."""
    if source is None:
        return Experiment.parse({}, "the default experiment") if model is None else _load_model_experiment(model)
    if isinstance(source, Mapping):
        return Experiment.parse(_resolve_references(source, Path()))
    path = Path(source)
    return Experiment.parse(_resolve_references(_read_experiment_file(path), path.parent), str(path))


def load_experiment_and_model(
    source: ExperimentSource, model_directory: str | os.PathLike[str] | None, *, inherit_roles: bool = True
) -> tuple[Experiment, Model | None]:
    """Load an experiment and its model for a command that derives no default policies from a log.

    An experiment without policies gets those of the model.
    With `inherit_roles`, the roles that a replay would guess from a file's header come from the model, because a live
    topic has no header.
    """
    model = None if model_directory is None else Model.open(Path(model_directory))
    experiment = load_experiment(source, model)
    if not experiment.policies and model is not None:
        model_tables = _load_model_experiment(model).tables
        experiment = experiment.with_policy_tables(model_tables.get("floors", {}), model_tables.get("bidders", {}))
    if not experiment.policies:
        raise InputError(f"{experiment.origin} has no policies. Pass an experiment with -c, or a model with -m.")
    # Version 1 guessed no roles, and its running workers must keep their fingerprint.
    if inherit_roles and model is not None and model.manifest.version > 1:
        experiment = inherit_guessed_roles(experiment, model.manifest.experiment.get("log", {}).get("columns", {}))
    return experiment, model


def read_floors_file(path: Path) -> dict[str, Any]:
    """Read a Prebid floors file. If it nests its content under the key `floors`, return that content."""
    try:
        if path.stat().st_size > _MAX_FLOORS_FILE_MEGABYTES * _BYTES_PER_MEGABYTE:
            raise InputError(f"{path} is over {_MAX_FLOORS_FILE_MEGABYTES} MB, the limit for a floors file.")
        document = orjson.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Pass a Prebid floors file.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a Prebid floors file, which is one JSON object.")
    return dict(document["floors"]) if isinstance(document.get("floors"), dict) else document


def resolve_policy_names(experiment: Experiment, names: Iterable[str]) -> list[tuple[str, str]]:
    """Return the side and name of each policy or portfolio that `names` refer to, as `NAME` or `SIDE.NAME`."""
    policies = [("floors", name) for name in experiment.floors] + [("bidders", name) for name in experiment.bidders]
    portfolio_names = dict.fromkeys(filter(None, (config.portfolio for config in experiment.bidders.values())))
    policies += [("portfolios", name) for name in portfolio_names]
    resolved_policies = []
    for requested_name in names:
        matches = [(side, name) for side, name in policies if requested_name in {name, f"{side}.{name}"}]
        if not matches:
            valid_names = [name for _, name in policies]
            raise InputError(
                f'{experiment.origin} has no policy "{requested_name}". Policies: {", ".join(valid_names)}.'
                + format_suggestion(requested_name, valid_names)
            )
        resolved_policies += matches
    return resolved_policies


def _load_model_experiment(model: Model) -> Experiment:
    origin = f"the experiment of {model.path}"
    tables = deepcopy(model.manifest.experiment)
    for side, _, table in _iter_policy_tables(tables):
        if _is_custom_policy(table):
            raise InputError(f"{origin} names Python code, which a model never runs. Pass the experiment file with -c.")
        if model.manifest.version == 1:  # It was trained for the default policy, whatever the table's name.
            table.setdefault("policy", DEFAULT_POLICIES[side])
    return Experiment.parse(tables, origin)


def _read_experiment_file(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_EXPERIMENT_MEGABYTES * _BYTES_PER_MEGABYTE:
            raise InputError(
                f"{path} is over {_MAX_EXPERIMENT_MEGABYTES} MB, the limit for an experiment. Pass a TOML file with -c."
            )
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Pass a TOML file with -c.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def _resolve_references(source_tables: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Resolve relative paths and embed floors files, so that a worker in another directory gets the same experiment."""
    tables = deepcopy(dict(source_tables))
    if isinstance(log_table := tables.get("log"), dict):
        for key in NOTICE_TYPES:
            if isinstance(log_table.get(key), str) and "://" not in log_table[key]:
                log_table[key] = str(base_directory / log_table[key])
    for side, name, table in _iter_policy_tables(tables):
        if table.get("policy", infer_policy(side, name)) == "prebid":
            table["policy"] = "prebid"
            _resolve_prebid_table(table, log_table, base_directory)
        elif _is_custom_policy(table):
            module_name = table["policy"].partition(":")[0]
            module_directory = table.setdefault("module_folder", str(base_directory.resolve()))
            table["module_digest"] = compute_module_digest(module_name, module_directory)
    return tables


def _resolve_prebid_table(table: dict[str, Any], log_table: object, base_directory: Path) -> None:
    if "rules" not in table:
        if not isinstance(table.get("file"), str):
            raise InputError('policy = "prebid" requires a floors file. Add file = "floors.json".')
        table["rules"] = read_floors_file(base_directory / table["file"])
    if isinstance(log_table, dict) and log_table.get("exchange_rates"):
        log_config = parse_table(LogConfig, log_table, "log")
        table["log_currency"] = log_config.currency or DEFAULT_CURRENCY
        table["exchange_rates"] = log_config.exchange_rates


def _iter_policy_tables(tables: Mapping[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each policy's side, name and table. Values of another type are left for `Experiment.parse` to report."""
    for side in ("floors", "bidders"):
        if isinstance(tables.get(side), dict):
            yield from ((side, str(name), table) for name, table in tables[side].items() if isinstance(table, dict))


def _is_custom_policy(table: Mapping[str, Any]) -> bool:
    return isinstance(table.get("policy"), str) and ":" in table["policy"]
