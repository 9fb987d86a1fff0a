"""Output directories and files that appear complete or not at all. Only `replace_file` overwrites anything."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TextIO

from bidreplay.engine.errors import InputError
from bidreplay.replay.ingest.rejections import REJECTED_FILENAME, TooManyRejectedError

StrPath = str | os.PathLike[str]


def generate_run_id() -> str:
    """Return a unique id that sorts by the time of its creation."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


@contextmanager
def create_output_directory(target: Path) -> Iterator[Path]:
    """Yield a hidden staging directory, and rename it to `target` if the block succeeds.

    If the block raises `TooManyRejectedError`, `target` is created with only the file of rejected rows.
    """
    check_output_directory(target)
    output_directory = target.resolve()
    staging_directory = _generate_staging_path(output_directory)
    try:
        staging_directory.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Pass another directory with -o.") from None
    try:
        yield staging_directory
        check_output_directory(target)
        (output_directory / REJECTED_FILENAME).unlink(missing_ok=True)
        staging_directory.replace(output_directory)
    except TooManyRejectedError as error:
        output_directory.mkdir(exist_ok=True)
        (staging_directory / REJECTED_FILENAME).replace(output_directory / REJECTED_FILENAME)
        raise TooManyRejectedError(f"{error} The rejected rows are in {target / REJECTED_FILENAME}.") from None
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def check_output_directory(target: Path) -> None:
    """Raise `InputError` unless `target` can become a new output directory.

    An existing directory is accepted if it is empty, or holds only the rejected rows of a failed attempt.
    """
    if target.exists() and (not target.is_dir() or any(path.name != REJECTED_FILENAME for path in target.iterdir())):
        raise InputError(f"{target} already exists, and is never overwritten. Remove it, or pass another with -o.")
    if target.resolve() == Path.cwd():
        raise InputError(f"{target} is the working directory. Pass a new directory with -o.")


@contextmanager
def create_output_file(target: Path) -> Iterator[TextIO]:
    """Yield a hidden UTF-8 file without newline translation, and rename it to `target` if the block succeeds."""
    with stage_new_file(target) as staging_path, staging_path.open("x", encoding="utf-8", newline="") as file:
        yield file


@contextmanager
def stage_new_file(target: Path) -> Iterator[Path]:
    """Yield a hidden path for the block to write, and rename it to `target`, which must not exist."""
    check_output_file(target)
    with _stage_file(target) as staging_path:
        yield staging_path
        check_output_file(target)


def replace_file(target: Path, text: str) -> None:
    """Write `text` to `target`, so that a reader gets the whole of the old or of the new file."""
    with _stage_file(target) as staging_path:
        staging_path.write_text(text, "utf-8")


@contextmanager
def _stage_file(target: Path) -> Iterator[Path]:
    staging_path = _generate_staging_path(target)
    try:
        yield staging_path
        # Otherwise a power failure could leave `target` with part of its content.
        with staging_path.open("r+b") as file:
            os.fsync(file.fileno())
        staging_path.replace(target)
    finally:
        staging_path.unlink(missing_ok=True)


def check_output_file(target: Path) -> None:
    """Raise `InputError` unless `target` is an unused name in an existing directory."""
    if target.exists(follow_symlinks=False):
        raise InputError(f"{target} already exists, and is never overwritten. Remove it, or pass another path.")
    if not target.parent.is_dir():
        raise InputError(f"{target} cannot be written: {target.parent} is not a directory. Create it first.")


def _generate_staging_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.unfinished-{secrets.token_hex(3)}")
