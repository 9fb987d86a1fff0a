"""Determines from a log's arms which events show the market without the floors that are being tested."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.arms import (
    CONTROL_ARM,
    NO_ARM,
    OWN_ARM_PREFIX,
    find_effective_floors,
    is_unfloored_arm,
)
from bidreplay.engine.core.arrays import Array, get_optional_column, to_numpy
from bidreplay.engine.core.columns import (
    ARM_COLUMN,
    FLOOR_LIMIT_COLUMN,
    PAID_COLUMN,
    TIME_COLUMN,
    TREATED_COLUMN,
    UNFLOORED_COLUMN,
)
from bidreplay.engine.core.money import MISSING
from bidreplay.engine.core.windows import MICROSECONDS_PER_DAY

_MIN_REFERENCE_SALES = 100
"""The number of sales that a day's control or unfloored traffic needs for `risk` to be measured on it."""


class _DailyArm(NamedTuple):
    day: int
    name: str


class _ArmCounts(NamedTuple):
    requests: int
    floored_requests: int
    sales: int


class _ArmFlags(NamedTuple):
    is_unfloored: bool
    is_treated: bool
    """Another arm of the same day is the reference for `risk`."""
    is_uncontrolled: bool
    """The arm has bidreplay's own floors, and its day has no reference."""


@dataclass(frozen=True)
class LoggedArms:
    """The classification of each arm on each UTC day."""

    flags: Mapping[_DailyArm, _ArmFlags]

    @classmethod
    def from_batches(cls, batches: Iterable[pa.RecordBatch]) -> Self:
        sums: defaultdict[_DailyArm, Array] = defaultdict(lambda: np.zeros(len(_ArmCounts._fields), np.int64))
        for rows in batches:
            daily_arms, indices = _find_daily_arms(rows)
            masks = np.ones(len(rows)), find_effective_floors(to_numpy(rows, "floor")), to_numpy(rows, PAID_COLUMN) > 0
            batch_sums = np.column_stack([np.bincount(indices, mask) for mask in masks]).astype(np.int64)
            for daily_arm, arm_sums in zip(daily_arms, batch_sums, strict=True):
                sums[daily_arm] += arm_sums
        counts_by_day: defaultdict[int, dict[str, _ArmCounts]] = defaultdict(dict)
        for (day, name), arm_sums in sums.items():
            counts_by_day[day][name] = _ArmCounts(*arm_sums.tolist())
        return cls(
            {
                _DailyArm(day, name): flags
                for day, counts in counts_by_day.items()
                for name, flags in _classify_arms(counts).items()
            }
        )

    @property
    def names(self) -> list[str]:
        return sorted({name for _, name in self.flags} - {NO_ARM})

    @cached_property
    def has_test(self) -> bool:
        """True if two named arms ran on the same day."""
        days = [day for day, name in self.flags if name != NO_ARM]
        return len(set(days)) < len(days)

    @cached_property
    def has_treated_events(self) -> bool:
        return any(flags.is_treated for flags in self.flags.values())

    @cached_property
    def has_uncontrolled_events(self) -> bool:
        return any(flags.is_uncontrolled for flags in self.flags.values())

    def add_columns(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Append the columns that mark the classified events. Every batch of a log gets the same columns."""
        daily_arms, indices = _find_daily_arms(rows)
        is_unfloored, is_treated, is_uncontrolled = np.array([self.flags[arm] for arm in daily_arms])[indices].T
        if self.has_test:
            rows = rows.append_column(UNFLOORED_COLUMN, pa.array(is_unfloored))
        if self.has_treated_events:
            rows = rows.append_column(TREATED_COLUMN, pa.array(is_treated))
        if self.has_uncontrolled_events:
            limits = np.where(is_uncontrolled, to_numpy(rows, "floor"), MISSING)
            rows = rows.append_column(FLOOR_LIMIT_COLUMN, pa.array(limits))
        return rows


def _classify_arms(counts: Mapping[str, _ArmCounts]) -> dict[str, _ArmFlags]:
    """Classify the arms of one day. The reference is the control, or else the unfloored traffic."""
    unfloored_arms = {name for name, arm in counts.items() if is_unfloored_arm(arm.requests, arm.floored_requests)}
    reference_arms: set[str] = set()
    for candidates in ({CONTROL_ARM} & counts.keys(), unfloored_arms):
        if sum(counts[name].sales for name in candidates) >= _MIN_REFERENCE_SALES:
            reference_arms = candidates
            break
    return {
        name: _ArmFlags(
            is_unfloored=name in unfloored_arms,
            is_treated=bool(reference_arms) and name not in reference_arms,
            is_uncontrolled=not reference_arms and name.startswith(OWN_ARM_PREFIX) and name not in unfloored_arms,
        )
        for name in counts
    }


def _find_daily_arms(rows: pa.RecordBatch) -> tuple[list[_DailyArm], Array]:
    """Return the distinct pairs of day and arm, and the index of each event's pair."""
    arms = rows.column(ARM_COLUMN).fill_null(NO_ARM).dictionary_encode()
    names = arms.dictionary.to_pylist()
    times = get_optional_column(rows, TIME_COLUMN)
    days = 0 if times is None else times // MICROSECONDS_PER_DAY
    keys, indices = np.unique(days * len(names) + np.asarray(arms.indices), return_inverse=True)
    return [_DailyArm(key // len(names), names[key % len(names)]) for key in keys.tolist()], indices
