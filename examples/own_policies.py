"""The custom policies that own_policies.toml refers to. Floors and bids are CPMs."""

import numpy as np

from bidreplay.engine import own

LARGE_SIZES = ["300x600", "970x250"]
TARGET_MISS_RATE = 0.1


class BySize(own.Floor):
    """Sets the floor `large` for large ad sizes, and `other` otherwise. It is stateless, so the score step runs it."""

    columns = ("size",)

    def __init__(self, large, other):
        self.large_floor = large
        self.other_floor = other

    def floors(self, events, state):
        return np.where(np.isin(events["size"], LARGE_SIZES), self.large_floor, self.other_floor)


class AdaptiveFloor(own.Floor):
    """Sets one floor. Every `step` events, it rises by 2% if the miss rate was below target, and else falls by 2%."""

    step = 200

    def start(self):
        return {"floor": 0.5}

    def floors(self, events, state):
        return state["floor"]

    def learn(self, state, feedback):
        # `covered` is NaN where the log does not determine it, and such an event does not count as a miss.
        miss_rate = np.mean(feedback["covered"] == 0)
        factor = 1.02 if miss_rate < TARGET_MISS_RATE else 0.98
        return {"floor": state["floor"] * factor}


class WinRate(own.Bidder):
    """Submits one bid, which is its state, and adjusts it so that the win rate approaches `share`."""

    uses_pctr = False

    def __init__(self, share):
        self.target_win_rate = share

    def start(self):
        return 1.0

    def bids(self, events, state):
        return state

    def learn(self, state, feedback):
        win_rate_error = self.target_win_rate - feedback["won"].mean()
        return state * (1 + win_rate_error / 2)
