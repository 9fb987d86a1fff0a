"""The lazily imported names of `bidreplay.replay`."""

import pytest

from bidreplay import replay


@pytest.mark.parametrize("name", replay.__all__)
def test_exported_name_resolves_to_the_object_of_that_name(name):
    assert getattr(replay, name).__name__ == name
    assert name in dir(replay)


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'replay_log'"):
        _ = replay.replay_log
