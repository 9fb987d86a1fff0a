"""Converts a floors file to rule sets. Every key that affects a floor is either applied or rejected."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from bidreplay.engine.floors.prebid.document import FloorsConfig, ModelGroup
from bidreplay.engine.floors.prebid.rules import DEFAULT_CURRENCY, WILDCARD, PrebidRuleSet, RuleKey

_WRAPPER_KEYS = ("ext", "prebid", "floors")
"""The path of the floors configuration in an OpenRTB request. A file may start at any level of it."""


@dataclass(frozen=True)
class ExchangeRates:
    """The value of one unit of each currency in `base_currency`."""

    base_currency: str | None = None
    rates: Mapping[str, float] = field(default_factory=dict)

    def get_rate(self, currency: str) -> float | None:
        return 1 if currency == self.base_currency else self.rates.get(currency)


def parse_rule_sets(document: dict[str, Any], exchange_rates: ExchangeRates | None = None) -> list[PrebidRuleSet]:
    """Return one rule set for each model group of a floors file.

    Args:
        document: The floors data, or a configuration that holds it as `data`.
        exchange_rates: Floors in a currency that has a rate are converted to the base currency.

    Raises:
        ValueError: The file is invalid, or has a setting that a replay cannot reproduce. The message is a clause.
    """
    config = _validate_document(document)
    if not (config.enabled and config.data.enabled):
        return [PrebidRuleSet([], {}, currency=None)]
    _check_data_source(config)
    _check_enforcement(config)
    groups = config.data.groups if config.data.uses_model_groups else [config.data]
    if not sum(group.weight for group in groups):
        raise ValueError("it has no model group with a weight")
    return [_create_rule_set(group, config, exchange_rates or ExchangeRates()) for group in groups]


def _validate_document(document: dict[str, Any]) -> FloorsConfig:
    for key in _WRAPPER_KEYS:
        if isinstance(document.get(key), dict) and not document.keys() & {"data", "values", "modelGroups"}:
            document = document[key]
    if "data" not in map(str.lower, document):
        # Bare data may also carry the keys of a configuration.
        document = document | {"data": document}
    try:
        return FloorsConfig.model_validate(document)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        location = ".".join(map(str, error["loc"])).removeprefix("data.")
        raise ValueError(f"its {location} is invalid: {error['msg']}") from None


def _check_data_source(config: FloorsConfig) -> None:
    for key, endpoint in (("endpoint", config.endpoint), ("floorEndpoint", config.server_endpoint)):
        if endpoint.url:
            raise ValueError(
                f"Prebid replaces its data with the response of its {key}.url, which a replay does not fetch. "
                f"Save that response as its data, and remove {key}"
            )
    if config.data.fetched_data_rate != 100:
        raise ValueError(
            f"its useFetchDataRate is {config.data.fetched_data_rate:g}, so other requests get floors that are not in "
            "the file. Remove that key to replay these rules on every request"
        )


def _check_enforcement(config: FloorsConfig) -> None:
    """Raise `ValueError` unless every bidder is sent the floor, and every bid below it is rejected."""
    enforcement = config.enforcement
    levels = [config, config.data, *config.data.groups]
    is_unenforced_by_key = {
        "enforcement.enforceJS": not (enforcement.in_browser or enforcement.on_server or config.is_server_dialect),
        "enforcement.enforcePBS": enforcement.on_server is False and config.is_server_dialect,
        # Prebid Server treats a rate of 0 as unset.
        "enforcement.enforceRate": enforcement.rate not in {0, 100},
        "enforcement.enforceBidders": bool(enforcement.bidders) and WILDCARD not in enforcement.bidders,
        "noFloorSignalBidders": any([enforcement.unsignaled_bidders, *(level.unsignaled_bidders for level in levels)]),
    }
    for key, is_unenforced in is_unenforced_by_key.items():
        if is_unenforced:
            raise ValueError(
                f"its {key} exempts bids or bidders from the floor, which a replay cannot reproduce. "
                "Remove that key to replay the floors as they apply to every bid"
            )


def _create_rule_set(group: ModelGroup, config: FloorsConfig, exchange_rates: ExchangeRates) -> PrebidRuleSet:
    is_server_dialect = config.is_server_dialect
    currency = (group.currency or config.data.currency or DEFAULT_CURRENCY).upper()
    min_floor = _convert_min_floor(group, config, currency, exchange_rates)
    rate = exchange_rates.get_rate(currency)

    floors: dict[RuleKey, float] = {}
    for key, floor in _parse_rules(group, is_server_dialect=is_server_dialect).items():
        # Prebid Server does not raise a floor of 0 to floorMin, and Prebid.js does.
        has_no_floor = floor is None or (is_server_dialect and floor == 0)
        floors[key] = 0 if has_no_floor else max(floor or 0, min_floor) * (rate or 1)

    # Prebid Server treats a skip rate of 0 as unset.
    unset_rates = {None, 0} if is_server_dialect else {None}
    skip_rates = [level.skip_rate for level in (group, config.data, config) if level.skip_rate not in unset_rates]
    return PrebidRuleSet(
        group.rule_schema.fields,
        floors,
        version=group.version,
        weight=group.weight,
        skip_rate=(next(iter(skip_rates), None) or 0) / 100,
        currency=exchange_rates.base_currency if rate else currency,
        delimiter=group.rule_schema.delimiter or "|",
    )


def _parse_rules(group: ModelGroup, *, is_server_dialect: bool) -> dict[RuleKey, float | None]:
    """Return the group's valid rules, with its default as the catch-all rule. None means no floor."""
    field_count, delimiter = len(group.rule_schema.fields), group.rule_schema.delimiter or "|"
    rules = {}
    for key, floor in group.values.items():
        is_valid_floor = floor is None or type(floor) in {int, float}
        if is_server_dialect and not is_valid_floor:
            raise ValueError(f'the floor of its rule "{key}" must be a number, got {floor!r}')
        # Prebid drops a rule with the wrong number of fields, and Prebid.js also one with a non-numeric floor.
        if is_valid_floor and len(key.split(delimiter)) == field_count:
            rules[tuple(part.lower() for part in key.split(delimiter))] = floor
    if group.default is not None and group.values.get(delimiter.join(WILDCARD * field_count)) is None:
        rules[(WILDCARD,) * field_count] = group.default
    if not rules:
        raise ValueError("it has no valid rule: a rule has one part for each of schema.fields, and a number")
    return rules


def _convert_min_floor(group: ModelGroup, config: FloorsConfig, currency: str, exchange_rates: ExchangeRates) -> float:
    """Return the `floorMin` that applies to `group`, in `currency`."""
    levels = (config, group, config.data)
    min_floor = max(next((level.min_floor for level in levels if level.min_floor is not None), 0), 0)
    min_currency = next((level.min_floor_currency for level in levels if level.min_floor_currency), currency).upper()
    if min_currency == currency or not min_floor:
        return min_floor
    source_rate, target_rate = exchange_rates.get_rate(min_currency), exchange_rates.get_rate(currency)
    if source_rate is None or target_rate is None:
        raise ValueError(
            f"its floorMin is in {min_currency} (floorMinCur), and its rules are in {currency}. Set the rate with "
            f'[log] currency = "{currency}" and exchange_rates = {{ {min_currency} = RATE }}'
        )
    return min_floor * source_rate / target_rate
