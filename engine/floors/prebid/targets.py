"""The schema fields and the limits of Prebid.js and of Prebid Server, which an exported file must meet."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.engine.floors.prebid.rules import WILDCARD

COMMON_FIELDS = ("adUnitCode", "size", "domain", "gptSlot", "mediaType")
"""The fields that both Prebid.js and Prebid Server have built in, in order of preference."""
SERVER_FIELDS = (*COMMON_FIELDS, "country", "deviceType", "bundle", "channel", "siteDomain", "pubDomain")

_SERVER_MAX_RULES = 100
"""The default of `price_floors.max_rules`. Prebid Server drops a larger model group."""
_SERVER_MAX_FETCHED_RULES = 1000
"""The default of `price_floors.fetch.max_rules`. Prebid Server rejects a file with a larger model group."""
_VALUE_PATTERNS = {"size": r"\d+x\d+", "mediaType": "banner|video|native|audio"}
_SERVER_VALUE_PATTERNS = _VALUE_PATTERNS | {
    "mediaType": "banner|video|video-outstream|native|audio",
    "deviceType": "phone|tablet|desktop",
}


@dataclass(frozen=True)
class ExportTarget:
    """The software that will read an exported file."""

    has_browser: bool
    has_server: bool
    max_rules: int
    """The maximum number of rules in a model group."""
    max_fields: int
    max_bytes: int

    @property
    def built_in_fields(self) -> tuple[str, ...]:
        """The fields that need no page configuration."""
        return COMMON_FIELDS if self.has_browser else SERVER_FIELDS

    def with_max_rules(self, max_rules: int | None) -> ExportTarget:
        """Apply the user's limit. A file for both targets never exceeds Prebid Server's default."""
        if max_rules is None:
            return self
        if self.has_server:
            max_rules = min(max_rules, _SERVER_MAX_RULES if self.has_browser else _SERVER_MAX_FETCHED_RULES)
        return replace(self, max_rules=max_rules)

    def check_fields(self, fields: Sequence[str]) -> None:
        """Raise `InputError` unless `fields` are a valid schema."""
        if len(fields) > self.max_fields:
            raise InputError(f"fields must have at most {self.max_fields} entries, got {len(fields)}.")
        for field in fields:
            is_misspelled = field.lower().replace("_", "") in map(str.lower, SERVER_FIELDS)
            is_custom = not self.has_server and not is_misspelled and re.fullmatch(r"[A-Za-z][\w.]*", field)
            if field not in SERVER_FIELDS and not is_custom:
                raise InputError(
                    f'"{field}" is not a Prebid field ({", ".join(SERVER_FIELDS)}). A field that the page defines '
                    f"needs --target prebid-js and a name of its own.{format_suggestion(field, SERVER_FIELDS)}"
                )

    def check_rule_count(self, rule_count: int) -> None:
        """Raise `InputError` if Prebid Server would drop an existing model group of `rule_count` rules."""
        if self.has_server and rule_count > max(self.max_rules, _SERVER_MAX_RULES):
            raise InputError(
                f"it has {rule_count} rules, and Prebid Server drops a model group of over {_SERVER_MAX_RULES} by "
                f"default. Pass --target prebid-js, or --target prebid-server --max-rules {rule_count}."
            )

    def get_value_pattern(self, field: str) -> str:
        """Return a regular expression for the lower-case values of `field` that are valid in rules and requests."""
        patterns = _SERVER_VALUE_PATTERNS if self.has_server else _VALUE_PATTERNS
        return patterns.get(field, f"[^|{WILDCARD}]+")

    def describe_setup(self, groups: Sequence[Mapping[str, Any]]) -> list[str]:
        """Return the configuration without which Prebid would reject a file that has these model groups."""
        instructions = []
        fields = dict.fromkeys(field for group in groups for field in group["schema"]["fields"])
        if custom_fields := [json.dumps(field) for field in fields if field not in self.built_in_fields]:
            functions = "".join(f"  {field}: () => window.floorFields[{field}],\n" for field in custom_fields)
            instructions.append(
                f"Prebid.js rejects the file unless the page defines {' and '.join(custom_fields)}. Before the first "
                "auction, set window.floorFields to an object of strings that are spelled as in the log. Add this to "
                f"the floors object in pbjs.setConfig:\nadditionalSchemaFields: {{\n{functions}}}"
            )
        rule_count = max(len(group["values"]) for group in groups)
        if self.has_server and rule_count > _SERVER_MAX_RULES:
            instructions.append(
                f"Prebid Server drops these rules unless the account's price_floors.max_rules is at least {rule_count}."
            )
        return instructions


_BOTH = ExportTarget(has_browser=True, has_server=True, max_rules=_SERVER_MAX_RULES, max_fields=3, max_bytes=100_000)
_TARGETS = {
    "prebid-server": replace(_BOTH, has_browser=False),
    # Prebid.js has no limits of its own. These bound the page's download, and the 2^fields rule groups of a fit.
    "prebid-js": replace(_BOTH, has_server=False, max_rules=1000, max_fields=5, max_bytes=1_000_000),
}


def get_export_target(name: str | None) -> ExportTarget:
    """Return the target called `name`. None gives the limits of both Prebid.js and Prebid Server."""
    if name is None:
        return _BOTH
    if name not in _TARGETS:
        raise InputError(f'target must be {" or ".join(_TARGETS)}, got "{name}".')
    return _TARGETS[name]
