"""Finds the side files of a log, either from keys such as `log.wins` or from their names."""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from bidreplay.engine.core.notices import NOTICE_TYPES
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.formats.base import LogFile, normalize_name
from bidreplay.replay.ingest.formats.compression import COMPRESSION_SUFFIX_PATTERN
from bidreplay.replay.ingest.formats.line_blocks import EmptyFileError
from bidreplay.replay.ingest.notices import JoinKeys, NoticeJoiner

_ROLES_BY_NOTICE_TYPE = {"wins": {"won", "sold"}, "losses": set(), "clicks": {"click"}, "conversions": set()}
_SUFFIX_PATTERN = rf"(\.[a-z]+)(\.({COMPRESSION_SUFFIX_PATTERN}))?"
_SIDE_FILE_PATTERN = re.compile(rf"(?P<stem>.+)\.(?P<type>{'|'.join(NOTICE_TYPES)}){_SUFFIX_PATTERN}")


@dataclass(frozen=True)
class SideFiles:
    """The paths of a log's files and of its side files."""

    log_paths: list[Path]
    configured_paths: Mapping[str, Sequence[Path]]
    """The files that the experiment names, by notice type."""
    adjacent_paths: Mapping[str, Mapping[Path, Path]]
    """The file that is named after each log file, such as day-1.wins.csv for day-1.csv, by notice type."""

    @classmethod
    def find(cls, paths: Sequence[Path], config: LogConfig, find_files: Callable[[list[str]], list[Path]]) -> Self:
        """Separate the side files from `paths`. `find_files` expands the patterns of `config`."""
        configured_paths = {key: find_files([pattern]) for key in NOTICE_TYPES if (pattern := getattr(config, key))}
        adjacent_paths = _find_adjacent_files(paths)
        side_paths = [*configured_paths.values(), *(by_log.values() for by_log in adjacent_paths.values())]
        excluded_paths = {path.resolve() for group in side_paths for path in group}
        log_paths = [path for path in paths if path.resolve() not in excluded_paths]
        if not log_paths:
            raise InputError("every file given is a side file, such as log.wins. Give their log as well.")
        return cls(log_paths, configured_paths, adjacent_paths)

    def join_to(
        self, log_files: list[LogFile], config: LogConfig, open_file: Callable[[Path, Set[str]], LogFile]
    ) -> list[LogFile]:
        """Add the notices to `log_files`. `open_file` opens a side file, given the names expected in its header."""
        joined_files = log_files
        notice_files = {}
        for notice_type in NOTICE_TYPES:
            paths = self.configured_paths.get(notice_type) or self._select_adjacent(notice_type, joined_files, config)
            if not paths:
                continue
            keys = select_join_keys(notice_type, joined_files[0], config)
            key_column = normalize_name(config.conversion_key or keys.id) if notice_type == "conversions" else keys.id
            notice_files[notice_type] = [_open_side_file(path, key_column, open_file) for path in paths]
            if notice_type != "conversions":
                joiner = NoticeJoiner(notice_type, notice_files[notice_type], keys)
                joined_files = [joiner.join_to(file) for file in joined_files]
        if not notice_files:
            return log_files
        return [
            replace(joined_file, notice_files=notice_files, unjoined_file=file)
            for joined_file, file in zip(joined_files, log_files, strict=True)
        ]

    def _select_adjacent(self, notice_type: str, log_files: Sequence[LogFile], config: LogConfig) -> list[Path]:
        paths_by_log = self.adjacent_paths.get(notice_type, {})
        first_file = log_files[0]
        logged_roles = {*first_file.columns, *first_file.roles}
        # A role that is mapped to an expression over the notices still needs them.
        logged_roles |= {role for role, text in config.columns.items() if notice_type not in text.lower()}
        if not paths_by_log or logged_roles & _ROLES_BY_NOTICE_TYPE[notice_type]:
            return []
        if notice_type == "conversions" and "conversion" in config.columns:
            return []
        for file in log_files:
            if file.path not in paths_by_log:
                raise InputError(
                    f"{file.path} has no side file like {next(iter(paths_by_log.values()))}, so its {notice_type} "
                    f"are unknown. Add one, or name the files of notices with log.{notice_type}."
                )
        return [paths_by_log[file.path] for file in log_files]


def _open_side_file(path: Path, id_column: str, open_file: Callable[[Path, Set[str]], LogFile]) -> LogFile:
    try:
        return open_file(path, {id_column, "id"})
    except EmptyFileError:  # A period may have no notices.
        return LogFile(path, [id_column], lambda _: iter(()))


def _find_adjacent_files(paths: Sequence[Path]) -> dict[str, dict[Path, Path]]:
    log_paths = {(path.parent, re.sub(f"{_SUFFIX_PATTERN}$", "", path.name)): path for path in paths}
    adjacent_paths: dict[str, dict[Path, Path]] = {}
    for directory in dict.fromkeys(path.parent for path in paths):
        for path in sorted(directory.glob("*.*.*")):
            match = _SIDE_FILE_PATTERN.fullmatch(path.name)
            if match and (log_path := log_paths.get((directory, match["stem"]))):
                adjacent_paths.setdefault(match["type"], {})[log_path] = path
    return adjacent_paths


def select_join_keys(notice_type: str, file: LogFile, config: LogConfig) -> JoinKeys:
    """Return the columns of `file` by which its rows receive the notices of `notice_type`."""
    role_texts = {**file.roles, **{str(role): text for role, text in config.columns.items()}}
    id_column, bid_column, *sale_columns = (
        normalize_name(role_texts.get(role, role)) for role in ("id", "bid", "won", "sold")
    )
    if group_by := file.get_group_by(config):
        return JoinKeys(id_column, group_by)
    sale_columns = ["wins"] if "wins" in file.columns else sale_columns
    if notice_type == "clicks":
        return JoinKeys(id_column, required=sale_columns)
    return JoinKeys(id_column, required=[bid_column], excluded=sale_columns if notice_type == "losses" else [])
