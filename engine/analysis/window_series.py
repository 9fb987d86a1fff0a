"""Stores the metrics of one policy's full windows in memory that does not grow with the length of the run."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import numpy as np

from bidreplay.engine.core.arrays import Floats
from bidreplay.engine.metrics.records import WindowRow
from bidreplay.engine.metrics.window_deduplicator import WindowDeduplicator

_SPAN_COUNT = 512
_MAX_SAMPLE_COUNT = 400

_WINDOW_SUMS = ("window_count", "events", "midpoint")
_FLOOR_SUMS = ("revenue_high", "shared_range", "covered_count", "evaluated_count", "sold_count")
_BIDDER_SUMS = ("clicks", "expected_clicks", "spend", "expected_profit")
_SUM_NAMES = (*_WINDOW_SUMS, "revenue", *_FLOOR_SUMS, *_BIDDER_SUMS)

SpanSums = dict[str, Floats]
"""Sums over spans of consecutive windows, by name, each of shape (span_count,).

`midpoint` sums the windows' midpoints: Unix seconds for time windows, and event positions for count windows.
"""


class WindowSample(NamedTuple):
    """A bidder's metrics in one full window."""

    window_index: int
    spend: float
    revenue: float | None
    profit: float | None
    ran_out_at: float | None


@dataclass
class WindowSeries:
    """Sums consecutive windows into a fixed number of spans, and keeps an evenly spaced sample of a bidder's."""

    span_length: int = 1
    """The number of windows in a span. It doubles whenever the run outgrows the spans."""
    samples: list[WindowSample] = field(default_factory=list)
    has_time_windows: bool = False
    _sums: Floats = field(default_factory=lambda: np.zeros((_SPAN_COUNT, len(_SUM_NAMES))))
    _sample_interval: int = 1
    _deduplicator: WindowDeduplicator = field(default_factory=WindowDeduplicator)
    _provisional_windows: dict[int, tuple[int, Floats]] = field(default_factory=dict)
    """The revision and the summands of each window that is not final, by index."""

    def add_window(self, row: WindowRow, revision: int = 0, *, is_final: bool = True) -> None:
        """Add a full window, or replace an earlier revision of it. Windows may be repeated and arrive in any order."""
        window_index = row["window_index"]
        is_new = self._deduplicator.accept_index(window_index)
        previous = self._provisional_windows.get(window_index)
        if not row["window_full"] or not (is_new or (previous is not None and revision > previous[0])):
            return
        while window_index >= _SPAN_COUNT * self.span_length:
            self._sums = self._merge_spans(2)
            self.span_length *= 2
        summands = np.array(_compute_summands(row))
        self._sums[window_index // self.span_length] += summands if previous is None else summands - previous[1]
        if is_final:
            self._provisional_windows.pop(window_index, None)
        else:
            self._provisional_windows[window_index] = revision, summands
        self.has_time_windows = row["window_start"] is not None
        if _is_bidder_row(row) and window_index % self._sample_interval == 0:
            sample = WindowSample(window_index, row["spend"], row["revenue"], row["profit"], row["ran_out_at"])
            if is_new:
                self._add_sample(sample)
            else:
                self.samples = [sample if entry.window_index == window_index else entry for entry in self.samples]

    def compute_span_sums(self, span_length: int) -> SpanSums:
        """Compute the sums over spans of `span_length` windows: `self.span_length` times a power of 2.

        Spans beyond the end of the run are 0.
        """
        sums = self._merge_spans(min(span_length // self.span_length, _SPAN_COUNT))
        return dict(zip(_SUM_NAMES, sums.T, strict=True))

    def _add_sample(self, sample: WindowSample) -> None:
        self.samples.append(sample)
        if len(self.samples) > _MAX_SAMPLE_COUNT:
            self._sample_interval *= 2
            self.samples = [sample for sample in self.samples if sample.window_index % self._sample_interval == 0]

    def _merge_spans(self, group_size: int) -> Floats:
        """Sum each `group_size` adjacent spans, and pad the result with zeros to the original shape."""
        merged = self._sums.reshape(-1, group_size, len(_SUM_NAMES)).sum(axis=1)
        return np.pad(merged, ((0, _SPAN_COUNT - len(merged)), (0, 0)))


def _is_bidder_row(row: WindowRow) -> bool:
    return row.get("spend") is not None


def _compute_summands(row: WindowRow) -> list[float]:
    """Return one window's contribution to each of `_SUM_NAMES`."""
    window_summands = [1, row["window_events"], _compute_midpoint(row)]
    if _is_bidder_row(row):
        return [
            *window_summands,
            row["revenue"] or 0,
            *[0] * len(_FLOOR_SUMS),
            *(row[key] or 0 for key in _BIDDER_SUMS),
        ]
    return window_summands + _compute_floor_summands(row) + [0] * len(_BIDDER_SUMS)


def _compute_midpoint(row: WindowRow) -> float:
    if row["window_start"] is None:
        return float(row["window_first_event"] + row["window_events"] / 2)
    start = datetime.fromisoformat(row["window_start"])
    end = datetime.fromisoformat(row["window_end"])
    return (start.timestamp() + end.timestamp()) / 2


def _compute_floor_summands(row: WindowRow) -> list[float]:
    revenue_high = np.inf if row["revenue_high"] is None else row["revenue_high"]
    # A row lacks the number of exact prices, so its PICP is weighted by all of its events.
    evaluated_count = 0 if row["picp"] is None else row["window_events"]
    covered_count = evaluated_count * (row["picp"] or 0)
    sold_count = row["window_events"] * row["fill_low"]
    return [row["revenue_low"], revenue_high, row["shared_range"], covered_count, evaluated_count, sold_count]
