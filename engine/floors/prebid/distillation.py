"""Approximates a per-request floor policy with a limited number of static Prebid rules."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bidreplay.engine.core.arrays import Array, Mask, count_true
from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.forward_selection import select_forward
from bidreplay.engine.core.money import Micros
from bidreplay.engine.floors.base import FloorPolicy
from bidreplay.engine.floors.calibration import OnlineCalibrator
from bidreplay.engine.floors.prebid.rule_search import RuleDistiller
from bidreplay.engine.floors.prebid.rule_selection import RuleLimits, RuleSelector, sum_by_group
from bidreplay.engine.floors.prebid.rules import RuleKey
from bidreplay.engine.policy.context import PolicyContext
from bidreplay.engine.policy.feedback import MissEvaluator
from bidreplay.engine.policy.price_curves import HAZARD_PREDICTOR

_MIN_HELD_OUT_EVENTS = 2000
"""The sample size at which a miss rate is estimated to within about 0.01."""
_MIN_FIELD_GAIN = 0.001
"""A field is selected only if it adds this share of the rules' expected captured value."""


def distill_rules(
    policy: FloorPolicy,
    context: PolicyContext,
    requests: Requests,
    outcomes: Outcomes,
    *,
    field_values: Mapping[str, Sequence[str]],
    limits: RuleLimits,
    is_held_out: Mask,
    fallback: float = 0,
) -> tuple[list[str], dict[RuleKey, int]]:
    """Return the fields and the static rules, with floors in micros, that approximate `policy` within its risk.

    Args:
        policy: The policy to approximate.
        context: The auction rules.
        requests: A sample of events, with the policy's predictions.
        outcomes: The outcomes of those events.
        field_values: For each field, in order of preference, the lower-case value of every event. An empty value
            gets no rule of its own.
        limits: The limits of the rules.
        is_held_out: The events on which the policy's network was not trained.
        fallback: The CPM that an unsold event earns.
    """
    policy_floors = policy.compute_initial_floors(requests)
    if policy.cell_starts is not None:
        cell_starts, curves = policy.cell_starts, requests.predictions[HAZARD_PREDICTOR.key]
    else:
        # Without a price curve, the policy's own floor is treated as the price.
        cell_starts = np.union1d([0], np.quantile(policy_floors, np.linspace(0, 1, 255), method="lower"))
        curves = (policy_floors[:, None] >= cell_starts).astype(np.float32)
    calibrator = policy.selector if isinstance(policy.selector, OnlineCalibrator) else None
    evaluator = MissEvaluator(calibrator.target if calibrator else "picp", context.shading)

    # Floors miss less often on the network's training events than on new ones, and so do rules fitted to them.
    is_evaluated, _ = evaluator.compute_limits(outcomes)
    held_out_count = count_true(is_held_out & is_evaluated)
    is_unbiased = is_held_out.all() or held_out_count >= _MIN_HELD_OUT_EVENTS
    evaluated_rows = np.flatnonzero(is_held_out) if is_unbiased else slice(None)
    evaluated_outcomes = outcomes[evaluated_rows]

    def compute_miss_rate(floors: Micros) -> float:
        evaluated_count, [miss_count] = evaluator.count_misses(floors[evaluated_rows, None], evaluated_outcomes)
        return int(miss_count) / max(evaluated_count, 1)

    risk = calibrator.risk if calibrator else compute_miss_rate(policy_floors)
    if calibrator and not is_unbiased:
        risk *= min(compute_miss_rate(policy_floors) / calibrator.initial_miss_rate, 1)
    elif calibrator and not is_held_out.all():
        # The held-out part is small, so its miss rate must be two standard errors below the risk.
        risk = max(risk - 2 * math.sqrt(risk * (1 - risk) / held_out_count), risk / 2)

    def create_distiller(fields: Sequence[str]) -> tuple[RuleDistiller, Array]:
        segments, segment_indices = find_segments([field_values[field] for field in fields])
        segment_curves = sum_by_group(curves, segment_indices)
        return RuleDistiller(RuleSelector(segments, limits), segment_curves, cell_starts, fallback), segment_indices

    def fit_kappa(fields: Sequence[str]) -> tuple[RuleDistiller, float]:
        distiller, segment_indices = create_distiller(fields)
        return distiller, distiller.find_kappa(risk, lambda floors: compute_miss_rate(floors[segment_indices]))

    fields = list(field_values)
    if limits.max_fields is not None and len(fields) > 1:
        # Every subset of the fields is evaluated with the same kappa, so that their objectives are comparable.
        _, kappa = fit_kappa(fields[:1])

        def evaluate_subset(subset: list[str]) -> tuple[float, float]:
            objective, captured = create_distiller(subset)[0].evaluate(kappa)
            return objective, _MIN_FIELD_GAIN * captured

        fields = select_forward(fields, limits.max_fields, evaluate_subset)
    distiller, kappa = fit_kappa(fields)
    return fields, distiller.select_rules(kappa)[0]


def find_segments(field_values: Sequence[Sequence[str]]) -> tuple[list[RuleKey], Array]:
    """Return the distinct combinations of the fields' values, and the index of each event's combination."""
    index_by_key: dict[RuleKey, int] = {}
    indices = np.array([index_by_key.setdefault(key, len(index_by_key)) for key in zip(*field_values, strict=True)])
    return list(index_by_key), indices
