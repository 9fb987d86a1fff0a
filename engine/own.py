"""Base classes for custom policies. An experiment names one as `policy = "module:Class"`.

Subclass `Floor` or `Bidder`. The other keys of the policy's table are passed to the constructor. Events arrive in
batches of any size, so each floor or bid must depend only on its own event and on the state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bidreplay.engine.core.arrays import Array, Floats
from bidreplay.engine.core.events import Requests
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.core.windows import MICROSECONDS_PER_SECOND

Feedback = dict[str, Array]
"""The results of the last `step` events, as one array for each key.

A floor policy receives `floor` as a CPM, and `covered` as 1, 0, or NaN where the log cannot tell. A bidder receives
`bid` as a CPM or NaN for no bid, `won` as 1 or 0, `cost` in currency, `time` in Unix seconds, `window_elapsed` from 0
to 1, `remaining_budget` in currency, `pctr` and `pcvr` where the run has them, and each of its `columns` as strings.
"""


@dataclass(frozen=True)
class Events:
    """The information that is available before each of a batch of auctions."""

    _requests: Requests

    def __len__(self) -> int:
        """Return the number of events."""
        return len(self._requests)

    def __getitem__(self, column: str) -> Array:
        """Return one of the policy's `columns` as strings, with None for an empty value."""
        return np.asarray(self._requests.get_text(column).to_numpy(zero_copy_only=False))

    @property
    def floor(self) -> Floats:
        """The logged floors, as CPMs."""
        return self._requests.floor / MICROS_PER_CPM

    @property
    def pctr(self) -> Floats:
        """The predicted click-through rates. They are available to a bidder that sets `uses_pctr`."""
        return self._requests.get_pctr().copy()

    @property
    def pcvr(self) -> Floats:
        """The probabilities of a conversion given a click. They are available to a bidder that sets `uses_pcvr`."""
        if self._requests.pcvr is None:
            raise ValueError("events.pcvr is not available. Set uses_pcvr = True in the class")
        return self._requests.pcvr.copy()

    @property
    def time(self) -> Floats:
        """The event times in Unix seconds, or NaN if the log has none."""
        times = self._requests.time
        return np.full(len(self), np.nan) if times is None else times / MICROSECONDS_PER_SECOND


class _CustomPolicy:
    columns: Sequence[str] = ()
    """The names of the log columns that the policy reads."""
    step: int = 100
    """The number of events between calls to `learn`."""

    def start(self) -> Any:
        """Return the initial state, which must be JSON-serializable, or None for a stateless policy."""
        return None

    def learn(self, state: Any, feedback: Feedback) -> Any:
        """Return the next state, given the `feedback` of the last `step` events."""
        return state


class Floor(_CustomPolicy):
    """The base class of custom floor policies."""

    def floors(self, events: Events, state: Any) -> ArrayLike:
        """Return the floors as CPMs: one for each event, or a single one for all."""
        raise NotImplementedError("define floors(self, events, state)")


class Bidder(_CustomPolicy):
    """The base class of custom bidders."""

    uses_pctr: bool = True
    """Whether the bidder reads `events.pctr`, which requires a pCTR column or a click model."""
    uses_pcvr: bool = False
    """Whether the bidder reads `events.pcvr`, which requires a pCVR column or a conversion model."""

    def bids(self, events: Events, state: Any) -> ArrayLike:
        """Return the bids as CPMs: one for each event, or a single one for all. NaN means no bid."""
        raise NotImplementedError("define bids(self, events, state)")
