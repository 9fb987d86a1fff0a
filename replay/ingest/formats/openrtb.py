"""Expands an OpenRTB 2.6 bid request and its outcome into one event record per impression.

OpenRTB defines no log format. Here a record is a BidRequest, or holds one in `request`. The outcome is in `response`
(a BidResponse, or null for no bid) or in `responses` (a list of them). Prebid Server's analytics log has this shape.

Records are read as dictionaries. `msgspec` structs are no faster and add code, because any field of a request can be a
column, so the dictionaries are needed as well.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.byte_search import contains_bytes
from bidreplay.engine.core.columns import HOUR_COLUMN
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.formats.base import LogFile, get_exchange_rates
from bidreplay.replay.ingest.formats.json_bulk import MAX_RECORD_BYTES, MIN_BULK_RECORDS, PackedRecords, pack_records
from bidreplay.replay.ingest.formats.json_codec import DiscardedRecord, JsonRecord, parse_json
from bidreplay.replay.ingest.formats.json_fields import JsonObject
from bidreplay.replay.ingest.formats.openrtb_bids import (
    InvalidRequestError,
    collect_bids,
    derive_auction_fields,
    parse_id,
    parse_number,
    parse_objects,
)
from bidreplay.replay.ingest.formats.openrtb_fields import derive_impression_fields, derive_request_fields, get_nested

MAX_IMPRESSIONS = 100

_MAX_EXPANDED_BYTES = 20 * MAX_RECORD_BYTES
"""Every impression repeats its request, so the product of a record's size and impression count is limited too."""
_EXPANSION_LOCK = threading.Lock()
"""Expansion holds the GIL, so more threads would only multiply the memory of the parsed requests."""
_FIRST_PRICE_CODE = 1
_SECOND_PRICE_CODE = 2
_AUCTION_TYPES_BY_CODE: dict[float, str] = {_FIRST_PRICE_CODE: "first-price", _SECOND_PRICE_CODE: "second-price"}
_REQUEST_KEYS = ("request", "bidrequest", "bid_request")
_RESPONSE_KEYS = ("responses", "response", "auctionresponse", "bidresponse", "bid_response")
_ENVELOPE_KEYS = frozenset({*_REQUEST_KEYS, *_RESPONSE_KEYS})
_SERVER_AUCTION_TYPES = ("/openrtb2/auction", "/openrtb2/amp", "/openrtb2/video")
"""The values of `type` that mark an auction in Prebid Server's analytics log."""
_SERVER_OTHER_TYPES = ("/cookie_sync", "/set_uid", "/event")
"""The values of `type` that mark other calls in Prebid Server's analytics log."""
_SERVER_RECORD_PREFIXES = (b'{"type":"/', b'{"type": "/')
_SERVER_OMITTED_KEYS = frozenset({"account", "hookexecutionoutcome", "videoresponse", "amptargetingvalues"})
_OUTCOME_COLUMNS = ("sold", "price", "second")
_FEATURES = {
    "user": ["device.geo.country", "device.geo.region", "device.os", "device.devicetype", "device.connectiontype"],
    "placement": ["ad_unit", "size", "media_type", "imp.banner.pos", "imp.instl"],
    "page": ["domain", "app.bundle", "site.page"],
    "context": [HOUR_COLUMN],
}


@dataclass(frozen=True)
class ExpandedRecords:
    """Records in which each bid request has been replaced by its impressions."""

    records: Sequence[JsonRecord]
    source_indices: Array
    """For each record, the index of the input record that it came from. Shape (record_count,)."""


@dataclass
class OpenRtbSample:
    """The evidence about a file's format in its first expanded records."""

    impression_counts: dict[str, int] = field(default_factory=dict)
    """The number of impressions by auction type."""
    has_discarded_requests: bool = False

    def add_records(self, records: Sequence[JsonRecord]) -> None:
        for record in records:
            if type(record) is dict:
                auction_type = record["auction_type"]
                self.impression_counts[auction_type] = self.impression_counts.get(auction_type, 0) + 1
            elif type(record) is DiscardedRecord:
                self.has_discarded_requests = True

    def apply_defaults(self, file: LogFile) -> LogFile:
        """Add the default features and the most common auction type to a file of bid requests."""
        counts = self.impression_counts
        if not counts and not self.has_discarded_requests:
            return file
        if not counts:  # The columns let the file be read, so that its rejection reasons are reported.
            file = replace(file, columns=list(dict.fromkeys([*file.columns, "floor", *_OUTCOME_COLUMNS])))
        is_first_price = 2 * counts.get("first-price", 0) >= sum(counts.values())
        auction: AuctionType = "first-price" if is_first_price else "second-price"
        available_columns = set(file.columns)
        if available_columns & {"time", "timestamp"}:
            available_columns.add(HOUR_COLUMN)
        features = {group: [name for name in names if name in available_columns] for group, names in _FEATURES.items()}
        return replace(file, auction=auction, features=features, format="OpenRTB 2.6")


def expand_impressions(records: Sequence[JsonRecord], config: LogConfig | None = None) -> ExpandedRecords:
    """Replace each bid request with one parsed record per impression. Other records are passed through unchanged.

    A request or an impression that cannot be replayed becomes a `DiscardedRecord`. `config` gives the exchange rates.
    """
    if len(records) >= MIN_BULK_RECORDS and (packed_records := pack_records(records)) is not None:
        records = packed_records
    if not _may_contain_requests(records):
        return ExpandedRecords(records, np.arange(len(records)))
    with _EXPANSION_LOCK:
        return _expand_requests(records, config)


def _expand_requests(records: Sequence[JsonRecord], config: LogConfig | None) -> ExpandedRecords:
    candidates = {
        index: text
        for index, text in enumerate(records)
        if type(text) is bytes and (b'"imp"' in text or text.startswith(_SERVER_RECORD_PREFIXES))
    }
    exchange_rates = get_exchange_rates(config) if config else {}
    reads_outcomes = config is None or config.reads_outcomes
    documents = parse_json(list(candidates.values()))
    expansions: list[Sequence[JsonRecord]] = [[record] for record in records]
    for (index, text), document in zip(candidates.items(), documents, strict=True):
        if type(document) is dict:
            try:
                expansions[index] = list(_expand_record(document, text, exchange_rates, reads_outcomes))
            except InvalidRequestError as error:
                expansions[index] = [DiscardedRecord(text, str(error))]
    source_indices = np.repeat(np.arange(len(records)), list(map(len, expansions)))
    return ExpandedRecords([record for expansion in expansions for record in expansion], source_indices)


def _may_contain_requests(records: Sequence[JsonRecord]) -> bool:
    """Search the text of all records at once, so that plain events are not parsed twice."""
    if isinstance(records, PackedRecords):
        data = records.text
    else:
        data = memoryview(b"".join([record for record in records if type(record) is bytes]))
    return contains_bytes(data, b'imp"') or contains_bytes(data, b'{"type":')


def _expand_record(
    document: JsonObject, text: bytes, exchange_rates: Mapping[str, float], reads_outcomes: bool
) -> Iterator[JsonRecord]:
    envelope = {key.lower(): value for key, value in document.items()}
    request = next((envelope[key] for key in _REQUEST_KEYS if type(envelope.get(key)) is dict), document)
    is_server_auction = envelope.get("type") in _SERVER_AUCTION_TYPES
    has_failed = is_server_auction and (envelope.get("status") or 200) not in (200, 204)
    if has_failed or envelope.get("type") in _SERVER_OTHER_TYPES:
        yield DiscardedRecord(text)
        return
    response_keys = [key for key in _RESPONSE_KEYS if key in envelope and reads_outcomes]
    # A plain event may also have an object or a count named `imp`.
    is_wrapped_request = request is not document and "imp" in request and (response_keys or not reads_outcomes)
    if not (is_wrapped_request or is_server_auction or (type(request.get("imp")) is list and "id" in request)):
        yield text
        return
    if parse_number(request.get("test"), "test"):
        yield DiscardedRecord(text)
        return

    impressions = _parse_impressions(request, len(text))
    bids = collect_bids(next((envelope[key] for key in response_keys if envelope[key]), None))
    if bids and bids.keys().isdisjoint(impression_id for impression_id, _ in impressions):
        raise InvalidRequestError("not valid OpenRTB: no bid.impid is the id of an impression")
    request_id = parse_id(request.get("id"), "the id of the request")
    shared_fields = _collect_shared_fields(document, request, is_server_auction=is_server_auction)
    for impression_id, impression in impressions:
        try:
            impression_bids = bids.get(impression_id, []) if response_keys else None
            auction_fields = derive_auction_fields(impression, impression_bids, exchange_rates)
            _check_multiplier(impression)
        except InvalidRequestError as error:
            yield DiscardedRecord(text, str(error))
            continue
        if auction_fields is None:
            yield DiscardedRecord(text)
        else:
            identity = {"imp": impression, "id": f"{request_id}/{impression_id}"}
            yield shared_fields | identity | derive_impression_fields(impression) | auction_fields


def _parse_impressions(request: JsonObject, record_size: int) -> list[tuple[str, JsonObject]]:
    impressions = parse_objects(request.get("imp"), "imp")
    if not impressions:
        raise InvalidRequestError("not valid OpenRTB: imp is empty")
    if len(impressions) > MAX_IMPRESSIONS:
        raise InvalidRequestError(f"the bid request has over {MAX_IMPRESSIONS} impressions; split it")
    if record_size * len(impressions) > _MAX_EXPANDED_BYTES:
        raise InvalidRequestError(
            f"the size of the bid request times its impression count is over {_MAX_EXPANDED_BYTES:,} bytes; split it"
        )
    return [(parse_id(impression.get("id"), "imp.id"), impression) for impression in impressions]


def _collect_shared_fields(document: JsonObject, request: JsonObject, *, is_server_auction: bool) -> JsonObject:
    omitted_keys = _ENVELOPE_KEYS | _SERVER_OMITTED_KEYS if is_server_auction else _ENVELOPE_KEYS
    fields = {name: value for name, value in (document | request).items() if name.lower() not in omitted_keys}
    for name, value in derive_request_fields(request).items():
        if fields.get(name) is None or (name == "domain" and value):
            fields[name] = value
    if is_server_auction:
        fields.setdefault("time", document.get("StartTime"))
    # Prebid Server runs first-price auctions. Go serializes an absent `at` as 0.
    default_code = _FIRST_PRICE_CODE if is_server_auction else _SECOND_PRICE_CODE
    fields["auction_type"] = _AUCTION_TYPES_BY_CODE.get(parse_number(request.get("at"), "at") or default_code, "other")
    return fields


def _check_multiplier(impression: JsonObject) -> None:
    quantity: Any = impression.get("qty") or get_nested(impression, "ext", "qty")
    if quantity and parse_number(get_nested(quantity, "multiplier"), "qty.multiplier") not in {0, 1}:
        raise InvalidRequestError(
            "imp.qty.multiplier is not 1, but an event is one impression; to count each play once, remove the "
            "multipliers with jq -c 'del(..|.qty?)' FILE > log.jsonl"
        )
