"""Aggregated reports, which are not logs."""

import pytest
from sample_logs import read_log

from bidreplay.replay import InputError


@pytest.mark.parametrize("name", ["Impressions", "Ad Exchange impressions", "ad_requests", "impression_count"])
def test_report_with_a_count_column_is_rejected(name):
    with pytest.raises(InputError, match=f'aggregated report.*"{name.lower()}"'):
        read_log(f'time,{name},price\n2025-02-01 10:00:00,"1,200",0.4\n2025-02-01 11:00:00,35,1.1\n')


@pytest.mark.parametrize(
    ("content", "config"),
    [
        ("impressions,price\n1,2\n0,2\n", {}),
        ("user_impressions,price\n7,2\n9,2\n", {}),
        ("time,impressions,price\n2025-02-01 10:00:07,7,2\n2025-02-01 10:00:09,9,2\n", {}),
        ("impressions,price\n7,2\n9,2\n", {"features": {"user": ["impressions"]}}),
    ],
)
def test_log_is_read_when_a_count_does_not_describe_its_rows(content, config):
    assert read_log(content, **config)[1].replayed == 2
