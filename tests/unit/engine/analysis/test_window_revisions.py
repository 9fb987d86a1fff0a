"""A consumer of the metrics topic keeps the latest revision of each window."""

from itertools import permutations

import pytest

from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.core.columns import PolicyId


def create_window_record(index, clicks, **revision):
    window = {"index": index, "first_event": 10 * index, "events": 10, "start": None, "end": None, "full": True}
    figures = {"spend": 1.0, "clicks": clicks, "revenue": 2.0 * clicks, "profit": 2.0 * clicks - 1}
    figures |= {"expected_clicks": 0.5, "expected_profit": 0.0, "ran_out_at": None}
    return {"kind": "window", "side": "bidders", "policy": "b", "window": window, "figures": figures, **revision}


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_run_metrics_keeps_highest_window_revision_in_any_order_with_repeats(order):
    revisions = [
        create_window_record(0, clicks=0, revision=0, final=False),
        create_window_record(0, clicks=2, revision=1, final=False),
        create_window_record(0, clicks=3, revision=2, final=True),
    ]
    run_metrics = RunMetrics("run", in_sample=False)
    run_metrics.add_record(create_window_record(1, clicks=7))
    for index in order * 2:
        run_metrics.add_record(revisions[index])
    series = run_metrics.series[PolicyId("bidders", "b")]
    sums = series.compute_span_sums(1)
    assert (sums["window_count"][:2].tolist(), sums["clicks"][:2].tolist()) == ([1, 1], [3, 7])
    assert sorted((sample.window_index, sample.revenue) for sample in series.samples) == [(0, 6.0), (1, 14.0)]
