"""Finds files that hold the same rows, which a replay would count twice."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from bidreplay.engine.errors import InputError
from bidreplay.replay.ingest.formats.compression import COMPRESSION_SUFFIX_PATTERN

_DIGEST_INPUT_BYTES = 2**20
_DIGEST_LENGTH = 16
_MIN_SUSPICIOUS_SIZE = 4096
"""Smaller files may be equal by chance, such as partitions that have only a header."""
_ENCODING_SUFFIX_PATTERN = re.compile(
    rf"(\.(csv|tsv|txt|json|jsonl|ndjson|parquet|snappy|{COMPRESSION_SUFFIX_PATTERN}))+$", re.IGNORECASE
)
_COPY_NAME_PATTERN = re.compile(r"\(\d+\)|\bcopy\b|\.(bak|orig)$", re.IGNORECASE)
_REMEDY = "Remove one, or give a glob pattern that matches only the files to read."

_logger = logging.getLogger("bidreplay")


def compute_file_digest(path: Path) -> str:
    """Return a hash of the first MiB of a file, which identifies the file even if it is renamed."""
    with path.open("rb") as file:
        return hashlib.sha256(file.read(_DIGEST_INPUT_BYTES)).hexdigest()[:_DIGEST_LENGTH]


def check_no_duplicates(paths: Sequence[Path]) -> None:
    """Raise `InputError` for two encodings of one file, or a file and its copy. Other equal files give a warning."""
    paths_by_stem: dict[tuple[Path, str], Path] = {}
    paths_by_size = defaultdict(list)
    for path in paths:
        other_path = paths_by_stem.setdefault((path.parent, _ENCODING_SUFFIX_PATTERN.sub("", path.name)), path)
        if other_path != path:
            raise InputError(
                f"{other_path} and {path} look like the same rows in two formats. {_REMEDY} "
                "If their rows differ, rename one."
            )
        paths_by_size[path.stat().st_size].append(path)

    for size, same_size_paths in paths_by_size.items():
        if len(same_size_paths) == 1:
            continue
        paths_by_digest: dict[str, Path] = {}
        for path in same_size_paths:
            other_path = paths_by_digest.setdefault(compute_file_digest(path), path)
            if other_path == path:
                continue
            if _COPY_NAME_PATTERN.search(path.name) or _COPY_NAME_PATTERN.search(other_path.name):
                raise InputError(f"{other_path} and {path} are copies of one file. {_REMEDY}")
            if size >= _MIN_SUSPICIOUS_SIZE:
                _logger.warning("warning: %s and %s appear to be identical, and both are read.", other_path, path)
