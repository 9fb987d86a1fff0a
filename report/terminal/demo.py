"""Renders the demo's two results on one screen."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Group
from rich.text import Text

from bidreplay.report.floor_tests.results import StepResult
from bidreplay.report.floor_tests.sentences import INTERVAL_LABEL, format_conclusion
from bidreplay.report.floor_tests.tables import build_arm_table
from bidreplay.report.results import RunResults
from bidreplay.report.summary import Summary
from bidreplay.report.tables import TableData, build_tables
from bidreplay.report.terminal.summary import WrappedTable

_ARM_HEADERS = ("Arm", "Verdict", "Lift", INTERVAL_LABEL, "Requests")
_BIDDER_HEADERS = ("Bidder", "Clicks", "Expected\nclicks", "Profit", "Expected\nprofit", "Budget\nlasted")


def render_demo(loop_directory: Path, last_step: StepResult, summary: Summary) -> Group:
    analysis = last_step["analysis"]
    assert analysis is not None
    recommendation = summary["recommendations"]["bidders"]
    return Group(
        Text(
            f"A publisher, after {last_step['step']['step']} simulated days in which buyers respond to floors", "bold"
        ),
        Text(format_conclusion(analysis)),
        _select_columns(build_arm_table(analysis), _ARM_HEADERS),
        Text(f"A buyer, on a generated day of {summary['events']['replayed']:,} auctions, with equal budgets", "bold"),
        Text(f"{recommendation['headline']} {recommendation['earnings']}"),
        _select_columns(build_tables(RunResults.from_summary(summary))["bidders"], _BIDDER_HEADERS),
        Text(f"The reports are {loop_directory / 'report.html'} and {Path(summary['run']['folder'], 'report.html')}"),
    )


def _select_columns(table: TableData, headers: Sequence[str]) -> WrappedTable:
    indices = [table.headers.index(header) for header in headers]
    return WrappedTable(TableData(list(headers), [[row[index] for index in indices] for row in table.rows], []))
