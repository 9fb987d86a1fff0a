"""`bidreplay report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    run_directory: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory that run created.")],
) -> None:
    """Render a finished run's report.html again."""
    from bidreplay import replay

    print(replay.report(run_directory))
