"""Custom policies for the contract test: a stateless and a stateful class of each side."""

import numpy as np

from bidreplay.engine import own


class StatelessFloor(own.Floor):
    columns = ("size",)

    def floors(self, events, state):
        return events.floor + np.where(events["size"] == "large", 1.5, 0.5)


class StatefulFloor(own.Floor):
    """Scales its floors toward a coverage of 70%."""

    columns = ("size",)
    step = 70

    def start(self):
        return {"scale": 1.0}

    def floors(self, events, state):
        return state["scale"] * np.where(events["size"] == "large", 1.5, 0.5)

    def learn(self, state, feedback):
        return {"scale": state["scale"] * np.exp(np.nanmean(feedback["covered"]) - 0.7)}


class StatelessBidder(own.Bidder):
    columns = ("site",)

    def bids(self, events, state):
        return np.where(events["site"] == "news", np.nan, 40 * events.pctr)


class StatefulBidder(own.Bidder):
    """Scales its bids toward a win rate of 30%."""

    step = 70

    def start(self):
        return 30.0

    def bids(self, events, state):
        return state * events.pctr

    def learn(self, state, feedback):
        return state * np.exp(0.3 - feedback["won"].mean())
