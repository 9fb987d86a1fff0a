"""Simulates clicks with known conversion rates and delays, and fits the conversion model on them."""

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from bidreplay.engine.core.events import select_features
from bidreplay.engine.core.progress import ignore_progress
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.dataset import DatasetSplit, TrainingContext
from bidreplay.models.features.encoder import FeatureEncoder, PredictorInputs
from bidreplay.models.predictors import conversion

DAY_US = 86_400_000_000
WINDOW_US = 3 * DAY_US
SEGMENT_RATES = np.array([0.15, 0.25, 0.35, 0.5])
"""The probability of a conversion at any time, within the window or not."""
DELAY_SAMPLERS = {
    "exponential": lambda rng, segments: rng.exponential(1.0, len(segments)),
    "uniform": lambda rng, segments: rng.uniform(0, 2.5, len(segments)),
    "two visits": lambda rng, segments: np.where(
        rng.random(len(segments)) < 0.4, 0.005, rng.gamma(9, 0.2, len(segments))
    ),
    "heavy tail": lambda rng, segments: 0.5 * rng.weibull(0.4, len(segments)),
    "by segment": lambda rng, segments: rng.exponential(0.1 * 3.0**segments),
}
"""Each draws a delay in days for each click."""


def simulate_clicks(draw_delays, click_count, seed, duration_us=4 * DAY_US):
    """Return the events as they are known at the log's end, and each segment's true rate within the window."""
    rng = np.random.default_rng(seed)
    times = np.sort(rng.integers(duration_us, size=click_count))
    segments = np.arange(click_count) % len(SEGMENT_RATES)
    delays = (draw_delays(rng, segments) * DAY_US).astype(np.int64)
    ages = np.minimum(duration_us - times, WINDOW_US)
    is_converted = (rng.random(click_count) < SEGMENT_RATES[segments]) & (delays <= ages)
    columns = {
        **dict.fromkeys(["low", "high", "second", "floor"], np.zeros(click_count, np.int64)),
        "unsold": np.zeros(click_count, bool),
        "click": np.ones(click_count, np.int8),
        "time": times,
        "conversion": is_converted.astype(np.int8),
        "conversion_delay": np.where(is_converted, delays, ages),
        "feature:segment": segments.astype(str),
    }
    in_window_shares = [
        np.mean(draw_delays(rng, np.full(100_000, segment)) * DAY_US <= WINDOW_US)
        for segment in range(len(SEGMENT_RATES))
    ]
    return pa.record_batch(columns), SEGMENT_RATES * in_window_shares


def fit_segment_rates(events):
    """Train the conversion model on `events`, and return its prediction for each segment."""
    features = select_features(events)
    encoder = FeatureEncoder.fit({"context": ["segment"]}, features)
    training, validation = (DatasetSplit.from_batch(rows, encoder) for rows in (events[:-50], events[-50:]))
    spec = PredictorSpec("conversion")
    with threadpool_limits(1):
        weights = conversion.fit(spec, TrainingContext(training, validation, 0, WINDOW_US, ignore_progress)).weights
    return conversion.load(spec, encoder, weights)(PredictorInputs(features[: len(SEGMENT_RATES)], encoder))
