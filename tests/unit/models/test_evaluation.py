"""Tests of the validation metrics."""

import numpy as np
import pytest

from bidreplay.models.evaluation import build_coverage_report, compute_auc


def test_auc_counts_ties_as_half():
    # Of the six (click, no click) pairs, four are ordered correctly and one is tied.
    auc = compute_auc(np.array([2.0, 5, 1, 2, 3]), np.array([1, 1, 0, 0, 0]))
    assert auc == pytest.approx(4.5 / 6)


@pytest.mark.parametrize("label", [0, 1])
def test_auc_is_none_with_one_class(label):
    assert compute_auc(np.array([1.0, 2]), np.full(2, label)) is None


def test_coverage_report_counts_floor_equal_to_price_as_covered():
    report = build_coverage_report(floors=np.array([1.0, 2, 3, 4]), prices=np.array([5.0, 2, 1, 1]))
    assert report == {"picp": 0.5, "captured": 0.75}
