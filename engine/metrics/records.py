"""The metrics records that the aggregate step emits and the metrics topic stores as JSON.

The keys are a stored format. docs/metrics.schema.json is generated from these types and their docstrings.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict, TypeIs, cast

from pydantic import Field, NonNegativeInt

from bidreplay.engine.auction.response import MeasuredResponse
from bidreplay.engine.core.columns import RecordSide
from bidreplay.engine.metrics.join_schema import JoinMetrics
from bidreplay.engine.metrics.schema import BidderMetrics, CumulativeBidderMetrics, Diagnostics, FloorMetrics

METRICS_VERSION = 1


WindowMetrics = FloorMetrics | BidderMetrics
TotalMetrics = FloorMetrics | CumulativeBidderMetrics
Metrics = FloorMetrics | BidderMetrics | CumulativeBidderMetrics

WindowRow = dict[str, Any]
"""A window record that is flattened to the columns of windows.parquet."""

_IsoTime = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
_RowCounts = Annotated[
    dict[str, NonNegativeInt], Field(json_schema_extra={"required": ["read", "replayed", "filtered", "rejected"]})
]
SegmentRow = Annotated[
    dict[str, Any],
    Field(
        json_schema_extra={
            "required": ["value", "events"],
            "properties": {"value": {"type": ["string", "null"]}},
            "additionalProperties": {"type": "number"},
        }
    ),
]
"""A segment's `value`, its number of `events`, and a policy's sums over those events."""


class _Revisable(TypedDict):
    revision: NotRequired[NonNegativeInt]
    """Present in a run that joins notices. Of two records with the same key and position, the higher revision wins."""


class WindowMetadata(TypedDict):
    """The extent of one window."""

    index: NonNegativeInt
    first_event: NonNegativeInt
    """The position of the window's first event."""
    events: NonNegativeInt
    """The number of events in the window."""
    start: _IsoTime | None
    """Null unless this is a time window."""
    end: _IsoTime | None
    """Null unless this is a time window."""
    full: bool
    """Whether the window counts in statistics over windows."""


class WindowRecord(_Revisable):
    """The metrics of one policy in one closed window. Key: RUN/window/INDEX/SIDE/POLICY."""

    kind: Literal["window"]
    position: NonNegativeInt
    """The number of events that the run has aggregated."""
    side: RecordSide
    policy: str
    window: WindowMetadata
    figures: WindowMetrics
    final: NotRequired[bool]
    """False while a late click or conversion can still revise the window. A record without this key is final."""


class TotalRecord(_Revisable):
    """The metrics of one policy over every event before `position`. Key: RUN/total/SIDE/POLICY."""

    kind: Literal["total"]
    position: NonNegativeInt
    """The number of events that the run has aggregated."""
    side: RecordSide
    policy: str
    final: bool
    """True at the end of a replay."""
    figures: TotalMetrics
    open_window: WindowMetrics | None
    """The policy's metrics so far in the window that is currently open."""


class ProgressRecord(_Revisable):
    """The run's progress, emitted after the totals at the same position. Key: RUN/progress."""

    kind: Literal["progress"]
    position: NonNegativeInt
    """The number of events that the run has aggregated."""
    final: bool
    """True at the end of a replay."""
    events: _RowCounts | None
    """The row counts. A replay has them in its final record, and a live run in every record."""
    late: NonNegativeInt
    """The number of live events that arrived after their window had closed."""
    expired: NotRequired[NonNegativeInt]
    """For a live run, the number of source offsets that expired unread and were skipped with `--accept-gaps`."""
    watermark: NotRequired[str | None]
    """For a live run, the watermark as an ISO 8601 time in UTC, or null if there is none."""
    device: str | None
    join: NotRequired[JoinMetrics]
    """Present in a live run that joins notices or groups bids."""
    error: NotRequired[str]
    """The reason for which a replay failed. Such a record is final, and the replay has no final totals."""


class EvaluationCriteria(TypedDict):
    """The baseline, measure and target by which a policy is evaluated."""

    baseline: list[str] | None
    """The baseline's side and name."""
    measure: Literal["revenue", "clicks", "conversions", "profit"]
    target: Literal["picp", "fill"] | None
    """The metric that a floor policy holds at 1 - `risk`."""
    risk: float | None
    value_per_click: float | None
    """In currency units. Null unless the bidder has one value for every click."""
    value_per_conversion: NotRequired[float]
    """In currency units. Present if the bidder values conversions."""
    differing_rates: NotRequired[list[str]]
    """Those of "pctr" and "pcvr" that the bidder and its baseline read from different columns."""
    equal_spend_measure: NotRequired[Literal["clicks", "conversions"] | None]
    """The measure that replaces `measure` if the bidder and its baseline spend about the same."""
    is_adaptive: NotRequired[bool]
    """Whether the policy's decisions depend on feedback that a hidden price can change."""


class DetailRecord(_Revisable):
    """The data that a report needs about one policy besides its metrics. Key: RUN/detail/SIDE/POLICY."""

    kind: Literal["detail"]
    position: NonNegativeInt
    """The number of events that the run has aggregated."""
    side: RecordSide
    policy: str
    terms: EvaluationCriteria
    curve: list[float] | None
    """For a first-price floor, the lower bound of revenue at bid shadings of 0, 0.01 and so on up to 0.9.

    For a bidder, the cumulative spend at the end of each 24th of the mean full window.
    """
    segments: dict[str, list[SegmentRow]]
    """For each breakdown column, the largest segments, followed by all other segments under the value null.

    A floor has the lower bounds `sold` and `revenue`, `revenue_high`, `shared_range` and, with a price model,
    `estimated_revenue`. A bidder has `impressions`, `clicks` and `spend` at the prices of its top-level metrics, and
    also `revenue`, `expected_clicks`, `expected_revenue`, `conversions` and `expected_conversions` where they can be
    computed.
    """
    blocks: NotRequired[dict[str, list[float]]]
    """`events` and the same sums over up to 64 equal blocks of consecutive events, for confidence intervals.

    On the log of a test, a floor also has the sums over unfloored requests to which the buyers' response applies.
    """


class LoggedTestMetadata(TypedDict):
    """The floor test that a replayed log contains."""

    arms: list[str]
    tested_policies: list[str]
    """The floor policies that were arms of the test. They get no verdict from a replay."""
    response: MeasuredResponse | None
    """Null unless the log has both unfloored and floored arms, and the experiment assumes no shading."""


class RunMetadata(TypedDict):
    """The inputs and assumptions of a run."""

    auction: str
    shading: float | None
    """The assumed bid shading. Null if the experiment does not state it."""
    currency: str | None
    timezone: str
    log: str
    note: str | None
    trained_on: NonNegativeInt
    """The number of events at the start of the log that trained the model and were not replayed."""
    experiment: str
    """The experiment, as TOML."""
    model: str | None
    """The model's id."""
    bidreplay: str
    """The version of bidreplay."""
    test: NotRequired[LoggedTestMetadata]


class MetadataRecord(_Revisable):
    """The run's metadata and diagnostics. Key: RUN/about."""

    kind: Literal["about"]
    position: NonNegativeInt
    """The number of events that the run has aggregated."""
    setting: RunMetadata
    trust: Diagnostics


MetricsRecord = WindowRecord | TotalRecord | DetailRecord | MetadataRecord | ProgressRecord


class Envelope(TypedDict):
    """The keys that the metrics topic adds to every record."""

    version: int
    run: str
    """The run's id."""
    in_sample: bool
    """Whether the replay overlaps the model's training period."""


@dataclass(frozen=True)
class MetricsMessage:
    """A record on the metrics topic, with the run that it belongs to."""

    run: str
    in_sample: bool
    record: MetricsRecord

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        record = {key: value for key, value in document.items() if key not in Envelope.__required_keys__}
        return cls(document["run"], document["in_sample"], cast(MetricsRecord, record))

    def as_json(self) -> dict[str, Any]:
        return {**Envelope(version=METRICS_VERSION, run=self.run, in_sample=self.in_sample), **self.record}

    @property
    def key(self) -> str:
        """The Kafka key. Among records with the same key, the highest position wins, and then the highest revision."""
        record = self.record
        if record["kind"] == "progress" or record["kind"] == "about":
            return f"{self.run}/{record['kind']}"
        scope = f"window/{record['window']['index']}" if record["kind"] == "window" else record["kind"]
        return f"{self.run}/{scope}/{record['side']}/{record['policy']}"


def is_floor_metrics(metrics: Metrics) -> TypeIs[FloorMetrics]:
    return "picp" in metrics


def is_bidder_metrics(metrics: Metrics) -> TypeIs[BidderMetrics | CumulativeBidderMetrics]:
    return "spend" in metrics


def flatten_dict(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `nested`, each keyed by its path joined with underscores."""
    leaves = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            leaves.update(flatten_dict(value, f"{prefix}{key}_"))
        else:
            leaves[prefix + key] = value
    return leaves


def to_window_row(record: WindowRecord) -> WindowRow:
    identifiers = {"side": record["side"], "policy": record["policy"], "window": record["window"]}
    return flatten_dict({**identifiers, **record["figures"]})


def get_price_basis(metrics: BidderMetrics | CumulativeBidderMetrics) -> Literal["exact", "estimated", "highest"]:
    """Return a bidder's `prices`, which is derived for a stored record that lacks the key."""
    return metrics.get("prices", "highest" if "best_case" in metrics else "exact")
