"""Reads the samples of stored formats in tests/compatibility/stored, and compares results with them."""

import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from bidreplay.engine.metrics.records import flatten_dict

STORED_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "stored"
VERSION_DIRECTORIES = sorted(path for path in STORED_DIRECTORY.iterdir() if path.name.isdecimal())

NETWORK_TOLERANCE = 1e-2
"""Neural networks round differently on other processors."""
FLOAT_TOLERANCE = 1e-9
CORRECTED_BIDDER_METRICS = re.compile(r"(hindsight_clicks|revenue|(?<!expected_)profit)$")
"""Version 1 left hidden prices out of the hindsight optimum, and unknown clicks out of revenue."""


def read_stored_records(path, role):
    """Return the records of one topic in a topics.parquet. `role` is a `TopicSet` role or the live topic's name."""
    return [record for record in pq.read_table(path).to_pylist() if role in record["topic"].split(".")]


def assert_values_match(actual, stored, tolerance, label=""):
    """Assert that a nested dict has every stored value, with numbers within the relative `tolerance`.

    `actual` may have keys that were added later.
    """
    actual_values = dict(flatten_dict(actual))
    stored_values = dict(flatten_dict(stored))
    is_version_1 = not any(key.endswith("prices") for key in stored_values)
    for key, value in stored_values.items():
        if is_version_1 and CORRECTED_BIDDER_METRICS.search(key):
            continue
        expected = pytest.approx(value, rel=tolerance, abs=0) if type(value) in {int, float} else value
        assert actual_values[key] == expected, f"{label} {key}"


def assert_metrics_match(actual, stored, tolerance, network_policies=()):
    """Compare the totals of every stored policy. Each (side, name) in `network_policies` uses `NETWORK_TOLERANCE`."""
    for side in ("floors", "bidders", "baselines"):
        for name, stored_metrics in stored[side].items():
            policy_tolerance = NETWORK_TOLERANCE if (side, name) in network_policies else tolerance
            assert_values_match(actual[side][name], stored_metrics, policy_tolerance, f"{side}.{name}")
