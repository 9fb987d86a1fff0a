"""Builds the chart of predicted against actual click rates."""

from bidreplay.engine.metrics.schema import CalibrationBin
from bidreplay.report.formatting import format_amount
from bidreplay.report.web.charts.axes import Axis
from bidreplay.report.web.charts.base import Chart, ChartSeries

_TARGET_POINT_COUNT = 8
_MIN_PREDICTED_CLICKS = 10


def build_calibration_chart(bins: list[CalibrationBin]) -> Chart:
    """Plot the actual click rate against the predicted one. `bins` must be in ascending order of pCTR."""
    groups = _merge_bins(bins)
    points = [(group["predicted"] / group["shown"], group["actual"] / group["shown"]) for group in groups]
    tooltips = [
        f"{format_amount(group['predicted'])} clicks predicted and {group['actual']:,} seen, on {group['shown']:,} ads"
        for group in groups
    ]
    max_rate = max((predicted_rate for predicted_rate, _ in points), default=0)
    return Chart(
        "Predicted against actual clicks",
        "Shown ads, grouped by pCTR. Dots near the line mean that expected clicks are reliable.",
        Axis("Predicted click rate (%)", "percent", includes_zero=True),
        Axis("Actual click rate (%)", "percent", includes_zero=True),
        [
            ChartSeries("as predicted", None, [(0, 0), (max_rate, max_rate)], "dashed"),
            ChartSeries("groups of ads", 0, points, "dots", tooltips),
        ],
    )


def _merge_bins(bins: list[CalibrationBin]) -> list[CalibrationBin]:
    """Merge adjacent bins until each group has enough predicted clicks for a meaningful rate."""
    predicted_clicks = [calibration_bin["predicted"] for calibration_bin in bins]
    min_group_clicks = max(sum(predicted_clicks) / _TARGET_POINT_COUNT, _MIN_PREDICTED_CLICKS)
    groups = []
    start = 0
    for stop in range(1, len(bins) + 1):
        group_clicks = sum(predicted_clicks[start:stop])
        # A small remainder joins the last group instead of becoming a noisy point.
        is_complete = group_clicks >= min_group_clicks and sum(predicted_clicks[stop:]) >= min_group_clicks / 2
        if is_complete or stop == len(bins):
            impression_count = sum(member["shown"] for member in bins[start:stop])
            click_count = sum(member["actual"] for member in bins[start:stop])
            groups.append(CalibrationBin(shown=impression_count, predicted=group_clicks, actual=click_count))
            start = stop
    return groups
