"""Derives the columns `won` or `sold`, `click` and `price` from the notices that were joined to a log."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.formats.base import LogFile, RowBlock

_MIN_BID_COLUMNS = (
    *("min_bid_to_win", "minimum_bid_to_win", "min_to_win", "auction_min_to_win"),
    *("minbidtowin", "minimumbidtowin", "mintowin"),
)
_CLEARING_PRICE_COLUMNS = ("price", "auction_price", "clearing_price", "win_price", "winning_price")
PRICE_COLUMNS = (*_MIN_BID_COLUMNS, *_CLEARING_PRICE_COLUMNS)
"""The columns of a win or loss notice that can give the price."""
_MISSING_PRICE_PATTERN = r"^(\$\{.*\}|na|n/a|null|none|\\n|-)?$"
"""An exchange that does not support a macro such as ${AUCTION_MIN_TO_WIN} may leave it unexpanded."""
_UNDISCLOSED_PRICE_PATTERN = rf"{_MISSING_PRICE_PATTERN}|^(0|-1)([.,]0+)?$"


def add_notice_roles(file: LogFile, experiment: Experiment) -> LogFile:
    """Return `file` with a column for each unmapped role that its notices supply. It replaces one of the same name."""
    sources = find_role_sources(file, experiment)
    if not sources:
        return file
    columns = list(dict.fromkeys([*file.columns, *sources]))
    return replace(file, columns=columns, read_blocks=partial(_read_blocks, file, sources))


def find_role_sources(file: LogFile, experiment: Experiment) -> dict[str, list[str]]:
    """Return the columns of `file` from which each unmapped role that its notices supply is derived."""
    config = experiment.log
    notice_columns = file.outcome_columns
    roles = {*file.columns, *config.columns}
    has_buyer_bids = "bid" in config.columns or ("bid" in roles and not file.get_group_by(config))
    if "losses" in notice_columns and "wins" not in notice_columns and not roles & {"won", "sold"}:
        raise InputError(
            f'{file.path} has loss notices, but nothing says which bids won. Set log.wins, or map the role "won".'
        )
    sources = {}
    if "wins" in notice_columns:
        sources["won" if has_buyer_bids else "sold"] = ["wins"]
    if "clicks" in notice_columns:
        sources["click"] = ["clicks"]
    is_first_price = (experiment.auction.type or file.auction) == "first-price"
    price_sources = _select_price_sources(file, has_buyer_bids=has_buyer_bids, is_first_price=is_first_price)
    if notice_columns.intersection(price_sources):
        sources["price"] = price_sources
    return {role: names for role, names in sources.items() if role not in config.columns}


def derive_columns(rows: pa.Table, sources: Mapping[str, Sequence[str]], columns: Sequence[str]) -> pa.Table:
    """Return `columns`, of which the roles in `sources` are derived and the others are copied from `rows`."""
    output_columns = {}
    for name in columns:
        if name == "price" and name in sources:
            output_columns[name] = pc.coalesce(*(_read_prices(rows, source) for source in sources[name]))
        else:
            output_columns[name] = rows[sources.get(name, [name])[0]]
    return pa.table(output_columns)


def _select_price_sources(file: LogFile, *, has_buyer_bids: bool, is_first_price: bool) -> list[str]:
    """Return the columns that can give the price, in order of preference."""
    clearing_prices = ["price", *(f"wins.{name}" for name in _CLEARING_PRICE_COLUMNS)]
    min_bids = [f"{notice_type}.{name}" for notice_type in ("wins", "losses") for name in _MIN_BID_COLUMNS]
    if not has_buyer_bids:
        min_bids = []
    # A first-price winner pays its own bid, so only the minimum bid to win reveals the competition.
    names = [*min_bids, *clearing_prices] if is_first_price else [*clearing_prices, *min_bids]
    names += [f"losses.{name}" for name in _CLEARING_PRICE_COLUMNS]
    return [name for name in names if name in file.columns]


def _read_blocks(file: LogFile, sources: Mapping[str, Sequence[str]], columns: Sequence[str]) -> Iterator[RowBlock]:
    input_columns = dict.fromkeys(source for name in columns for source in sources.get(name, [name]))
    for block in file.read_blocks(list(input_columns)):
        yield block.with_rows(derive_columns(block.rows, sources, columns))


def _read_prices(rows: pa.Table, name: str) -> pa.ChunkedArray:
    prices = rows[name].cast(pa.string())
    if prices.null_count == len(prices):
        return prices
    # A win can clear at 0, but a minimum bid of 0 means that the exchange withheld it.
    is_min_bid = name.partition(".")[2] in _MIN_BID_COLUMNS
    pattern = _UNDISCLOSED_PRICE_PATTERN if is_min_bid else _MISSING_PRICE_PATTERN
    return pc.if_else(pc.match_substring_regex(prices, pattern, ignore_case=True), None, prices)
