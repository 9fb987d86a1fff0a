"""The directory of a floor loop: the files to deploy, the latest report, and one history file for each step."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from bidreplay.engine.errors import InputError
from bidreplay.replay.output.atomic import replace_file
from bidreplay.report.floor_tests.results import LOOP_VERSION, StepRecord

_HISTORY_DIRECTORY = "history"


@dataclass(frozen=True)
class LoopDirectory:
    path: Path
    steps: list[StepRecord]
    """The earlier steps, in order."""

    def add_step(self, step: StepRecord, report_html: str) -> None:
        """Record a new step, and deploy it."""
        history_directory = self.path / _HISTORY_DIRECTORY
        history_directory.mkdir(exist_ok=True)
        replace_file(history_directory / f"{step['step']:05}.json", json.dumps(step, ensure_ascii=False))
        self.deploy_step(step, report_html)

    def deploy_step(self, step: StepRecord, report_html: str) -> None:
        """Write a step's files. `floors.json` is last, so that it does not change if anything fails."""
        replace_file(self.path / "report.html", report_html)
        for name, content in (("best.json", step["best"]), ("floors.json", step["floors"])):
            replace_file(self.path / name, json.dumps(content, ensure_ascii=False, separators=(",", ":")))


@contextmanager
def open_loop_directory(path: Path) -> Iterator[LoopDirectory]:
    """Create or open the directory, and lock it against another step."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Pass another directory with -o.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another step is writing to {path}. Wait for it to finish.") from None
        steps = [_read_step(step_path) for step_path in sorted(path.glob(f"{_HISTORY_DIRECTORY}/[0-9]*.json"))]
        for name in ("floors.json", "best.json", "report.html"):
            if not steps and (path / name).exists():
                raise InputError(
                    f"{path / name} exists, but {path} has no history of `bidreplay optimize`, so it is not "
                    "overwritten. Pass a new directory with -o, and your current floors with --control."
                )
        yield LoopDirectory(path, steps)
    finally:
        os.close(descriptor)


def _read_step(path: Path) -> StepRecord:
    try:
        document = json.loads(path.read_bytes())
        if isinstance(document, dict) and document.get("version", LOOP_VERSION) != LOOP_VERSION:
            raise InputError(f"{path} has format version {document['version']}. Upgrade bidreplay to read it.")
        return TypeAdapter(StepRecord).validate_python(document)
    except ValueError as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(f"{path} is damaged: {cause}. Restore it, or remove it and the later steps.") from None
