"""Loads the floors files that commands take as options, and checks the currency and size of those that they write."""

import json
import re
from pathlib import Path

from bidreplay.engine.errors import InputError, prefix_errors
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.engine.floors.prebid.parsing import ExchangeRates, parse_rule_sets
from bidreplay.engine.floors.prebid.rules import DEFAULT_CURRENCY, PrebidRuleSet
from bidreplay.engine.floors.prebid.serialization import FloorsData
from bidreplay.engine.floors.prebid.targets import ExportTarget
from bidreplay.replay.experiment_loader import read_floors_file
from bidreplay.replay.output.atomic import StrPath

_RESERVED_BYTES = 1000
"""The part of a floors file's size limit that is reserved for its schemas and metadata."""
_MIN_RULE_BYTES = 1000


def load_rule_sets(path: StrPath, log_config: LogConfig) -> list[PrebidRuleSet]:
    """Return the model groups of a floors file, in the log's currency if `log_config` has a rate for theirs."""
    try:
        return parse_rule_sets(
            read_floors_file(Path(path)), ExchangeRates(log_config.currency, log_config.exchange_rates)
        )
    except ValueError as error:
        raise InputError(f"{path} cannot be used: {error}.") from None


def load_control(path: StrPath, target: ExportTarget, log_config: LogConfig) -> PrebidRuleSet:
    """Return the only model group of a floors file, which must be valid for `target`."""
    with prefix_errors(f"the control {path}"):
        rule_sets = load_rule_sets(path, log_config)
        if len(rule_sets) != 1:
            raise InputError(f"it must have one model group, got {len(rule_sets)}.")
        target.check_fields(rule_sets[0].fields)
        target.check_rule_count(len(rule_sets[0].floors))
    return rule_sets[0]


def select_currency(requested_currency: str | None, log_currency: str | None) -> str:
    currency = (requested_currency or log_currency or DEFAULT_CURRENCY).upper()
    if not re.fullmatch("[A-Z]{3}", currency):
        raise InputError(f'currency must be a three-letter code such as USD, got "{currency}".')
    if log_currency not in {None, currency}:
        raise InputError(f"currency is {currency}, but the prices are in {log_currency}. Remove --currency.")
    return currency


def compute_max_rule_bytes(target: ExportTarget, control_group: FloorsData | None, control_path: StrPath | None) -> int:
    """Return the size that the control leaves for the rules of the other groups."""
    max_bytes = target.max_bytes - _RESERVED_BYTES - len(json.dumps(control_group))
    if max_bytes < _MIN_RULE_BYTES:
        raise InputError(
            f"{control_path or 'the control'} leaves no room for rules within the limit of {target.max_bytes // 1000} "
            "kB. Remove some of its rules."
        )
    return max_bytes
