"""Measures the false positive rate and the power of verdicts, by the number of windows and their autocorrelation."""

import numpy as np
from harness import parse_options, print_table
from scipy.signal import lfilter

from bidreplay.engine.analysis.intervals import compute_margin_of_error

WINDOW_COUNTS = [10, 24, 60, 400]
AUTOCORRELATIONS = [0, 0.5, 0.8, 0.9]
GAINS_IN_STANDARD_ERRORS = [3, 4, 6, 10]
SLOW_COMPONENT_DEVIATIONS = [0.25, 0.5, 1, 2]
BURN_IN_COUNT = 100


def generate_differences(rng, trial_count, window_count, autocorrelation):
    """Return zero-mean AR(1) series of variance 1, shape (trial_count, window_count)."""
    innovations = rng.standard_normal((trial_count, BURN_IN_COUNT + window_count))
    return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], innovations)[:, BURN_IN_COUNT:]


def print_verdict_rates(title, parameters, generate_trials):
    """Print the share of series whose confidence interval excludes 0, by window count and parameter."""
    rows = [[window_count] for window_count in WINDOW_COUNTS]
    for row in rows:
        for parameter in parameters:
            trials = generate_trials(row[0], parameter)
            margins = [compute_margin_of_error(series, np.ones(row[0]), comparison_count=1) for series in trials]
            row.append(f"{np.mean(np.abs(trials.sum(axis=1)) > margins):.1%}")
    print_table(title, ["Windows", *parameters], rows)


def main():
    options = parse_options(__doc__, "verdicts", trials=1000)
    rng = np.random.default_rng(0)

    def generate(window_count, autocorrelation=0):
        return generate_differences(rng, options.trials, window_count, autocorrelation)

    print_verdict_rates("False positive rate, by the autocorrelation of adjacent windows", AUTOCORRELATIONS, generate)
    print_verdict_rates(
        "Power on independent windows, by the gain in standard errors",
        GAINS_IN_STANDARD_ERRORS,
        lambda window_count, gain: generate(window_count) + gain / np.sqrt(window_count),
    )
    print_verdict_rates(
        "Rate of verdicts when noise hides a component of autocorrelation 0.9, by its size relative to the noise",
        SLOW_COMPONENT_DEVIATIONS,
        lambda window_count, deviation: generate(window_count) + deviation * generate(window_count, 0.9),
    )


if __name__ == "__main__":
    main()
