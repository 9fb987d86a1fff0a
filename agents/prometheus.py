"""The Prometheus metrics of a worker. docs/operations.md lists them."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, cast

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from bidreplay.agents.steps.replay import AggregateStep
from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.windows import MICROSECONDS_PER_SECOND
from bidreplay.engine.errors import InputError
from bidreplay.engine.metrics.records import MetricsMessage, ProgressRecord, TotalRecord
from bidreplay.models.storage import Model

_HEALTH_TIMEOUT_SECONDS = 15
_LATENCY_BUCKETS_SECONDS = np.array([0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10, 60])
_CURRENCY_DECIMALS = 9
_POLICY_LABELS = ["run", "side", "policy", "scope", "end"]
_POLICY_GAUGE_DESCRIPTIONS = {
    "picp": "Share of exactly priced events that the floor covered.",
    "corp": "PICP times the median covered floor, as a CPM.",
    "captured": "Mean covered floor, as a CPM.",
    "fill": "Share of events sold with the floor applied.",
    "revenue": "A floor's sales, or a bidder's clicks times their value, in currency.",
    "spend": "A bidder's spend, in currency.",
    "expected_clicks": "Sum of pCTR over a bidder's wins.",
    "conversions": "A bidder's known conversions.",
    "expected_conversions": "Sum of pCTR times pCVR over a bidder's wins.",
    "undetermined": "Events or bids whose result the log does not determine.",
    "prices": "1, with the prices behind a bidder's metrics in the label `end`: exact, estimated or highest.",
    "budget_left": "Remaining budget of the open window, in currency.",
}

PartitionLabels = tuple[str, int]
"""A partition's topic and index. The topic is empty unless its step reads several topics."""


class PrometheusCollector:
    """Accumulates a worker's metrics. It is thread-safe, because the HTTP server calls `collect` on its own threads."""

    def __init__(self, model: Model | None = None) -> None:
        self._model_times = {} if model is None else {model.manifest.id: _get_model_time_seconds(model)}
        self._lock = threading.Lock()
        self._event_counts: Counter[str] = Counter()
        self._rejected_count = 0
        self._learning_error_count = 0
        self._lags_by_step: dict[str, dict[PartitionLabels, int]] = {}
        self._last_update_seconds: dict[str, float] = {}
        self._latency_counts = np.zeros(len(_LATENCY_BUCKETS_SECONDS) + 1, np.int64)
        self._latency_sum_seconds = 0.0
        self._run_id: str | None = None
        self._latest_messages: dict[str, MetricsMessage] = {}

    @contextmanager
    def start_server(self, host: str, port: int | None) -> Iterator[None]:
        """Serve the metrics over HTTP for the duration of the block. With a `port` of None, do nothing."""
        if port is None:
            yield
            return
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(
                f"cannot listen on {host}:{port}: {error.strerror}. Pass another --metrics-port."
            ) from None
        with server:
            try:
                yield
            finally:
                server.shutdown()

    def set_assignment(self, step_name: str, partitions: Collection[PartitionLabels]) -> None:
        """Record the partitions of a step, and stop reporting metrics that have moved to another worker."""
        self.set_lags(step_name, dict.fromkeys(partitions, 0))
        if step_name == AggregateStep.name and not partitions:
            with self._lock:
                self._latest_messages.clear()

    def set_lags(self, step_name: str, lags: Mapping[PartitionLabels, int]) -> None:
        """Record the unread record count of each partition. The call also marks the step as healthy."""
        with self._lock:
            self._lags_by_step[step_name] = dict(lags)
            self._last_update_seconds[step_name] = time.monotonic()

    def count_events(self, step_name: str, event_count: int, rejected_count: int = 0) -> None:
        """Add to the counters of processed events and rejected records."""
        with self._lock:
            self._event_counts[step_name] += event_count
            self._rejected_count += rejected_count

    def count_learning_errors(self, error_count: int) -> None:
        """Add to the counter of failed calls of a custom policy's `learn`."""
        with self._lock:
            self._learning_error_count += error_count

    def observe_latencies(self, source_timestamps_ms: Array) -> None:
        """Add the time since each Kafka timestamp to the latency histogram."""
        latencies_seconds = np.maximum(time.time() - source_timestamps_ms / 1000, 0)
        bucket_indices = _LATENCY_BUCKETS_SECONDS.searchsorted(latencies_seconds)
        with self._lock:
            self._latency_counts += np.bincount(bucket_indices, minlength=len(self._latency_counts))
            self._latency_sum_seconds += float(latencies_seconds.sum())

    def update_run_metrics(self, messages: Iterable[MetricsMessage]) -> None:
        """Store the latest totals and progress. Only the most recent run is kept, to bound label cardinality."""
        with self._lock:
            for message in messages:
                if message.record["kind"] not in {"total", "progress"}:
                    continue
                if message.run != self._run_id:
                    self._run_id = message.run
                    self._latest_messages.clear()
                self._latest_messages[message.key] = message

    def collect(self) -> Iterable[Metric]:
        """Return the current metric families, as the collector protocol of `prometheus_client` requires."""
        with self._lock:
            return [*self._collect_worker_metrics(), *self._collect_run_metrics()]

    def _collect_worker_metrics(self) -> Iterator[Metric]:
        oldest_update_seconds = min(self._last_update_seconds.values(), default=-np.inf)
        is_healthy = time.monotonic() - oldest_update_seconds < _HEALTH_TIMEOUT_SECONDS
        yield GaugeMetricFamily("bidreplay_healthy", "1 while every step can reach its broker.", is_healthy)

        lag_gauge = GaugeMetricFamily(
            "bidreplay_lag_records", "Records not yet read.", labels=["step", "topic", "partition"]
        )
        event_counter = CounterMetricFamily("bidreplay_events", "Events processed, repeats included.", labels=["step"])
        for step_name, lags in self._lags_by_step.items():
            event_counter.add_metric([step_name], self._event_counts[step_name])
            for (topic, partition), lag in lags.items():
                lag_gauge.add_metric([step_name, topic, str(partition)], max(lag, 0))
        yield lag_gauge
        yield event_counter
        yield CounterMetricFamily("bidreplay_rejected", "Records that this worker rejected.", self._rejected_count)
        yield CounterMetricFamily(
            "bidreplay_learning_errors", "Failed calls of a custom policy's learn.", self._learning_error_count
        )

        age_gauge = GaugeMetricFamily(
            "bidreplay_model_age_seconds", "Time since the last event of the model's training log.", labels=["model"]
        )
        for model_id, model_time_seconds in self._model_times.items():
            age_gauge.add_metric([model_id], time.time() - model_time_seconds)
        yield age_gauge

        bucket_bounds = [*map(str, _LATENCY_BUCKETS_SECONDS), "+Inf"]
        yield HistogramMetricFamily(
            "bidreplay_latency_seconds",
            "Time from a live record's Kafka timestamp until its decision is acknowledged.",
            list(zip(bucket_bounds, self._latency_counts.cumsum().tolist(), strict=True)),
            self._latency_sum_seconds,
        )

    def _collect_run_metrics(self) -> Iterator[Metric]:
        policy_gauges = {
            name: GaugeMetricFamily(f"bidreplay_{name}", description, labels=_POLICY_LABELS)
            for name, description in _POLICY_GAUGE_DESCRIPTIONS.items()
        }
        for message in self._latest_messages.values():
            record = message.record
            if record["kind"] == "progress":
                yield from _iter_progress_gauges(message.run, record)
            elif record["kind"] == "total":
                for name, scope, bound, value in _iter_policy_samples(record):
                    policy_gauges[name].add_metric([message.run, record["side"], record["policy"], scope, bound], value)
        yield from policy_gauges.values()


def _get_model_time_seconds(model: Model) -> float:
    """Return the time of the last training event or, for a log without times, the time of training."""
    traffic = model.manifest.totals.traffic
    if traffic is None:
        return max(path.stat().st_mtime for path in model.path.iterdir())
    return traffic.last_event_time / MICROSECONDS_PER_SECOND


def _iter_progress_gauges(run_id: str, record: ProgressRecord) -> Iterator[Metric]:
    def create_gauge(name: str, description: str, *label_names: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"bidreplay_{name}", description, labels=["run", *label_names])

    record_gauge = create_gauge("run_records", "Records of the run, without repeats.", "fate")
    counts_by_status = {**(record["events"] or {}), "late": record["late"], "expired": record.get("expired", 0)}
    for status, count in counts_by_status.items():
        record_gauge.add_metric([run_id, status], count)
    yield record_gauge

    if watermark := record.get("watermark"):
        delay_gauge = create_gauge("watermark_delay_seconds", "Time by which the watermark is behind the clock.")
        delay_gauge.add_metric([run_id], time.time() - datetime.fromisoformat(watermark).timestamp())
        yield delay_gauge

    if join := record.get("join"):
        backlog_gauge = create_gauge("join_backlog_records", "Source records that wait for their win notices.")
        backlog_gauge.add_metric([run_id], join["backlog"])
        eviction_gauge = create_gauge("run_join_evictions", "Rows and windows that left a full join buffer early.")
        eviction_gauge.add_metric([run_id], join["evicted"])
        pending_gauge = create_gauge("join_pending_notices", "Notices that wait for their events.", "kind")
        notice_gauge = create_gauge("run_notices", "Notices of the run, by what became of them.", "kind", "fate")
        for kind, counts in join["notices"].items():
            counts_by_status = cast(dict[str, int], dict(counts))
            pending_gauge.add_metric([run_id, kind], counts_by_status.pop("pending"))
            for status, count in counts_by_status.items():
                notice_gauge.add_metric([run_id, kind, status], count)
        yield from (backlog_gauge, eviction_gauge, pending_gauge, notice_gauge)


def _iter_policy_samples(record: TotalRecord) -> Iterator[tuple[str, str, str, float]]:
    """Yield the gauge name, scope, bound and value of each sample. Only ranges and `prices` have a bound."""
    window_metrics: dict[str, Any] = dict(record["open_window"] or {})
    if window_metrics.get("budget") is not None:
        window_metrics["budget_left"] = round(window_metrics["budget"] - window_metrics["spend"], _CURRENCY_DECIMALS)
    metrics_by_scope: dict[str, Mapping[str, Any]] = {"total": record["figures"], "window": window_metrics}
    for scope, metrics in metrics_by_scope.items():
        for name in _POLICY_GAUGE_DESCRIPTIONS:
            metric = {metrics[name]: 1} if name == "prices" and name in metrics else metrics.get(name)
            values_by_bound = metric if isinstance(metric, dict) else {"": metric}
            for bound, value in values_by_bound.items():
                if value is not None:
                    yield name, scope, bound, value
