"""Converts synthetic auctions to iPinYou's 24 columns, with the width and cardinality of the real ones."""

import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array
from bidreplay.replay.synthetic.market import AuctionChunk

_OPERATING_SYSTEMS = [
    "Windows NT 6.1; WOW64",
    "iPhone; CPU iPhone OS 6_1",
    "Linux; Android 4.1",
    "Macintosh; Intel",
    "X11; Linux",
]
_BROWSERS = ["Chrome", "Safari", "MSIE", "Firefox", "Opera", "Maxthon"]
_ADVERTISERS = ["1458", "3358", "3386", "3427", "3476"]
_USER_TAGS = ["null", "10006,10110", "10063,10006,13800,10111", "10059,13866,10063,10111,10024,13403"]
_IMPRESSION_LOG_TYPE = "1"
_CLICK_LOG_TYPE = "2"
_LOGGED_BID = 300
"""iPinYou's bid in every auction, and therefore the maximum logged price."""
_PRICE_SCALE = 28
"""Converts the market's CPMs to the range of iPinYou's prices."""
_UNIQUE_URL_SHARE = 0.3
_DIGEST_TABLE_SIZE = 2**16


def build_ipinyou_tables(chunk: AuctionChunk) -> dict[str, pa.Table]:
    """Return the chunk's impression log and click log, by file name pattern."""
    auctions = chunk.auctions
    rng = chunk.rng
    event_count = len(chunk.ids)
    indices = auctions.value_indices
    users = indices["user"]
    ad_units = indices["ad_unit"]
    pages = indices["page"]

    # Two ad units in three have a floor, which is a multiple of 5.
    floors = np.where(ad_units % 3, np.minimum(auctions.ad_unit_price * 2.2, 15).round() * 5, 0).astype(np.int64)
    prices = np.clip((auctions.top_bid * _PRICE_SCALE).round().astype(np.int64), floors, _LOGGED_BID)
    dimensions = pc.split_pattern(auctions.features["size"], "x")
    url_keys = np.where(rng.random(event_count) < _UNIQUE_URL_SHARE, chunk.ids + 10**6, pages)
    slot_suffixes = 11_178_345 + np.minimum(rng.zipf(1.5, event_count), 999)

    columns = {
        "bid_id": _generate_hex_ids("bid", chunk.ids),
        "timestamp": _format_timestamps(chunk.times_ms),
        "log_type": pa.repeat(_IMPRESSION_LOG_TYPE, event_count),
        "user_id": _generate_hex_ids("user", users, 16),
        "user_agent": _format_user_agents(indices["os"], indices["browser"], users),
        "ip": _join_strings(".", _to_strings(users % 223), _to_strings(users % 251), _to_strings(users % 241), "*"),
        "region": indices["region"],
        "city": indices["region"] * 8 + users % 8,
        "exchange": indices["channel"] % 3 + 1,
        "domain": _generate_hex_ids("domain", pages // 3, 20),
        "url": _generate_hex_ids("url", url_keys),
        "anonymous_url": pa.repeat("null", event_count),
        "slot": _join_strings("_", "mm_10024662_", _to_strings(3_445_902 + ad_units), _to_strings(slot_suffixes)),
        "width": pc.list_element(dimensions, 0),
        "height": pc.list_element(dimensions, 1),
        "visibility": indices["position"],
        "format": ad_units % 2,
        "floor": floors,
        "creative": _generate_hex_ids("creative", rng.integers(40, size=event_count)),
        "bid": pa.repeat(_LOGGED_BID, event_count),
        "price": prices,
        "key_page": _generate_hex_ids("key page", rng.integers(5, size=event_count)),
        "advertiser": _draw_strings(rng, _ADVERTISERS, event_count),
        "user_tags": _draw_strings(rng, _USER_TAGS, event_count),
    }
    impressions = pa.table(columns)
    clicks = pa.table(columns | {"log_type": pa.repeat(_CLICK_LOG_TYPE, event_count)}).filter(auctions.is_clicked)
    return {"imp.{date}.txt": impressions, "clk.{date}.txt": clicks}


def _format_timestamps(times_ms: Array) -> Array:
    """Format the times of one day as integers with the digits yyyyMMddHHmmssSSS."""
    date = np.datetime64(int(times_ms[0]), "ms").item()
    seconds = times_ms // 1000 % 86_400
    time_digits = seconds // 3600 * 10_000 + seconds // 60 % 60 * 100 + seconds % 60
    return np.asarray(int(f"{date:%Y%m%d}") * 10**9 + time_digits * 1000 + times_ms % 1000)


def _format_user_agents(os_indices: Array, browser_indices: Array, users: Array) -> pa.Array:
    systems = pa.array(_OPERATING_SYSTEMS).take(os_indices)
    browsers = pa.array(_BROWSERS).take(browser_indices)
    builds = _to_strings(users % 997)
    return _join_strings(
        "", "Mozilla/5.0 (", systems, ") Engine/537.36 (KHTML, like Gecko) ", browsers, "/27.0.", builds
    )


def _generate_hex_ids(namespace: str, keys: Array, length: int = 32) -> pa.Array:
    """Map integer keys to hexadecimal ids. Joining two precomputed halves avoids hashing each row."""
    quotients, remainders = np.divmod(keys, _DIGEST_TABLE_SIZE)
    first_halves = _build_digest_table(f"{namespace}0", length // 2).take(remainders)
    second_halves = _build_digest_table(f"{namespace}1", length // 2).take(quotients * 7919 % _DIGEST_TABLE_SIZE)
    return _join_strings("", first_halves, second_halves)


@cache
def _build_digest_table(salt: str, length: int) -> pa.Array:
    digests = (hashlib.sha256(f"{salt}{index}".encode()).hexdigest() for index in range(_DIGEST_TABLE_SIZE))
    return pa.array(digest[:length] for digest in digests)


def _draw_strings(rng: np.random.Generator, choices: Sequence[str], count: int) -> pa.Array:
    return pa.array(choices).take(rng.integers(len(choices), size=count))


def _join_strings(separator: str, *parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, separator)


def _to_strings(numbers: Array) -> pa.Array:
    return pa.array(numbers).cast(pa.string())
