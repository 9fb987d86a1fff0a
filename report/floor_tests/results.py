"""The JSON documents that `analyze` and `optimize` return and store. Their keys are a public format."""

from typing import Any, TypedDict

from bidreplay.engine.floor_loop.changes import GroupSummary, RevenueCurve, RuleChange
from bidreplay.engine.floor_loop.step import StepReason
from bidreplay.engine.floor_tests.analysis import Analysis

LOOP_VERSION = 1


class AnalysisResult(Analysis):
    """The analysis of a floor test, as `analyze --json` prints it."""

    events: dict[str, int]
    """The numbers of rows that were read, replayed, filtered and rejected. Each request is one replayed row."""
    currency: str | None
    has_fallback: bool
    """False if unsold requests count as earning nothing."""


class StepRecord(TypedDict):
    """One step of the floor loop, as its history file stores it."""

    version: int
    step: int
    created_at: str
    log_end: int
    """The time of the last request, in microseconds since the Unix epoch."""
    daily_requests: int
    """The requests in the 24 hours up to `log_end`."""
    invalid_days: list[str]
    """The UTC days whose arms were left out, because their split is invalid."""
    fields: dict[str, str]
    """The log column of each Prebid field."""
    guardrails: dict[str, float]
    reason: StepReason
    is_proven: bool
    """True if the recent best rules have conclusively beaten the control."""
    tested_requests: int
    """The floored requests on which the buyers' response was measured."""
    change_day: str | None
    """The UTC day on which the buyers' response last changed abruptly."""
    groups: dict[str, GroupSummary]
    changes: list[RuleChange]
    curve: RevenueCurve
    setup: list[str]
    """The page or server configuration without which Prebid rejects the file. It is usually empty."""
    floors: dict[str, Any]
    """The content of `floors.json`."""
    best: dict[str, Any]
    """The content of `best.json`."""


class StepResult(TypedDict):
    """The result of `optimize`, as `optimize --json` prints it."""

    step: StepRecord
    analysis: AnalysisResult | None
    """None until the logs have a control and another arm."""
    is_retry: bool
    """True if the step repeated the previous one, and so changed nothing."""
