"""Compares the totals and the settings of two runs, and checks that they replayed the same events."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bidreplay.engine.core.columns import LOGGED_FLOORS
from bidreplay.engine.errors import InputError
from bidreplay.engine.metrics.records import flatten_dict
from bidreplay.replay.output.checksums import CHECKSUM_SUBJECTS
from bidreplay.replay.output.run_directory import read_checksums
from bidreplay.replay.results.columns import ESTIMATE_SUFFIX, is_point_value
from bidreplay.replay.results.display import format_html, format_main_metrics, format_text
from bidreplay.replay.results.run import RunTables
from bidreplay.report.formatting import format_amount, format_signed
from bidreplay.report.tables import IN_SAMPLE_WARNING

_LOGGED_METRICS = ("picp", "morp", "captured", "fill_low", "fill_high", "revenue_low", "revenue_high")
"""The metrics of the logged floors, which stand in for the checksums that a run of version 0.1.0 lacks."""
_NO_SIGNIFICANCE_NOTE = "A change has no confidence interval. For a verdict, replay both policies in one experiment."


@dataclass(frozen=True, repr=False, eq=False)
class RunComparison:
    """The result of `compare_runs`.

    Attributes:
        first: The run that the changes are relative to.
        second: The other run.
        event_differences: A sentence for each way in which the replayed events differ.
        policies: One row for each policy and metric, with its value in each run and the change.
        settings: One row for each experiment key that differs, and for the model and the version if they do.
    """

    first: RunTables
    second: RunTables
    event_differences: list[str]
    policies: pd.DataFrame
    settings: pd.DataFrame

    @property
    def has_same_events(self) -> bool:
        """Whether the runs agree in their events' number, ids, times, auction type and logged outcomes."""
        return not self.event_differences

    def __repr__(self) -> str:
        return format_text(*self._describe_comparison())

    def _repr_html_(self) -> str:
        return format_html(*self._describe_comparison())

    def _describe_comparison(self) -> tuple[str, list[str], dict[str, pd.DataFrame]]:
        sentences = [describe_events(self), _NO_SIGNIFICANCE_NOTE]
        for label, run in (("First", self.first), ("Second", self.second)):
            if run.summary["in_sample"]:
                sentences.append(f"{label} run. {IN_SAMPLE_WARNING}")
        tables = {"Settings that differ": self.settings, "Policies": self._format_main_changes()}
        title = f"From {self.first.directory} to {self.second.directory}"
        return title, sentences, {heading: table for heading, table in tables.items() if len(table)}

    def _format_main_changes(self) -> pd.DataFrame:
        cells: dict[tuple[str, str, str], dict[str, str]] = {}
        for label, run in (("first", self.first), ("second", self.second)):
            for _, row in run.policies.iterrows():
                for metric, text in format_main_metrics(row).items():
                    cells.setdefault((row["side"], row["policy"], metric), {})[label] = text
        for row in self.policies.dropna(subset="change").itertuples():
            key = row.side, row.policy, row.metric.removesuffix(ESTIMATE_SUFFIX)
            if key in cells:
                cells[key]["change"] = format_signed(row.change, format_amount)
        rows = [dict(zip(("side", "policy", "metric"), key, strict=True)) | texts for key, texts in cells.items()]
        return pd.DataFrame(rows, dtype=object)


def build_comparison(first: RunTables, second: RunTables) -> RunComparison:
    """Compare two runs. Raise `InputError` if they state different currencies."""
    currencies = first.summary["currency"], second.summary["currency"]
    if None not in currencies and currencies[0] != currencies[1]:
        raise InputError(
            f"{first.directory} is in {currencies[0]}, and {second.directory} is in {currencies[1]}. "
            "Replay both logs with the same log.currency."
        )
    event_differences = list(_iter_event_differences(first, second))
    policies, settings = _compare_policies(first, second), _compare_settings(first, second)
    return RunComparison(first, second, event_differences, policies, settings)


def describe_events(comparison: RunComparison) -> str:
    """Return whether the runs replayed the same events, and otherwise how those differ, as sentences."""
    if comparison.has_same_events:
        runs = comparison.first, comparison.second
        event_count = comparison.first.summary["events"]["replayed"]
        if all(read_checksums(run.directory) for run in runs) or all(map(_has_logged_floors, runs)):
            return f"Both runs replayed the same {event_count:,} events."
        return f"Both runs have {event_count:,} events, but version 0.1.0 stored too little to compare their prices."
    differences = " ".join(comparison.event_differences)
    return f"The runs are not on the same events, so a change may come from the traffic. {differences}"


def _iter_event_differences(first: RunTables, second: RunTables) -> Iterator[str]:
    auctions = first.summary["auction"], second.summary["auction"]
    if auctions[0] != auctions[1]:
        yield f"The first has {auctions[0]} auctions, and the second has {auctions[1]} auctions."
    event_counts = first.summary["events"]["replayed"], second.summary["events"]["replayed"]
    if event_counts[0] != event_counts[1]:
        yield f"The first has {event_counts[0]:,} events, and the second has {event_counts[1]:,}."
        return
    for name in ("id", "time"):
        if name in first.decision_columns and name in second.decision_columns:
            batch_pairs = zip(first.iter_decisions(name), second.iter_decisions(name), strict=True)
            if not all(first_batch.equals(second_batch) for first_batch, second_batch in batch_pairs):
                yield f"Their event {name}s differ."
    yield from _iter_outcome_differences(first, second)


def _iter_outcome_differences(first: RunTables, second: RunTables) -> Iterator[str]:
    checksums = read_checksums(first.directory), read_checksums(second.directory)
    if all(checksums):
        subjects = [text for name, text in CHECKSUM_SUBJECTS.items() if checksums[0][name] != checksums[1][name]]
        yield from (f"Their logged {subject} differ." for subject in dict.fromkeys(subjects))
    elif _has_logged_floors(first) and _has_logged_floors(second):
        totals = [flatten_dict(run.summary["baselines"][LOGGED_FLOORS.name]) for run in (first, second)]
        if not all(_is_close(totals[0][name], totals[1][name]) for name in _LOGGED_METRICS):
            yield "Their logged prices, floors or fallback revenues differ."


def _has_logged_floors(run: RunTables) -> bool:
    """Return whether `run` has the totals of the logged floors. A run without a floor policy does not."""
    return LOGGED_FLOORS.name in run.summary["baselines"]


def _is_close(first: float | None, second: float | None) -> bool:
    return first is second if first is None or second is None else math.isclose(first, second, rel_tol=1e-12)


def _compare_policies(first: RunTables, second: RunTables) -> pd.DataFrame:
    values = {}
    for label, run in (("first", first), ("second", second)):
        metrics = run.policies.set_index(["side", "policy"]).select_dtypes("number").astype(float)
        values[label] = metrics.rename_axis(columns="metric").stack().dropna()
    table = pd.concat(values, axis="columns", sort=False).reset_index()
    table = table.sort_values(["side", "policy"], kind="stable", ignore_index=True)
    change = (table["second"] - table["first"]).where(table["metric"].map(is_point_value))
    return table.assign(change=change, relative_change=change / table["first"].where(table["first"] > 0))


def _compare_settings(first: RunTables, second: RunTables) -> pd.DataFrame:
    first_settings, second_settings = _get_settings(first), _get_settings(second)
    rows = [
        (key, first_settings.get(key), second_settings.get(key))
        for key in first_settings | second_settings
        if first_settings.get(key) != second_settings.get(key)
    ]
    return pd.DataFrame(rows, columns=["setting", "first", "second"], dtype=object)


def _get_settings(run: RunTables) -> dict[str, Any]:
    [settings] = pd.json_normalize([run.summary["experiment"]]).to_dict("records") or [{}]
    return {**settings, "model": run.summary["run"]["model"], "bidreplay": run.summary["run"]["bidreplay"]}
