"""`bidreplay inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from bidreplay.cli.options import ExperimentOption, JsonOption, LogsArgument


def inspect(
    logs: LogsArgument,
    experiment_path: ExperimentOption = None,
    output_path: Annotated[
        Path | None, typer.Option("-o", "--out", metavar="FILE", help="Save the starter experiment to this new file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show how a log is parsed and what is wrong with it, and print a starter experiment."""
    from bidreplay import replay
    from bidreplay.cli.display import print_json, print_view, show_progress
    from bidreplay.replay.output.atomic import check_output_file, create_output_file
    from bidreplay.report.terminal.inspection import render_inspection

    if output_path is not None:
        check_output_file(output_path)  # Fails before the log is read.
    with show_progress() as progress:
        result = replay.inspect(logs, experiment_path, progress=progress)
    if output_path is not None:
        with create_output_file(output_path) as file:
            file.write(result["experiment"])
    if as_json:
        print_json(result)
    else:
        print_view(render_inspection(result))
        print(result["experiment"], end="")
