"""The conversion model against simulated clicks whose rates and delays are known."""

import numpy as np
import pyarrow as pa
import pytest
from delayed_conversions import DAY_US, DELAY_SAMPLERS, fit_segment_rates, simulate_clicks

from bidreplay.engine.errors import InputError


@pytest.mark.parametrize("delay_name", ["exponential", "uniform", "two visits"])
def test_conversion_model_recovers_true_rates_when_recent_clicks_are_pending(delay_name):
    events, true_rates = simulate_clicks(DELAY_SAMPLERS[delay_name], 6000, seed=1)
    assert np.mean(events["conversion"]) < 0.85 * true_rates.mean()
    assert fit_segment_rates(events) == pytest.approx(true_rates, rel=0.2)
    assert fit_segment_rates(events).mean() == pytest.approx(true_rates.mean(), rel=0.06)


def test_conversion_model_corrects_for_pending_clicks_without_conversion_times():
    events, true_rates = simulate_clicks(DELAY_SAMPLERS["uniform"], 20_000, seed=1, duration_us=10 * DAY_US)
    assert np.mean(events["conversion"]) < 0.92 * true_rates.mean()
    rates = fit_segment_rates(events.drop_columns("conversion_delay"))
    assert rates.mean() == pytest.approx(true_rates.mean(), rel=0.05)


def test_conversion_model_keeps_the_observed_rate_when_labels_are_final():
    events, _ = simulate_clicks(lambda rng, segments: np.zeros(len(segments)), 6000, seed=1)
    rates = fit_segment_rates(events.drop_columns("conversion_delay"))
    assert rates.mean() == pytest.approx(np.mean(events["conversion"]), rel=0.01)


def test_conversion_model_refuses_a_log_in_which_no_click_converted():
    events, _ = simulate_clicks(DELAY_SAMPLERS["uniform"], 100, seed=1)
    events = events.drop_columns("conversion").append_column("conversion", pa.array(np.zeros(100, np.int8)))
    with pytest.raises(InputError, match="0 of the log's 100 labeled clicks converted"):
        fit_segment_rates(events)
