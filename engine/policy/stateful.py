"""The protocol through which the settle step runs every policy, in event order.

A policy divides the events into steps. Its state is constant within a step, and is updated from feedback between
steps. Step boundaries depend on positions and event times, never on batch boundaries, so neither do the results.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from bidreplay.engine.auction.ledger import BudgetLedger
from bidreplay.engine.core.arrays import Array, Integers
from bidreplay.engine.core.events import Requests
from bidreplay.engine.core.money import Micros
from bidreplay.engine.core.windows import ClockValues, Window

StateSlot = Literal["none", "calibrator", "pacing", "generic"]
"""Where a checkpoint stores a policy's state. Pacing state is kept for each window, and the others for the run.

A new policy uses the generic slot, which holds a `GenericPolicyState`.
"""


@dataclass(frozen=True)
class WindowInputs:
    """The additional inputs of a policy whose state is kept for each window."""

    window: Window
    ledger: BudgetLedger
    clock_values: ClockValues
    """Non-decreasing, also where live events are out of order."""


@dataclass(frozen=True)
class PolicyInputs:
    """The events that a policy decides on. They contain no outcome."""

    positions: Integers
    candidates: Array
    """The output of the policy's `CandidateGenerator`, or an empty array if it has none."""
    floors: Micros
    """The floors in effect."""
    requests: Requests | None = None
    """Set for a policy whose state is kept for the run."""
    window_inputs: WindowInputs | None = None
    """Set for a policy whose state is kept for each window."""

    def get_requests(self) -> Requests:
        assert self.requests is not None
        return self.requests


class StatefulPolicy[State, Feedback]:
    """Selects floors or bids from candidates. This base class has no state and returns the candidates unchanged."""

    state_slot: ClassVar[StateSlot] = "none"

    def create_state(self) -> Any:
        """Return the initial state."""
        return None

    def begin_step(self, state: State, inputs: PolicyInputs, start: int) -> int:
        """Start or resume the step that contains row `start`, and return the index of the first row after it."""
        return len(inputs.positions)

    def decide(self, state: State, inputs: PolicyInputs, rows: slice) -> Micros:
        """Return the floors or bids for `rows`, which lie within one step."""
        return inputs.candidates[rows]

    def update(self, state: State, feedback: Feedback) -> None:
        """Record in `state` the feedback on the rows that were just decided."""


def run_policy[State, Feedback](
    policy: StatefulPolicy[State, Feedback],
    state: State,
    inputs: PolicyInputs,
    clear_auctions: Callable[[slice, Micros], Feedback],
) -> None:
    """Run `policy` on every row of `inputs`. `clear_auctions` receives its decisions and returns their feedback."""
    start, row_count = 0, len(inputs.positions)
    while start < row_count:
        rows = slice(start, min(policy.begin_step(state, inputs, start), row_count))
        policy.update(state, clear_auctions(rows, policy.decide(state, inputs, rows)))
        start = rows.stop


def find_fixed_step_stop(inputs: PolicyInputs, start: int, step_size: int) -> int:
    """Return the index of the first row after `start` whose position is a multiple of `step_size`."""
    return start + step_size - inputs.positions.item(start) % step_size
