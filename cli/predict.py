"""`bidreplay predict`."""

from pathlib import Path
from typing import Annotated

import typer

from bidreplay.cli.options import LogsArgument, ModelOption


def predict(
    logs: LogsArgument,
    output_path: Annotated[
        Path, typer.Option("-o", "--out", metavar="FILE", help="The .parquet or .csv file to create.")
    ],
    experiment_path: Annotated[
        Path | None, typer.Option("-c", "--config", metavar="FILE", help="The experiment file. Default: the model's.")
    ] = None,
    model_directory: ModelOption = None,
) -> None:
    """Write floors and bids for requests that have no outcomes. No policy learns, and no budget is charged."""
    from bidreplay.cli.display import show_progress
    from bidreplay.replay.commands.predict import get_rejected_path, predict

    with show_progress() as progress:
        counts = predict(logs, experiment_path, model_directory, out=output_path, progress=progress)
    print(f"Wrote decisions for {counts.replayed:,} requests to {output_path}.")
    print(f"Of {counts.read:,} rows read, {counts.filtered:,} were filtered and {counts.rejected:,} were rejected.")
    if counts.rejected:
        print(f"The rejected rows are in {get_rejected_path(output_path)}.")
    print("Without outcomes, no policy learns and no budget or frequency cap is used up.")
