"""Builds the tables of metrics that both the terminal and the HTML report display."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from bidreplay.engine.analysis.intervals import CONFIDENCE_LEVEL
from bidreplay.engine.metrics.records import is_bidder_metrics, is_floor_metrics
from bidreplay.engine.metrics.schema import (
    BidderRanges,
    BidderScenarioMetrics,
    Bounds,
    CumulativeBidderMetrics,
    FloorMetrics,
)
from bidreplay.report.constraints import (
    format_unit_cost,
    iter_constraint_notes,
    iter_constraint_rows,
    iter_portfolio_notes,
)
from bidreplay.report.formatting import (
    MISSING_VALUE,
    BoundedFigure,
    Formatter,
    format_amount,
    format_percent,
    format_range,
    mark_figure,
)
from bidreplay.report.notes import has_floor_range, iter_bidder_notes, iter_floor_notes
from bidreplay.report.price_basis import get_scenarios, select_display_basis
from bidreplay.report.results import RunResults

IN_SAMPLE_WARNING = "In-sample: this replay overlaps the model's training log, so its metrics overrate the model."

_INTERVAL_LABEL = f"  {CONFIDENCE_LEVEL:.0%} interval"
_PER_THOUSAND_HEADER = "Revenue per\n1,000 requests"
_HINDSIGHT_HEADERS = ("Best in\nhindsight", "Hindsight\nconversions")
_CLICK_HEADERS = ("Clicks", "Expected\nclicks", "Best in\nhindsight")
_KNOWN_COUNT_HEADERS = {"Clicks": "Known\nclicks", "Conversions": "Known\nconversions"}
_UNKNOWN_RANGE = Bounds(low=None, high=None)

type _Cells = dict[str, str]
"""The cells of one row, by header."""
type Row = tuple[str, _Cells]


@dataclass(frozen=True)
class TableData:
    """Formatted cells. The first column holds the policy names. An indented row continues the row above it.

    A cell that is not a measured figure has the type that `mark_figure` gives it.
    """

    headers: list[str]
    rows: list[list[str]]
    notes: list[str]

    @property
    def has_bounds(self) -> bool:
        return any(isinstance(cell, BoundedFigure) for row in self.rows for cell in row)


def build_tables(results: RunResults) -> dict[str, TableData]:
    """Return the table of each side that has policies, and of the campaigns' constraints if there are any.

    Implicit baselines come first, named in parentheses.
    """
    floors, bidders, baselines, portfolios = results.floors, results.bidders, results.baselines, results.portfolios
    tables = {}
    if floors:
        floors = {f"({name})": entry for name, entry in baselines.items() if is_floor_metrics(entry)} | dict(floors)
        rows = [row for name, metrics in floors.items() for row in _iter_floor_rows(name, metrics, results.event_count)]
        tables["floors"] = build_table("Floor", rows, iter_floor_notes(floors.values(), results.currency))

    buys_conversions = all(metrics.get("action") == "conversions" for metrics in bidders.values())
    omitted_headers = _CLICK_HEADERS if buys_conversions else ()
    constraint_rows = list(iter_constraint_rows(bidders))
    constraint_notes = list(iter_constraint_notes(bidders))
    logged_bidders = {f"({name})": entry for name, entry in baselines.items() if is_bidder_metrics(entry)}
    if len(logged_bidders) == 1:
        # The terms in the name serve only to distinguish several of them.
        logged_bidders = {"(logged bids)": next(iter(logged_bidders.values()))}
    bidders = logged_bidders | dict(bidders)
    if bidders:
        rows = [row for name, metrics in bidders.items() for row in _iter_bidder_rows(name, metrics)]
        notes = iter_bidder_notes(bidders.values(), results.currency)
        tables["bidders"] = build_table("Bidder", rows, notes, omitted_headers)
    if portfolios:
        rows = [row for name, metrics in portfolios.items() for row in _iter_bidder_rows(name, metrics)]
        tables["portfolios"] = build_table(
            "Portfolio", rows, iter_portfolio_notes(portfolios.values()), omitted_headers
        )
    if constraint_rows:
        tables["constraints"] = build_table("Campaign", constraint_rows, constraint_notes)
    return tables


def _iter_floor_rows(name: str, metrics: FloorMetrics, event_count: int) -> Iterator[Row]:
    def format_per_thousand(revenue: float | None) -> str:
        return f"{revenue / event_count * 1000:,.3f}" if revenue is not None and event_count else MISSING_VALUE

    def format_bounds(bounds: Bounds, formatter: Formatter) -> str:
        return mark_figure(format_range(bounds, formatter), "exact" if bounds["low"] == bounds["high"] else "bounds")

    cells = {
        _PER_THOUSAND_HEADER: format_bounds(metrics["revenue"], format_per_thousand),
        "PICP": format_percent(metrics["picp"]),
        "MORP": format_amount(metrics["morp"]),
        "CORP": format_amount(metrics["corp"]),
        "Captured": format_amount(metrics["captured"]),
        "Fill": format_bounds(metrics["fill"], format_percent),
        "Revenue": format_bounds(metrics["revenue"], format_amount),
        "Break-even\nshading": format_percent(metrics["break_even_shading"]),
        "Matched": format_percent(metrics.get("matched")),
    }
    yield name, cells
    if (estimate := metrics.get("estimate")) and has_floor_range(metrics):
        estimate_cells = {"Fill": format_percent(estimate["fill"])}
        interval_cells = {"Fill": format_range(estimate["fill_interval"], format_percent)}
        if estimate["revenue"] is not None:
            for header, formatter in ((_PER_THOUSAND_HEADER, format_per_thousand), ("Revenue", format_amount)):
                estimate_cells[header] = formatter(estimate["revenue"])
                interval_cells[header] = format_range(estimate["revenue_interval"], formatter)
        yield "  estimate", _mark_cells(estimate_cells, "estimate")
        yield _INTERVAL_LABEL, _mark_cells(interval_cells, "estimate")


def _iter_bidder_rows(name: str, metrics: CumulativeBidderMetrics) -> Iterator[Row]:
    cells = _format_bidder_cells(metrics)
    match select_display_basis(metrics):
        case "exact":
            yield name, cells
        case "determined":
            # Hindsight depends on the hidden prices even if the bidder's own results do not.
            yield name, cells | dict.fromkeys(_HINDSIGHT_HEADERS, MISSING_VALUE)
        case "estimate":
            yield f"{name} (estimate)", _mark_cells(cells, "estimate")
            yield _INTERVAL_LABEL, _format_range_cells(metrics["intervals"], "estimate")
            if "bounds" in metrics:
                yield "  bounds", _format_range_cells(metrics["bounds"], "bounds")
        case "bounds":
            bounded_cells = _format_range_cells(metrics["bounds"], "bounds")
            yield f"{name} (bounds)", dict.fromkeys(cells, MISSING_VALUE) | bounded_cells
        case "scenarios":
            yield name, dict.fromkeys(cells, "")
            for label, scenario_metrics in get_scenarios(metrics).items():
                yield f"  {label}", _mark_cells(_format_bidder_cells(scenario_metrics), "scenarios")


def _format_bidder_cells(metrics: BidderScenarioMetrics) -> _Cells:
    unknown_click_count = None if metrics["clicks"] is None else metrics["unknown_clicks"]
    return {
        "Won": format_amount(metrics["impressions"]),
        "Expected\nclicks": format_amount(metrics["expected_clicks"]),
        "Best in\nhindsight": format_amount(metrics["hindsight_clicks"]),
        "Expected\nconversions": format_amount(metrics.get("expected_conversions")),
        "Hindsight\nconversions": format_amount(metrics.get("hindsight_conversions")),
        "Spend": format_amount(metrics["spend"]),
        "Expected\nprofit": format_amount(metrics["expected_profit"]),
        "Expected\nCPA": format_unit_cost(metrics.get("expected_cpa")),
        "Clicks": format_amount(metrics["clicks"]),
        "Click\nunknown": format_amount(unknown_click_count or None),
        "Conversions": format_amount(metrics.get("conversions")),
        # The spend includes the wins whose conversions are unknown.
        "CPA": format_unit_cost(None if unknown_click_count else metrics.get("cpa")),
        "Profit": format_amount(metrics["profit"]),
        "Budget\nlasted": format_percent(_compute_budget_duration(metrics)),
    }


def _compute_budget_duration(metrics: BidderScenarioMetrics) -> float | None:
    """Compute the mean share of a window that elapsed before its budget ran out."""
    if metrics["early_stop_rate"] is None:
        return None
    return 1 - metrics["early_stop_rate"] * (1 - (metrics["ran_out_at"] or 0))


def _mark_cells(cells: _Cells, basis: str) -> _Cells:
    return {header: mark_figure(cell, basis) for header, cell in cells.items()}


def _format_range_cells(ranges: BidderRanges, basis: str) -> _Cells:
    cells = {
        "Expected\nconversions": format_range(ranges.get("expected_conversions", _UNKNOWN_RANGE), format_amount),
        "Expected\nclicks": format_range(ranges["expected_clicks"], format_amount),
        "Spend": format_range(ranges["spend"], format_amount),
        "Expected\nprofit": format_range(ranges["expected_profit"], format_amount),
    }
    return _mark_cells(cells, basis)


def build_table(
    name_header: str, rows: Sequence[Row], notes: Iterable[str], omitted_headers: Container[str] = ()
) -> TableData:
    """Arrange `rows` under the headers of the first, omitting the columns that have no value in any row."""
    columns = {name_header: [name for name, _ in rows]}
    for header in rows[0][1]:
        column = [cells.get(header, "") for _, cells in rows]
        if header not in omitted_headers and set(column) - {MISSING_VALUE, ""}:
            columns[header] = column
    if "Click\nunknown" in columns:
        columns = {_KNOWN_COUNT_HEADERS.get(header, header): column for header, column in columns.items()}
    return TableData(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], list(notes))
