"""Tests of target leakage detection."""

import numpy as np
import pyarrow as pa
import pytest

from bidreplay.engine.core.events import Outcomes
from bidreplay.models.features.leakage import detect_leakage

EVENT_COUNT = 5000
RNG = np.random.default_rng(0)
PRICES = RNG.integers(1, 500, EVENT_COUNT)
IS_UNSOLD = RNG.random(EVENT_COUNT) < 0.4
CLICKS = np.where(IS_UNSOLD, -1, RNG.random(EVENT_COUNT) < 0.1).astype(np.int8)
OUTCOMES = Outcomes(np.where(IS_UNSOLD, 0, PRICES), PRICES, IS_UNSOLD, PRICES, CLICKS, floor=0 * PRICES)


@pytest.mark.parametrize(
    ("values", "null_mask", "expected_word"),
    [
        pytest.param(RNG.integers(0, 9, EVENT_COUNT), IS_UNSOLD, "unsold", id="category-missing-if-unsold"),
        pytest.param(np.arange(EVENT_COUNT), IS_UNSOLD, "unsold", id="unique-id-missing-if-unsold"),
        pytest.param(np.where(CLICKS == 1, "shop", "none"), None, "clicked", id="landing-page"),
        pytest.param(PRICES * 0.8, None, "price", id="scaled-price"),
        pytest.param(-PRICES, None, "price", id="negated-price"),
    ],
)
def test_detect_leakage_finds_outcome_column_with_neutral_name(values, null_mask, expected_word):
    assert expected_word in detect_leakage("x", pa.array(values.astype(str), mask=null_mask), OUTCOMES)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        pytest.param(RNG.integers(0, 9, EVENT_COUNT), id="independent-category"),
        pytest.param(np.arange(EVENT_COUNT), id="unique-id"),
        pytest.param(PRICES // 250 + RNG.integers(0, 2, EVENT_COUNT), id="moderately-correlated"),
        pytest.param(np.ones(EVENT_COUNT), id="constant"),
    ],
)
def test_detect_leakage_accepts_ordinary_feature(values):
    assert detect_leakage("x", pa.array(values.astype(str)), OUTCOMES) is None


def test_detect_leakage_matches_outcome_names_as_whole_words():
    column = pa.array(["a"] * EVENT_COUNT)
    assert "after the auction" in detect_leakage("net_revenue", column, OUTCOMES)
    assert detect_leakage("forbidden", column, OUTCOMES) is None
