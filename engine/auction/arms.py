"""The names and the kinds of the arms of a floor test."""

from bidreplay.engine.core.arrays import Mask
from bidreplay.engine.core.money import MICROS_PER_CPM, Micros

NO_ARM = ""
"""The arm of a request for which the log names none."""
CONTROL_ARM = "control"
SKIPPED_ARM = "skipped"
"""The arm of the auctions that Prebid ran without floors because of `skipRate`."""
OWN_ARM_PREFIX = "bidreplay "
"""The start of the `modelVersion` of every model group that `export` and `optimize` write, except the control."""
MAX_FLOORED_SHARE = 0.01
"""An arm is unfloored if at most this share of its requests has an effective floor."""

_MAX_NOMINAL_FLOOR = MICROS_PER_CPM // 100


def find_effective_floors(floors: Micros) -> Mask:
    """Return a mask of the floors above a CPM of 0.01, which sites commonly send in place of no floor."""
    return floors > _MAX_NOMINAL_FLOOR


def is_unfloored_arm(request_count: int, floored_count: int) -> bool:
    """Return whether an arm has no floors, given how many of its requests have an effective floor."""
    return request_count > 0 and floored_count <= MAX_FLOORED_SHARE * request_count
