"""The interface of a log format: a file's columns and defaults, and its rows in blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.core.arrays import Array, Mask
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import LogConfig

MAX_COLUMNS = 2000


class BidStatus(StrEnum):
    """What a bid's row says about its auction. Every status but `WON` matters only if no bid of the auction won."""

    WON = "won"
    PREEMPTED = "preempted"
    """A deal or a line item took the impression, so the auction is filtered."""
    BLOCKED = "blocked"
    """The bid was refused for a reason other than the logged floor, so the auction sells under no floor."""
    UNDER_FLOOR = "under floor"
    """The bid was below a floor, which the log may not state."""
    ELIGIBLE = "eligible"
    """The bid was valid. If the log records wins, it counts as `BLOCKED`; otherwise the highest such bid won."""


class RejectedRow(NamedTuple):
    """A row that cannot be replayed, with its line number and its original text."""

    line_number: int
    reason: str
    text: str


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows of a file or topic, split into columns but not yet validated."""

    rows: pa.Table
    line_numbers: Array
    """The 1-based line of each row, or its row number in a file that has no lines. Shape (row_count,)."""
    get_row_text: Callable[[int], str]
    """Returns the original text of a row, given its index in `rows`."""
    rejected: list[RejectedRow]
    """The rows that were rejected before validation, such as lines that cannot be split into columns."""
    read_fraction: float
    """The fraction of the file that has been read, from 0 to 1."""
    filtered_count: int = 0
    """The number of records that the format itself filtered, such as test requests. They are not in `rows`."""

    def with_rows(self, rows: pa.Table) -> RowBlock:
        """Return the block with other columns for the same rows."""
        return replace(self, rows=rows)

    def drop_rows(self, row_mask: Mask, reason: str | None = None) -> RowBlock:
        """Return the block without the rows in `row_mask`. If `reason` is given, they are added to `rejected`."""
        if not row_mask.any():
            return self
        rejected = list(self.rejected)
        if reason is not None:
            rejected += self.create_rejections(row_mask, reason)
        remaining_indices = np.flatnonzero(~row_mask)
        return RowBlock(
            self.rows.take(remaining_indices),
            self.line_numbers[remaining_indices],
            lambda index: self.get_row_text(remaining_indices[index]),
            rejected,
            self.read_fraction,
            self.filtered_count,
        )

    def create_rejections(self, row_mask: Mask, reason: str) -> list[RejectedRow]:
        """Return a `RejectedRow` for each row in `row_mask`."""
        indices = np.flatnonzero(row_mask).tolist()
        return [RejectedRow(int(self.line_numbers[index]), reason, self.get_row_text(index)) for index in indices]


@dataclass(frozen=True)
class LogFile:
    """A file whose format has been detected."""

    path: Path
    columns: Sequence[str]
    """The column names, in lower case."""
    read_blocks: Callable[[Sequence[str]], Iterator[RowBlock]]
    """Reads the given columns of every row."""
    auction: AuctionType = "first-price"
    features: Mapping[str, Sequence[str]] | None = None
    """The default features by group, or None to select them automatically."""
    forbidden_features: frozenset[str] = field(default_factory=frozenset)
    """The columns that a publisher does not know before the auction."""
    outcome_columns: frozenset[str] = field(default_factory=frozenset)
    """The columns that nobody knows before the auction, whether or not they have a role."""
    metadata_columns: frozenset[str] = field(default_factory=frozenset)
    """The columns that describe a test or a deployment. Expressions can read them, but they are never features."""
    format: str = "delimited text"
    note: str | None = None
    """A caveat about the format, which is shown with the results."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """The defaults for `log.columns`."""
    where: str | None = None
    """A filter that applies in addition to `log.where`."""
    group_by: Sequence[str] = ()
    """The default for `log.group_by`."""
    numeric_columns: frozenset[str] = field(default_factory=frozenset)
    """The columns that expressions receive as numbers, however many of their values are invalid."""
    bid_status: str | None = None
    """If each row is a bid, an expression that gives its `BidStatus` or null."""
    is_always_sold: bool = False
    """True if the format itself supplies the column `sold`, which is true in every row."""
    shared_sql: Sequence[str] = ()
    """Parts that the format's expressions repeat, each after those that it contains. They must not fail on any row.

    They are evaluated once, because DuckDB shares no work between the branches of a CASE.
    """
    list_columns: frozenset[str] = field(default_factory=frozenset)
    """The columns that hold a list of values."""
    notice_files: Mapping[str, Sequence[LogFile]] = field(default_factory=dict)
    """The side files of the whole log, by notice type."""
    unjoined_file: LogFile | None = None
    """This file without the columns of its notices, or None if it has no side files."""

    @property
    def conversion_files(self) -> Sequence[LogFile]:
        """The side files that are not joined to rows, but attributed once the log's events are in time order."""
        return self.notice_files.get("conversions", ())

    def get_group_by(self, config: LogConfig) -> list[str]:
        """Return the columns that identify the auction if each row is a bid, or else an empty list."""
        return [normalize_name(name) for name in (self.group_by if config.group_by is None else config.group_by)]


def get_exchange_rates(config: LogConfig) -> dict[str, float]:
    """Return the value of each known currency in `log.currency`, including that currency itself."""
    return {**config.exchange_rates, config.currency: 1.0} if config.currency else {}


def normalize_name(name: str) -> str:
    """Return the form in which column names are compared: lower case, without surrounding whitespace."""
    return name.strip().lower()


def normalize_column_names(path: Path, header: Sequence[str]) -> list[str]:
    """Normalize and validate the names in the header of `path`. An empty name in column 3 becomes "column3"."""
    names = [normalize_name(name) or f"column{number}" for number, name in enumerate(header, 1)]
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(names)} columns, and the limit is {MAX_COLUMNS}. Export fewer columns.")
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f'{path} has two columns named "{duplicates[0]}". Rename or remove one.')
    return names
