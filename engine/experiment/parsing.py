"""Validates the tables of an experiment file, and expands parameter sweeps into policies."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, get_args

from pydantic import ValidationError

from bidreplay.engine.bidders import BIDDERS
from bidreplay.engine.bidders.base import MAX_NAME_LENGTH, BidderConfig
from bidreplay.engine.bidders.constraints import FlightConfig, FrequencyCapConfig
from bidreplay.engine.bidders.custom import CustomBidderConfig
from bidreplay.engine.core.config import BaseConfig
from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.engine.experiment.sections import EXPLICIT_ROLES, FEATURE_GROUPS, ROLES
from bidreplay.engine.floors import FLOORS
from bidreplay.engine.floors.base import FloorConfig
from bidreplay.engine.floors.custom import CustomFloorConfig
from bidreplay.engine.policy.base import PolicyConfig

MAX_POLICIES = 200
DEFAULT_POLICIES = {"floors": "hazard", "bidders": "paced"}
_NESTED_KEYS: dict[str, Collection[str]] = {
    "columns": (*ROLES, *EXPLICIT_ROLES),
    "flight": FlightConfig.model_fields,
    "frequency_cap": FrequencyCapConfig.model_fields,
}

PolicyTables = Mapping[str, dict[str, Any]]
"""The `[floors.NAME]` or `[bidders.NAME]` tables, by name."""


def parse_policies(
    floor_tables: PolicyTables, bidder_tables: PolicyTables
) -> tuple[dict[str, FloorConfig], dict[str, BidderConfig]]:
    """Return the floor policies and the bidders by name, with sweeps expanded and cross-references checked."""
    floors = _parse_side("floors", floor_tables, FLOORS, CustomFloorConfig)
    bidders = _parse_side("bidders", bidder_tables, BIDDERS, CustomBidderConfig)
    if (policy_count := len(floors) + len(bidders)) > MAX_POLICIES:
        raise InputError(f"it defines {policy_count} policies, more than {MAX_POLICIES}. Split the experiment.")
    _check_references("bidders", bidders, "floor", floors, "floor policies")
    _check_references("bidders", bidders, "baseline", bidders, "bidders")
    _check_references("floors", floors, "baseline", floors, "floor policies")
    _check_portfolios(bidders)
    return floors, bidders


def infer_policy(side: str, name: str) -> str:
    """Return the policy of a table that has no `policy` key: the one that it is named after, or else the default."""
    return name.lower() if name.lower() in (FLOORS if side == "floors" else BIDDERS) else DEFAULT_POLICIES[side]


def parse_table[C: BaseConfig](config_type: type[C], table: Mapping[str, Any], config_path: str) -> C:
    """Validate the table at `config_path`. An invalid one raises an `InputError` that names the key and its value."""
    try:
        return config_type.model_validate(dict(table))
    except ValidationError as validation_error:
        # A misspelled key also causes a missing-key error. The unknown key is the more useful one to report.
        error = min(validation_error.errors(), key=lambda error: error["type"] != "extra_forbidden")
    location = [str(part) for part in error["loc"] if part != "[key]"]
    key = ".".join(filter(None, [config_path, *location]))
    if error["type"] == "extra_forbidden" or "[key]" in error["loc"]:
        valid_keys = config_type.model_fields if len(location) == 1 else _NESTED_KEYS.get(location[0], FEATURE_GROUPS)
        suggestion = format_suggestion(location[-1], valid_keys)
        raise InputError(f"{key} is not a known key ({', '.join(valid_keys)}).{suggestion}")
    if error["type"] == "missing":
        raise InputError(f"{key} is missing. Add it.")
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    cause = re.sub(r"a valid dictionary( or instance of \w+)?", "a table", cause).rstrip(".")
    value = f" is {error['input']!r}" if location and not isinstance(error["input"], dict) else ""
    raise InputError(f"{key}{value}: {cause}{'' if cause.endswith('?') else '.'}")


def _parse_side[C: BaseConfig](
    side: str, tables: PolicyTables, config_types: Mapping[str, type[C]], custom_type: type[C]
) -> dict[str, C]:
    configs: dict[str, C] = {}
    for name, table in tables.items():
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise InputError(f"the names of {side} must be 1 to {MAX_NAME_LENGTH} printable characters, got {name!r}.")
        policy = table.get("policy", infer_policy(side, name))
        if not isinstance(policy, str) or not (policy in config_types or re.fullmatch(r"[\w.]+:\w+", policy)):
            raise InputError(
                f'{side}.{name}.policy is "{policy}", which is neither module:Class nor one of '
                f"{', '.join(config_types)}.{format_suggestion(str(policy), config_types)}"
            )
        config_type = config_types.get(policy, custom_type)
        for suffix, config in _expand_sweep(config_type, table | {"policy": policy}, f"{side}.{name}"):
            if name + suffix in configs:
                raise InputError(f"{side}.{name}{suffix} is defined twice. Remove one definition.")
            configs[name + suffix] = config
    return configs


def _expand_sweep[C: BaseConfig](
    config_type: type[C], table: dict[str, Any], config_path: str
) -> Iterator[tuple[str, C]]:
    """Yield a name suffix and a configuration for each combination of the values that are given as lists."""
    list_keys = {name for name, field in config_type.model_fields.items() if list[str] in get_args(field.annotation)}
    sweeps = {key: value for key, value in table.items() if isinstance(value, list) and key not in list_keys}
    combination_count = math.prod(map(len, sweeps.values()))
    if not 0 < combination_count <= MAX_POLICIES:
        raise InputError(f"the lists in {config_path} must make 1 to {MAX_POLICIES} policies, got {combination_count}.")
    for values in itertools.product(*sweeps.values()):
        combination = dict(zip(sweeps, values, strict=True))
        label = ",".join(f"{key}={_format_toml_value(value)}" for key, value in combination.items())
        yield f"[{label}]" if combination else "", parse_table(config_type, table | combination, config_path)


def _format_toml_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _check_references(
    side: str, policies: Mapping[str, PolicyConfig], key: str, valid_names: Collection[str], description: str
) -> None:
    """Check that each policy's `key` is unset or names one of `valid_names`."""
    for name, policy in policies.items():
        reference = getattr(policy, key)
        if reference is not None and reference not in valid_names:
            raise InputError(
                f'{side}.{name}.{key} is "{reference}", which is not one of the experiment\'s {description}.'
                + format_suggestion(reference, valid_names)
            )


def _check_portfolios(bidders: Mapping[str, BidderConfig]) -> None:
    """Check that the campaigns of each portfolio face the same floors, and are not compared with each other."""
    first_names: dict[str, str] = {}
    for name, bidder in bidders.items():
        if bidder.portfolio is None:
            continue
        first_name = first_names.setdefault(bidder.portfolio, name)
        if bidders[first_name].floor != bidder.floor:
            raise InputError(
                f'bidders.{first_name}.floor and bidders.{name}.floor differ, but the portfolio "{bidder.portfolio}" '
                "submits one bid to each auction. Give its campaigns the same floor."
            )
        if bidder.baseline is not None and bidders[bidder.baseline].portfolio == bidder.portfolio:
            raise InputError(
                f'bidders.{name}.baseline is "{bidder.baseline}", which competes with it in the portfolio '
                f'"{bidder.portfolio}". Name a bidder outside that portfolio.'
            )
