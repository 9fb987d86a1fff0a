"""`bidreplay analyze`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bidreplay.cli.options import EXIT_CHECK_FAILED, JsonOption, LogsArgument, MappingOption
from bidreplay.engine.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from bidreplay.report.floor_tests.results import AnalysisResult


def analyze(
    logs: LogsArgument,
    experiment_path: MappingOption = None,
    control: Annotated[
        str | None, typer.Option(metavar="ARM", help="The control's arm. Default: control, or the unfloored arm.")
    ] = None,
    floors_path: Annotated[
        Path | None, typer.Option("--floors", metavar="FILE", help="The deployed floors file, for the expected split.")
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="DIR", help="The directory to create. Default: a new one under runs/."),
    ] = None,
    breakdowns: Annotated[
        list[str] | None, typer.Option("--by", metavar="COLUMN", help="Break the lift down by this; may be repeated.")
    ] = None,
    required_arms: Annotated[
        list[str] | None,
        typer.Option("--require", metavar="ARM", help="Exit with 3 unless this arm is better; may be repeated."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Read the result of an A/B test of floors."""
    from bidreplay import replay
    from bidreplay.cli.display import print_json, print_view, show_progress
    from bidreplay.replay.output.atomic import generate_run_id
    from bidreplay.report.terminal.floor_tests import render_analysis

    output_directory = output_directory or Path("runs", generate_run_id())
    with show_progress() as progress:
        result = replay.analyze(
            logs,
            experiment_path,
            control=control,
            floors=floors_path,
            out=output_directory,
            by=breakdowns or (),
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        print_view(render_analysis(result, output_directory))
    _check_required_arms(result, required_arms or ())


def _check_required_arms(result: AnalysisResult, names: Sequence[str]) -> None:
    from bidreplay.engine.floor_tests.analysis import get_arm_name

    arms = result["arms"]
    for name in names:
        if get_arm_name(name) not in arms:
            listed_names = ", ".join(f'"{arm_name}"' for arm_name in arms)
            raise InputError(f'--require must be one of {listed_names}, got "{name}".{format_suggestion(name, arms)}')
        if (verdict := arms[get_arm_name(name)]["verdict"]) != "better":
            print(f'"{name}" is required to be better, and its verdict is "{verdict}".', file=sys.stderr)
            raise typer.Exit(EXIT_CHECK_FAILED)
