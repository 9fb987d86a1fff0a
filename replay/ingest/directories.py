"""Finds the data files of a directory tree or glob pattern, among the other files that their writers leave there."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from bidreplay.engine.errors import InputError
from bidreplay.replay.ingest.formats.json_codec import parse_json
from bidreplay.replay.ingest.formats.line_blocks import EmptyFileError, read_first_lines
from bidreplay.replay.ingest.rejections import REJECTED_FILENAME

_MARKER_PATTERN = re.compile(
    r"_(SUCCESS|metadata|common_metadata|(started|committed)_.*)|.*\.(crc|md5|sha\d+|checksum)|.*_\$folder\$"
    r"|\.DS_Store|\._.*|\.git(ignore|keep)|Thumbs\.db|desktop\.ini|(MD5|SHA\d+)SUMS",
)
"""Files that never hold rows."""
_DOCUMENT_PATTERN = re.compile(
    r".*\.(md|toml|html|py|ya?ml|pdf|png|ipynb|sql|sh|metadata)|(readme|license)(\.txt)?|(.*[-_.])?manifest(\.\w+)?",
    re.IGNORECASE,
)
_FLOORS_FILE_KEYS = {"schema", "modelGroups", "floors"}
_OUTPUT_FILENAMES = ({"summary.json", "metrics.json"}, {"model.json", "vocabulary.json"})
"""The files that identify a run and a model."""
_TABLE_FORMATS_BY_DIRECTORY = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "_spark_metadata": "Spark streaming"}
_HIVE_DELTA_PATTERN = re.compile(r"(delete_)?delta_\d{7}_\d{7}(_.*)?")

_logger = logging.getLogger("bidreplay")


def is_marker_file(path: Path) -> bool:
    return bool(_MARKER_PATTERN.fullmatch(path.name))


def find_data_files(pattern: Path) -> list[Path] | None:
    """Return the data files under a directory or glob pattern in natural order, or None if nothing matches it."""
    matches = [pattern] if pattern.exists() else list(_expand_glob(pattern))
    if not matches:
        return None
    visited_directories: set[Path] = set()
    paths = []
    for match in matches:
        if not match.is_dir():
            paths.append(match)
        elif match == pattern or not _skip_hidden_path(match):
            paths += _walk_directory(match, visited_directories)
    paths = [path for path in paths if not is_marker_file(path) and not _DOCUMENT_PATTERN.fullmatch(path.name)]
    has_other_formats = any(path.suffix != ".json" for path in paths)
    return _sort_naturally(path for path in paths if len(paths) == 1 or not _skip_json_file(path, has_other_formats))


def check_no_transaction_log(paths: Sequence[Path]) -> None:
    """Raise `InputError` if `paths` are files of a table whose directory also keeps replaced and deleted rows."""
    for directory in sorted({_get_table_directory(path) for path in paths}):
        table_formats = [name for marker, name in _TABLE_FORMATS_BY_DIRECTORY.items() if (directory / marker).is_dir()]
        if directory.name == "data" and _has_iceberg_metadata(directory.parent / "metadata"):
            table_formats.append("Iceberg")
        if _HIVE_DELTA_PATTERN.fullmatch(directory.name):
            table_formats.append("Hive ACID")
        if table_formats:
            raise _create_table_error(directory, table_formats[0])


def _create_table_error(directory: Path, table_format: str) -> InputError:
    return InputError(
        f"{directory} holds a table in {table_format} format, whose files may include rows that its transaction log "
        "has replaced or deleted. Export the table's current rows to plain Parquet files in another directory."
    )


def _get_table_directory(path: Path) -> Path:
    return next(directory for directory in path.resolve().parents if "=" not in directory.name)


def _has_iceberg_metadata(directory: Path) -> bool:
    return directory.is_dir() and any(".metadata.json" in path.name for path in directory.iterdir())


def _expand_glob(pattern: Path) -> Iterator[Path]:
    """Expand one component at a time, since `glob` cannot list an object store."""
    if pattern == pattern.parent:
        yield pattern
        return
    for directory in [pattern.parent] if pattern.parent.is_dir() else _expand_glob(pattern.parent):
        if not directory.is_dir():
            continue
        if pattern.name == "**":
            yield from _iter_subdirectories(directory, set())
        elif (directory / pattern.name).exists():
            yield directory / pattern.name
        else:
            for path in directory.iterdir():
                is_hidden = path.name.startswith(".") and not pattern.name.startswith(".")
                if fnmatchcase(path.name, pattern.name) and not is_hidden:
                    yield path


def _iter_subdirectories(directory: Path, visited_directories: set[Path]) -> Iterator[Path]:
    """Yield `directory` and the directories under it that may hold data, each once despite symbolic links."""
    if directory.resolve() in visited_directories:
        return
    visited_directories.add(directory.resolve())
    yield directory
    for path in sorted(directory.iterdir()):
        if path.is_dir() and not _skip_hidden_path(path) and not _is_output_directory(path):
            yield from _iter_subdirectories(path, visited_directories)


def _walk_directory(root: Path, visited_directories: set[Path]) -> Iterator[Path]:
    for directory in _iter_subdirectories(root, visited_directories):
        for path in directory.iterdir():
            if not path.is_dir() and not is_marker_file(path) and not _skip_hidden_path(path):
                yield path


def _is_output_directory(directory: Path) -> bool:
    names = {path.name for path in directory.iterdir()}
    return names == {REJECTED_FILENAME} or any(names >= output_names for output_names in _OUTPUT_FILENAMES)


def _skip_hidden_path(path: Path) -> bool:
    """Return whether `path` is hidden by Hadoop's convention. A warning names it, in case it holds rows."""
    if table_format := _TABLE_FORMATS_BY_DIRECTORY.get(path.name):
        raise _create_table_error(path.parent, table_format)
    is_partition = path.name.startswith("_") and "=" in path.name
    if not path.name.startswith((".", "_")) or is_partition:
        return False
    _logger.warning("warning: %s is not read, because its name starts with '%s'.", path, path.name[0])
    return True


def _skip_json_file(path: Path, has_other_formats: bool) -> bool:
    """Return whether `path` is a JSON document, such as a floors file, and not a part of the log."""
    if path.suffix != ".json":
        return False
    try:
        lines = [line.encode() for line in read_first_lines(path) if line.strip()]
    except EmptyFileError:
        return False
    [first_document] = parse_json(lines[:1])
    is_record = type(first_document) is dict
    [whole_document] = parse_json([b"".join(lines)])
    is_floors_file = type(whole_document) is dict and not _FLOORS_FILE_KEYS.isdisjoint(whole_document)
    if not is_floors_file and (is_record or not has_other_formats):
        return False
    _logger.warning("warning: %s is not read, because it is not a log in JSON Lines.", path)
    return True


def _sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort by name, comparing numbers by value, so that day-2 precedes day-10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))
