"""JSON that preserves the dates and times of TOML, for passing an experiment's values between processes."""

import json
from datetime import date, datetime, time
from typing import Any

_TYPES_BY_TAG: dict[str, type[date | time]] = {"$datetime": datetime, "$date": date, "$time": time}
"""`datetime` is a subclass of `date`, so it comes first."""


def encode_tagged_json(value: object, *, sort_keys: bool = False) -> str:
    """Serialize `value` as `json.dumps` does, with each date or time as an object such as {"$date": "2026-01-01"}."""
    return json.dumps(value, default=_tag_value, sort_keys=sort_keys)


def decode_tagged_json(text: str) -> Any:
    """Reverse `encode_tagged_json`."""
    return json.loads(text, object_hook=_untag_value)


def _tag_value(value: object) -> dict[str, str]:
    for tag, value_type in _TYPES_BY_TAG.items():
        if isinstance(value, value_type):
            return {tag: value.isoformat()}
    raise TypeError(f"{value!r} is not a TOML value")


def _untag_value(content: dict[str, Any]) -> object:
    if len(content) == 1:
        [(tag, text)] = content.items()
        if tag in _TYPES_BY_TAG:
            return _TYPES_BY_TAG[tag].fromisoformat(text)
    return content
