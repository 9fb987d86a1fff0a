"""Stateful custom policies. The digest of this file is part of the stored topic names."""

import numpy as np

from bidreplay.engine import own


class CoverageFloor(own.Floor):
    step = 70

    def start(self):
        return {"floor": 0.5}

    def floors(self, events, state):
        return state["floor"]

    def learn(self, state, feedback):
        miss_rate = np.mean(feedback["covered"] == 0)
        return {"floor": state["floor"] * (1.25 if miss_rate < 0.1 else 0.75)}


class WinRateBidder(own.Bidder):
    step = 70
    uses_pctr = False

    def start(self):
        return 1.0

    def bids(self, events, state):
        return state

    def learn(self, state, feedback):
        return state * (1.125 - feedback["won"].mean() / 2)
