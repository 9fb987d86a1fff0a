"""A synthetic ad market whose true prices and click rates are known.

A seed must always give the same log, so the number and order of the random draws in this package must not change.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit

from bidreplay.engine.core.arrays import Array, Floats, Mask

MIN_BID_CPM = 0.01
_MAX_BID_CPM = 500
_MEAN_LOG_PRICE = 0.6
_BASE_CLICK_LOGIT = -5.3
_CLICK_LOGIT_PER_LOG_PRICE = 0.25
_HOURLY_LOG_PRICE_AMPLITUDE = 0.12
_PRICE_NOISE_STD_RANGE = (0.25, 0.6)
_CHANNEL_DEVICE_INTERACTION_STD = 0.15
_DAILY_DRIFT_STD = 0.04
_DRIFT_AUTOCORRELATION = 0.8
_RETARGETING_SHARE = 0.04
"""The share of auctions in which a retargeting buyer bids far above the others."""
_MEAN_RETARGETING_LOG_PREMIUM = 0.7
_ROUND_BID_SHARE = 0.35
"""The share of top bids that are round numbers, as bids that are entered by hand are."""
_REFERRER_SHARE = 0.5
_REFERENCE_EVENT_COUNT = 20_000
_HOURLY_TRAFFIC = 1 + 0.7 * np.sin((np.arange(24) - 9) / 24 * 2 * np.pi)
"""The relative traffic in each hour of the day. It peaks at 15:00."""

_NAMED_VALUES = {
    "os": ["windows", "ios", "android", "mac", "linux"],
    "browser": ["chrome", "safari", "edge", "firefox", "samsung", "other"],
    "bandwidth": ["broadband", "4g", "5g", "slow"],
    "device": ["phone", "desktop", "tablet"],
    "size": ["300x250", "728x90", "320x50", "300x600", "970x250", "160x600"],
    "position": ["top", "rail", "article", "bottom", "sticky"],
    "channel": ["business", "tech", "money", "lifestyle", "leadership", "sport", "travel", "science"],
    "trending": ["no", "yes"],
}
_CARDINALITIES = {"user": 200_000, "region": 50, "ad_unit": 60, "page": 20_000, "section": 40}
"""The value counts of the features whose values are numbered, such as `ad-unit-7`."""
_INDEPENDENT_FEATURES = ("user", "ad_unit", "page")
_PARENT_FEATURES = {
    **dict.fromkeys(["region", "os", "browser", "bandwidth", "device"], "user"),
    **dict.fromkeys(["size", "position"], "ad_unit"),
    **dict.fromkeys(["section", "trending"], "page"),
    "channel": "section",
}
"""The feature that determines each dependent feature. A parent that is itself dependent precedes its children."""


class _EffectStd(NamedTuple):
    """The standard deviations of the effects of a feature's values."""

    log_price: float
    click_logit: float


_EFFECT_STDS = {
    "user": _EffectStd(0.25, 0.2),
    "region": _EffectStd(0.15, 0.1),
    "os": _EffectStd(0.15, 0.1),
    "browser": _EffectStd(0.2, 0.1),
    "bandwidth": _EffectStd(0.05, 0.05),
    "device": _EffectStd(0.2, 0.3),
    "ad_unit": _EffectStd(0.35, 0.4),
    "size": _EffectStd(0.25, 0.3),
    "position": _EffectStd(0.25, 0.5),
    "page": _EffectStd(0.15, 0.2),
    "channel": _EffectStd(0.2, 0.3),
    "section": _EffectStd(0.1, 0.2),
    "trending": _EffectStd(0.1, 0.1),
}


class RandomStream(IntEnum):
    """The independent random streams that are derived from a market's seed."""

    PARAMETERS = 0
    DRIFT = 1
    DAY = 2
    REFERENCE_SAMPLE = 3


@dataclass(frozen=True)
class SyntheticAuctions:
    """Auctions with their ground truth. Each array has shape (event_count,), and prices are CPMs."""

    features: dict[str, pa.Array]
    value_indices: dict[str, Array]
    """The index of each event's value of each feature, except `referrer`."""
    top_bid: Floats
    second_bid: Floats
    ctr: Floats
    is_clicked: Mask
    """True where an ad would be clicked if one were shown."""
    ad_unit_price: Floats
    """The typical top bid, given only the ad unit."""


@dataclass(frozen=True)
class AuctionChunk:
    """Consecutive auctions of one day, which a layout converts to log rows."""

    market: SyntheticMarket
    auctions: SyntheticAuctions
    ids: Array
    times_ms: Array
    """Event times in milliseconds since the Unix epoch."""
    rng: np.random.Generator
    """The day's generator, from which a layout makes its own draws."""


class SyntheticMarket:
    """A market in which the log of the top bid and the click logit are sums of the features' random effects."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._values = {feature: pa.array(values) for feature, values in _NAMED_VALUES.items()}
        for feature, count in _CARDINALITIES.items():
            self._values[feature] = pa.array([f"{feature.replace('_', '-')}-{index}" for index in range(count)])

        rng = self.create_rng(RandomStream.PARAMETERS)
        self._price_effects = {name: self._draw_effects(rng, name, std.log_price) for name, std in _EFFECT_STDS.items()}
        self._click_effects = {
            name: self._draw_effects(rng, name, std.click_logit) for name, std in _EFFECT_STDS.items()
        }
        self._indices_by_parent = {
            feature: self._draw_indices(rng, feature, _CARDINALITIES[parent])
            for feature, parent in _PARENT_FEATURES.items()
        }
        self._noise_std_by_ad_unit = rng.uniform(*_PRICE_NOISE_STD_RANGE, _CARDINALITIES["ad_unit"])
        interaction_shape = (len(_NAMED_VALUES["channel"]), len(_NAMED_VALUES["device"]))
        self._channel_device_effects = rng.normal(0, _CHANNEL_DEVICE_INTERACTION_STD, interaction_shape)

    def create_rng(self, stream: RandomStream, *keys: int) -> np.random.Generator:
        """Create the generator that the market's seed, `stream` and `keys` determine."""
        return np.random.default_rng([self._seed, stream, *keys])

    @cached_property
    def reference_auctions(self) -> SyntheticAuctions:
        """A sample of the first day, on which a publisher calibrates its floors and a buyer its bids."""
        rng = self.create_rng(RandomStream.REFERENCE_SAMPLE)
        return self.generate_auctions(rng, 0, self.compute_hours(rng.random(_REFERENCE_EVENT_COUNT)))

    def compute_hours(self, traffic_shares: Floats) -> Floats:
        """Compute the fractional hour by which each share of a day's traffic has arrived."""
        cumulative_shares = np.append(0, _HOURLY_TRAFFIC.cumsum()) / _HOURLY_TRAFFIC.sum()
        return np.interp(traffic_shares, cumulative_shares, np.arange(len(cumulative_shares)))

    def generate_auctions(self, rng: np.random.Generator, day_index: int, hours: Floats) -> SyntheticAuctions:
        """Generate one auction at each of the fractional `hours` of a day."""
        event_count = len(hours)
        indices = {feature: self._draw_indices(rng, feature, event_count) for feature in _INDEPENDENT_FEATURES}
        for feature, parent in _PARENT_FEATURES.items():
            indices[feature] = self._indices_by_parent[feature][indices[parent]]

        log_price = self._compute_log_price(indices, day_index, hours)
        top_bid = self._draw_top_bids(rng, log_price, indices["ad_unit"])
        click_effect = sum(self._click_effects[feature][indices[feature]] for feature in _EFFECT_STDS)
        ctr = expit(_BASE_CLICK_LOGIT + click_effect + _CLICK_LOGIT_PER_LOG_PRICE * (log_price - _MEAN_LOG_PRICE))

        features = {feature: self._values[feature].take(indices[feature]) for feature in _EFFECT_STDS}
        referrers = self._values["page"].take(self._draw_indices(rng, "page", event_count))
        features["referrer"] = pc.if_else(rng.random(event_count) < _REFERRER_SHARE, referrers, None)
        second_bid = (top_bid * rng.beta(5, 2, event_count)).round(2)
        is_clicked = rng.random(event_count) < ctr

        ad_unit_effect = sum(self._price_effects[name][indices[name]] for name in ("ad_unit", "size", "position"))
        ad_unit_price = np.exp(_MEAN_LOG_PRICE + ad_unit_effect)
        return SyntheticAuctions(features, indices, top_bid, second_bid, ctr, is_clicked, ad_unit_price)

    def _compute_log_price(self, indices: Mapping[str, Array], day_index: int, hours: Floats) -> Floats:
        """Compute the log of each auction's top bid, before noise."""
        feature_effect = sum(self._price_effects[feature][indices[feature]] for feature in _EFFECT_STDS)
        interaction_effect = self._channel_device_effects[indices["channel"], indices["device"]]
        hour_effect = _HOURLY_LOG_PRICE_AMPLITUDE * np.sin((hours - 12) / 24 * 2 * np.pi)
        drift = self._compute_drift(day_index)[indices["ad_unit"]]
        return np.asarray(_MEAN_LOG_PRICE + feature_effect + (interaction_effect + hour_effect) + drift)

    def _draw_top_bids(self, rng: np.random.Generator, log_price: Floats, ad_unit_indices: Array) -> Floats:
        event_count = len(log_price)
        is_retargeted = rng.random(event_count) < _RETARGETING_SHARE
        premium = is_retargeted * rng.exponential(_MEAN_RETARGETING_LOG_PREMIUM, event_count)
        noise = self._noise_std_by_ad_unit[ad_unit_indices] * rng.standard_normal(event_count)
        bids = np.minimum(np.exp(log_price + noise + premium), _MAX_BID_CPM)

        increments = np.select([bids < 1, bids < 3, bids < 10], [0.1, 0.25, 0.5], 5)
        is_round = rng.random(event_count) < _ROUND_BID_SHARE
        bids = np.where(is_round, np.round(bids / increments) * increments, bids)
        return np.asarray(np.maximum(bids.round(2), MIN_BID_CPM))

    def _compute_drift(self, day_index: int) -> Floats:
        """Compute each ad unit's drift in log price: its own AR(1) process plus one that the market shares."""
        shape = (day_index + 1, _CARDINALITIES["ad_unit"] + 1)
        innovations = self.create_rng(RandomStream.DRIFT).normal(0, _DAILY_DRIFT_STD, shape)
        drift = _DRIFT_AUTOCORRELATION ** np.arange(day_index, -1, -1) @ innovations
        return np.asarray(drift[1:] + drift[0])

    def _draw_effects(self, rng: np.random.Generator, feature: str, std: float) -> Floats:
        """Draw an effect for each value of `feature`, with a traffic-weighted mean of zero."""
        effects = rng.normal(0, std, len(self._values[feature]))
        return np.asarray(effects - effects @ self._compute_frequencies(feature))

    def _draw_indices(self, rng: np.random.Generator, feature: str, count: int) -> Array:
        return rng.choice(len(self._values[feature]), count, p=self._compute_frequencies(feature))

    def _compute_frequencies(self, feature: str) -> Floats:
        """Compute the share of each value of `feature` by the Zipf-Mandelbrot law."""
        rank_offset = 20 if feature == "user" else 2
        weights = 1 / (np.arange(len(self._values[feature])) + rank_offset)
        return np.asarray(weights / weights.sum())
