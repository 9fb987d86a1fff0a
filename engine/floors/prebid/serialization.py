"""Converts floor rules to the JSON structure of a Prebid floors file."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from bidreplay.engine.auction.arms import CONTROL_ARM
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.floors.prebid.rules import WILDCARD, PrebidRuleSet, RuleKey

FloorsData = dict[str, Any]
"""The JSON object of a floors file, or of one of its model groups."""

_DELIMITER = "|"
FLOOR_PRECISION_MICROS = 100
_VERSION_DIGEST_LENGTH = 8


def serialize_rules(fields: list[str], rules: Mapping[RuleKey, int]) -> FloorsData:
    """Return a model group for `rules`, which map one value of each of `fields` to a floor in micros."""
    values = {_DELIMITER.join(key): truncate_cpm(floor_micros) for key, floor_micros in sorted(rules.items())}
    return {"schema": {"fields": fields, "delimiter": _DELIMITER}, "values": values}


def serialize_control_group(rule_set: PrebidRuleSet | None) -> FloorsData:
    """Return the model group that serves as the control of an A/B test. None gives a group with no floors."""
    # Prebid requires at least one field and one rule, even for a constant floor.
    placeholder_fields = ["mediaType"]
    if rule_set is None or not any(rule_set.floors.values()):
        return serialize_rules(placeholder_fields, {(WILDCARD,): 0})
    return {
        "currency": rule_set.currency,
        "skipRate": round(rule_set.skip_rate * 100),
        "schema": {"fields": rule_set.fields or placeholder_fields, "delimiter": rule_set.delimiter},
        "values": {rule_set.delimiter.join(key or [WILDCARD]): floor for key, floor in rule_set.floors.items()},
    }


def serialize_floors_file(
    name: str, currency: str, group: FloorsData, control_group: FloorsData | None = None, test_percent: int = 100
) -> FloorsData:
    """Return a schema 2 floors file, which both Prebid.js and Prebid Server read.

    Args:
        name: The start of the `modelVersion` of `group`. A digest of the file follows it, so that analytics tell
            deployments apart.
        currency: The currency of a group that states none.
        group: The result of `serialize_rules`.
        control_group: The result of `serialize_control_group`, for an A/B test.
        test_percent: The weight of `group`. `control_group` gets the remainder of 100.
    """
    groups = {name: (test_percent, group)}
    if control_group is not None:
        groups[CONTROL_ARM] = 100 - test_percent, control_group
    return serialize_model_groups(currency, groups)


def serialize_model_groups(currency: str, groups: Mapping[str, tuple[int, FloorsData]], salt: int = 0) -> FloorsData:
    """Return a schema 2 floors file, given each group's weight and rules by name.

    Each name but the control's is followed by a digest of the content and of `salt`.
    """
    digest = hashlib.sha256(json.dumps([currency, groups, salt]).encode()).hexdigest()[:_VERSION_DIGEST_LENGTH]
    model_groups = [
        {"modelVersion": name if name == CONTROL_ARM else f"{name} {digest}", "modelWeight": weight} | group
        for name, (weight, group) in groups.items()
    ]
    return {"floorsSchemaVersion": 2, "currency": currency, "modelGroups": model_groups}


def truncate_cpm(floor_micros: int) -> float:
    """Convert a floor to a CPM with four decimals, rounding down.

    Prebid.js rounds up at the fourth decimal, which would put the floor above the price that it is meant to meet.
    """
    return floor_micros // FLOOR_PRECISION_MICROS * FLOOR_PRECISION_MICROS / MICROS_PER_CPM
