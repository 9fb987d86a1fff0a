"""Joins side files of win, loss or click notices to a log by id. A notice applies to one auction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array, Mask
from bidreplay.engine.core.money import MISSING
from bidreplay.engine.errors import InputError
from bidreplay.replay.ingest.formats.base import LogFile, RowBlock
from bidreplay.replay.ingest.hashing import hash_strings
from bidreplay.replay.ingest.rounded_numbers import check_keys_are_not_rounded

_WIN_FLAG_COLUMNS = ("won", "win", "sold")
FLAG_COLUMNS = {
    "wins": _WIN_FLAG_COLUMNS,
    "losses": (),
    "clicks": ("click", "clicked", "clicks"),
    "conversions": ("conversion", "converted", "conversions"),
}
"""A row of a side file reports a win, a click or a conversion only if none of these columns is false or null."""
_FALSE_PATTERN = r"^(0(\.0+)?|f|false|n|no|na|n/a|null|none|\\n|-)?$"


@dataclass(frozen=True)
class JoinKeys:
    """The columns of a log that decide which row receives a notice."""

    id: str
    group_by: Sequence[str] = ()
    """The columns that identify an auction, if each row is a bid. All of an auction's rows share its notice."""
    required: Sequence[str] = ()
    """A row can receive a notice only if none of these columns is null, zero or false."""
    excluded: Sequence[str] = ()
    """A row cannot receive a notice if one of these flags is true."""


@dataclass(frozen=True)
class NoticeIndex:
    """Decides which row receives which notice, for side files and live topics alike.

    If auctions share an id, the first of them receives the first distinct notice, and so on.
    """

    notices: pa.Table
    """Text columns, of which the first is the id."""
    is_positive: Mask
    """False for a notice whose flag denies the win or click."""
    order: Array
    """The indices of the distinct notices, by the hash of their id. Those that are not positive follow the others."""
    hashes: Array
    """The sorted distinct hashes of the ids."""
    offsets: Array
    """The range of `order` that each hash has, shape (len(hashes) + 1,)."""

    @classmethod
    def from_notices(cls, notices: pa.Table, is_positive: Mask) -> Self:
        id_hashes = hash_strings(notices.column(0))
        _, distinct_indices = np.unique(hash_strings(*notices.columns), return_index=True)
        sort_keys = (distinct_indices, ~is_positive[distinct_indices], id_hashes[distinct_indices])
        order = distinct_indices[np.lexsort(sort_keys)]
        hashes, offsets = np.unique(id_hashes[order], return_index=True)
        return cls(notices, is_positive, order, hashes, np.append(offsets, len(order)))

    def create_claims(self) -> Array:
        """Return the initial claim of each id: the number of rows that have had it, or the hash of its auction."""
        return np.zeros(len(self.hashes), np.uint64)

    def assign_notices(self, rows: pa.Table, keys: JoinKeys, claims: Array) -> tuple[Array, bool]:
        """Assign the notices to `rows`, which follow the rows that made `claims`, and update `claims`.

        Returns:
            The index of each row's notice or `MISSING`, and whether any row has the id of a notice.
        """
        id_indices, is_known = self._look_up_ids(rows[keys.id])
        row_indices = np.flatnonzero(is_known)[_find_eligible(rows, keys, is_known)]
        row_indices = row_indices[np.argsort(id_indices[row_indices], kind="stable")]
        sorted_ids = id_indices[row_indices]
        first_rows = sorted_ids.searchsorted(sorted_ids)
        ranks = self.offsets[sorted_ids]
        if keys.group_by:
            auction_hashes = hash_strings(*(to_trimmed_strings(rows[name]) for name in keys.group_by))
            auction_hashes = auction_hashes[row_indices]
            claims[sorted_ids] = np.where(claims[sorted_ids] == 0, auction_hashes[first_rows], claims[sorted_ids])
            has_notice = claims[sorted_ids] == auction_hashes
        else:
            ranks += claims[sorted_ids].astype(np.int64) + np.arange(len(sorted_ids)) - first_rows
            np.add.at(claims, sorted_ids, np.uint64(1))
            has_notice = ranks < self.offsets[sorted_ids + 1]
        notice_indices = np.full(len(rows), MISSING)
        notice_indices[row_indices[has_notice]] = self.order[ranks[has_notice]]
        return notice_indices, bool(is_known.any())

    def take_columns(self, notice_indices: Array) -> pa.Table:
        """Return the notices at `notice_indices`, with the id replaced by whether the row has a positive notice."""
        is_assigned = notice_indices != MISSING
        is_positive = np.zeros(len(notice_indices), bool)
        is_positive[is_assigned] = self.is_positive[notice_indices[is_assigned]]
        matches = self.notices.take(pa.array(notice_indices, mask=~is_assigned))
        return matches.set_column(0, matches.column_names[0], pa.array(is_positive))

    def _look_up_ids(self, column: pa.ChunkedArray) -> tuple[Array, Mask]:
        """Return the index of each id in `hashes`, and whether it has a notice."""
        ids = to_trimmed_strings(column)
        id_indices = self.hashes.searchsorted(hash_strings(ids))
        first_ranks = pa.array(self.offsets[id_indices], mask=id_indices == len(self.hashes))
        first_ids = self.notices.column(0).take(pa.array(self.order).take(first_ranks))
        return id_indices, np.asarray(pc.equal(first_ids, ids).fill_null(False))


class NoticeJoiner:
    """Adds the notices of one type, "wins", "losses" or "clicks", to the files of a log. They are held in memory.

    For wins, the boolean column `wins` says whether a row won, and the notice's other columns are added as `wins.price`
    and so on.
    """

    def __init__(self, notice_type: str, notice_files: Sequence[LogFile], keys: JoinKeys) -> None:
        self._notice_type = notice_type
        self._notice_files = notice_files
        self._keys = keys
        # None marks a log file that has not been read yet.
        self._has_match_by_path: dict[Path, bool | None] = {}
        # The claims that were made in the files before the one at this index, by id.
        self._claims_by_file_index: dict[int, Array] = {}

    def join_to(self, log_file: LogFile) -> LogFile:
        """Return `log_file` with the notice columns added. Call it for the log's files in reading order."""
        if self._keys.id not in log_file.columns:
            raise InputError(
                f'{log_file.path} has no column "{self._keys.id}" to join {self._notice_files[0].path} on. '
                "Set log.columns.id."
            )
        if duplicates := [name for name in self._joined_columns if name in log_file.columns]:
            raise InputError(
                f'{log_file.path} already has a column "{duplicates[0]}", which log.{self._notice_type} would add. '
                "Rename that column."
            )
        file_index = len(self._has_match_by_path)
        self._has_match_by_path[log_file.path] = None
        return replace(
            log_file,
            columns=[*log_file.columns, *self._joined_columns],
            read_blocks=partial(self._read_joined_blocks, log_file, file_index),
            outcome_columns=log_file.outcome_columns.union(self._joined_columns),
        )

    def _read_joined_blocks(self, log_file: LogFile, file_index: int, columns: Sequence[str]) -> Iterator[RowBlock]:
        keys = self._keys
        input_columns = dict.fromkeys([*columns, keys.id, *keys.group_by, *keys.required, *keys.excluded])
        index = self._index
        claims = self._claims_by_file_index.get(file_index, index.create_claims()).copy()
        has_match = False
        for block in log_file.read_blocks([name for name in input_columns if name in log_file.columns]):
            notice_indices, has_known_id = index.assign_notices(block.rows, keys, claims)
            has_match = has_match or has_known_id
            matches = index.take_columns(notice_indices)
            joined = {name: block.rows[name] if name in log_file.columns else matches[name] for name in columns}
            yield block.with_rows(pa.table(joined))
        self._claims_by_file_index = {file_index + 1: claims}
        self._has_match_by_path[log_file.path] = has_match
        if len(index.notices) and set(self._has_match_by_path.values()) == {False}:
            raise InputError(
                f'no id in {self._notice_files[0].path}, such as "{index.notices[self._notice_type][0]}", is in '
                f"{log_file.path}. Use the same id format in both files, or remove log.{self._notice_type}."
            )

    @cached_property
    def _payload_columns(self) -> list[str]:
        """The columns other than the id that any notice file has."""
        names = (name for file in self._notice_files for name in file.columns if name != self._find_id_column(file))
        return list(dict.fromkeys(names))

    @cached_property
    def _joined_columns(self) -> list[str]:
        return [self._notice_type, *(f"{self._notice_type}.{name}" for name in self._payload_columns)]

    def _find_id_column(self, notice_file: LogFile) -> str:
        for name in (self._keys.id, "id"):
            if name in notice_file.columns:
                return name
        raise InputError(
            f'{notice_file.path} has no column "{self._keys.id}" or "id" to join on. Rename its id column.'
        )

    @cached_property
    def _index(self) -> NoticeIndex:
        notices, is_positive = self._read_notices()
        return NoticeIndex.from_notices(notices.combine_chunks(), is_positive)

    def _read_notices(self) -> tuple[pa.Table, Mask]:
        """Return every row of the side files as text, and whether its flags confirm the notice."""
        schema = pa.schema((name, pa.large_string()) for name in self._joined_columns)
        tables = [schema.empty_table()]
        masks = [np.empty(0, bool)]
        for file in self._notice_files:
            names = [self._find_id_column(file), *self._payload_columns]
            for block in file.read_blocks([name for name in dict.fromkeys(names) if name in file.columns]):
                check_no_rejected_rows(file, block)
                check_keys_are_not_rounded(file, block, names[0])
                rows = block.rows
                nulls = pa.nulls(len(rows), pa.string())
                columns = [to_trimmed_strings(rows[name]) if name in file.columns else nulls for name in names]
                tables.append(pa.table(columns, schema.names).cast(schema))
                masks.append(find_positive_notices(self._notice_type, rows))
        return pa.concat_tables(tables), np.concatenate(masks)


def check_no_rejected_rows(file: LogFile, block: RowBlock) -> None:
    """Raise `InputError` if a line of a side file could not be read."""
    if block.rejected:
        line, reason, _ = block.rejected[0]
        raise InputError(f"{file.path}, line {line}: {reason}. Fix the line, so that no notice is lost.")


def find_positive_notices(notice_type: str, rows: pa.Table) -> Mask:
    """Return whether each of a side file's `rows` reports a win, click or conversion, which a flag may deny."""
    is_positive = np.ones(len(rows), bool)
    for name in set(FLAG_COLUMNS[notice_type]).intersection(rows.column_names):
        is_positive &= _is_truthy(rows[name])
    return is_positive


def _find_eligible(rows: pa.Table, keys: JoinKeys, row_mask: Mask) -> Mask:
    """Return whether each of the rows in `row_mask` can receive a notice."""
    is_eligible = np.ones(np.count_nonzero(row_mask), bool)
    for name in set(keys.required).intersection(rows.column_names):
        is_eligible &= _is_truthy(rows[name].filter(row_mask))
    for name in set(keys.excluded).intersection(rows.column_names):
        is_eligible &= ~_is_truthy(rows[name].filter(row_mask))
    return is_eligible


def _is_truthy(column: pa.ChunkedArray) -> Mask:
    if pa.types.is_boolean(column.type):
        return np.asarray(column.fill_null(False))
    is_false = pc.match_substring_regex(to_trimmed_strings(column), _FALSE_PATTERN, ignore_case=True)
    return ~np.asarray(is_false.fill_null(True))


def to_trimmed_strings(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.ascii_trim_whitespace(column.cast(pa.string()))
