"""`bidreplay synth`."""

import sys
import tomllib
from pathlib import Path
from typing import Annotated

import typer


def synth(
    output_directory: Annotated[
        Path, typer.Option("-o", "--out", metavar="DIR", help="The directory to create, with one file for each day.")
    ],
    event_count: Annotated[int, typer.Option("--events", metavar="N", help="The total number of events.")],
    day_count: Annotated[int, typer.Option("--days", help="The number of days.")] = 1,
    layout: Annotated[str, typer.Option(help="The kind of log: publisher, prebid, buyer or ipinyou.")] = "publisher",
    file_format: Annotated[str, typer.Option("--format", help="The file format: csv or parquet.")] = "csv",
    seed: Annotated[int, typer.Option(help="The random seed.")] = 0,
    first_day: Annotated[int, typer.Option(metavar="N", help="The first day's number, to continue a market.")] = 1,
    floors_path: Annotated[
        Path | None, typer.Option("--floors", metavar="FILE", help="The floors file that the prebid layout deploys.")
    ] = None,
    responsiveness: Annotated[
        float | None,
        typer.Option(metavar="P", help="The probability that a prebid buyer raises its bid for a floor. Default: 0.6."),
    ] = None,
) -> None:
    """Generate a log whose true prices and click rates are known."""
    from bidreplay import replay
    from bidreplay.cli.display import show_progress

    with show_progress() as progress:
        log_paths = replay.synth(
            output_directory,
            event_count,
            days=day_count,
            layout=layout,
            file_format=file_format,
            seed=seed,
            first_day=first_day,
            floors=floors_path,
            responsiveness=responsiveness,
            progress=progress,
        )
    print(*log_paths, sep="\n")
    if floors_path is not None:
        _print_true_lifts(output_directory)


def _print_true_lifts(output_directory: Path) -> None:
    from bidreplay.replay.commands.synth import GROUND_TRUTH_FILENAME

    ground_truth = tomllib.loads((output_directory / GROUND_TRUTH_FILENAME).read_text("utf-8"))
    results = {"the whole file": ground_truth["deployed"], **ground_truth["groups"]}
    lifts = ", ".join(f"{name} {result['lift']:+.2%}" for name, result in results.items())
    print(f"True lift over no floors: {lifts}.", file=sys.stderr)
