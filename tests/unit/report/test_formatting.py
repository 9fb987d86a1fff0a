"""Tests the wording of differences and of row counts."""

import pytest

from bidreplay.report.formatting import format_change, format_percent, format_signed
from bidreplay.report.row_counts import format_row_counts


@pytest.mark.parametrize(
    ("low", "high", "expected_text"),
    [
        (0, 0.05, "up to 5.0% more"),
        (1e-9, 0.05, "up to 5.0% more"),
        (-0.05, 0, "up to 5.0% less"),
        (0.01, 0.05, "between 1.0% and 5.0% more"),
        (-0.05, -0.01, "between 1.0% and 5.0% less"),
        (-0.01, 0.05, "between 1.0% less and 5.0% more"),
        (0.05, 0.05, "5.0% more"),
        (-0.05, None, "at worst 5.0% less"),
        (0, None, "the same or more"),
        (None, 0.05, "at best 5.0% more"),
        (-1e-9, 1e-9, ""),
    ],
)
def test_format_change_states_range_without_zero_end(low, high, expected_text):
    assert format_change(low, high, format_percent) == expected_text


@pytest.mark.parametrize("difference", [1e-9, -1e-9])
def test_format_signed_omits_sign_of_rounded_zero(difference):
    assert format_signed(difference, format_percent) == "0.00%"


@pytest.mark.parametrize(
    ("log_table", "training_count", "expected_terms"),
    [
        ({"group_by": ["id"]}, 0, "150,000 losing bids"),
        ({"group_by": ["id"]}, 100, "100 used to train the model + 149,900 losing bids"),
        ({"where": "country = 'US'"}, 0, "150,000 excluded by log.where or the log's format"),
    ],
)
def test_format_row_counts_names_reason_for_filtered_rows(log_table, training_count, expected_terms):
    counts = {"read": 200_000, "replayed": 50_000, "filtered": 150_000, "rejected": 0}
    text = format_row_counts(counts, {"log": log_table}, training_count)
    assert text == f"200,000 read = 50,000 replayed + {expected_terms}"
