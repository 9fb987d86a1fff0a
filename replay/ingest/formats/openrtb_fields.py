"""Derives the fields of a Prebid floors schema from a bid request, as Prebid Server does in floors/rule.go.

A field is None where Prebid Server would match only the wildcard.
"""

import re
from functools import lru_cache
from typing import Any

from bidreplay.replay.ingest.formats.json_fields import JsonObject

_MEDIA_TYPES = ("banner", "video", "audio", "native")
_INSTREAM_PLACEMENTS = (1, "1")
_USER_AGENT_CACHE_SIZE = 4096
_MAX_USER_AGENT_LENGTH = 1000


def get_nested(document: Any, *keys: str) -> Any:
    """Return the member that `keys` lead to, or None if an object on the way is missing."""
    for key in keys:
        if type(document) is not dict:
            return None
        document = document.get(key)
    return document


def derive_request_fields(request: JsonObject) -> JsonObject:
    """Return the fields that all impressions of `request` share."""
    channel = request.get("site") or request.get("app") or request.get("dooh")
    site_domain = get_nested(channel, "domain") or None
    publisher_domain = get_nested(channel, "publisher", "domain") or None
    user_agent = get_nested(request, "device", "ua")
    return {
        "domain": site_domain or publisher_domain,
        "site_domain": site_domain,
        "pub_domain": publisher_domain,
        "bundle": get_nested(request, "app", "bundle"),
        "channel": get_nested(request, "ext", "prebid", "channel", "name"),
        "country": get_nested(request, "device", "geo", "country"),
        "device_type": _classify_device(str(user_agent)[:_MAX_USER_AGENT_LENGTH]) if user_agent else None,
    }


def derive_impression_fields(impression: JsonObject) -> JsonObject:
    """Return the fields that describe one impression."""
    extension = impression.get("ext")
    prebid_slot = get_nested(extension, "data", "pbadslot")
    ad_server = get_nested(extension, "data", "adserver")
    return {
        "ad_unit": get_nested(extension, "gpid")
        or impression.get("tagid")
        or prebid_slot
        or get_nested(extension, "prebid", "storedrequest", "id"),
        "gpt_slot": ad_server.get("adslot") if get_nested(ad_server, "name") == "gam" else prebid_slot,
        "size": _format_size(impression),
        "media_type": _get_media_type(impression),
    }


def _get_media_type(impression: JsonObject) -> str | None:
    media_types = [name for name in _MEDIA_TYPES if impression.get(name) is not None]
    if media_types != ["video"]:
        return media_types[0] if len(media_types) == 1 else None
    # Prebid Server takes a video without `placement` as outstream. Prebid.js does not, and OpenRTB 2.6 has `plcmt`.
    placement = get_nested(impression, "video", "placement") or get_nested(impression, "video", "plcmt")
    return "video" if not placement or placement in _INSTREAM_PLACEMENTS else "video-outstream"


def _format_size(impression: JsonObject) -> str | None:
    size = impression.get("video") if impression.get("banner") is None else impression["banner"]
    if formats := get_nested(size, "format"):
        size = formats[0] if type(formats) is list and len(formats) == 1 else None
    width, height = (str(get_nested(size, key) or 0).removesuffix(".0") for key in "wh")
    return None if "0" in {width, height} else f"{width}x{height}"


@lru_cache(_USER_AGENT_CACHE_SIZE)
def _classify_device(user_agent: str) -> str:
    text = user_agent.lower()
    if "phone" in text or ("android" in text and "mobile" in text):
        return "phone"
    is_tablet = re.search("tablet|ipad|android", text) or ("touch" in text and "windows nt" in text)
    return "tablet" if is_tablet else "desktop"
