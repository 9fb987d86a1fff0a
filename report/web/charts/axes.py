"""Selects the range and the tick labels of a chart axis."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from bidreplay.report.formatting import format_amount

_MAX_TICK_INTERVAL_COUNT = 5
_TOLERANCE = 1e-9
_UNIT_SUFFIXES = {1e9: "B", 1e6: "M", 1e3: "k"}
_MIN_UNIT_MULTIPLE = 5
"""An axis uses a unit such as "k" once its largest tick reaches this multiple of that unit."""

_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_TIME_STEPS_SECONDS = (
    *(1, 10),
    *(count * _MINUTE for count in (1, 5, 15)),
    *(count * _HOUR for count in (1, 3, 6, 12)),
    *(count * _DAY for count in (1, 2, 7, 28, 365)),
)


@dataclass(frozen=True)
class Scale:
    """The range of an axis, with a label for each tick value."""

    low: float
    high: float
    ticks: dict[float, str]

    def to_percent(self, value: float) -> float:
        """Return the position of `value` along the axis, from 0 to 100."""
        return round((value - self.low) / (self.high - self.low) * 100, 1)


@dataclass(frozen=True)
class Axis:
    """The definition of an axis. Values are shares of 1 on a percent axis, and Unix seconds on a time or date axis."""

    label: str
    value_type: Literal["number", "percent", "time", "date"] = "number"
    includes_zero: bool = False
    timezone: str = "UTC"

    def fit_scale(self, values: Iterable[float]) -> Scale:
        """Return a scale that contains `values` and has ticks at round numbers or times."""
        all_values = [*values, 0] if self.includes_zero else list(values)
        low, high = min(all_values), max(all_values)
        is_temporal = self.value_type in {"time", "date"}
        if high - low <= _TOLERANCE * abs(high):
            padding = _MINUTE if is_temporal else abs(high) / 20 or 1
            high += padding
            if low != 0:
                low -= padding
        return self._fit_time_scale(low, high) if is_temporal else self._fit_number_scale(low, high)

    def format_value(self, value: float) -> str:
        """Format a point's coordinate for a read-out, which is more precise than a tick label."""
        if self.value_type == "percent":
            return f"{value:z,.2%}"
        if self.value_type == "number":
            return format_amount(int(value) if abs(value) >= 100 and value == int(value) else float(value))
        time_format = "%d %b %Y" if self.value_type == "date" else "%d %b %H:%M:%S"
        return datetime.fromtimestamp(value, ZoneInfo(self.timezone)).strftime(time_format)

    def _fit_number_scale(self, low: float, high: float) -> Scale:
        power_of_ten = 10.0 ** math.floor(math.log10((high - low) / _MAX_TICK_INTERVAL_COUNT))
        step = _select_step(high - low, [power_of_ten * factor for factor in (1, 2, 5, 10)])
        first_index = math.floor(low / step + _TOLERANCE)
        last_index = math.ceil(high / step - _TOLERANCE)
        ticks = [step * index for index in range(first_index, last_index + 1)]

        unit, suffix = self._select_unit(max(map(abs, ticks)))
        decimals = max(-math.floor(math.log10(step / unit) + _TOLERANCE), 0)
        labels = {}
        for tick in ticks:
            has_suffix = tick != 0 or self.value_type == "percent"
            labels[tick] = f"{tick / unit:,.{decimals}f}{suffix if has_suffix else ''}"
        return Scale(ticks[0], ticks[-1], labels)

    def _select_unit(self, max_magnitude: float) -> tuple[float, str]:
        if self.value_type == "percent":
            return 0.01, "%"
        for unit, suffix in _UNIT_SUFFIXES.items():
            if max_magnitude >= _MIN_UNIT_MULTIPLE * unit:
                return unit, suffix
        return 1, ""

    def _fit_time_scale(self, low: float, high: float) -> Scale:
        step_seconds = max(_select_step(high - low, _TIME_STEPS_SECONDS), _DAY if self.value_type == "date" else 0)
        if step_seconds >= _DAY:
            time_format = "%d %b"
        elif step_seconds >= _MINUTE:
            time_format = "%H:%M"
        else:
            time_format = "%H:%M:%S"

        start = datetime.fromtimestamp(low, ZoneInfo(self.timezone))
        midnight = start.replace(hour=0, minute=0, second=0, microsecond=0)
        first_index = int((start - midnight).total_seconds() // step_seconds)
        labels = {}
        # The extra candidates allow for a tick before `low` and for a daylight saving transition.
        for index in range(first_index, first_index + _MAX_TICK_INTERVAL_COUNT + 3):
            tick_time = midnight + timedelta(seconds=step_seconds * index)
            if low <= tick_time.timestamp() <= high:
                labels[tick_time.timestamp()] = tick_time.strftime(time_format)
        return Scale(low, high, labels)


def _select_step(extent: float, steps: Iterable[float]) -> float:
    """Return the first of `steps` that divides `extent` into few enough intervals, or else an exact division."""
    suitable_steps = (step for step in steps if extent / step <= _MAX_TICK_INTERVAL_COUNT)
    return next(suitable_steps, extent / _MAX_TICK_INTERVAL_COUNT)
