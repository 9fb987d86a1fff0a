"""Checks that a test's traffic was split at random and as deployed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
from scipy.special import chdtrc

from bidreplay.engine.auction.arms import CONTROL_ARM, NO_ARM, SKIPPED_ARM
from bidreplay.engine.core.arrays import Floats, Mask
from bidreplay.engine.floor_tests.arm_log import ArmLog, Categories, sum_by_pair
from bidreplay.engine.floors.prebid.rules import PrebidRuleSet

MIN_P_VALUE = 0.001

_MAX_FOREIGN_SHARE = 0.001
"""A stratum belongs to a deployment if at most this share of its clusters is in the arms of other deployments."""
_MAX_TESTED_VALUES = 50
_MIN_EXPECTED_CLUSTERS = 10
_MIN_TESTED_CLUSTERS = 100
_MAX_UNASSIGNED_SHARE = 0.02
_MIN_UNASSIGNED_FILL_RATIO = 0.5


class SplitCheck(TypedDict):
    ok: bool
    p_value: float
    """The lowest p-value of the checks, corrected for their number."""
    checked_weights: bool
    """False if no floors file gave the expected split."""
    problem: str | None
    """A sentence that explains why the split is invalid."""


def get_expected_shares(rule_sets: Sequence[PrebidRuleSet]) -> dict[str, float]:
    """Return the share of auctions that a floors file gives to each arm."""
    shares: defaultdict[str, float] = defaultdict(float)
    total_weight = sum(rule_set.weight for rule_set in rule_sets)
    for rule_set in rule_sets:
        shares[rule_set.version or NO_ARM] += rule_set.weight / total_weight * (1 - rule_set.skip_rate)
        shares[SKIPPED_ARM] += rule_set.weight / total_weight * rule_set.skip_rate
    return {name: share for name, share in shares.items() if share}


def check_split(log: ArmLog, deployments: Sequence[Mapping[str, float]]) -> SplitCheck:
    """Test the arms' shares of clusters against each of `deployments`, and their independence of each Prebid field."""
    weight_results = [result for shares in deployments if (result := _test_weights(log, shares))]
    balance_results = [
        (compute_balance_p_value(log, values), f"The arms have different mixes of {field}, so they are not random.")
        for field, values in log.prebid_fields.items()
    ]
    results = [*weight_results, *balance_results]
    p_value, problem = min(results, default=(1.0, ""))
    p_value = min(p_value * len(results), 1) if results else 1.0
    if p_value >= MIN_P_VALUE:
        problem = _explain_unassigned_requests(log)
    return SplitCheck(ok=not problem, p_value=p_value, checked_weights=bool(weight_results), problem=problem or None)


def compute_balance_p_value(log: ArmLog, column: Categories) -> float:
    """Test whether `column` is independent of the arm within strata, by a chi-squared test over clusters."""
    column = column.keep_frequent_values(_MAX_TESTED_VALUES)
    weights = log.cluster_weights * ~log.arms.find_rows(NO_ARM)
    arm_counts = _count_clusters(log, weights)
    arm_shares = arm_counts / np.maximum(arm_counts.sum(axis=1, keepdims=True), 1e-9)
    value_counts = sum_by_pair(column.codes, log.strata, (len(column.values), len(arm_counts)), weights)
    expected = value_counts @ arm_shares
    observed = sum_by_pair(column.codes, log.arms.codes, expected.shape, weights)
    is_tested = expected >= _MIN_EXPECTED_CLUSTERS
    degrees = is_tested.sum() - is_tested.any(axis=0).sum() - is_tested.any(axis=1).sum() + 1
    if degrees < 1 or not is_tested.any():
        return 1
    return float(chdtrc(degrees, _compute_chi_squared(observed[is_tested], expected[is_tested])))


def _test_weights(log: ArmLog, shares: Mapping[str, float]) -> tuple[float, str] | None:
    """Return the p-value and the description of a deployment's split, or None if the log has no part of it."""
    shares = {name: share for name, share in shares.items() if name != NO_ARM}
    counts = _count_clusters(log, log.cluster_weights * ~log.arms.find_rows(NO_ARM))
    is_deployed = _find_deployed_strata(counts, log.arms.values, shares)
    counts_by_arm = dict(zip(log.arms.values, counts[is_deployed].sum(axis=0), strict=True))
    if not is_deployed.any():
        # Cached copies of another file share the control, so only the other arms can be compared.
        shares = {name: share for name, share in shares.items() if name not in {CONTROL_ARM, SKIPPED_ARM}}
        counts_by_arm = dict(zip(log.arms.values, counts.sum(axis=0), strict=True))
    observed = np.array([counts_by_arm.get(name, 0) for name in shares])
    if len(shares) < 2 or observed.sum() < _MIN_TESTED_CLUSTERS:
        return None
    expected_shares = np.array(list(shares.values())) / sum(shares.values())
    expected = expected_shares * observed.sum()
    index = int(((observed - expected) ** 2 / expected).argmax())
    problem = (
        f'The arm "{list(shares)[index]}" has {observed[index] / observed.sum():.1%} of the clusters, and its weight '
        f"gives it {expected_shares[index]:.1%}."
    )
    return float(chdtrc(len(shares) - 1, _compute_chi_squared(observed, expected))), problem


def _find_deployed_strata(counts: Floats, arm_names: Sequence[str], shares: Mapping[str, float]) -> Mask:
    is_foreign = np.array([name not in shares for name in arm_names])
    totals = counts.sum(axis=1)
    is_deployed = (totals > 0) & (counts[:, is_foreign].sum(axis=1) <= _MAX_FOREIGN_SHARE * totals)
    # A control may also have run alone before the test, including in part of the test's first stratum.
    is_specific = ~is_foreign & ~np.isin(arm_names, [CONTROL_ARM, SKIPPED_ARM])
    first_stratum = int(counts[:, is_specific].any(axis=1).argmax())
    if totals[:first_stratum].any():
        is_deployed[: first_stratum + 1] = False
    return np.asarray(is_deployed)


def _explain_unassigned_requests(log: ArmLog) -> str:
    """Detect an export that records the arm only with a bid, which leaves each arm without its unsold requests."""
    is_unassigned = log.arms.find_rows(NO_ARM)
    in_test = (np.bincount(log.strata, ~is_unassigned) > 0)[log.strata]
    unassigned_sales, assigned_sales = log.is_sold[in_test & is_unassigned], log.is_sold[~is_unassigned]
    if len(unassigned_sales) <= _MAX_UNASSIGNED_SHARE * len(assigned_sales):
        return ""
    if unassigned_sales.mean() >= _MIN_UNASSIGNED_FILL_RATIO * assigned_sales.mean():
        return ""
    return (
        f"{len(unassigned_sales):,} mostly unsold requests have no arm, so each arm lacks some of its unsold requests. "
        "Log modelVersion for every auction, also for one without a bid."
    )


def _count_clusters(log: ArmLog, weights: Floats) -> Floats:
    """Return the number of clusters by stratum and arm."""
    return sum_by_pair(log.strata, log.arms.codes, (int(log.strata[-1]) + 1, len(log.arms.values)), weights)


def _compute_chi_squared(observed: Floats, expected: Floats) -> float:
    return float(((observed - expected) ** 2 / expected).sum())
