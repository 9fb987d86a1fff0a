"""Names each metric's column for its basis, so that no column mixes measurements, bounds, estimates and scenarios."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from bidreplay.engine.metrics.records import TotalMetrics, is_floor_metrics
from bidreplay.engine.metrics.schema import BidderRanges, CumulativeBidderMetrics, FloorMetrics
from bidreplay.report.price_basis import DisplayBasis, select_display_basis

BOUND_SUFFIXES = ("_low", "_high")
ESTIMATE_SUFFIX = "_estimate"
HIGHEST_SCENARIO_SUFFIX = "_at_highest_prices"
LOWEST_SCENARIO_SUFFIX = "_at_lowest_prices"

_FLOOR_RANGE_METRICS = ("revenue", "fill")
_FLOOR_METRICS = ("picp", "morp", "corp", "captured", "matched", "break_even_shading")
_BIDDER_RANGE_METRICS = tuple(BidderRanges.__annotations__)
_HINDSIGHT_METRICS = ("hindsight_clicks", "hindsight_conversions")
_BIDDER_METRICS = (
    "spend",
    "expected_clicks",
    "expected_conversions",
    "expected_profit",
    "impressions",
    "impression_rate",
    "clicks",
    "unknown_clicks",
    "conversions",
    "revenue",
    "profit",
    "cpa",
    "expected_cpa",
    *_HINDSIGHT_METRICS,
    "budget_used",
    "early_stop_rate",
    "ran_out_at",
    "sharpe_profit",
    "sharpe_revenue",
    "cvar_profit",
)
_BIDDER_SUFFIXES: dict[DisplayBasis, str] = {
    "exact": "",
    "determined": "",
    "estimate": ESTIMATE_SUFFIX,
    "bounds": HIGHEST_SCENARIO_SUFFIX,
    "scenarios": HIGHEST_SCENARIO_SUFFIX,
}
"""The suffix of a bidder's top-level metrics."""

type _Columns = dict[str, pd.Series]


def select_metric_columns(rows: pd.DataFrame, event_counts: pd.Series, totals: TotalMetrics) -> pd.DataFrame:
    """Return the metrics of one policy, with the basis of each column in its name.

    The policy's totals decide the columns of all its rows. A window with exact prices is therefore its own bound and
    estimate, and a column of windows sums to the same column of the totals.

    Args:
        rows: The policy's totals or windows, flattened like the rows of windows.parquet.
        event_counts: The number of events of each row.
        totals: The policy's totals.
    """
    if is_floor_metrics(totals):
        columns = _select_floor_columns(rows, event_counts, totals)
    else:
        columns = _select_bidder_columns(rows, totals)
    columns["undetermined"] = _get_column(rows, "undetermined")
    return pd.DataFrame(columns).dropna(axis="columns", how="all")


def select_cost_suffix(totals: CumulativeBidderMetrics) -> str:
    """Return the suffix of a bidder's costs in `decisions/`. Without an estimate, a hidden cost is at its highest."""
    return _BIDDER_SUFFIXES[select_display_basis(totals)]


def is_point_value(column_name: str) -> bool:
    """Return whether a column holds a measurement or an estimate. The difference of two bounds is not a bound."""
    return not column_name.endswith((*BOUND_SUFFIXES, HIGHEST_SCENARIO_SUFFIX, LOWEST_SCENARIO_SUFFIX))


def concatenate_rows(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `frames` under the union of their columns."""
    return pd.concat(list(frames) or [pd.DataFrame()], ignore_index=True)


def _select_floor_columns(rows: pd.DataFrame, event_counts: pd.Series, totals: FloorMetrics) -> _Columns:
    columns: _Columns = {}
    for metric in _FLOOR_RANGE_METRICS:
        low, high = _get_column(rows, f"{metric}_low"), _get_column(rows, f"{metric}_high").fillna(math.inf)
        bounds = totals["revenue"] if metric == "revenue" else totals["fill"]
        values_by_suffix = {"": low} if bounds["low"] == bounds["high"] else {"_low": low, "_high": high}
        estimate_totals: dict[str, Any] = dict(totals.get("estimate", {}))
        if bounds["low"] != bounds["high"] and estimate_totals.get(metric) is not None:
            estimate = _get_column(rows, f"estimate_{metric}").fillna(low.where(low == high))
            values_by_suffix[ESTIMATE_SUFFIX] = estimate
            values_by_suffix |= _get_limits(rows, f"estimate_{metric}_interval", estimate, ESTIMATE_SUFFIX)
        if metric == "revenue":
            for suffix, values in values_by_suffix.items():
                columns[f"revenue_per_thousand{suffix}"] = 1000 * values / event_counts
        columns |= {metric + suffix: values for suffix, values in values_by_suffix.items()}
    columns |= {metric: _get_column(rows, metric) for metric in _FLOOR_METRICS}
    columns["extrapolated"] = _get_column(rows, "estimate_extrapolated")
    return columns


def _select_bidder_columns(rows: pd.DataFrame, totals: CumulativeBidderMetrics) -> _Columns:
    basis = select_display_basis(totals)
    suffix = _BIDDER_SUFFIXES[basis]
    columns = {"budget": _get_column(rows, "budget")}
    for metric in _BIDDER_METRICS:
        # Hindsight depends on the hidden prices even if the bidder's own results do not.
        if basis == "determined" and metric in _HINDSIGHT_METRICS:
            continue
        values = columns[metric + suffix] = _get_column(rows, metric)
        if suffix == HIGHEST_SCENARIO_SUFFIX:
            has_scenario = _get_column(rows, "best_case_spend").notna()
            lowest_values = _get_column(rows, f"best_case_{metric}")
            columns[metric + LOWEST_SCENARIO_SUFFIX] = lowest_values.where(has_scenario, values)
        if metric in _BIDDER_RANGE_METRICS and basis == "estimate":
            columns |= _get_limits(rows, f"intervals_{metric}", values, metric + ESTIMATE_SUFFIX)
        if metric in _BIDDER_RANGE_METRICS and suffix and "bounds" in totals:
            columns |= _get_limits(rows, f"bounds_{metric}", values, metric)
    if basis == "estimate":
        columns["extrapolated"] = _get_column(rows, "extrapolated")
    return columns


def _get_limits(rows: pd.DataFrame, stored_name: str, exact_values: pd.Series, name: str) -> _Columns:
    """Return both ends of a stored range. A row without the range has exact prices, and takes `exact_values`."""
    low, high = _get_column(rows, f"{stored_name}_low"), _get_column(rows, f"{stored_name}_high")
    return {
        f"{name}_low": low.fillna(exact_values),
        f"{name}_high": high.fillna(math.inf).where(low.notna(), exact_values),
    }


def _get_column(rows: pd.DataFrame, name: str) -> pd.Series:
    """Return a column as floats, which are NaN if the run did not store it."""
    return rows[name].astype(float) if name in rows else pd.Series(math.nan, rows.index)
