"""Collects the metrics records of one run. The summary, the tables and the HTML report are all built from them."""

import tomllib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, overload

import numpy as np

from bidreplay.engine.analysis.window_series import SpanSums, WindowSeries
from bidreplay.engine.core.columns import PolicyId, RecordSide
from bidreplay.engine.metrics.records import (
    DetailRecord,
    MetadataRecord,
    MetricsRecord,
    ProgressRecord,
    TotalMetrics,
    TotalRecord,
    WindowRow,
    is_bidder_metrics,
    is_floor_metrics,
    to_window_row,
)
from bidreplay.engine.metrics.schema import CumulativeBidderMetrics, FloorMetrics


@dataclass
class RunMetrics:
    """The latest record of each kind for one run, and each policy's series of windows."""

    run_id: str
    in_sample: bool
    totals: dict[PolicyId, TotalRecord] = field(default_factory=dict)
    details: dict[PolicyId, DetailRecord] = field(default_factory=dict)
    series: dict[PolicyId, WindowSeries] = field(default_factory=lambda: defaultdict(WindowSeries))
    metadata: MetadataRecord | None = None
    progress: ProgressRecord | None = None

    @property
    def position(self) -> int:
        """The number of events that the run has aggregated."""
        return self.progress["position"] if self.progress else 0

    @property
    def aggregated_count(self) -> int:
        """The number of events that the totals cover. Their records arrive before the progress record."""
        return max((record["position"] for record in self.totals.values()), default=0)

    @property
    def is_finished(self) -> bool:
        return self.progress is not None and self.progress["final"]

    def parse_experiment(self) -> dict[str, Any]:
        """Return the tables of the run's experiment. There are none if the metadata holds only part of a long one."""
        try:
            return tomllib.loads(self.metadata["setting"]["experiment"] if self.metadata else "")
        except tomllib.TOMLDecodeError:
            return {}

    def add_record(self, record: MetricsRecord) -> None:
        """Add `record`, unless a more recent record with the same key has been added."""
        if record["kind"] == "window":
            self.add_window(to_window_row(record), record.get("revision", 0), is_final=record.get("final", True))
        elif record["kind"] == "total":
            policy = PolicyId.from_record(record["side"], record["policy"])
            self.totals[policy] = _select_latest(self.totals.get(policy), record)
        elif record["kind"] == "detail":
            policy = PolicyId.from_record(record["side"], record["policy"])
            self.details[policy] = _select_latest(self.details.get(policy), record)
        elif record["kind"] == "about":
            self.metadata = _select_latest(self.metadata, record)
        elif record["kind"] == "progress":
            self.progress = _select_latest(self.progress, record)

    def add_window(self, row: WindowRow, revision: int = 0, *, is_final: bool = True) -> None:
        self.series[PolicyId.from_record(row["side"], row["policy"])].add_window(row, revision, is_final=is_final)

    def get_latest_records(self) -> list[MetricsRecord]:
        """Return the records that rebuild this object when they are added together with the windows."""
        run_records = [record for record in (self.metadata, self.progress) if record]
        return [*self.totals.values(), *self.details.values(), *run_records]

    @overload
    def get_metrics(self, side: Literal["floors"]) -> dict[str, FloorMetrics]: ...
    @overload
    def get_metrics(self, side: Literal["bidders", "portfolios"]) -> dict[str, CumulativeBidderMetrics]: ...
    @overload
    def get_metrics(self, side: Literal["baselines"]) -> dict[str, TotalMetrics]: ...
    def get_metrics(self, side: RecordSide) -> Mapping[str, TotalMetrics]:
        """Return the totals of the policies on `side`, by policy name."""
        return {policy.name: record["figures"] for policy, record in self.totals.items() if policy.record_side == side}

    def get_floor_totals(self, policy: PolicyId) -> FloorMetrics:
        """Return the totals of `policy`, which must be a floor policy."""
        metrics = self.totals[policy]["figures"]
        assert is_floor_metrics(metrics)
        return metrics

    def get_bidder_totals(self, policy: PolicyId) -> CumulativeBidderMetrics:
        """Return the totals of `policy`, which must be a bidder."""
        metrics = self.totals[policy]["figures"]
        assert is_bidder_metrics(metrics)
        return metrics

    def get_paired_blocks(self, policy: PolicyId, baseline: PolicyId) -> tuple[SpanSums, SpanSums]:
        """Return the sums of two policies over the same blocks of consecutive events."""
        details = self.details[policy], self.details[baseline]
        if "blocks" in details[0] and "blocks" in details[1] and details[0]["position"] == details[1]["position"]:
            first, second = ({name: np.array(sums) for name, sums in detail["blocks"].items()} for detail in details)
            return first, second
        # The full windows serve for a stored run without blocks, and until the second of two detail records arrives.
        span_length = max(self.series[policy].span_length, self.series[baseline].span_length)
        first, second = (self.series[side].compute_span_sums(span_length) for side in (policy, baseline))
        is_shared = (first["window_count"] == second["window_count"]) & (first["window_count"] > 0)
        first, second = ({name: sums[is_shared] for name, sums in spans.items()} for spans in (first, second))
        return first, second

    def get_baseline(self, policy: PolicyId) -> PolicyId | None:
        """Return the baseline of `policy`, or None if it has none or the records of either have not arrived."""
        side_and_name = self.details[policy]["terms"]["baseline"] if policy in self.details else None
        if not side_and_name:
            return None
        baseline = PolicyId.from_record(*side_and_name)
        return baseline if baseline in self.totals and baseline in self.details else None


def _select_latest[Record: MetricsRecord](current: Record | None, incoming: Record) -> Record:
    if current is None or _get_sort_key(incoming) >= _get_sort_key(current):
        return incoming
    return current


def _get_sort_key(record: MetricsRecord) -> tuple[int, int, bool]:
    return record["position"], record.get("revision", 0), bool(record.get("final"))
