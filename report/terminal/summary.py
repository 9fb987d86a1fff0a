"""Renders a run's recommendations, metric tables and verdicts for the terminal."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from bidreplay.report.formatting import EstimatedFigure, capitalize_first
from bidreplay.report.results import RunResults
from bidreplay.report.row_counts import format_row_counts
from bidreplay.report.summary import Recommendation, Summary
from bidreplay.report.tables import IN_SAMPLE_WARNING, TableData, build_tables

_VERDICT_STYLES = {
    "better": "bold green",
    "likely better": "green",
    "likely worse": "red",
    "worse": "bold red",
    "needs a live test": "yellow",
}
_ACTION_STYLES = {"ship": "bold green", "test": "bold yellow", "replay": "bold yellow"}
_INDENT = 2
_MAX_NAME_WIDTH_SHARE = 0.4
_COLUMN_GAP = 2


def render_summary(summary: Summary) -> Group:
    run_info = summary["run"]
    row_counts = format_row_counts(summary["events"], summary["experiment"], summary["trained_on"])
    progress = (
        f"Replayed {summary['events']['replayed']:,} {summary['auction']} auctions in {run_info['seconds']:.1f} s on "
        f"the {run_info['device']}. Rows: {row_counts}."
    )
    footnotes = [progress, summary["note"], f"The report is {Path(run_info['folder'], 'report.html')}"]
    return Group(*render_results(RunResults.from_summary(summary)), Text(), *map(Text, filter(None, footnotes)))


def render_results(results: RunResults) -> Iterator[RenderableType]:
    """Yield the recommendations, and then each table of metrics with its notes and its verdicts."""
    for side, recommendation in results.recommendations.items():
        yield from _render_recommendation(side, recommendation)
    if results.in_sample:
        yield Text(IN_SAMPLE_WARNING, "yellow")
    for side, table_data in build_tables(results).items():
        yield WrappedTable(table_data)
        if table_data.notes:
            yield Text(" ".join(table_data.notes) + "\n", "dim")
        for policy_name, verdict in results.verdicts.get(side, {}).items():
            styled_label = verdict["verdict"], _VERDICT_STYLES.get(verdict["verdict"], "")
            yield Text.assemble((policy_name, "bold"), ": ", styled_label, ". ", (verdict["sentence"], "dim"))
        if side in results.recommendations and results.recommendations[side]["action"] != "compare":
            yield from (Text(sentence, "dim") for sentence in results.recommendations[side]["without_verdict"])


def _render_recommendation(side: str, recommendation: Recommendation) -> Iterator[RenderableType]:
    style = _ACTION_STYLES.get(recommendation["action"], "bold")
    scope = f" ({recommendation['scope']})" if recommendation["alternatives"] else ""
    yield Text.assemble((f"{side.capitalize()}{scope}: ", "bold"), (recommendation["headline"], style))
    paragraphs = [Text(recommendation[key]) for key in ("earnings", "confidence", "next_step") if recommendation[key]]
    yield Padding(Group(*paragraphs), (0, 0, 0, _INDENT), expand=False)
    if command := recommendation["command"]:
        # A command must stay on one line to be copied.
        yield Text(" " * 2 * _INDENT + command, "cyan", overflow="ignore", no_wrap=True)
    for alternative in recommendation["alternatives"]:
        text = Text(f"{capitalize_first(alternative['scope'])}: {alternative['headline']}")
        yield Padding(text, (0, 0, 0, _INDENT), expand=False)
    yield Text()


@dataclass(frozen=True)
class WrappedTable:
    """A table whose columns continue in another table if they exceed the console's width, so that none is truncated."""

    data: TableData

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        widths = [
            max(cell_len(line) for cell in column for line in cell.split("\n"))
            for column in zip(self.data.headers, *self.data.rows, strict=True)
        ]
        name_width = min(widths[0], int(options.max_width * _MAX_NAME_WIDTH_SHARE))
        available_width = options.max_width - name_width - _COLUMN_GAP
        column_indices: list[int] = []
        for index in range(1, len(widths)):
            if column_indices and sum(widths[i] + _COLUMN_GAP for i in [*column_indices, index]) > available_width:
                yield self._render_columns(column_indices, widths)
                column_indices = []
            column_indices.append(index)
        yield self._render_columns(column_indices, widths)

    def _render_columns(self, column_indices: list[int], widths: list[int]) -> Table:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
        table.add_column(self.data.headers[0], overflow="fold")
        for index in column_indices:
            table.add_column(self.data.headers[index], justify="right", no_wrap=True, min_width=widths[index])
        for row in self.data.rows:
            cells = [row[index] for index in column_indices]
            if any(cells) or not row[0].startswith(" "):
                # Text prevents rich from parsing a sweep suffix such as [risk=0.1] as markup.
                styled_cells = (Text(cell, "italic" if isinstance(cell, EstimatedFigure) else "") for cell in cells)
                table.add_row(Text(row[0]), *styled_cells)
        return table
