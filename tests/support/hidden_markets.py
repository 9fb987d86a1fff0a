"""Simulated markets whose prices are not log-normal, with the logs that a buyer and a publisher would have of them.

They share no code with `bidreplay synth`, and violate the price model's assumptions in several ways: prices have
interactions, ties, heavy tails or two modes, and they drift within and between days.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.special import expit

PRICE_FAMILIES = ("gamma maximum", "pareto", "bimodal", "weibull")
FEATURE_SIZES = {"site": 150, "slot": 12, "device": 3, "exchange": 4}
FIRST_DAY_SECONDS = 1_750_032_000


@dataclass
class MarketDay:
    columns: dict
    """The time and the features."""
    prices: np.ndarray
    """The top competing bid as a CPM, or 0 for none."""
    pctr: np.ndarray
    private_signal: np.ndarray
    """A component of the log price that no logged column shows."""
    slot_levels: np.ndarray
    random: np.random.Generator


def simulate_day(seed, day, event_count, no_bid_share=0.0):
    """Simulate one day. The seed selects the price family and the effects, which all days share."""
    market, random = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1, day])
    codes, price_effects, click_effects = {}, {}, {}
    for name, size in FEATURE_SIZES.items():
        popularity = 1 / (np.arange(size) + 3)
        codes[name] = random.choice(size, event_count, p=popularity / popularity.sum())
        price_effects[name] = market.normal(0, 0.25, size)[codes[name]]
        click_effects[name] = market.normal(0, 0.3, size)[codes[name]]
    interaction = market.normal(0, 0.15, (FEATURE_SIZES["slot"], FEATURE_SIZES["device"]))[
        codes["slot"], codes["device"]
    ]
    day_fractions = np.sort(random.random(event_count))
    user_quality = random.normal(0, 0.6, event_count)
    private_signal = random.normal(0, 0.25, event_count)
    levels = sum(price_effects.values()) + interaction + 0.35 * np.tanh(user_quality) + private_signal
    levels += 0.1 * np.sin(2 * np.pi * day_fractions) + random.normal(0, 0.05)

    prices = 2 * np.exp(levels) * _draw_noise(PRICE_FAMILIES[seed % len(PRICE_FAMILIES)], random, event_count)
    is_round = random.random(event_count) < 0.25
    prices = np.clip(np.where(is_round, np.round(prices * 4) / 4, prices), 0.01, 500).round(3)
    if no_bid_share:
        prices[random.random(event_count) < no_bid_share * 2 * expit(-2 * price_effects["site"])] = 0
    columns = {"time": (FIRST_DAY_SECONDS + (day + day_fractions) * 86_400).astype(np.int64)}
    columns |= {name: np.char.add(name, values.astype(str)) for name, values in codes.items()}
    pctr = expit(-5 + sum(click_effects.values()) + user_quality).round(7)
    return MarketDay(columns, prices, pctr, private_signal, 2 * np.exp(price_effects["slot"]), random)


def _draw_noise(family, random, count):
    if family == "gamma maximum":
        bidder_counts = random.integers(1, 6, count)
        return (random.gamma(2, 0.35, (count, 5)) * (np.arange(5) < bidder_counts[:, None])).max(axis=1)
    if family == "pareto":
        return random.uniform(0.3, 1, count) * (1 + random.pareto(2.5, count))
    if family == "bimodal":
        return np.where(random.random(count) < 0.7, random.gamma(6, 0.11, count), random.gamma(12, 0.2, count))
    return 1.2 * random.weibull(1.6, count)


def create_buyer_log(day, auction="first-price", *, reveals_prices=True, signal_weight=0.0):
    """Return the log of a buyer who bids on about 15% of requests, mostly those with a high pCTR.

    Args:
        day: The market.
        auction: The auction type.
        reveals_prices: Whether two of the four exchanges report the minimum bid to win.
        signal_weight: How strongly the bids, and the decision to bid, depend on the private signal.
    """
    random, count = day.random, len(day.prices)
    log_values = np.log(day.pctr) + signal_weight * day.private_signal
    scores = log_values + random.logistic(0, 0.35, count)
    has_bid = scores > np.quantile(scores, 0.85)
    relative_values = np.exp(0.6 * (log_values - log_values[has_bid].mean()))
    bids = (np.median(day.prices) * relative_values * random.uniform(0.7, 1.3, count)).round(3)
    is_won = has_bid & (bids >= day.prices)
    has_price = has_bid & np.isin(day.columns["exchange"], ["exchange1", "exchange2"]) & reveals_prices
    has_price |= is_won & (auction == "second-price")
    return pa.table(
        {
            **day.columns,
            "pctr": day.pctr,
            "bid": pa.array(bids, mask=~has_bid),
            "won": is_won.astype(np.int8),
            "price": pa.array(day.prices, mask=~has_price),
            "click": pa.array((random.random(count) < day.pctr).astype(np.int8), mask=~is_won),
        }
    )


def create_publisher_log(day, *, explores=True):
    """Return the log of a publisher with a floor for each slot, which `explores` varies at random."""
    factors = day.random.choice([0.2, 0.6, 1, 1.3], len(day.prices), p=[0.1, 0.2, 0.5, 0.2]) if explores else 1
    floors = (0.7 * day.slot_levels * factors).round(2)
    is_sold = day.prices >= floors
    columns = {"floor": floors, "sold": is_sold.astype(np.int8), "price": pa.array(day.prices, mask=~is_sold)}
    return pa.table(day.columns | columns)


def reveal_prices(log, day):
    """Return a buyer's log with every price in it, on which a replay gives the true results."""
    return log.drop_columns(["won", "price"]).append_column("price", pa.array(day.prices))
