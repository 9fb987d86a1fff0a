"""Google Ad Manager's Data Transfer files of bids and of impressions, which are recognized by their columns."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bidreplay.engine.core.columns import HOUR_COLUMN
from bidreplay.replay.ingest.formats.base import BidStatus, LogFile

DATA_TRANSFER_COLUMNS = {"keypart", "timeusec2", "bidprice", "estimatedbackfillrevenue"}
"""Names that identify the header line of a Data Transfer file."""

_AUCTION_KEY = ("keypart", "timeusec2")
# `Time` is the network's local time in whole seconds, whereas `TimeUsec2` is microseconds since the Unix epoch.
_COMMON_ROLES = {"time": "timeusec2", "id": "keypart"}
_FEATURES = {
    "user": ["country", "region", "os", "browser", "devicecategory", "bandwidth"],
    "placement": ["adunitid", "requestedadunitsizes"],
    "page": ["domain", "mobileappid"],
}
_WON_OR_LOST_ON_PRICE_SQL = "lower(bidrejectionreason) IN ('winner', 'outbid', 'floor', 'optimized pricing')"
_CORRECTED_FILE_PATTERN = re.compile(r"(Network\w+_\d{8}_\d\d)_corrected(.*)")
_ROUNDED_PRICE_COLUMNS = {"bidbidder", "bidbuyer", "bidadvertiser"}
"""NetworkBackfillBids has these columns, and NetworkBackfillBidsJoinable does not."""
_NET_AMOUNTS_NOTE = "Its amounts are net of Google's revenue share, as the floors that you set in Ad Manager are."
_ROUNDED_PRICE_NOTE = " Google rounds the winning bids in NetworkBackfillBids, so prefer NetworkBackfillBidsJoinable."

_logger = logging.getLogger("bidreplay")


def drop_superseded_files(paths: Sequence[Path]) -> list[Path]:
    """Remove each hourly file for which `paths` also has the corrected file."""
    corrections = {match[1] + match[2]: path for path in paths if (match := _CORRECTED_FILE_PATTERN.match(path.name))}
    for path in paths:
        if path.name in corrections:
            _logger.warning("warning: %s is not read, because %s replaces it.", path, corrections[path.name].name)
    return [path for path in paths if path.name not in corrections]


def apply_data_transfer_defaults(file: LogFile) -> LogFile:
    """Add the default roles, filter and features to a Data Transfer file. Any other file is returned unchanged."""
    columns = set(file.columns)
    if not columns.issuperset(_AUCTION_KEY):
        return file
    features = {group: [name for name in names if name in columns] for group, names in _FEATURES.items()}
    features["context"] = [HOUR_COLUMN]
    if {"bidprice", "bidrejectionreason"} <= columns:
        return _apply_bid_defaults(replace(file, features=features))
    if "estimatedbackfillrevenue" in columns:
        return _apply_impression_defaults(replace(file, features=features))
    return file


def _apply_bid_defaults(file: LogFile) -> LogFile:
    roles = _COMMON_ROLES | {"price": "bidprice", "sold": "if(lower(bidrejectionreason) = 'winner', 1, NULL)"}
    if "bidsellerreserveprice" in file.columns:
        roles["floor"] = "bidsellerreserveprice"
    is_open = " AND ".join(f"{name} IS NULL" for name in ("biddealtype", "biddealid") if name in file.columns) or "true"
    # A bid can be outbid by a line item, and optimized pricing applies a floor of Google's own.
    bid_status = (
        f"CASE lower(bidrejectionreason) WHEN 'winner' THEN if({is_open}, '{BidStatus.WON}', '{BidStatus.PREEMPTED}') "
        f"WHEN 'outbid' THEN '{BidStatus.PREEMPTED}' WHEN 'optimized pricing' THEN '{BidStatus.BLOCKED}' "
        f"WHEN 'floor' THEN '{BidStatus.UNDER_FLOOR}' END"
    )
    note = (
        "This log has only requests that drew a bid, so fill is a share of those. Auctions that a deal or a line item "
        f"won are filtered. {_NET_AMOUNTS_NOTE}"
    )
    return replace(
        file,
        format="Ad Manager Data Transfer, bids",
        roles=roles,
        where=f"{_WON_OR_LOST_ON_PRICE_SQL} AND ({is_open} OR lower(bidrejectionreason) = 'winner')",
        group_by=_AUCTION_KEY,
        bid_status=bid_status,
        forbidden_features=frozenset(name for name in file.columns if name.startswith("bid")),
        note=note + _ROUNDED_PRICE_NOTE if _ROUNDED_PRICE_COLUMNS.intersection(file.columns) else note,
    )


def _apply_impression_defaults(file: LogFile) -> LogFile:
    # The column holds the revenue of one impression, not a CPM.
    roles = _COMMON_ROLES | {"price": "estimatedbackfillrevenue * 1000"}
    if "sellerreserveprice" in file.columns:
        roles |= {"floor": "sellerreserveprice", "sold": "if(estimatedbackfillrevenue IS NULL, NULL, 1)"}
    return replace(
        file,
        format="Ad Manager Data Transfer, impressions",
        roles=roles,
        note="This log has only sold impressions, so it cannot show fill: here that is a share of sales. "
        + _NET_AMOUNTS_NOTE,
    )
