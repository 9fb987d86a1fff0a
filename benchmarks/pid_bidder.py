"""A PID controller as a custom bidder."""

import math

from bidreplay.engine import own


class PidBidder(own.Bidder):
    """Bids a multiple of the expected actions. One loop tracks an even spend, and another the cost per action.

    Each loop's output is a log multiplier, and the lower one applies.
    """

    def __init__(self, scale, gain, integral_gain, window_budget, step, counts_conversions, cost_cap=None):
        self.scale, self.gain, self.integral_gain = scale, gain, integral_gain
        self.window_budget, self.cost_cap = window_budget, cost_cap
        self.step, self.uses_pcvr = step, counts_conversions

    def start(self):
        return {"output": 0.0, "integrals": [0.0, 0.0], "errors": [0.0, 0.0], "slack": 0.0, "elapsed": 0.0}

    def bids(self, events, state):
        return self.scale * math.exp(state["output"]) * events.pctr * (events.pcvr if self.uses_pcvr else 1)

    def learn(self, state, feedback):
        elapsed = feedback["window_elapsed"][-1]
        if elapsed < state["elapsed"]:
            state["slack"] = 0.0
        errors = [elapsed - 1 + feedback["remaining_budget"][-1] / self.window_budget]
        if self.cost_cap is not None:
            actions = feedback["pctr"] * (feedback["pcvr"] if self.uses_pcvr else 1)
            state["slack"] += self.cost_cap * (actions * feedback["won"]).sum() - feedback["cost"].sum()
            errors.append(state["slack"] / self.window_budget)
        step_share = max(elapsed - state["elapsed"], 0)
        outputs = []
        for index, error in enumerate(errors):
            # The loop that does not apply must not wind up.
            integral = state["integrals"][index] + self.integral_gain * error * step_share
            state["integrals"][index] = min(integral, state["output"] + 0.5)
            derivative = (error - state["errors"][index]) if step_share else 0
            outputs.append(state["integrals"][index] + self.gain * (error + derivative))
            state["errors"][index] = error
        return state | {"output": max(min(*outputs, 5.0), -5.0), "elapsed": elapsed}
