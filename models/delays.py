"""The likelihood of conversions that arrive late: a mixture cure model with proportional hazards.

A click converts with probability p. If it does, its delay has the cumulative hazard exp(s) H(t), where s depends on the
features and the baseline H is nonparametric (Sy and Taylor, 2000). A click that has not converted by age t therefore
has the likelihood 1 - p + p exp(-exp(s) H(t)), and counts as a failure only to the extent that it is old.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit

from bidreplay.engine.core.arrays import Array, Floats, Mask
from bidreplay.models.regression import Loss

FINAL_HAZARD = 1e3
"""The cumulative hazard of a click whose label can no longer change."""

_HORIZON_QUANTILE = 0.95
_BASELINE_ITERATIONS = 10
_RECENT_SHARES = (0.05, 0.2, 0.5)
_MIN_SHORTFALL_SCORE = 2.5
_MATURE_SHARE = 1 / 3


@dataclass(frozen=True)
class Delays:
    """Right-censored conversion delays, as ranks."""

    ranks: Array
    is_converted: Mask
    horizon_us: int
    """The longest delay for which enough clicks were followed. Later conversions are not extrapolated."""

    @classmethod
    def from_durations(cls, durations_us: Array, is_converted: Mask) -> Self:
        horizon_us = int(np.quantile(durations_us[~is_converted], _HORIZON_QUANTILE))
        # Ties are broken, with conversions first, because Breslow's estimate is biased where times are coarse.
        ranks = np.lexsort((~is_converted, np.minimum(durations_us, horizon_us))).argsort()
        return cls(ranks, is_converted, horizon_us)

    def estimate_marginal_hazards(self) -> Floats:
        """Return each click's H if neither p nor the delay depends on features, from the Kaplan-Meier curve."""
        survival = np.cumprod(1 - self._compute_increments(np.ones(len(self.ranks))))
        pending_shares = 1 - survival[-1] / np.maximum(survival[self.ranks], np.finfo(float).tiny)
        return self._accumulate_hazards(np.where(self.is_converted, 1, pending_shares))

    def refine_hazards(self, hazards: Floats, logits: Floats, log_speeds: Floats) -> Floats:
        """Return each click's H given its logit of p and its s, by EM iterations that start from `hazards`."""
        speeds = np.exp(log_speeds)
        for _ in range(_BASELINE_ITERATIONS):
            hazards = self._accumulate_hazards(
                speeds * np.where(self.is_converted, 1, expit(logits - speeds * hazards))
            )
        return hazards

    def _compute_increments(self, risk_weights: Floats) -> Floats:
        at_risk = np.bincount(self.ranks, risk_weights)[::-1].cumsum()[::-1]
        counts = np.bincount(self.ranks, self.is_converted)
        return np.asarray(np.divide(counts, at_risk, out=np.zeros(len(counts)), where=counts > 0))

    def _accumulate_hazards(self, risk_weights: Floats) -> Floats:
        """Return Breslow's estimate. A click that outlasts the longest delay is taken never to convert."""
        is_final = ~self.is_converted & (self.ranks >= self.ranks[self.is_converted].max())
        return np.where(is_final, FINAL_HAZARD, self._compute_increments(risk_weights).cumsum()[self.ranks])


def estimate_hazards_from_labels(is_converted: Mask) -> Floats:
    """Return each click's H without conversion times, from how much less the later of these clicks have converted.

    The labels are taken as final unless that shortfall is significant. The oldest third of them always are.
    """
    if not _has_recent_shortfall(is_converted):
        return np.where(is_converted, 0.0, FINAL_HAZARD)
    rates = isotonic_regression(is_converted.astype(float), increasing=False).x
    mature_count = max(int(len(rates) * _MATURE_SHARE), 1)
    pending_shares = 1 - rates / rates[:mature_count].mean()
    pending_shares[:mature_count] = 0
    hazards = np.where(pending_shares > 0, -np.log(np.maximum(pending_shares, 1e-9)), FINAL_HAZARD)
    return np.where(is_converted, 0.0, hazards)


def create_delayed_loss(is_converted: Mask, hazards: Floats) -> Loss:
    """Return the loss given each click's H. Its terms are the logit of p, and s."""

    def compute_loss(outputs: Sequence[Floats]) -> tuple[float, Sequence[Floats]]:
        logits, log_speeds = outputs
        cumulative_hazards = np.exp(log_speeds) * hazards
        pending_logits = logits - cumulative_hazards
        log_numerators = np.where(is_converted, pending_logits + log_speeds, np.logaddexp(0, pending_logits))
        posteriors = np.where(is_converted, 1, expit(pending_logits))
        value = float(np.sum(np.logaddexp(0, logits) - log_numerators))
        return value, [expit(logits) - posteriors, posteriors * cumulative_hazards - is_converted]

    return compute_loss


def _has_recent_shortfall(is_converted: Mask) -> bool:
    rate = is_converted.mean()
    for share in _RECENT_SHARES:
        recent = is_converted[int(len(is_converted) * (1 - share)) :]
        standard_error = np.sqrt(rate * (1 - rate) * (1 - share) / len(recent))
        if rate - recent.mean() > _MIN_SHORTFALL_SCORE * standard_error:
            return True
    return False
