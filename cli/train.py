"""`bidreplay train`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bidreplay.cli.options import ExperimentOption, LogsArgument

if TYPE_CHECKING:
    from bidreplay.models.storage import Model


def train(
    logs: LogsArgument,
    output_directory: Annotated[
        Path, typer.Option("-o", "--out", metavar="MODEL", help="The model directory to create.")
    ],
    experiment_path: ExperimentOption = None,
) -> None:
    """Fit the predictors that an experiment needs. The last sixth of the log is held out for validation."""
    from bidreplay import replay
    from bidreplay.cli.display import show_progress

    with show_progress() as progress:
        model = replay.train(logs, experiment_path, out=output_directory, progress=progress)
    print(*_describe_model(model), sep="\n")


def _describe_model(model: Model) -> Iterator[str]:
    manifest = model.manifest
    heading = (
        f"Trained on {manifest.totals.event_count:,} events on the {manifest.device}. The model is in {model.path}."
    )
    if manifest.rejected_count:
        heading += f" {manifest.rejected_count:,} rejected rows are in its rejected.csv."
    yield heading
    if manifest.features:
        yield f"Features: {', '.join(model.encoder.input_columns)}"
    for feature, reason in manifest.excluded_features.items():
        yield f"Left out {feature}: {reason}."
    for predictor in manifest.predictors:
        metrics = [f"{name} {value:.4g}" for name, value in predictor.report.items() if isinstance(value, float)]
        yield f"{predictor.spec.key}, held out: {', '.join(metrics)}" if metrics else predictor.spec.key
        if "warning" in predictor.report:
            yield f"  warning: {predictor.report['warning']}."
