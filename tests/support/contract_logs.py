"""The log and the floors file on which every kind of policy is tested."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FIRST_HIDDEN_PRICE_POSITION = 330
"""A bidder's best-case scenario is forked from its state after this position, within a window and a policy step."""


def write_buyer_log(path, event_count, first_day, seed):
    """Write a log whose prices and clicks depend on two features. A third of the lost auctions hide their price."""
    rng = np.random.default_rng(seed)
    site_indices = rng.integers(0, 4, event_count)
    is_large = rng.random(event_count) < 0.4
    prices = rng.lognormal(0.25 * site_indices + 0.6 * is_large, 0.5).round(2) + 0.2
    bids = rng.uniform(1, 6, event_count).round(2)
    is_won = bids >= prices
    is_hidden = ~is_won & (rng.random(event_count) < 1 / 3) & (np.arange(event_count) >= FIRST_HIDDEN_PRICE_POSITION)
    columns = {
        "time": np.datetime64(first_day, "ms") + rng.exponential(9000, event_count).cumsum().astype(np.int64),
        "site": np.array(["news", "sport", "games", "travel"])[site_indices],
        "size": np.where(is_large, "large", "small"),
        "floor": rng.choice([0.1, 0.2], event_count),
        "proposal": rng.uniform(0.5, 4, event_count).round(2),
        "bid": bids,
        "won": is_won,
        "price": pa.array(prices, mask=is_hidden),
        "click": is_won & (rng.random(event_count) < 0.03 * (1 + site_indices + is_large)),
    }
    pq.write_table(pa.table(columns), path)
    return path


def write_floors_file(path):
    by_size = {"modelVersion": "by-size", "modelWeight": 60, "skipRate": 20, "values": {"large": 2, "*": 1}}
    by_site = {"modelVersion": "by-site", "modelWeight": 40, "values": {"travel": 2.5, "*": 0.8}}
    groups = [by_size | {"schema": {"fields": ["size"]}}, by_site | {"schema": {"fields": ["site"]}}]
    path.write_text(json.dumps({"floorsSchemaVersion": 2, "modelGroups": groups}))
