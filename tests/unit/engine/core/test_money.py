"""Conversion of CPMs to integer micros."""

import numpy as np

from bidreplay.engine.core.money import MAX_MICROS, to_micros


def test_to_micros_rounds_down_and_clips():
    assert to_micros([0.29, 1.0000019, -3, np.nan, np.inf]).tolist() == [290_000, 1_000_001, 0, 0, MAX_MICROS]


def test_to_micros_is_exact_for_whole_cents():
    assert to_micros(np.arange(100_000) / 100).tolist() == list(range(0, 10**9, 10_000))
