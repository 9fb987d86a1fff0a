"""`bidreplay demo`."""

from pathlib import Path
from typing import Annotated

import typer

from bidreplay.cli.options import JsonOption

_DEFAULT_DIRECTORY = "bidreplay-demo"


def demo(
    output_directory: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="DIR", help=f"The directory to create. Default: {_DEFAULT_DIRECTORY}."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Prove a lift with a publisher's floor loop, and compare two bidders for a buyer, on generated traffic."""
    from bidreplay.cli.display import print_json, print_view, show_progress
    from bidreplay.replay.commands.demo import run_demo
    from bidreplay.report.terminal.demo import render_demo

    with show_progress() as progress:
        result = run_demo(output_directory or _find_unused_directory(), progress)
    if as_json:
        print_json(result.summary)
    else:
        print_view(render_demo(*result))


def _find_unused_directory() -> Path:
    directory = Path(_DEFAULT_DIRECTORY)
    suffix = 1
    while directory.exists():
        suffix += 1
        directory = Path(f"{_DEFAULT_DIRECTORY}-{suffix}")
    return directory
