"""The policies that are replayed when an experiment defines none."""

from collections.abc import Set
from typing import Any

from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.schema import Experiment


def with_default_policies(experiment: Experiment, roles: Set[str], *, has_features: bool) -> Experiment:
    """Return `experiment` if it has policies, and otherwise a copy with policies that suit a log with `roles`."""
    if experiment.policies:
        return experiment
    floor_tables: dict[str, dict[str, Any]] = {}
    bidder_tables: dict[str, dict[str, Any]] = {}
    if "won" not in roles and (has_features or "pctr" not in roles):
        floor_tables = {"hazard": {"policy": "hazard", "risk": [0.02, 0.05, 0.1, 0.2, 0.3]}}
    if {"click", "won", "bid"} <= roles:
        # The budget equals the buyer's logged spend, so that the two bidders are comparable.
        bidder_tables = {"logged": {"policy": "logged"}, "paced": {"policy": "paced", "budget": "1/1"}}
    elif "click" in roles and ("pctr" in roles or "won" in roles):
        bidder_tables = {policy: {"policy": policy, "budget": "1/8"} for policy in ("linear", "rap", "paced")}
    if not floor_tables and not bidder_tables:
        raise InputError("the log has no clicks, so there are no default bidders for it. Define policies with -c.")
    return experiment.with_policy_tables(floor_tables, bidder_tables)
