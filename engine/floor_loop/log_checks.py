"""Decides whether the logs are fit for a step: new, complete, and split as deployed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from bidreplay.engine.auction.arms import CONTROL_ARM, NO_ARM, SKIPPED_ARM
from bidreplay.engine.core.windows import (
    HOURS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_SECOND,
)
from bidreplay.engine.errors import StepRefusedError
from bidreplay.engine.floor_tests.arm_log import ArmLog, Categories
from bidreplay.engine.floor_tests.split import SplitCheck, check_split

_MIN_TRAFFIC_RATIO = 2 / 3
_MIN_HOURLY_TRAFFIC_RATIO = 0.05
_REFERENCE_STEPS = 7
_MAX_MISSING_HOURS = 3
_MIN_HOURLY_REQUESTS = 20


class Deployment(NamedTuple):
    """What an earlier step read and wrote."""

    log_end: int
    """The time of the last request that it read, in microseconds."""
    daily_request_count: int
    """The requests in the 24 hours up to `log_end`."""
    shares: Mapping[str, float]
    """The share of auctions that its file gives to each `modelVersion`."""


def drop_future_requests(log: ArmLog) -> ArmLog:
    """Drop the requests after the last hour with ordinary traffic. Browsers with a wrong clock log such times."""
    _, first_rows, counts = np.unique(log.times // MICROSECONDS_PER_HOUR, return_index=True, return_counts=True)
    typical_count = np.quantile(counts, 0.5, weights=counts, method="inverted_cdf")
    last_hour = np.flatnonzero(counts >= _MIN_HOURLY_TRAFFIC_RATIO * typical_count)[-1]
    return log.select_rows(slice(first_rows[last_hour] + counts[last_hour]))


def check_log_is_complete(log: ArmLog, deployments: Sequence[Deployment]) -> None:
    """Raise `StepRefusedError` if the log is stale or partial, given the earlier steps in order."""
    if not deployments:
        return
    previous_end = deployments[-1].log_end
    new_count = len(log.select_after(previous_end))
    if not new_count:
        raise StepRefusedError(
            f"the logs are stale: they end at {format_time(int(log.times[-1]))}, and the previous step has already "
            f"read up to {format_time(previous_end)}. Add the newer logs."
        )
    expected_count = min(deployment.daily_request_count for deployment in deployments[-_REFERENCE_STEPS:])
    if new_count < _MIN_TRAFFIC_RATIO * expected_count:
        raise StepRefusedError(
            f"the logs are partial: they have {new_count:,} requests after {format_time(previous_end)}, and a recent "
            f"day had at least {expected_count:,}. Run the step again when the day's logs are complete."
        )
    hour_edges = log.times[-1] - MICROSECONDS_PER_HOUR * np.arange(2 * HOURS_PER_DAY, -1, -1)
    earlier_counts, counts = np.diff(log.times.searchsorted(hour_edges, "right")).reshape(2, HOURS_PER_DAY)
    missing_hours = np.flatnonzero((counts == 0) & (earlier_counts >= _MIN_HOURLY_REQUESTS))
    if len(missing_hours) > _MAX_MISSING_HOURS:
        first_gap = int(hour_edges[HOURS_PER_DAY + missing_hours[0]])
        raise StepRefusedError(
            f"the logs are partial: {len(missing_hours)} of their last 24 hours have no request, from "
            f"{format_time(first_gap)}. Add the missing logs."
        )


def check_latest_split(log: ArmLog, deployments: Sequence[Deployment]) -> SplitCheck:
    """Check the last 24 hours. Raises `StepRefusedError` if a file of the loop ran in them with an invalid split."""
    log = log.select_recent_days(1)
    shares = _find_deployed_shares(log, deployments)
    split = check_split(log, shares)
    if shares and not split["ok"]:
        raise StepRefusedError(
            f"the split of the last 24 hours is invalid. {split['problem']} Check that Prebid accepts every model "
            "group, and that the export has every auction."
        )
    return split


def clear_invalid_days(log: ArmLog, deployments: Sequence[Deployment]) -> tuple[ArmLog, list[int]]:
    """Return the log without the arms of each UTC day whose split is invalid, and those days."""
    invalid_days = []
    for rows in log.iter_day_slices():
        day_log = log.select_rows(rows)
        if not check_split(day_log, _find_deployed_shares(day_log, deployments))["ok"]:
            invalid_days.append(int(day_log.days[0]))
    codes = np.where(np.isin(log.days, invalid_days), len(log.arms.values), log.arms.codes)
    return replace(log, arms=Categories(codes, [*log.arms.values, NO_ARM]).map_values(str)), invalid_days


def format_time(time_us: int) -> str:
    return f"{datetime.fromtimestamp(time_us // MICROSECONDS_PER_SECOND, UTC):%Y-%m-%d %H:%M} UTC"


def _find_deployed_shares(log: ArmLog, deployments: Sequence[Deployment]) -> list[Mapping[str, float]]:
    """Return the shares of the files that ran in `log`. A control alone shows that the latest file lost its groups."""
    arm_names = set(log.arm_names)
    earlier_shares = [deployment.shares for deployment in deployments if deployment.log_end < log.times[0]]
    if arm_names and arm_names <= {CONTROL_ARM, SKIPPED_ARM}:
        return earlier_shares[-1:]
    specific_names = arm_names - {CONTROL_ARM, SKIPPED_ARM}
    return [deployment.shares for deployment in deployments if specific_names & deployment.shares.keys()]
