"""Renders the result of `inspect` for the terminal."""

import tomllib
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from bidreplay.report.formatting import format_percent
from bidreplay.report.row_counts import format_row_counts
from bidreplay.report.summary import InspectionResult

_MAX_PREVIEW_COLUMN_COUNT = 7
_MAX_CELL_LENGTH = 32
_MAX_ORDINARY_REPEAT_SHARE = 0.2
"""A larger share of repeated ids suggests that the log has one row for each bid, not for each auction."""


def render_inspection(result: InspectionResult) -> Group:
    """Render everything but the starter experiment, which the caller prints after the final heading."""
    properties = Table.grid(padding=(0, 2))
    properties.add_column(style="bold", no_wrap=True)
    properties.add_column(overflow="fold")
    for label, text in _iter_properties(result):
        properties.add_row(label, Text(text))
    return Group(properties, _render_preview(result["rows"]), Text("An experiment to start from:\n", "bold"))


def _render_preview(rows: list[dict[str, Any]]) -> Table:
    non_empty_columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    column_names = non_empty_columns[:_MAX_PREVIEW_COLUMN_COUNT]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in column_names:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if row[name] is None else str(row[name])[:_MAX_CELL_LENGTH]) for name in column_names))
    return table


def _iter_properties(result: InspectionResult) -> Iterator[tuple[str, str]]:
    first_file, *other_files = result["files"]
    yield "Log", f"{first_file} and {len(other_files)} more" if other_files else first_file
    currency_suffix = f", in {result['currency']}" if result["currency"] else ""
    yield "Format", f"{result['format']}; {result['auction']} auctions{currency_suffix}"
    if result["note"]:
        yield "Note", result["note"]

    yield "Roles", "\n".join(_iter_role_lines(result))
    yield "Features", ", ".join(name for names in result["features"].values() for name in names) or "none"
    for feature_name, reason in result["suspect_features"].items():
        yield "Suspect", f"{feature_name}: {reason}"

    yield "Rows", format_row_counts(result["events"], tomllib.loads(result["experiment"]))
    for rejection in result["rejected"]:
        yield "Rejected", f"{rejection['rows']:,}, first at {rejection['first']}"
    if result["time_span"]:
        yield "Time", " to ".join(result["time_span"])
    if result["price_quantiles"]:
        yield "Price (CPM)", ", ".join(f"{label} {price:.4g}" for label, price in result["price_quantiles"].items())
    exact_share, unsold_share = format_percent(result["exact_share"]), format_percent(result["unsold_share"])
    yield "Outcomes", f"{exact_share} with an exact price, {unsold_share} unsold"
    if result["outcome_counts"]:
        yield "Totals", ", ".join(f"{count:,} {name}" for name, count in result["outcome_counts"].items())

    if (repeat_count := result["repeated_ids"]) is not None:
        may_be_bid_log = repeat_count > result["events"]["replayed"] * _MAX_ORDINARY_REPEAT_SHARE
        advice = "; if rows are bids, set log.group_by" if may_be_bid_log else ""
        yield "Repeated ids", f"{repeat_count:,}{advice}"


def _iter_role_lines(result: InspectionResult) -> Iterator[str]:
    for role, expression in result["mapping"].items():
        warning = " (a guess; check it)" if role in result["guessed"] else ""
        yield f"{role} = {expression}{warning}"
