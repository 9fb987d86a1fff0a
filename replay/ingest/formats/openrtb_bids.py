"""Reads the floor and the bids of each impression from OpenRTB objects, as real serializers write them.

A null is an absent member, a number may be written as text, and an id may be written as a number.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from bidreplay.replay.ingest.formats.json_fields import JsonObject
from bidreplay.replay.ingest.formats.openrtb_fields import get_nested

_DEFAULT_CURRENCY = "USD"


class InvalidRequestError(ValueError):
    """A bid request cannot be replayed. The message is the rejection reason, so it quotes no value."""


class Amount(NamedTuple):
    """A bid or a floor."""

    cpm: float
    currency: str
    deal_id: str | None = None


def parse_number(value: Any, name: str) -> float:
    """Return a JSON number or the number that a string holds. Null and an empty string are 0."""
    if type(value) in {int, float}:
        return value  # type: ignore[no-any-return]
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(value or 0)):
            return number
    raise InvalidRequestError(f"not valid OpenRTB: {name} is not a number")


def parse_id(value: Any, name: str) -> str:
    """Return an id as text, so that 1, 1.0 and "1" are equal."""
    if type(value) is str:
        return value
    if type(value) not in {int, float}:
        raise InvalidRequestError(f"not valid OpenRTB: {name} is missing")
    return str(value).removesuffix(".0")


def parse_objects(value: Any, name: str) -> list[JsonObject]:
    """Return the objects in an array. A single object counts as an array of one, and null as an empty array."""
    objects = [element for element in (value if type(value) is list else [value]) if element]
    if any(type(element) is not dict for element in objects):
        raise InvalidRequestError(f"not valid OpenRTB: {name} must hold objects")
    return objects


def collect_bids(responses: Any) -> dict[str, list[Amount]]:
    """Return the bids of one BidResponse or of a list of them, by impression id."""
    bids_by_impression = defaultdict(list)
    for response in parse_objects(responses, "response"):
        currency = _parse_currency(response.get("cur"))
        for seat in parse_objects(response.get("seatbid"), "seatbid"):
            for bid in parse_objects(seat.get("bid"), "seatbid.bid"):
                if bid.get("price") is None:
                    raise InvalidRequestError("not valid OpenRTB: bid.price is missing")
                deal_id = parse_id(bid["dealid"], "bid.dealid") if bid.get("dealid") else None
                amount = Amount(parse_number(bid["price"], "bid.price"), currency, deal_id)
                bids_by_impression[parse_id(bid.get("impid"), "bid.impid")].append(amount)
    return bids_by_impression


def derive_auction_fields(
    impression: JsonObject, bids: Sequence[Amount] | None, exchange_rates: Mapping[str, float]
) -> JsonObject | None:
    """Return the floor, the currency and the outcome of an impression, or None if it had no open auction.

    Args:
        impression: The Imp object.
        bids: The impression's bids, or None if the record has no outcome.
        exchange_rates: The value of each currency in a common one. Amounts in different currencies need it.
    """
    if parse_number(get_nested(impression, "pmp", "private_auction"), "pmp.private_auction"):
        return None
    floor = _parse_floor(impression)
    open_bids = [bid for bid in bids or () if bid.deal_id is None]
    deal_bids = _select_valid_deal_bids(impression, bids or (), exchange_rates)
    amounts = [*open_bids, *deal_bids, floor] if floor.cpm else [*open_bids, *deal_bids]
    if deal_bids and not open_bids:
        return None
    currencies = sorted({amount.currency for amount in amounts})
    if len(currencies) > 1:
        if not exchange_rates.keys() >= set(currencies):
            raise InvalidRequestError(
                "the bids and the floor of an impression are in different currencies; set log.currency, and give "
                "the other currencies in log.exchange_rates"
            )
        floor, *_ = _convert([floor], currencies[0], exchange_rates)
        open_bids = _convert(open_bids, currencies[0], exchange_rates)
        deal_bids = _convert(deal_bids, currencies[0], exchange_rates)

    fields: JsonObject = {"floor": floor.cpm, "currency": currencies[0] if currencies else None}
    if bids is None:
        return fields
    if not open_bids:
        return fields | {"sold": False, "price": None, "second": None}
    top_price, second_price, *_ = [*sorted((bid.cpm for bid in open_bids), reverse=True), 0]
    if any(bid.cpm >= top_price or top_price < floor.cpm for bid in deal_bids):
        return None
    # A top bid below the floor reveals the price, but not whether the floor was enforced.
    return fields | {"sold": None if top_price < floor.cpm else True, "price": top_price, "second": second_price}


def _parse_currency(value: Any) -> str:
    return str(value or _DEFAULT_CURRENCY).upper()


def _parse_floor(holder: JsonObject) -> Amount:
    return Amount(parse_number(holder.get("bidfloor"), "bidfloor"), _parse_currency(holder.get("bidfloorcur")))


def _select_valid_deal_bids(
    impression: JsonObject, bids: Sequence[Amount], exchange_rates: Mapping[str, float]
) -> list[Amount]:
    """Return the deal bids that are not known to be below the floor of their deal."""
    deal_bids = [bid for bid in bids if bid.deal_id is not None]
    if not deal_bids:
        return []
    deals = parse_objects(get_nested(impression, "pmp", "deals"), "pmp.deals")
    floors = {parse_id(deal.get("id"), "deal.id"): _parse_floor(deal) for deal in deals}
    valid_bids = []
    for bid in deal_bids:
        [floor] = _convert([floors.get(bid.deal_id or "", bid)], bid.currency, exchange_rates)
        if floor.currency != bid.currency or bid.cpm >= floor.cpm:
            valid_bids.append(bid)
    return valid_bids


def _convert(amounts: Sequence[Amount], currency: str, rates: Mapping[str, float]) -> list[Amount]:
    """Convert each amount for which `rates` allows it."""
    return [
        Amount(amount.cpm * (rates[amount.currency] / rates[currency]), currency, amount.deal_id)
        if rates.keys() >= {amount.currency, currency}
        else amount
        for amount in amounts
    ]
