"""The names under which a file or a live record may hold a field of a Prebid floors schema."""

from collections.abc import Collection

from bidreplay.replay.ingest.formats.json_fields import format_alternatives

_PREBID_FIELD_ALIASES = {
    "adUnitCode": ("ad_unit_code", "ad_unit", "adunit", "ad unit", "slot", "placement", "adunit_code"),
    "gptSlot": ("gpt_slot", "ad_unit", "slot"),
    "mediaType": ("media_type",),
    "domain": ("site",),
    "siteDomain": ("site_domain", "domain", "site"),
    "pubDomain": ("pub_domain",),
    "deviceType": ("device_type", "device"),
}


def get_live_prebid_columns() -> set[str]:
    """Return, for each field that has aliases, the column that reads it from a record under any of its names."""
    return set(map(_format_prebid_alternatives, _PREBID_FIELD_ALIASES))


def match_prebid_field(field: str, columns: Collection[str]) -> str | None:
    """Return the member of `columns` that holds `field`, if any."""
    candidates = (_format_prebid_alternatives(field), *_list_prebid_names(field))
    return next((name for name in candidates if name in columns), None)


def _list_prebid_names(field: str) -> list[str]:
    return [field.lower(), *_PREBID_FIELD_ALIASES.get(field, ())]


def _format_prebid_alternatives(field: str) -> str:
    return format_alternatives(_list_prebid_names(field))
