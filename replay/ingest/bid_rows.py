"""Recognizes a log of no known format that has one row for each bid, so that its rows are grouped into auctions."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.formats.base import LogFile, normalize_name

_MAX_SAMPLE_ROWS = 500_000
# The patterns match column names without their punctuation, in order of preference.
_BIDDER_PATTERNS = (r"(bidder|buyer|seat|dsp|ssp|partner|demandpartner|adapter)(code|name|id)?",)
_AUCTION_ID_PATTERNS = (r"auction(id|uuid|key)?", r"(bid|ad)?(request|req)id", r"(transaction|impression)id")
_PAGE_VIEW_PATTERNS = (r"(visit|pageview|pageload)(id)?",)
_SLOT_PATTERNS = (r"(adunit|adslot|gptslot|slot|placement|tag|div|imp|impression)(code|id|name|path)?",)
_TIME_PATTERNS = (r"(event)?(time|timestamp)|ts",)
_MIN_COMPETING_SHARE = 0.2
"""The share of rows that must share an auction id with another bidder's row. Ids also repeat by accident."""
_MIN_COMPETING_SHARE_WITHOUT_ID = 0.5
_MAX_REPEATED_BIDDER_SHARE = 0.01
"""The maximum share of rows that repeat a key's bidder. Sales that share a time by chance often repeat one."""


def group_bid_rows(files: list[LogFile], config: LogConfig) -> list[LogFile]:
    """Set the default of `log.group_by` for `files` if several bidders have a row for the same auction."""
    first_file = files[0]
    if config.group_by is not None or first_file.group_by or first_file.features is not None:
        return files
    columns = [name for name in first_file.columns if all(name in file.columns for file in files)]
    bidder_columns = _find_column(columns, _BIDDER_PATTERNS)
    if not bidder_columns:
        return files
    key = _find_auction_key(files, columns, bidder_columns[0], config)
    if not key:
        return files
    note = (
        f"Each row is a bid, so rows with the same {' and '.join(key)} were grouped into one auction. "
        "To group by other columns, set log.group_by."
    )
    return [
        replace(file, group_by=key, note=note, outcome_columns=file.outcome_columns.union(bidder_columns))
        for file in files
    ]


def _find_auction_key(files: Sequence[LogFile], columns: Sequence[str], bidder: str, config: LogConfig) -> list[str]:
    mapped_columns = {
        role: [name] for role, text in config.columns.items() if (name := normalize_name(text)) in columns
    }
    slot = _find_column(columns, _SLOT_PATTERNS)
    time = mapped_columns.get("time") or _find_column(columns, _TIME_PATTERNS)
    if auction_id := _find_column(columns, _AUCTION_ID_PATTERNS) or mapped_columns.get("id"):
        key, min_competing_share, max_repeated_share = [*auction_id, *slot], _MIN_COMPETING_SHARE, 1.0
    elif page_view := _find_column(columns, _PAGE_VIEW_PATTERNS):
        key = [*page_view, *(slot or _find_column(columns, ["size"])), *time]
        min_competing_share, max_repeated_share = _MIN_COMPETING_SHARE_WITHOUT_ID, 1.0
    elif "id" in columns:
        key, min_competing_share, max_repeated_share = ["id", *slot], _MIN_COMPETING_SHARE, 1.0
    elif time and slot:
        key = [*time, *slot]
        min_competing_share, max_repeated_share = _MIN_COMPETING_SHARE_WITHOUT_ID, _MAX_REPEATED_BIDDER_SHARE
    else:
        return []
    key = list(dict.fromkeys(key))
    competing_share, repeated_share = _measure_competition(_read_sample(files, [*key, bidder]), key, bidder)
    return key if competing_share >= min_competing_share and repeated_share <= max_repeated_share else []


def _find_column(columns: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the first column that matches `patterns` as a one-element list, or an empty list."""
    matches = (name for pattern in patterns for name in columns if re.fullmatch(pattern, re.sub("[^a-z]", "", name)))
    return list(matches)[:1]


def _read_sample(files: Sequence[LogFile], columns: Sequence[str]) -> pa.Table:
    schema = pa.schema((name, pa.string()) for name in dict.fromkeys(columns))
    sample = schema.empty_table()
    for file in files:
        for block in file.read_blocks(schema.names):
            sample = pa.concat_tables([sample, block.rows.cast(schema)])
            if len(sample) >= _MAX_SAMPLE_ROWS:
                return sample[:_MAX_SAMPLE_ROWS]
    return sample


def _measure_competition(sample: pa.Table, key: list[str], bidder: str) -> tuple[float, float]:
    """Return the share of rows whose key has several bidders, and the share that repeat a key's bidder."""
    sample = sample.drop_null()
    if not len(sample):
        return 0, 0
    groups = sample.group_by(key).aggregate([(bidder, "count"), (bidder, "count_distinct")])
    row_counts = groups[f"{bidder}_count"].to_numpy()
    bidder_counts = groups[f"{bidder}_count_distinct"].to_numpy()
    return row_counts[bidder_counts > 1].sum() / len(sample), (row_counts - bidder_counts).sum() / len(sample)
