"""`bidreplay optimize`."""

from pathlib import Path
from typing import Annotated

import typer

from bidreplay.cli.options import (
    FieldOption,
    JsonOption,
    LogsArgument,
    MappingOption,
    TargetOption,
    parse_field_assignments,
)


def optimize(
    logs: LogsArgument,
    output_directory: Annotated[
        Path, typer.Option("-o", "--out", metavar="DIR", help="The loop's directory. It is the same in every step.")
    ],
    experiment_path: MappingOption = None,
    control: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The floors file of the control group. Default: the floors in the first log."
        ),
    ] = None,
    field_assignments: FieldOption = None,
    target: TargetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Analyze the running floor test, and write the next Prebid floors file. Run it once a day."""
    from bidreplay import replay
    from bidreplay.cli.display import print_json, print_view, show_progress
    from bidreplay.report.terminal.floor_tests import render_step

    columns_by_field = parse_field_assignments(field_assignments or [])
    with show_progress() as progress:
        result = replay.optimize(
            logs,
            experiment_path,
            out=output_directory,
            control=control,
            fields=columns_by_field,
            target=target,
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        print_view(render_step(result, output_directory))
