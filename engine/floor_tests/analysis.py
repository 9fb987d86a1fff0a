"""Compares each arm of a floor test with the control. The keys of the results are those of `analyze --json`."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, TypedDict

import numpy as np

from bidreplay.engine.auction.arms import CONTROL_ARM, NO_ARM, OWN_ARM_PREFIX, SKIPPED_ARM
from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.core.windows import format_day
from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.engine.floor_tests.arm_log import ArmLog, Categories
from bidreplay.engine.floor_tests.confidence_sequence import compute_margin, estimate_traffic_factor
from bidreplay.engine.floor_tests.covariate import predict_revenues
from bidreplay.engine.floor_tests.lift import Comparison, Lift, estimate_lift
from bidreplay.engine.floor_tests.split import MIN_P_VALUE, SplitCheck, compute_balance_p_value

ANALYSIS_VERSION = 1
MAX_ARMS = 100
BEST_ARM, LOWER_ARM, HIGHER_ARM, UNFLOORED_ARM = LOOP_ARMS = tuple(
    OWN_ARM_PREFIX + name for name in ("best", "lower", "higher", "unfloored")
)
"""The model groups of the floor loop. Each step appends another digest to these names, and the analysis removes it."""
DAY_BREAKDOWN = "day"

_LOOP_VERSION_PATTERN = re.compile(f"({'|'.join(LOOP_ARMS)}) [0-9a-f]{{8}}")
_MAX_BREAKDOWN_VALUES = 20
_MIN_DAILY_TRAFFIC_RATIO = 0.01

ArmVerdict = Literal["better", "worse", "not enough evidence", "invalid", "control"]


class LiftInterval(TypedDict):
    """Revenue per request relative to the control: 0.02 is 2% more. An end is None if there is too little traffic."""

    estimate: float | None
    low: float | None
    high: float | None


class ArmResult(TypedDict):
    requests: int
    fill: float
    revenue_per_thousand: float
    """The logged revenue of a thousand requests, with fallback revenue."""
    lift: LiftInterval
    fill_change: float | None
    """Fill relative to that of the control at the same times: -0.05 is 5% fewer sales."""
    verdict: ArmVerdict
    more_requests: int | None
    """The additional requests, over all arms, after which the present lift would be conclusive."""
    model_versions: list[str]


class BreakdownRow(TypedDict):
    value: str
    requests: int
    """Over all arms."""
    lifts: dict[str, LiftInterval]


class Analysis(TypedDict):
    version: int
    control: str
    split: SplitCheck
    arms: dict[str, ArmResult]
    """The control is first."""
    breakdowns: dict[str, list[BreakdownRow]]
    unassigned_requests: int
    """The requests that have no arm. They are left out."""
    covariate_features: list[str]


def get_arm_name(model_version: str) -> str:
    """Return the arm to which a `modelVersion` belongs."""
    match = _LOOP_VERSION_PATTERN.fullmatch(model_version)
    return match[1] if match else model_version


def analyze_test(log: ArmLog, control: str | None, split: SplitCheck) -> Analysis:
    """Estimate each arm's lift over the control, with intervals that stay valid however often the test is examined.

    Args:
        log: The requests.
        control: The control's arm. The default is "control", or else "skipped", or else the only unfloored arm.
        split: The result of `check_split`. If the split is invalid, so is every verdict.

    Raises:
        InputError: The log has fewer than two arms or too many, or the control is unknown.
    """
    model_versions, total_count = log.arm_names, len(log)
    log = log.select_rows(np.flatnonzero(~log.arms.find_rows(NO_ARM)))
    log = replace(log, arms=log.arms.map_values(get_arm_name))
    control = _select_control(log, control)
    tested_arms = [name for name in log.arm_names if name != control]

    # A column that differs between the arms may be an effect of the floors, which a covariate must not absorb.
    features = {
        name: values for name, values in log.features.items() if compute_balance_p_value(log, values) >= MIN_P_VALUE
    }
    comparer = _ArmComparer(log, control, predict_revenues(log, [*features.values(), log.hours_of_day]))
    arms = {}
    for name in [control, *tested_arms]:
        arms[name] = comparer.summarize_arm(name, len(tested_arms), is_valid=split["ok"])
        arms[name]["model_versions"] = [version for version in model_versions if get_arm_name(version) == name]
    return Analysis(
        version=ANALYSIS_VERSION,
        control=control,
        split=split,
        arms=arms,
        breakdowns={name: comparer.break_down(values, tested_arms) for name, values in _iter_breakdowns(log)},
        unassigned_requests=total_count - len(log),
        covariate_features=list(features),
    )


@dataclass(frozen=True)
class _ArmComparer:
    log: ArmLog
    control: str
    predicted_revenues: Floats

    def summarize_arm(self, name: str, comparison_count: int, *, is_valid: bool) -> ArmResult:
        log = self.log
        is_member = log.arms.find_rows(name)
        result = ArmResult(
            requests=int(is_member.sum()),
            fill=float(log.is_sold[is_member].mean()),
            revenue_per_thousand=float(log.revenues[is_member].mean()) / MICROS_PER_CPM,
            lift=LiftInterval(estimate=0.0, low=0.0, high=0.0),
            fill_change=0.0,
            verdict="control",
            more_requests=None,
            model_versions=[],
        )
        if name == self.control:
            return result
        rows = np.flatnonzero(log.arms.find_rows(name, self.control))
        comparison = self._create_comparison(name, rows)
        lift = estimate_lift(comparison)
        fill_lift = estimate_lift(comparison._replace(outcomes=log.is_sold[rows].astype(np.float64)))
        result["lift"] = interval = _compute_interval(lift, comparison_count)
        result["fill_change"] = fill_lift.estimate if fill_lift else None
        result["verdict"] = _select_verdict(interval) if is_valid else "invalid"
        if result["verdict"] == "not enough evidence" and lift and lift.standard_error:
            factor = estimate_traffic_factor(lift.estimate, lift.standard_error, comparison_count)
            concurrent_count = np.bincount(log.strata)[np.bincount(log.strata, is_member) > 0].sum()
            result["more_requests"] = None if factor is None else math.ceil((factor - 1) * concurrent_count)
        return result

    def break_down(self, column: Categories, tested_arms: Sequence[str]) -> list[BreakdownRow]:
        """Return a row for each value. The intervals are corrected for the number of rows and of arms."""
        counts = column.count_values()
        rows_by_code = np.split(column.codes.argsort(stable=True), counts.cumsum()[:-1])
        comparison_count = int(np.count_nonzero(counts)) * len(tested_arms)
        breakdown = []
        for value, rows in zip(column.values, rows_by_code, strict=True):
            if len(rows):
                arms = self.log.arms.select_rows(rows)
                lifts = {}
                for name in tested_arms:
                    comparison = self._create_comparison(name, rows[arms.find_rows(name, self.control)])
                    lifts[name] = _compute_interval(estimate_lift(comparison), comparison_count)
                breakdown.append(BreakdownRow(value=value, requests=len(rows), lifts=lifts))
        return breakdown

    def _create_comparison(self, name: str, rows: Array) -> Comparison:
        log = self.log
        return Comparison(
            is_tested=log.arms.select_rows(rows).find_rows(name),
            outcomes=log.revenues[rows].astype(np.float64),
            covariates=self.predicted_revenues[rows],
            strata=log.strata[rows],
            clusters=log.clusters[rows],
        )


def _select_control(log: ArmLog, requested_name: str | None) -> str:
    names = log.arm_names
    if len(names) < 2:
        found = f'only the arm "{names[0]}"' if names else "no arm"
        raise InputError(
            f"the log has {found}, and a test needs two. Deploy a file from `bidreplay optimize` or from `bidreplay "
            'export --test-share`, or map the column of the test groups with [log.columns] arm = "COLUMN".'
        )
    if len(names) > MAX_ARMS:
        raise InputError(f"the log has {len(names):,} arms, and the limit is {MAX_ARMS}. Correct log.columns.arm.")
    listed_names = ", ".join(f'"{name}"' for name in names)
    if requested_name is not None:
        if get_arm_name(requested_name) not in names:
            suggestion = format_suggestion(requested_name, names)
            raise InputError(f'control must be one of {listed_names}, got "{requested_name}".{suggestion}')
        return get_arm_name(requested_name)
    for candidates in ([name for name in names if name.lower() == CONTROL_ARM], {SKIPPED_ARM}, log.unfloored_arms):
        if len(matches := [name for name in candidates if name in names]) == 1:
            return matches[0]
    raise InputError(f"the control is ambiguous. Pass --control with one of {listed_names}.")


def _iter_breakdowns(log: ArmLog) -> Iterator[tuple[str, Categories]]:
    if log.times.any():
        days, codes = np.unique(log.days, return_inverse=True)
        labels = list(map(format_day, days.tolist()))
        # Browsers with a wrong clock scatter a few requests over many days, which are combined into one row.
        counts = np.bincount(codes)
        rare_labels = set(compress(labels, counts < _MIN_DAILY_TRAFFIC_RATIO * counts.max()))
        yield DAY_BREAKDOWN, Categories(codes, labels).map_values(lambda label: "" if label in rare_labels else label)
    for name, column in {**log.prebid_fields, **log.breakdowns}.items():
        yield name, column.keep_frequent_values(_MAX_BREAKDOWN_VALUES)


def _compute_interval(lift: Lift | None, comparison_count: int) -> LiftInterval:
    if lift is None or lift.standard_error is None:
        return LiftInterval(estimate=lift.estimate if lift else None, low=None, high=None)
    margin = compute_margin(lift.standard_error, comparison_count)
    return LiftInterval(estimate=lift.estimate, low=max(lift.estimate - margin, -1.0), high=lift.estimate + margin)


def _select_verdict(interval: LiftInterval) -> ArmVerdict:
    if (interval["low"] or 0) > 0:
        return "better"
    return "worse" if (interval["high"] or 0) < 0 else "not enough evidence"
