"""The closed-form bids of Fan's thesis.

Values, budgets and bids are CPMs. The Lagrange multiplier (lambda) is passed as its logarithm, because at a high
aversion it exceeds the range of a float. `aversion` is the thesis's alpha', per CPM. `event_budget` is its B.
"""

import numpy as np
from scipy.special import wrightomega

from bidreplay.engine.core.arrays import Floats


def compute_neutral_profit_bids(values: Floats, log_multiplier: float) -> Floats:
    """Compute the bids that maximize profit under a limit on expected spend (section 4.2)."""
    return values * float(np.exp(-np.logaddexp(0, log_multiplier)))


def compute_neutral_revenue_bids(values: Floats, log_multiplier: float) -> Floats:
    """Compute the bids that maximize revenue under a limit on expected spend (section 4.4)."""
    return values * float(np.exp(-log_multiplier))


def compute_averse_profit_bids(values: Floats, log_multiplier: float, aversion: float, event_budget: float) -> Floats:
    """Compute the bids that maximize profit under an entropic limit on spend (section 5.3)."""
    log_k = log_multiplier + np.log(aversion) - aversion * event_budget
    k = np.exp(log_k)
    # The thesis applies Lambert's W to an exponential, which overflows. The Wright omega function is W(exp(x)).
    w = wrightomega(log_k + k + aversion * values)
    # The thesis's form, in the second branch, suffers cancellation where w is large. The two branches are equal.
    bids = np.where(w > 1, np.log(np.maximum(w, 1)) - log_k, aversion * values + k - w) / aversion
    return np.asarray(np.clip(bids, 0, values))


def compute_averse_revenue_bids(values: Floats, log_multiplier: float, aversion: float, event_budget: float) -> Floats:
    """Compute the bids that maximize revenue under an entropic limit on spend (section 5.4)."""
    # The sum is taken in logarithms, because exp(aversion * event_budget) overflows at ordinary settings.
    with np.errstate(divide="ignore"):
        return np.asarray(np.logaddexp(0, np.log(values) - log_multiplier + aversion * event_budget) / aversion)
