"""Adds the columns that Hive-style directory names such as site=news.example encode."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from bidreplay.engine.core.columns import HOUR_COLUMN
from bidreplay.replay.ingest.formats.base import LogFile, RowBlock, normalize_name

_NULL_PARTITION_VALUES = {"__HIVE_DEFAULT_PARTITION__", ""}


def add_partition_columns(files: Sequence[LogFile]) -> list[LogFile]:
    """Give every file each partition column of the log, null if its path lacks it. A stored column takes precedence."""
    partitions = [_parse_partitions(file.path) for file in files]
    names = dict.fromkeys(name for values in partitions for name in values)
    extended_files = []
    for file, values in zip(files, partitions, strict=True):
        if constants := {name: values.get(name) for name in names if name not in file.columns}:
            file = replace(
                file, columns=[*file.columns, *constants], read_blocks=partial(_read_blocks, file, constants)
            )
        extended_files.append(file)
    return extended_files


def _parse_partitions(path: Path) -> dict[str, str | None]:
    values: dict[str, str | None] = {}
    for directory_name in path.parent.parts:
        name, separator, value = directory_name.partition("=")
        if name and separator:
            name = normalize_name(unquote(name))
            if name == HOUR_COLUMN and value.isdecimal():  # The hour that is derived from a time has no leading zero.
                value = str(int(value))
            values[name] = None if value in _NULL_PARTITION_VALUES else unquote(value)
    return values


def _read_blocks(file: LogFile, constants: Mapping[str, str | None], columns: Sequence[str]) -> Iterator[RowBlock]:
    stored_columns = [name for name in columns if name not in constants] or file.columns[:1]
    for block in file.read_blocks(stored_columns):
        rows = block.rows
        for name in constants.keys() & columns:
            rows = rows.append_column(name, pa.repeat(pa.scalar(constants[name], pa.string()), len(rows)))
        yield block.with_rows(rows.select(list(columns)))
