"""Searches of buffers that span several chunks."""

import pytest

from bidreplay.engine.core.byte_search import contains_bytes, count_byte, find_byte


@pytest.mark.parametrize("position", [0, 2**21 - 3, 2**21 - 1, 2**21, 2**22 - 4])
def test_searches_find_a_pattern_at_the_edges_of_chunks(position):
    data = b"o" * position + b"otal" + b"o" * (2**22 - 4 - position)
    assert contains_bytes(data, b"otal")
    assert not contains_bytes(data, b"otam")
    assert count_byte(data, b"o") == 2**22 - 3
    assert find_byte(data, b"l").tolist() == [position + 3]
