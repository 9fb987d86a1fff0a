"""The decisions that await their outcomes, and the budget that their bids reserve."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.events import Requests
from bidreplay.engine.core.windows import Window
from bidreplay.engine.policy.price_model import PRICE_MODEL_PREDICTOR


@dataclass(frozen=True, slots=True)
class PendingBid:
    """A submitted bid. Amounts are in micros."""

    amount: int
    uncapped_amount: int
    """The bid before the cap at the remaining budget. A bidder stops if only this amount would have won."""
    allowance: int | None = None
    """The cost that the campaign's goal allows for the impression, or None without a goal."""
    frequency_key: int = 0
    """The hash of the key against whose frequency cap a win counts, or 0."""


@dataclass(slots=True)
class PendingDecision:
    """What the settle step needs in order to apply an outcome to a decision. Amounts are in micros."""

    window: Window
    clock_value: int
    time: int
    logged_floor: int
    floors: dict[str, int]
    bids: dict[str, PendingBid]
    """The bid of each bidder that submitted one, by name."""
    logged_bid: int | None = None
    pctr: float | None = None
    pcvr: float | None = None
    price_outputs: list[float] | None = None
    """The output of the price model's predictor."""
    policy_columns: dict[str, Any] | None = None
    """The text and rate columns that custom bidders receive as feedback."""
    deadline: float = 0
    """The Unix time after which the outcome is no longer awaited."""

    def to_requests(self) -> Requests:
        """Return the request, as far as the price model and the feedback of custom bidders need it."""
        return Requests(
            floor=np.array([self.logged_floor]),
            bid=None if self.logged_bid is None else np.array([self.logged_bid]),
            pctr=None if self.pctr is None else np.array([self.pctr]),
            pcvr=None if self.pcvr is None else np.array([self.pcvr]),
            time=np.array([self.time]),
            predictions={PRICE_MODEL_PREDICTOR.key: np.array([self.price_outputs or []], np.float32)},
            columns={name: pa.array([value]) for name, value in (self.policy_columns or {}).items()},
        )


class Reservations:
    """The most that the pending bids can still cost. Each key starts with a bidder's name."""

    def __init__(self, decisions: Iterable[PendingDecision]) -> None:
        self.window_spend: Counter[tuple[str, Window]] = Counter()
        self.total_spend: Counter[str] = Counter()
        self.goal_excess: Counter[tuple[str, Window]] = Counter()
        self.impressions: Counter[tuple[str, int]] = Counter()
        for decision in decisions:
            for name, bid in decision.bids.items():
                self.reserve_bid(name, decision.window, bid)

    def reserve_bid(self, name: str, window: Window, bid: PendingBid) -> None:
        self._add_bid(name, window, bid, 1)

    def release_bid(self, name: str, window: Window, bid: PendingBid) -> None:
        self._add_bid(name, window, bid, -1)

    def _add_bid(self, name: str, window: Window, bid: PendingBid, sign: int) -> None:
        _add_amount(self.window_spend, (name, window), sign * bid.amount)
        _add_amount(self.total_spend, name, sign * bid.amount)
        if bid.allowance is not None:
            _add_amount(self.goal_excess, (name, window), sign * max(bid.amount - bid.allowance, 0))
        if bid.frequency_key:
            _add_amount(self.impressions, (name, bid.frequency_key), sign)


def _add_amount[Key](totals: Counter[Key], key: Key, amount: int) -> None:
    if total := totals.pop(key, 0) + amount:
        totals[key] = total
