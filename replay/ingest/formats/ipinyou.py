"""Reads the impression logs of the iPinYou competition (Liao et al., 2014), and joins their click files."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.columns import HOUR_COLUMN
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.formats.base import LogFile, RowBlock, normalize_name
from bidreplay.replay.ingest.formats.delimited_reader import DelimitedReader
from bidreplay.replay.ingest.formats.line_blocks import read_first_lines
from bidreplay.replay.ingest.hashing import hash_strings
from bidreplay.replay.ingest.parsers import combine_chunks

IMPRESSION_FILE_PREFIX = "imp."
SIDE_FILE_PREFIXES = ("clk.", "conv.", "bid.")
"""The files that are distributed with the impressions and are not replayed."""

CORE_COLUMNS = [
    *("id", "time", "log_type", "user", "user_agent", "ip", "region", "city", "exchange", "domain", "url"),
    *("anonymous_url", "slot", "width", "height", "visibility", "format", "floor", "creative", "bid"),
    *("price", "key_page", "advertiser", "tags"),
]
"""The columns that every layout has."""
_LAYOUTS_BY_WIDTH = {
    24: CORE_COLUMNS,
    26: [*CORE_COLUMNS, "click", "conversion"],
    27: ["click", "weekday", "logged_hour", *CORE_COLUMNS],
    29: ["click", "weekday", "logged_hour", *CORE_COLUMNS, "click_count", "conversion"],
}
_REQUEST_LAYOUTS_BY_WIDTH = {
    21: [name for name in CORE_COLUMNS if name not in {"log_type", "price", "key_page"}],
    23: [name for name in CORE_COLUMNS if name != "price"],
}
"""The layouts without a price. The competition's bid.* files have the first."""
_FEATURES = {
    "user": ["region", "city", "os", "browser"],
    "placement": ["exchange", "slot", "size", "visibility", "format", "floor"],
    "page": ["domain", "url"],
    "context": [HOUR_COLUMN],
}
_IMPRESSION_LOG_TYPE = "1"
_CLICK_AND_CONVERSION_LOG_TYPES = ["2", "3"]
_FILTER_SLOTS_PER_ID = 32

# Each key is a substring of the user agent, and the first match wins. In the 27-column layout, the user agent has
# already been reduced to "os_browser".
SYSTEMS_BY_SUBSTRING = {
    "android": "android",
    "iphone": "ios",
    "ipad": "ios",
    "ios_": "ios",
    "windows": "windows",
    "mac": "mac",
    "linux": "linux",
}
BROWSERS_BY_SUBSTRING = {
    "metasr": "sogou",
    "sogou": "sogou",
    "maxthon": "maxthon",
    "theworld": "theworld",
    "opera": "opera",
    "chrome": "chrome",
    "firefox": "firefox",
    "msie": "ie",
    "trident": "ie",
    "_ie": "ie",
    "safari": "safari",
}
_SYSTEM_NAMES = [*SYSTEMS_BY_SUBSTRING.values(), "other"]
_BROWSER_NAMES = [*BROWSERS_BY_SUBSTRING.values(), "other"]


def open_ipinyou(path: Path, config: LogConfig) -> LogFile | None:
    """Open an iPinYou log, or return None if `path` is in another format or names its own columns."""
    if config.names is not None:
        return None
    rows = [line.split("\t") for line in read_first_lines(path, config.encoding)]
    layouts = _LAYOUTS_BY_WIDTH if config.reads_outcomes else _LAYOUTS_BY_WIDTH | _REQUEST_LAYOUTS_BY_WIDTH
    event_indices = [index for index, row in enumerate(rows) if _is_event_row(row, layouts)]
    if not event_indices:
        return None
    header_rows = [[normalize_name(cell) for cell in row] for row in rows[: event_indices[0]]]
    if any("price" in row or "time" in row for row in header_rows):
        return None  # A header that names roles is read as ordinary delimited text.
    header_line_count = max((number for number, row in enumerate(header_rows, 1) if "bidid" in row), default=0)

    # A few rows lack a column, so the most common width selects the layout.
    widths = [len(rows[index]) for index in event_indices]
    names = layouts[max(widths, key=widths.count)]
    reader = _ImpressionReader(
        DelimitedReader(
            path, "\t", names, header_line_count, allow_quotes=False, encoding=config.encoding, may_have_totals=False
        ),
        click_paths=[] if "click" in names else _find_click_files(path),
    )
    return LogFile(
        path,
        [*names, *reader.derived_columns],
        reader.read_blocks,
        format="iPinYou",
        is_always_sold=True,
        list_columns=frozenset({"tags"}),
        auction="second-price",
        features=_FEATURES,
        forbidden_features=frozenset({"creative", "advertiser", "key_page", "conversion", "click_count"}),
    )


def _is_event_row(row: list[str], layouts: dict[int, list[str]]) -> bool:
    if len(row) not in layouts:
        return False
    event = {"log_type": _IMPRESSION_LOG_TYPE} | dict(zip(layouts[len(row)], row, strict=True))
    has_timestamp = len(event["time"]) == len("yyyyMMddHHmmssSSS") and event["time"].isdecimal()
    return has_timestamp and event["log_type"] in {_IMPRESSION_LOG_TYPE, *_CLICK_AND_CONVERSION_LOG_TYPES}


def _find_click_files(impression_path: Path) -> list[Path]:
    """Return every day's click file, since a click can follow after midnight, or none if this day's is missing."""
    if not impression_path.name.startswith(IMPRESSION_FILE_PREFIX):
        return []
    click_paths = sorted(path for path in impression_path.parent.iterdir() if path.match("clk.*") and path.is_file())
    day = impression_path.name.split(".")[1]
    return click_paths if any(path.name.split(".")[1] == day for path in click_paths) else []


class _ClickedIds:
    """A set with a filter of hashes. `pc.is_in` would hash every click again for each block of a long log."""

    def __init__(self, ids: list[str]) -> None:
        self._ids = frozenset(ids)
        self._filter = np.zeros(_FILTER_SLOTS_PER_ID << len(ids).bit_length(), bool)
        self._filter[self._find_slots(pa.array(ids, pa.string()))] = True

    def find_clicks(self, impression_ids: pa.ChunkedArray) -> pa.Array:
        is_clicked = self._filter.take(self._find_slots(impression_ids))
        indices = np.flatnonzero(is_clicked)
        is_clicked[indices] = list(map(self._ids.__contains__, impression_ids.take(indices).to_pylist()))
        return pa.array(is_clicked)

    def _find_slots(self, ids: pa.Array | pa.ChunkedArray) -> Array:
        return hash_strings(ids).view(np.int64) & (len(self._filter) - 1)


@lru_cache(maxsize=1)
def _read_clicked_ids(paths_with_mtimes: tuple[tuple[Path, int], ...]) -> _ClickedIds:
    """Read the ids in click files. Their modification times serve only to invalidate the cache."""
    ids = []
    for path, _ in paths_with_mtimes:
        for block in DelimitedReader(path, "\t", CORE_COLUMNS, header_line_count=0, allow_quotes=False).read_blocks(
            ["id"]
        ):
            ids += block.rows["id"].drop_null().to_pylist()
            # A click row that lacks a column still starts with the id of its impression.
            ids += [row.text.split("\t")[0] for row in block.rejected]
    return _ClickedIds(ids)


@dataclass(frozen=True)
class _ImpressionReader:
    """Reads an impression file and adds the derived columns."""

    delimited_reader: DelimitedReader
    click_paths: Sequence[Path]

    @property
    def derived_columns(self) -> dict[str, list[str]]:
        """The stored columns from which each derived column is computed."""
        sources = {"size": ["width", "height"], "os": ["user_agent"], "browser": ["user_agent"], "sold": []}
        if self.click_paths:
            sources["click"] = ["id"]
        return sources

    def read_blocks(self, columns: Sequence[str]) -> Iterator[RowBlock]:
        stored_columns = [source for name in columns for source in self.derived_columns.get(name, [name])]
        clicked_ids = None
        if self.click_paths and "click" in columns:
            nonempty_paths = [path for path in self.click_paths if path.stat().st_size]
            clicked_ids = _read_clicked_ids(tuple((path, path.stat().st_mtime_ns) for path in nonempty_paths))
        type_column = "log_type" if "log_type" in self.delimited_reader.column_names else "id"
        return self.delimited_reader.read_blocks(
            list(dict.fromkeys([*stored_columns, type_column])), partial(self._derive_columns, columns, clicked_ids)
        )

    def _derive_columns(self, columns: Sequence[str], clicked_ids: _ClickedIds | None, block: RowBlock) -> RowBlock:
        values = dict(zip(block.rows.column_names, block.rows.columns, strict=True))
        values["sold"] = pa.repeat(True, len(block.rows))
        if "size" in columns:
            values["size"] = pc.binary_join_element_wise(values["width"], values["height"], "x")
        if "os" in columns or "browser" in columns:
            values["os"], values["browser"] = _classify_user_agents(values["user_agent"])
        if clicked_ids is not None:
            values["click"] = clicked_ids.find_clicks(values["id"])
        block = block.with_rows(pa.table({name: values[name] for name in columns}))
        return self._reject_non_impressions(block, values["log_type"]) if "log_type" in values else block

    def _reject_non_impressions(self, block: RowBlock, log_types: pa.ChunkedArray) -> RowBlock:
        is_other_type = np.asarray(pc.is_in(log_types, pa.array(_CLICK_AND_CONVERSION_LOG_TYPES)))
        if is_other_type.any() and is_other_type.all():
            raise InputError(
                f"{self.delimited_reader.path} holds clicks or conversions. Give the imp.* files in its directory."
            )
        return block.drop_rows(is_other_type, "the row is a click or a conversion, not an impression")


def _classify_user_agents(user_agents: pa.ChunkedArray) -> tuple[pa.Array, pa.Array]:
    """Return the operating system and the browser of each user agent."""
    encoded = _clear_digits(combine_chunks(user_agents)).dictionary_encode()
    codes = np.fromiter(map(_encode_user_agent, encoded.dictionary.to_numpy(zero_copy_only=False)), np.int32)
    system_indices, browser_indices = np.divmod(codes, len(_BROWSER_NAMES))
    return (
        pa.array(_SYSTEM_NAMES).take(system_indices).take(encoded.indices),
        pa.array(_BROWSER_NAMES).take(browser_indices).take(encoded.indices),
    )


def _clear_digits(strings: pa.Array) -> pa.Array:
    """Replace each digit with 0. Most user agents differ only in version numbers, which no substring matches."""
    validity, offsets, data = strings.buffers()
    codes = np.frombuffer(data or b"", np.uint8)
    cleared_codes = codes - np.uint8(ord("0"))
    cleared_codes *= (cleared_codes < 10).view(np.uint8)
    np.subtract(codes, cleared_codes, out=cleared_codes)
    buffers = [validity, offsets, pa.py_buffer(cleared_codes)]
    return pa.Array.from_buffers(strings.type, len(strings), buffers, offset=strings.offset)


@lru_cache(maxsize=2**17)
def _encode_user_agent(user_agent: str) -> int:
    """Pack the indices into `_SYSTEM_NAMES` and `_BROWSER_NAMES` into one integer."""
    text = user_agent.lower()
    return _find_first_match(text, SYSTEMS_BY_SUBSTRING) * len(_BROWSER_NAMES) + _find_first_match(
        text, BROWSERS_BY_SUBSTRING
    )


def _find_first_match(text: str, substrings: Collection[str]) -> int:
    """Return the index of the first of `substrings` that occurs in `text`, or their count if none does."""
    return next((index for index, substring in enumerate(substrings) if substring in text), len(substrings))
