"""Converts the outcome that a service reports to the price interval that a log's row would give."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bidreplay.engine.auction.outcomes import AuctionType, LoggedAuctions
from bidreplay.engine.core.events import Outcomes
from bidreplay.engine.core.money import MAX_CPM, MICROS_PER_CPM, MISSING
from bidreplay.engine.errors import InputError
from bidreplay.engine.pipeline.pending import PendingDecision

Outcome = Mapping[str, Any]
"""Values by role: the flags `won` and `sold`, and the CPMs `price`, `second`, `bid` and `floor`. None is unknown."""

_FLAG_ROLES = ("won", "sold")
_AMOUNT_ROLES = ("price", "second", "bid", "floor")


def parse_outcome(outcome: Outcome) -> dict[str, int]:
    """Return the flags and the amounts in micros that `outcome` has a key for. An unknown value is MISSING."""
    if not isinstance(outcome, Mapping) or outcome.keys().isdisjoint({"price", *_FLAG_ROLES}):
        raise InputError(f'an outcome must be a mapping that has "price", "won" or "sold", got {outcome!r:.200}.')
    values = {}
    for role in filter(outcome.__contains__, (*_FLAG_ROLES, *_AMOUNT_ROLES)):
        is_flag = role in _FLAG_ROLES
        try:
            number = math.nan if outcome[role] is None else float(outcome[role])
        except TypeError, ValueError, OverflowError:
            number = math.inf
        if math.isnan(number):
            values[role] = MISSING
        elif number in {0, 1} if is_flag else 0 <= number <= MAX_CPM:
            values[role] = round(number if is_flag else number * MICROS_PER_CPM)
        else:
            expected = "True or False" if is_flag else f"a CPM from 0 to {MAX_CPM:,}"
            raise InputError(f"{role} in an outcome must be {expected}, got {outcome[role]!r:.200}.")
    return values


def create_outcomes(values: Mapping[str, int], decision: PendingDecision, auction: AuctionType) -> Outcomes:
    """Return the outcome of one auction, from the result of `parse_outcome`.

    Without a `bid`, `won` refers to the decision's own bid. Without a `floor`, `sold` refers to its own floor.
    """
    values = dict(values)
    if values.get("won", MISSING) != MISSING and "bid" not in values:
        values["bid"] = bid = _get_own_amount("bid", {name: bid.amount for name, bid in decision.bids.items()}, MISSING)
        # The flag decides whether the bid is charged, even if the reported price is rounded or includes a fee.
        if values["won"]:
            values["price"] = min(values.get("price", MISSING), bid if decision.bids else MAX_CPM * MICROS_PER_CPM)
        elif values.get("price", MISSING) <= bid:
            values["price"] = MISSING
    if "floor" not in values:
        own_floors = decision.floors if values.get("sold", MISSING) != MISSING else {}
        values["floor"] = _get_own_amount("floor", own_floors, decision.logged_floor)
    columns = {role: np.array([values.get(role, MISSING)]) for role in (*_FLAG_ROLES, *_AMOUNT_ROLES, "click")}
    logged = LoggedAuctions(**columns)
    outcomes = logged.to_outcomes(auction)
    return outcomes.with_waived_floors(logged.find_waived_floors(outcomes))


def _get_own_amount(role: str, amounts_by_policy: Mapping[str, int], default: int) -> int:
    if len(set(amounts_by_policy.values())) > 1:
        raise InputError(
            f"the decision has a {role} from each of {', '.join(amounts_by_policy)}. "
            f'Give the one that was used as "{role}" in the outcome.'
        )
    return next(iter(amounts_by_policy.values()), default)
