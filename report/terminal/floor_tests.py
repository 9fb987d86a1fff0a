"""Renders a floor test and a step of the floor loop for the terminal."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from bidreplay.report.floor_tests.results import AnalysisResult, StepResult
from bidreplay.report.floor_tests.sentences import format_conclusion, format_headline, iter_step_reasons
from bidreplay.report.floor_tests.tables import build_arm_table, build_group_table
from bidreplay.report.tables import TableData
from bidreplay.report.terminal.summary import WrappedTable


def render_analysis(result: AnalysisResult, output_directory: Path | None = None) -> Group:
    headline = Text(format_headline(result), "bold" if result["split"]["ok"] else "bold red")
    footer = [Text(f"The report is {output_directory / 'report.html'}")] if output_directory else []
    return Group(headline, *_render_test(result), *footer)


def render_step(result: StepResult, output_directory: Path) -> Group:
    step = result["step"]
    heading = f"Step {step['step']}: deploy {output_directory / 'floors.json'}."
    if result["is_retry"]:
        heading += " These logs were already read, so the file has not changed."
    return Group(
        *(_render_test(result["analysis"]) if result["analysis"] else []),
        Text(heading, "bold"),
        Text(" ".join(iter_step_reasons(step))),
        *_render_table(build_group_table(step, None)),
        *(Text(instruction, "yellow") for instruction in step["setup"]),
        Text(f"The report is {output_directory / 'report.html'}"),
    )


def _render_test(result: AnalysisResult) -> Iterator[RenderableType]:
    yield Text(format_conclusion(result), "" if result["split"]["ok"] else "bold red")
    yield from _render_table(build_arm_table(result))


def _render_table(table: TableData) -> Iterator[RenderableType]:
    yield WrappedTable(table)
    yield Text(" ".join(table.notes) + "\n", "dim")
