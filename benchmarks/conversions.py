"""Measures the conversion model's error on simulated clicks, many of which have not had time to convert."""

import sys
from pathlib import Path

import numpy as np
from harness import parse_options, print_table

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from delayed_conversions import DELAY_SAMPLERS, SEGMENT_RATES, fit_segment_rates, simulate_clicks


def main():
    options = parse_options(__doc__, "conversions", clicks=20_000, seeds=5)
    rows = []
    for name, draw_delays in DELAY_SAMPLERS.items():
        errors = []
        for seed in range(options.seeds):
            events, true_rates = simulate_clicks(draw_delays, options.clicks, seed)
            observed_rates = np.reshape(events["conversion"].to_numpy(), (-1, len(SEGMENT_RATES))).mean(axis=0)
            estimates = [
                observed_rates,
                fit_segment_rates(events),
                fit_segment_rates(events.drop_columns("conversion_delay")),
            ]
            errors.append(np.array(estimates) / true_rates - 1)
        biases = np.mean(errors, axis=0)
        rows.append([name, *(f"{bias.mean():+.1%} ({np.abs(bias).max():.1%})" for bias in biases)])
    header = ["Delays", "Observed rate", "Model, with conversion times", "Model, without them"]
    print_table("Mean relative error of pCVR (and its size in the worst segment)", header, rows)


if __name__ == "__main__":
    main()
