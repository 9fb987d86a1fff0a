"""A finished run as DataFrames."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from bidreplay.engine.analysis.breakdowns import compute_breakdowns
from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.errors import InputError
from bidreplay.engine.metrics.records import flatten_dict
from bidreplay.replay.output.run_directory import (
    WINDOWS_FILENAME,
    read_run_metrics,
    read_summary,
    translate_read_errors,
)
from bidreplay.replay.results.columns import concatenate_rows, select_cost_suffix, select_metric_columns
from bidreplay.replay.results.decisions import DecisionReader
from bidreplay.replay.results.display import format_html, format_main_metrics, format_text
from bidreplay.report.results import RunResults
from bidreplay.report.summary import Summary
from bidreplay.report.tables import IN_SAMPLE_WARNING

_WINDOW_COLUMNS = {
    "window_index": "window",
    "window_start": "start",
    "window_end": "end",
    "window_first_event": "first_event",
    "window_events": "events",
    "window_full": "full",
}
_VERDICT_RANGES = ("value", "baseline_value", "difference", "interval", "relative", "relative_interval")
_VERDICT_LABELS = ("verdict", "baseline", "measure", "basis", "doubt")
_VERDICT_NUMBERS = ("extrapolated", "more_events", "revenue_at_risk", "break_even_shading")
_SEGMENT_LABELS = ["side", "policy", "baseline", "measure", "basis", "column", "value"]
_SEGMENT_NUMBERS = ["events", "policy_value", "baseline_value"]


class RunTables:
    """The tables of a run directory, which `open_run` returns. docs/notebooks.md describes their columns."""

    def __init__(self, directory: Path) -> None:
        self._summary = read_summary(directory)
        self._directory = directory.absolute()

    @property
    def directory(self) -> Path:
        """The run directory, as an absolute path."""
        return self._directory

    @property
    def summary(self) -> Summary:
        """The contents of summary.json."""
        return self._summary

    @cached_property
    def policies(self) -> pd.DataFrame:
        """The totals, with one row for each floor policy, bidder, portfolio and implicit baseline."""
        frames = []
        for policy, record in self._metrics.totals.items():
            verdict: Mapping[str, Any] = self._results.verdicts.get(policy.record_side, {}).get(policy.name) or {}
            labels = _get_labels(policy) | {key: verdict.get(key) for key in ("verdict", "baseline")}
            identifiers = pd.DataFrame([labels], dtype="str").assign(events=record["position"])
            totals = pd.DataFrame([flatten_dict(record["figures"])])
            frames.append(identifiers.join(select_metric_columns(totals, identifiers["events"], record["figures"])))
        return concatenate_rows(frames)

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        """The comparison of each policy with its baseline, with one row for each policy that has a baseline."""
        range_names = [f"{key}_{end}" for key in _VERDICT_RANGES for end in ("low", "high")]
        rows = [
            flatten_dict(verdict) | _get_labels(PolicyId.from_record(side, name))
            for side, side_verdicts in self._results.verdicts.items()
            for name, verdict in side_verdicts.items()
        ]
        number_names = [*range_names, *_VERDICT_NUMBERS]
        verdicts = pd.DataFrame(rows, columns=["side", "policy", *_VERDICT_LABELS, *number_names, "sentence"])
        return verdicts.astype(dict.fromkeys(number_names, float))

    @cached_property
    def windows(self) -> pd.DataFrame:
        """The metrics of each policy in each window, under the same column names as in `policies`."""
        with translate_read_errors(self.directory):
            table = pq.read_table(self.directory / WINDOWS_FILENAME)
        used_names = [name for name in table.column_names if table[name].null_count < len(table)]
        frames = []
        for (side, name), rows in table.select(used_names).to_pandas().groupby(["side", "policy"], sort=False):
            policy = PolicyId.from_record(side, name)
            identifiers = pd.DataFrame(_get_labels(policy), rows.index)
            identifiers = identifiers.join(rows.filter(_WINDOW_COLUMNS).rename(columns=_WINDOW_COLUMNS))
            metrics = select_metric_columns(rows, identifiers["events"], self._metrics.totals[policy]["figures"])
            frames.append(identifiers.join(metrics))
        windows = concatenate_rows(frames)
        timezone = self._metrics.metadata["setting"]["timezone"] if self._metrics.metadata else "UTC"
        for name in windows.columns.intersection(["start", "end"]):
            windows[name] = pd.to_datetime(windows[name], format="ISO8601", utc=True).dt.tz_convert(timezone)
        return windows

    @cached_property
    def segments(self) -> pd.DataFrame:
        """Each policy's measure and its baseline's, with one row for each value of each breakdown column."""
        rows = []
        for breakdown in compute_breakdowns(self._metrics):
            policy, baseline = breakdown.policy, breakdown.baseline
            labels = [*_get_labels(policy).values(), baseline.name if baseline else None, breakdown.measure.name]
            for column_name, segments in breakdown.columns.items():
                for segment in segments:
                    baseline_value = math.nan if segment.baseline_value is None else segment.baseline_value
                    numbers = segment.event_count, segment.policy_value, baseline_value
                    rows.append([*labels, breakdown.basis, column_name, segment.value, *numbers])
        table = pd.DataFrame(rows, columns=[*_SEGMENT_LABELS, *_SEGMENT_NUMBERS])
        return table.assign(difference=table["policy_value"] - table["baseline_value"])

    @property
    def decision_columns(self) -> list[str]:
        """The names of the columns that `read_decisions` can read."""
        return self._decisions.column_names

    def read_decisions(
        self,
        columns: str | Iterable[str] | None = None,
        *,
        policies: str | Iterable[str] | None = None,
        start: int = 0,
        stop: int | None = None,
    ) -> pd.DataFrame:
        """Read the floors, bids and costs, with one row for each event. Only the selection is read from disk.

        Args:
            columns: Names from `decision_columns`. Without `columns` and `policies`, every column is read.
            policies: The policies whose columns to read, together with `position`, `id` and `time`.
            start: The position of the first event.
            stop: The position after the last event, or None for the end of the run.
        """
        column_names = self._decisions.select_columns(columns, policies)
        return self._decisions.read_table(column_names, start, stop).to_pandas()

    def iter_decisions(
        self,
        columns: str | Iterable[str] | None = None,
        *,
        policies: str | Iterable[str] | None = None,
        batch_size: int = 1_000_000,
    ) -> Iterator[pd.DataFrame]:
        """Return an iterator over the decisions in event order, whose memory does not grow with the run.

        Args:
            columns: As for `read_decisions`.
            policies: As for `read_decisions`.
            batch_size: The number of events in each DataFrame. The last may have fewer.
        """
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, got {batch_size}.")
        column_names = self._decisions.select_columns(columns, policies)
        return (table.to_pandas() for table in self._decisions.iter_tables(column_names, batch_size))

    def __repr__(self) -> str:
        return format_text(*self._describe_run())

    def _repr_html_(self) -> str:
        return format_html(*self._describe_run())

    @cached_property
    def _metrics(self) -> RunMetrics:
        return read_run_metrics(self.directory)

    @cached_property
    def _results(self) -> RunResults:
        return RunResults.from_run_metrics(self._metrics)

    @cached_property
    def _decisions(self) -> DecisionReader:
        cost_suffixes = {name: select_cost_suffix(totals) for name, totals in self.summary["bidders"].items()}
        return DecisionReader(self.directory, self.summary["events"]["replayed"], cost_suffixes)

    def _describe_run(self) -> tuple[str, list[str], dict[str, pd.DataFrame]]:
        summary = self.summary
        log_name = self._metrics.metadata["setting"]["log"] if self._metrics.metadata else "a log"
        sentences = [
            f"{summary['events']['replayed']:,} {summary['auction']} auctions from {log_name}. "
            f"Money is in {summary['currency'] or "the log's currency"}.",
            *(f"{side.capitalize()}: {entry['headline']}" for side, entry in self._results.recommendations.items()),
            "Tables: .policies, .verdicts, .windows, .segments and .read_decisions().",
        ]
        if summary["in_sample"]:
            sentences.append(IN_SAMPLE_WARNING)
        rows_by_side: dict[str, list[dict[str, str]]] = {}
        for _, row in self.policies.iterrows():
            if summary.get(row["side"]):
                cells = {"policy": row["policy"], "verdict": row["verdict"], **format_main_metrics(row)}
                rows_by_side.setdefault(row["side"], []).append(cells)
        tables = {side.capitalize(): pd.DataFrame(rows, dtype=object) for side, rows in rows_by_side.items()}
        return f"Run {summary['run']['id']}", sentences, tables


def _get_labels(policy: PolicyId) -> dict[str, str | None]:
    """Return the `side` and `policy` of a row. An implicit baseline is named in parentheses, as in the report."""
    side = "portfolios" if policy.is_portfolio else policy.side
    return {"side": side, "policy": f"({policy.name})" if policy.is_implicit else policy.name}
