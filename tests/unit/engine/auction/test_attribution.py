"""Last-click attribution against a reference that handles one notice at a time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidreplay.engine.auction.attribution import OUTSIDE_WINDOW, find_last_clicks
from bidreplay.engine.core.money import MISSING

KEYED_TIMES = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), max_size=12)
WINDOW = 4


def find_reference_click(clicks, notice_key, notice_time, is_id):
    candidates = [(time, index) for index, (key, time) in enumerate(clicks) if key == notice_key]
    if earlier := [candidate for candidate in candidates if candidate[0] <= notice_time]:
        time, index = max(earlier)
        return index if notice_time - time <= WINDOW else OUTSIDE_WINDOW
    return min(candidates)[1] if is_id and candidates else MISSING


@pytest.mark.parametrize("is_id", [False, True])
@settings(max_examples=60)
@given(clicks=KEYED_TIMES, notices=KEYED_TIMES)
def test_find_last_clicks_matches_the_reference(clicks, notices, is_id):
    click_columns, notice_columns = (np.array(pairs, np.int64).reshape(-1, 2).T for pairs in (clicks, notices))
    click_indices = find_last_clicks(*click_columns, *notice_columns, WINDOW, is_id=is_id)
    assert click_indices.tolist() == [find_reference_click(clicks, *notice, is_id) for notice in notices]
