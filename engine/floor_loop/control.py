"""Reconstructs a publisher's current floors from its log, to serve as the control."""

from collections.abc import Sequence

import numpy as np

from bidreplay.engine.auction.arms import CONTROL_ARM, MAX_FLOORED_SHARE, OWN_ARM_PREFIX, find_effective_floors
from bidreplay.engine.core.arrays import subsample_evenly
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.floor_loop.segments import Segments
from bidreplay.engine.floor_tests.arm_log import ArmLog, sum_by_pair
from bidreplay.engine.floors.prebid.rule_selection import RuleLimits, RuleSelector
from bidreplay.engine.floors.prebid.rules import PrebidRuleSet

NO_FLOORS = PrebidRuleSet([], {})

_MAX_DISTINCT_FLOORS = 300


def infer_control(log: ArmLog, fields: Sequence[str], limits: RuleLimits) -> PrebidRuleSet:
    """Return the rules that are closest to the latest logged floors of the control, or else of all traffic.

    Floors that bidreplay wrote are never a control, because each new loop would then add its loss of fill to theirs.
    """
    arms = [CONTROL_ARM]
    if CONTROL_ARM not in log.arm_names:
        arms = [name for name in log.arms.values if not name.startswith(OWN_ARM_PREFIX)]
    rows = np.flatnonzero(log.arms.find_rows(*arms) & (log.top_bids > 0))
    if not len(rows):
        return NO_FLOORS
    log = log.select_rows(rows).select_recent_days(1)
    if find_effective_floors(log.floors).mean() <= MAX_FLOORED_SHARE:
        return NO_FLOORS

    grid = np.unique(log.floors)
    if len(grid) > _MAX_DISTINCT_FLOORS:
        grid = np.unique(subsample_evenly(np.sort(log.floors), _MAX_DISTINCT_FLOORS))
    segments = Segments.from_log(log, fields)
    counts = sum_by_pair(segments.indices, grid.searchsorted(log.floors, "right") - 1, (len(segments), len(grid)))
    selector = RuleSelector(segments.keys, limits)
    rule_cells, _ = selector.select_rules(selector.sum_by_rule(-counts @ np.abs(grid[:, None] - grid)))
    return PrebidRuleSet(list(fields), {key: int(grid[cell]) / MICROS_PER_CPM for key, cell in rule_cells.items()})
