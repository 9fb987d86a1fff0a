"""The state of a portfolio in the settle step, as a checkpoint stores it."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import GetPydanticSchema
from pydantic_core import core_schema

from bidreplay.engine.bidders.frequency import FrequencyTable
from bidreplay.engine.bidders.portfolio import Portfolio
from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.windows import Window

STATE_TYPE = np.dtype(
    [
        ("multiplier", "f8"),
        ("is_exhausted", "?"),
        ("is_final_phase", "?"),
        ("remaining_budget", "i8"),
        ("slack", "i8"),  # What the goal allows for the window's wins, minus their cost. It is never negative.
        ("share", "f8"),  # The campaign's planned share of the portfolio's spend on its targeted events.
        ("planned_spend", "f8"),  # The spend that is planned for the rest of the window.
        ("remaining_events", "f8"),  # The forecast, at the start of the step, of the window's events in the flight.
        ("step_spend", "f8"),
        ("step_allowance", "f8"),
        ("target_spend_rate", "f8"),
        ("target_allowance_rate", "f8"),
        ("recent_spend", "f8"),
        ("recent_expected_spend", "f8"),
        ("recent_allowance", "f8"),
        ("recent_expected_allowance", "f8"),
    ],
    align=True,
)
"""One campaign's ledger and pacing state in one window. The pacing fields are those of `PacingState`."""


def _encode_states(states: Array) -> dict[str, list[Any]]:
    return {name: states[name].tolist() for name in STATE_TYPE.names or ()}


def _decode_states(columns: dict[str, list[Any]]) -> Array:
    states = np.zeros(len(columns["multiplier"]), STATE_TYPE)
    for name, values in columns.items():
        states[name] = values
    return states


_STATES_SCHEMA = core_schema.no_info_plain_validator_function(
    _decode_states, serialization=core_schema.plain_serializer_function_ser_schema(_encode_states)
)


@dataclass
class PortfolioWindow:
    window: Window
    states: Annotated[Array, GetPydanticSchema(lambda *_: _STATES_SCHEMA)]
    """Each campaign's `STATE_TYPE` record."""
    next_update_position: int = 0
    """The position at which the current step ends, or 0 before the window's first step."""
    next_update_clock: int = 0
    max_clock_value: int = 0


@dataclass
class PortfolioState:
    flight_budgets: list[int]
    """Each campaign's remaining lifetime budget."""
    windows: list[PortfolioWindow] = field(default_factory=list)
    """In window order. Only a live run has several."""
    frequency_table: FrequencyTable = field(default_factory=FrequencyTable)

    def get_or_open_window(self, window: Window, portfolio: Portfolio) -> PortfolioWindow:
        """Return the state of `window`. A new one has full budgets, and inherits the previous one's pacing state."""
        index = bisect_left(self.windows, window.start, key=lambda entry: entry.window.start)
        if index == len(self.windows) or self.windows[index].window != window:
            states = self.windows[index - 1].states.copy() if index else np.zeros(len(portfolio.members), STATE_TYPE)
            states["remaining_budget"] = portfolio.window_budgets
            states["multiplier"] = states["share"] = 1
            states["slack"] = states["is_exhausted"] = 0
            self.windows.insert(index, PortfolioWindow(window, states))
        return self.windows[index]
