"""An asymptotic confidence sequence for a relative lift (Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas, 2021).

Its intervals contain the true lift at every look simultaneously, so a test may be stopped as soon as one excludes 0.
"""

import math

from scipy.optimize import brentq

ERROR_RATE = 0.05

_LIFT_SCALE = 0.03
"""The standard deviation of the normal mixture over lifts. The sequence is tightest for lifts of about this size."""
_MAX_TRAFFIC_FACTOR = 1000


def compute_margin(standard_error: float, comparison_count: int) -> float:
    """Return the half-width of the interval, with a Bonferroni correction for `comparison_count` comparisons."""
    if not standard_error:
        return 0
    information = (_LIFT_SCALE / standard_error) ** 2
    log_threshold = math.log(math.sqrt(information + 1) * comparison_count / ERROR_RATE)
    return standard_error * math.sqrt(2 * (1 + 1 / information) * log_threshold)


def estimate_traffic_factor(lift: float, standard_error: float, comparison_count: int) -> float | None:
    """Return the multiple of the traffic so far at which `lift` would be conclusive, or None if it exceeds 1,000."""

    def compute_excess_margin(factor: float) -> float:
        return compute_margin(standard_error / math.sqrt(factor), comparison_count) - abs(lift)

    if compute_excess_margin(_MAX_TRAFFIC_FACTOR) >= 0:
        return None
    return brentq(compute_excess_margin, 1, _MAX_TRAFFIC_FACTOR) if compute_excess_margin(1) > 0 else 1
