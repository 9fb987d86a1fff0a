"""`bidreplay export`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bidreplay.cli.options import (
    ExperimentOption,
    FieldOption,
    JsonOption,
    LogsArgument,
    ModelOption,
    TargetOption,
    parse_field_assignments,
)

if TYPE_CHECKING:
    from bidreplay.replay.commands.export import ExportResult

_JSON_SUMMARY_KEYS = {"in_sample", "floors", "baselines"}


def export(
    logs: LogsArgument,
    floor: Annotated[str, typer.Option(metavar="NAME", help="The experiment's floor policy to export.")],
    output_path: Annotated[Path, typer.Option("-o", "--out", metavar="FILE", help="The JSON floors file to create.")],
    experiment_path: ExperimentOption = None,
    model_directory: ModelOption = None,
    target: TargetOption = None,
    max_rules: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The maximum number of rules. Default: 100, or 1,000 for prebid-js."),
    ] = None,
    field_assignments: FieldOption = None,
    currency: Annotated[
        str | None, typer.Option(metavar="CODE", help="The file's currency. Default: the log's, or USD.")
    ] = None,
    test_share: Annotated[
        int | None,
        typer.Option(metavar="PERCENT", min=1, max=99, help="Write an A/B test that gives the rules this share."),
    ] = None,
    control: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The floors file of the control group. Default: no floors.")
    ] = None,
    csv_path: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Also write the rules to this CSV file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a floor policy as a Prebid floors file, and replay those static rules beside the policy."""
    from bidreplay import replay
    from bidreplay.cli.display import print_json, show_progress

    columns_by_field = parse_field_assignments(field_assignments or [])
    with show_progress() as progress:
        result = replay.export(
            logs,
            experiment_path,
            model_directory,
            floor=floor,
            out=output_path,
            target=target,
            max_rules=max_rules,
            fields=columns_by_field,
            currency=currency,
            test_share=test_share,
            control=control,
            csv_out=csv_path,
            progress=progress,
        )
    if as_json:
        metrics = {key: value for key, value in result.summary.items() if key in _JSON_SUMMARY_KEYS}
        deployment = {"model_version": result.model_version, "setup": result.setup}
        print_json({"rules": result.rules, "fields": result.fields} | deployment | metrics)
    else:
        _print_result(result, output_path)


def _print_result(result: ExportResult, output_path: Path) -> None:
    from rich.console import Group
    from rich.text import Text

    from bidreplay.cli.display import print_view
    from bidreplay.report.results import RunResults
    from bidreplay.report.terminal.summary import render_results

    fields = ", ".join(f"{field} from {column}" for field, column in result.fields.items())
    heading = Text(f"Wrote {result.rules:,} rules to {output_path} ({fields}).", "bold")
    tables = render_results(replace(RunResults.from_summary(result.summary), verdicts={}, recommendations={}))
    footer = Text('The rules were fitted on this log. To evaluate them on another, replay it with policy = "prebid".')
    version = Text(f'Their modelVersion is "{result.model_version}".')
    setup = [Text(instruction, "yellow") for instruction in result.setup]
    print_view(Group(heading, version, *tables, footer, *setup))
