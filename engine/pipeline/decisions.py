"""Extracts each event's floors, bids and costs from a settled batch, in the units that users see."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import Integers, to_numpy
from bidreplay.engine.core.columns import PolicyId, Scenario, SettledScenario, find_explicit_policies
from bidreplay.engine.core.money import MICROS_PER_CPM, MISSING, NANOS_PER_CURRENCY_UNIT


class DecisionColumn(NamedTuple):
    policy: PolicyId
    name: str
    """The column's name in a run directory's `decisions/`."""
    values: pa.Array


def iter_decisions(settled_rows: pa.RecordBatch) -> Iterator[DecisionColumn]:
    """Yield the floors and then the bids of the experiment's policies, as CPMs. No bid is null."""
    for policy in find_explicit_policies(settled_rows.schema.names):
        yield from _iter_columns(settled_rows, policy, PolicyId.get_decision_column, MICROS_PER_CPM)


def iter_costs(settled_rows: pa.RecordBatch) -> Iterator[DecisionColumn]:
    """Yield the costs of the experiment's bidders, in currency. The cost of a lost auction is null."""
    for policy in find_explicit_policies(settled_rows.schema.names):
        if policy.side == "bidders":
            yield from _iter_columns(settled_rows, policy, PolicyId.get_cost_column, NANOS_PER_CURRENCY_UNIT)


def read_member_indices(settled_rows: pa.RecordBatch, portfolio: PolicyId, scenario: SettledScenario) -> Integers:
    """Return the index of the campaign that bid on each event, or MISSING if none did."""
    return np.asarray(settled_rows.column(portfolio.get_member_column(scenario)).indices.fill_null(MISSING), np.int64)


def _iter_columns(
    rows: pa.RecordBatch, policy: PolicyId, get_name: Callable[[PolicyId, SettledScenario], str], unit: int
) -> Iterator[DecisionColumn]:
    """Yield the amounts of a policy, or of each campaign of a portfolio."""
    scenario = policy.get_published_scenario(rows.schema.names)
    amounts = to_numpy(rows, get_name(policy, scenario))
    if not policy.is_portfolio:
        yield DecisionColumn(policy, get_name(policy, Scenario.WORST_CASE), pa.array(amounts / unit, mask=amounts < 0))
        return
    # The campaigns' columns share one buffer of values, and differ only in which of them are null.
    values = pa.py_buffer(amounts / unit)
    member_indices = np.where(amounts < 0, MISSING, read_member_indices(rows, policy, scenario)).astype(np.int16)
    for index, name in enumerate(rows.column(policy.get_member_column(scenario)).dictionary.to_pylist()):
        member = PolicyId("bidders", name)
        validity = pa.py_buffer(np.packbits(member_indices == index, bitorder="little"))
        column = pa.Array.from_buffers(pa.float64(), len(amounts), [validity, values])
        yield DecisionColumn(member, get_name(member, Scenario.WORST_CASE), column)
