"""Resolves the paths, directories and glob patterns that a user gives to a list of log files."""

import os
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from pathlib import Path

from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.bid_rows import group_bid_rows
from bidreplay.replay.ingest.directories import check_no_transaction_log, find_data_files, is_marker_file
from bidreplay.replay.ingest.duplicate_files import check_no_duplicates
from bidreplay.replay.ingest.formats import has_sparse_columns, open_log_file
from bidreplay.replay.ingest.formats.ad_manager import drop_superseded_files
from bidreplay.replay.ingest.formats.base import LogFile
from bidreplay.replay.ingest.formats.ipinyou import IMPRESSION_FILE_PREFIX, SIDE_FILE_PREFIXES
from bidreplay.replay.ingest.formats.line_blocks import EmptyFileError
from bidreplay.replay.ingest.formats.s3 import parse_location
from bidreplay.replay.ingest.partitions import add_partition_columns
from bidreplay.replay.ingest.request_logs import apply_request_defaults
from bidreplay.replay.ingest.side_files import SideFiles
from bidreplay.replay.ingest.tables import TablePath

_PATH_REMEDY = "Give a log file, a directory of log files, or a glob pattern."


def open_files(
    patterns: Iterable[str | os.PathLike[str]], config: LogConfig, expected_columns: Set[str]
) -> tuple[list[LogFile], SideFiles]:
    """Open the files of a log, and find its side files."""
    side_files = SideFiles.find(drop_superseded_files(find_files(patterns)), config, find_files)
    check_no_duplicates(side_files.log_paths)
    return group_bid_rows(_open_data_set(side_files.log_paths, config, expected_columns), config), side_files


def join_side_files(log_files: list[LogFile], side_files: SideFiles, config: LogConfig) -> list[LogFile]:
    """Join `side_files` to each of `log_files`, unless `config` reads no outcomes."""
    if not config.reads_outcomes:
        return [apply_request_defaults(file, config) for file in log_files]
    side_file_config = LogConfig.model_validate({"encoding": config.encoding})
    return side_files.join_to(log_files, config, lambda path, names: open_log_file(path, side_file_config, names))


def find_files(patterns: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Expand files, directories and glob patterns to a list of files, in the given order and without duplicates."""
    paths_by_target: dict[Path, Path] = {}
    for pattern in patterns:
        for path in _expand_pattern(pattern if isinstance(pattern, TablePath) else parse_location(pattern)):
            if not path.is_file():
                raise InputError(f"{path} is not a regular file. Save the log to a file, and give that.")
            paths_by_target.setdefault(path.resolve(), path)
    if not paths_by_target:
        raise InputError(f"no log was given. {_PATH_REMEDY}")
    # Markers are excluded here too, because a shell expands a pattern to every file.
    all_paths = list(paths_by_target.values())
    paths = [path for path in all_paths if not is_marker_file(path) and path.stat().st_size] or all_paths
    if len(paths) > 1:
        check_no_transaction_log(paths)
    if any(path.name.startswith(IMPRESSION_FILE_PREFIX) for path in paths_by_target):
        return [path for path in paths if not path.name.startswith(SIDE_FILE_PREFIXES)]
    return paths


def _expand_pattern(pattern: Path) -> list[Path]:
    if pattern.exists() and not pattern.is_dir():
        return [pattern]
    paths = find_data_files(pattern)
    if paths is None:
        raise InputError(f"{pattern} does not exist. {_PATH_REMEDY}")
    if not paths:
        raise InputError(f"{pattern} holds no log files. {_PATH_REMEDY}")
    return paths


def _open_data_set(paths: Sequence[Path], config: LogConfig, expected_columns: Set[str]) -> list[LogFile]:
    """Open files as parts of one table. Empty parts are omitted, unless every part is empty."""
    files: list[LogFile] = []
    for path in paths:
        try:
            files.append(open_log_file(path, config, expected_columns))
        except EmptyFileError:
            if not files and path is paths[-1]:
                raise
    all_columns = list(dict.fromkeys(name for file in files for name in file.columns))
    list_columns = frozenset[str]().union(*(file.list_columns for file in files))
    for index, file in enumerate(files):
        if len(file.columns) < len(all_columns) and has_sparse_columns(file.path, config):
            file = open_log_file(file.path, config.model_copy(update={"names": all_columns}), expected_columns)
        files[index] = replace(file, list_columns=list_columns)
    return add_partition_columns(files)
