"""Slow reference implementations of the budget rules, which process one event at a time."""

from dataclasses import dataclass, field


@dataclass
class ReferenceWindow:
    """One bidder's results in one window. A bid of None is no bid, and a cost of None is no win."""

    remaining_budget: float
    bids: list = field(default_factory=list)
    costs: list = field(default_factory=list)
    stop_index: int | None = None
    """The index of the first auction that the bidder would have won but could not pay for."""

    def settle_auction(self, bid, price, auction, when_short):
        submitted_bid = cost = None
        has_stopped = when_short == "stop" and self.stop_index is not None
        if bid is not None and not has_stopped:
            submitted_bid = min(bid, self.remaining_budget)
            if submitted_bid >= price:
                cost = submitted_bid if auction == "first-price" else price
                self.remaining_budget -= cost
            elif bid >= price and self.stop_index is None:
                self.stop_index = len(self.bids)
        self.bids.append(submitted_bid)
        self.costs.append(cost)


def settle_windows(bids, prices, budget, window_size, auction, when_short):
    """Return a `ReferenceWindow` for every `window_size` events. Bids, prices and `budget` share one unit."""
    windows = []
    for position, (bid, price) in enumerate(zip(bids, prices, strict=True)):
        if position % window_size == 0:
            windows.append(ReferenceWindow(budget))
        windows[-1].settle_auction(bid, price, auction, when_short)
    return windows


def solve_fractional_knapsack(prices, expected_clicks, budget):
    """Return the maximum expected clicks that `budget` buys, if a fraction of an impression can be bought."""
    total_clicks = 0.0
    for price, clicks in sorted(zip(prices, expected_clicks, strict=True), key=lambda item: item[0] / item[1]):
        fraction = 1 if price <= budget else budget / price
        total_clicks += fraction * clicks
        budget -= fraction * price
    return total_clicks
