"""The data of a chart. Coordinates are percentages of the plot area, so that it scales to any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from bidreplay.engine.core.columns import PolicyId
from bidreplay.report.web.charts.axes import Axis, Scale

COLOR_COUNT = 8
"""The number of series colors in page.css."""
_MAX_POLICIES_PER_CHART = 6
_DOT_RADIUS = 3.5
_RING_WIDTH = 3
_OVERLAP_PERCENT = 0.8
"""The horizontal distance below which two dots would hide each other. A plot is about twice as wide as high."""

Point = tuple[float, float]


class LabeledPoint(NamedTuple):
    point: Point
    tooltip: str


@dataclass(frozen=True)
class ChartSeries:
    """One line or set of markers."""

    label: str
    color_index: int | None
    """None selects the gray of baselines and reference lines."""
    points: Sequence[Point]
    style: Literal["line", "steps", "dashed", "dots", "line-with-dots", "crosses"] = "line"
    tooltips: Sequence[str] = ()
    """The read-out of each point. If there are none, a point shows `label` and its coordinates."""
    is_in_legend: bool = True

    @classmethod
    def from_labeled_points(cls, label: str, color_index: int | None, points: Iterable[LabeledPoint]) -> ChartSeries:
        """Return a series of dots that a line connects from left to right, unless two have the same x."""
        sorted_points = sorted(points)
        coordinates = [point for point, _ in sorted_points]
        is_function = len({x for x, _ in coordinates}) == len(coordinates)
        tooltips = [tooltip for _, tooltip in sorted_points]
        return cls(label, color_index, coordinates, "line-with-dots" if is_function else "dots", tooltips)

    @property
    def has_dots(self) -> bool:
        return self.style in {"dots", "line-with-dots"}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x_axis: Axis
    y_axis: Axis
    series: Sequence[ChartSeries]
    omitted_names: Sequence[str] = ()
    """The policies that a reader would expect in the chart, and that it does not show."""
    omission_reason: str = "nothing to plot"

    @cached_property
    def plotted_series(self) -> list[ChartSeries]:
        return [series for series in self.series if series.points]

    @property
    def has_data(self) -> bool:
        """Whether there are points other than those of dashed reference lines."""
        return any(series.points and series.style != "dashed" for series in self.series)

    @cached_property
    def x_scale(self) -> Scale:
        return self.x_axis.fit_scale(x for series in self.series for x, _ in series.points)

    @cached_property
    def y_scale(self) -> Scale:
        return self.y_axis.fit_scale(y for series in self.series for _, y in series.points)

    def project_points(self, series: ChartSeries) -> list[Point]:
        """Return the points of `series` as percentages of the plot area, measured from its top left corner."""
        return [(self.x_scale.to_percent(x), round(100 - self.y_scale.to_percent(y), 1)) for x, y in series.points]

    def compute_dot_radii(self) -> list[list[float]]:
        """Return a radius in pixels for each dot of `plotted_series`. A dot that meets earlier ones encircles them."""
        earlier_dots: list[Point] = []
        radii_by_series = []
        for series in self.plotted_series:
            radii = []
            for x, y in self.project_points(series) if series.has_dots else ():
                overlap_count = sum(
                    abs(x - other_x) < _OVERLAP_PERCENT and abs(y - other_y) < 2 * _OVERLAP_PERCENT
                    for other_x, other_y in earlier_dots
                )
                radii.append(_DOT_RADIUS + _RING_WIDTH * overlap_count**0.75)
                earlier_dots.append((x, y))
            radii_by_series.append([round(radius, 1) for radius in radii])
        return radii_by_series

    @property
    def readouts(self) -> list[dict[str, object]]:
        """The series as page.js reads them. Each point has its position in percent, its x value and its text."""
        readouts: list[dict[str, object]] = []
        for series in self.plotted_series:
            texts = series.tooltips or [self.y_axis.format_value(y) for _, y in series.points]
            points = [
                [*position, self.x_axis.format_value(x), text]
                for position, (x, _), text in zip(self.project_points(series), series.points, texts, strict=True)
            ]
            # Only the upper corner of a step is a value of the function.
            points = points[1::2] if series.style == "steps" else points
            readouts.append({"label": series.label, "isLabeled": bool(series.tooltips), "points": points})
        return readouts


@dataclass(frozen=True)
class ChartGroup:
    """Charts that display the same policies."""

    policies: Sequence[PolicyId]
    charts: Sequence[Chart]
    title: str = ""

    @property
    def has_data(self) -> bool:
        return any(chart.has_data for chart in self.charts)


def get_sweep_name(policy_name: str) -> str:
    """Return the name of the experiment table that defines a policy: "safe" for "safe[risk=0.1]"."""
    return policy_name.partition("[")[0]


def split_chart_groups(policies: Sequence[PolicyId]) -> list[Sequence[PolicyId]]:
    """Split `policies` into groups of nearly equal size, each small enough for one legible chart."""
    if not policies:
        return []
    group_count = math.ceil(len(policies) / _MAX_POLICIES_PER_CHART)
    boundaries = [len(policies) * index // group_count for index in range(group_count + 1)]
    return [policies[start:stop] for start, stop in pairwise(boundaries)]
