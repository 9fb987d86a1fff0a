"""The JSON documents that `run` and `inspect` return. Their keys are a public format."""

from typing import Any, NotRequired, TypedDict

from bidreplay.engine.analysis.recommendations import Choice
from bidreplay.engine.analysis.verdicts import ComparisonResult
from bidreplay.engine.core.events import RejectionSummary
from bidreplay.engine.metrics.records import TotalMetrics
from bidreplay.engine.metrics.schema import CumulativeBidderMetrics, FloorMetrics

SUMMARY_VERSION = 1


class Verdict(ComparisonResult):
    """A comparison with its explanation."""

    sentence: str


Verdicts = dict[str, dict[str, Verdict]]
"""Indexed by side, and then by policy name."""


class ExplainedChoice(Choice):
    """A choice with the sentences that the report and the terminal display."""

    scope: str
    """The comparison to which the choice applies, such as its budget."""
    headline: str
    earnings: str
    confidence: str
    next_step: str
    command: str | None
    """The command of the next step. Words in capitals stand for the user's files."""


class Recommendation(ExplainedChoice):
    """What to do next on one side."""

    alternatives: list[ExplainedChoice]
    """The choices for other budgets, baselines or measures, whose gains cannot be ranked against this one."""
    without_verdict: list[str]
    """Sentences that explain why some policies have no verdict."""


class RunInfo(TypedDict):
    """The part of a summary that can differ between runs with identical results."""

    id: str
    seconds: float
    device: str
    folder: str
    """The run directory."""
    logs: list[str]
    model: str | None
    """The model's id. If the model was retrained, it is the last one's."""
    bidreplay: str
    """The version of bidreplay."""


class PeriodInfo(TypedDict):
    """One replayed period of a run with `--retrain`."""

    start: str
    """In ISO 8601."""
    first_event: int
    """The position of the period's first event."""
    events: int
    model: str
    """The id of the model that replayed the period."""


class Summary(TypedDict):
    """The results of a run, as `run --json` prints them and summary.json stores them."""

    version: int
    events: dict[str, int]
    """The numbers of rows that were read, replayed, filtered and rejected."""
    auction: str
    shading: float | None
    in_sample: bool
    """Whether the replay overlaps the model's training period."""
    currency: str | None
    note: str | None
    trained_on: int
    """The number of events at the start of the log that trained the model and were not replayed."""
    periods: NotRequired[list[PeriodInfo]]
    """Present if the model was retrained during the run."""
    recommendations: dict[str, Recommendation]
    """By side, "floors" or "bidders", for each side that has policies. Version 0.1.0 did not store it."""
    verdicts: Verdicts
    floors: dict[str, FloorMetrics]
    bidders: dict[str, CumulativeBidderMetrics]
    portfolios: dict[str, CumulativeBidderMetrics]
    """Each portfolio as a whole. Its campaigns are among `bidders`."""
    baselines: dict[str, TotalMetrics]
    """The implicit baselines of both sides: the logged floors, and a buyer's logged bids."""
    experiment: dict[str, Any]
    run: RunInfo


class InspectionResult(TypedDict):
    """A description of how a log is read, as `inspect --json` prints it."""

    files: list[str]
    format: str
    note: str | None
    auction: str
    currency: str | None
    columns: list[str]
    mapping: dict[str, str]
    """The column or expression of each role."""
    guessed: list[str]
    """The roles that were inferred from a column's name."""
    features: dict[str, list[str]]
    """The feature names in each feature group."""
    suspect_features: dict[str, str]
    """The features that may leak the outcome, each with the reason."""
    rows: list[dict[str, Any]]
    """The first events, for preview."""
    events: dict[str, int]
    """The numbers of rows that were read, replayed, filtered and rejected."""
    rejected: list[RejectionSummary]
    time_span: list[str] | None
    price_quantiles: dict[str, float]
    """As CPMs."""
    exact_share: float
    unsold_share: float
    outcome_counts: dict[str, int]
    """The numbers of impressions, clicks and conversions, as far as the log has them."""
    repeated_ids: int | None
    experiment: str
    """A starter experiment, as TOML."""
