"""Exports of Prebid.js analytics, which have one row for each bid or no-bid. They are recognized by their columns."""

import re
from collections.abc import Iterable
from dataclasses import replace

from bidreplay.engine.auction.arms import SKIPPED_ARM
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.database import quote_identifier, quote_literal
from bidreplay.replay.ingest.formats.base import BidStatus, LogFile, get_exchange_rates
from bidreplay.replay.ingest.time_columns import COMMON_TIME_COLUMNS

PREBID_ANALYTICS_COLUMNS = {"auctionid", "adunitcode", "auction_id", "ad_unit_code", "adunit_code"}
"""Names that identify the header line of an export."""

# Field names and statuses are compared in lower case and without punctuation.
_STATUS_FIELDS = ("status", "bidstatus", "eventtype", "statusmessage")
_WIN_FLAG_FIELDS = ("won", "iswon", "iswinner", "bidwon", "rendered", "isrendered", "sold")
_TIMEOUT_FLAG_FIELDS = ("timedout", "istimedout", "istimeout", "timeout")
_FLOOR_FIELDS = ("floorvalue", "floor", "floorprice", "bidfloor")
_TIME_FIELDS = (
    *("time", "timestamp", "auctionstart", "auctiontimestamp", "eventtime", "eventtimestamp", "ts"),
    *("requesttimestamp", *(name.replace("_", "") for name in COMMON_TIME_COLUMNS)),
)
_FIELDS_BY_PREFIXED_NAME = {
    "bidcpm": "cpm",
    "bidprice": "cpm",
    "bidcurrency": "currency",
    "biddealid": "dealid",
    "floormodelversion": "modelversion",
    "floorskipped": "skipped",
}
"""A flattened export often prefixes a field with the name of its object."""
_WON_STATUSES = ("rendered", "won", "win", "winner", "bidwon", "adrendersucceeded", "impression")
_VALID_STATUSES = (
    *("bid", "available", "bidavailable", "targetingset", "bidresponse", "bidaccepted", "received", "bidreceived"),
    *("success", "valid", "responded", "lost", "loss", "outbid"),
)
_REJECTED_STATUSES = ("bidrejected", "rejected", "rejectedipf", "floornotmet", "belowfloor")
_EMPTY_STATUSES = (
    *("nobid", "bidreturnedemptyorerrorresponse", "error", "biddererror", "pending", "requested", "bidrequested"),
    *("timeout", "timedout", "bidtimeout", "bidtimedout", "late", "auctioninit", "auctionend"),
)
_BID_FIELD_PATTERN = re.compile(
    r"bidder(code)?|adaptercode|seat|ad(id)?|bidid|requestid|creativeid|dealid|ttl|netrevenue|timetorespond"
    r"|responsetimestamp|original(cpm|currency)|cpmafteradjustments|status(message)?|rejectionreason"
    r"|pb[lmhadc]g|adservertargeting.*|meta(advertiser|brand|network|agency|primarycat).*|advertiserdomains?"
)
_METADATA_FIELD_PATTERN = re.compile(
    r"auctionid|transactionid|model(version|weight|timestamp)|floor.*|skipped(reason)?|skiprate|fetchstatus"
)
_NOTE = (
    "Each auction and ad unit is one event. A bid that timed out is no bid, an auction with no logged floor had none, "
    "and one that a deal won is filtered. If the log marks rendered bids, an auction without one is unsold."
)


class _Fields:
    """Looks up columns by their Prebid names, so that `floorData.floorValue` and `floor_value` are the same field."""

    def __init__(self, columns: Iterable[str]) -> None:
        self.names_by_column = {column: re.sub("[^a-z0-9]", "", column).removeprefix("floordata") for column in columns}
        self._columns_by_name = {name: column for column, name in reversed(self.names_by_column.items())}
        for prefixed_name, name in _FIELDS_BY_PREFIXED_NAME.items():
            if prefixed_name in self._columns_by_name:
                self._columns_by_name.setdefault(name, self._columns_by_name[prefixed_name])

    def find_column(self, *names: str) -> str | None:
        return next((self._columns_by_name[name] for name in names if name in self._columns_by_name), None)

    def build_text_sql(self, *names: str) -> str:
        column = self.find_column(*names)
        return f"CAST({quote_identifier(column) if column else 'NULL'} AS VARCHAR)"

    def build_flag_sql(self, *names: str) -> str:
        return f"coalesce(lower({self.build_text_sql(*names)}) IN ('1', '1.0', 'true', 't', 'yes', 'y'), false)"


def apply_prebid_analytics_defaults(file: LogFile, config: LogConfig) -> LogFile:
    """Add the roles and the grouping of a Prebid analytics export. Any other file is returned unchanged."""
    fields = _Fields(file.columns)
    auction_id, ad_unit, cpm = (fields.find_column(name) for name in ("auctionid", "adunitcode", "cpm"))
    has_other_layout = "price" in file.columns or config.group_by == [] or {"bid", "won"} & config.columns.keys()
    has_bid_fields = fields.find_column("bidder", "biddercode", *_STATUS_FIELDS)
    if not (auction_id and ad_unit and cpm and has_bid_fields) or has_other_layout:
        return file

    roles, bid_status, shared_sql = _build_outcome_sql(fields, quote_identifier(cpm), config)
    roles["id"] = auction_id
    # Every export gets the role, so that the days before a test and those within it are read as one log.
    model_version = fields.build_text_sql("modelversion")
    roles["arm"] = f"if({fields.build_flag_sql('skipped')}, {quote_literal(SKIPPED_ARM)}, {model_version})"
    if fallback_column := fields.find_column("fallback", "fallbackcpm"):
        roles["fallback"] = fallback_column
    if time_column := fields.find_column(*_TIME_FIELDS):
        roles["time"] = time_column
    names = fields.names_by_column
    return replace(
        file,
        format="Prebid analytics",
        note=_NOTE,
        roles=roles,
        group_by=(auction_id, ad_unit),
        bid_status=bid_status,
        shared_sql=shared_sql,
        numeric_columns=frozenset(filter(None, [cpm, fields.find_column(*_FLOOR_FIELDS)])),
        outcome_columns=frozenset(column for column in names if _BID_FIELD_PATTERN.fullmatch(names[column])),
        metadata_columns=frozenset(
            column for column in names if _METADATA_FIELD_PATTERN.fullmatch(names[column]) or "floordata" in column
        ),
    )


def _build_outcome_sql(fields: _Fields, cpm: str, config: LogConfig) -> tuple[dict[str, str], str, list[str]]:
    """Return the expressions of the roles that hold amounts and outcomes, of the bid status, and their shared parts."""
    status_text = fields.build_text_sql(*_STATUS_FIELDS)
    status = f"coalesce(regexp_replace(lower({status_text}), '[^a-z]', '', 'g'), 'bid')"

    def has_status(*values: str) -> str:
        return f"{status} IN ({', '.join(map(quote_literal, values))})"

    reason = f"lower({fields.build_text_sql('rejectionreason')})"
    is_won = f"({has_status(*_WON_STATUSES)} OR {fields.build_flag_sql(*_WIN_FLAG_FIELDS)})"
    is_late = f"({fields.build_flag_sql(*_TIMEOUT_FLAG_FIELDS)} AND NOT {is_won})"
    is_empty = f"({has_status(*_EMPTY_STATUSES)} OR {is_late} OR coalesce({cpm}, 0) = 0)"
    is_rejected = f"({has_status(*_REJECTED_STATUSES)} OR {reason} IS NOT NULL)"
    is_deal = f"({fields.build_text_sql('dealid')} IS NOT NULL)"
    # Only a bid that was rejected by the floor could have sold under a lower one.
    has_no_price = f"({is_empty} OR {is_deal} OR NOT coalesce(contains({reason}, 'floor'), true))"

    status_column = fields.find_column(*_STATUS_FIELDS)
    unknown_status_case = ""
    if status_column and status_column not in (config.where or "").lower():
        known_statuses = (*_WON_STATUSES, *_VALID_STATUSES, *_REJECTED_STATUSES, *_EMPTY_STATUSES)
        remedy = quote_literal(f'" is not a known {status_column}. Select the rows with valid bids in log.columns.sold')
        unknown_status_case = f"WHEN NOT {has_status(*known_statuses)} THEN error('\"' || {status_text} || {remedy}) "
    roles = {
        "price": f"if({has_no_price}, NULL, {cpm})",
        # A rendered bid without a price is marked as sold, so that its row is rejected.
        "sold": f"CASE WHEN {is_won} AND {cpm} IS NULL THEN 1 WHEN {has_no_price} OR {is_rejected} THEN 0 "
        f"{unknown_status_case}WHEN {is_won} THEN 1 END",
        **_build_floor_roles(fields, config),
    }
    bid_status = (
        f"CASE WHEN {is_empty} OR {is_rejected} THEN NULL "
        f"WHEN {is_won} THEN if({is_deal}, '{BidStatus.PREEMPTED}', '{BidStatus.WON}') "
        f"WHEN NOT {is_deal} AND {cpm} >= {roles['floor']} THEN '{BidStatus.ELIGIBLE}' END"
    )
    return roles, bid_status, [status, is_won, is_empty, is_rejected, has_no_price, fields.build_flag_sql("skipped")]


def _build_floor_roles(fields: _Fields, config: LogConfig) -> dict[str, str]:
    """Return SQL for the "floor" role in the row's currency, and for "currency" if floors may need conversion."""
    floor_column = fields.find_column(*_FLOOR_FIELDS)
    if floor_column is None:
        return {"floor": "0"}
    floor = quote_identifier(floor_column)
    roles = {}
    rates = get_exchange_rates(config)
    if fields.find_column("floorcurrency") or config.exchange_rates:
        default_currency = quote_literal(config.currency) if config.exchange_rates and config.currency else "NULL"
        floor_currency = f"coalesce(upper({fields.build_text_sql('floorcurrency')}), {default_currency})"
        roles["currency"] = row_currency = f"coalesce(upper({fields.build_text_sql('currency')}), {floor_currency})"
        rate_cases = "".join(f" WHEN {quote_literal(code)} THEN {rate!r}::DOUBLE" for code, rate in rates.items())
        ratio = f"CASE {floor_currency}{rate_cases} END / CASE {row_currency}{rate_cases} END" if rates else "NULL"
        message = (
            f"'a floor is in ' || {floor_currency} || ' and its bid in ' || {row_currency} || "
            "'. Set log.currency, and give the other currency in log.exchange_rates'"
        )
        floor = (
            f"CASE WHEN {floor} > 0 AND {floor_currency} <> {row_currency} "
            f"THEN if(({ratio}) IS NULL, error({message}), {floor} * ({ratio})) ELSE {floor} END"
        )
    return roles | {"floor": f"if({fields.build_flag_sql('skipped')}, 0, coalesce({floor}, 0))"}
