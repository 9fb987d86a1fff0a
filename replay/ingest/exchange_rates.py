"""Converts the amounts of rows in other currencies to `log.currency`."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.engine.floors.prebid.rules import DEFAULT_CURRENCY
from bidreplay.replay.ingest.expressions import FLAG_ROLES, EvaluatedRows
from bidreplay.replay.ingest.notation import is_rate
from bidreplay.replay.ingest.parsers import cast_to_string

_UNCONVERTED_ROLES = {*FLAG_ROLES, "fallback"}
"""A fallback is the ad server's revenue, so it is in the log's currency whatever the currency of the row's bid."""


def get_configured_currency(config: LogConfig) -> str | None:
    """Return the currency of the events, or None if the log's first row that names one decides it."""
    return config.currency or (DEFAULT_CURRENCY if config.exchange_rates else None)


def convert_currencies(rows: EvaluatedRows, config: LogConfig) -> EvaluatedRows:
    """Multiply the amounts of each row whose currency has an exchange rate, and give it the log's currency."""
    currency = get_configured_currency(config)
    rates = {code: rate for code, rate in config.exchange_rates.items() if code != currency}
    if not rates:
        return rows
    columns = dict(rows.columns)
    rates_by_role: dict[str, Array] = {}
    for role in filter(columns.__contains__, ("currency", "floor_currency")):
        codes = pc.utf8_upper(cast_to_string(columns[role]))
        if role == "floor_currency" and "currency" in columns:
            codes = pc.coalesce(codes, pc.utf8_upper(cast_to_string(rows.columns["currency"])))
        rate_indices = pc.index_in(codes, pa.array(list(rates), pa.string()))
        rates_by_role[role] = np.asarray(pa.array(list(rates.values()), pa.float64()).take(rate_indices).fill_null(1.0))
        columns[role] = pa.chunked_array([pc.if_else(rate_indices.is_valid(), currency, codes)])
    row_rates = rates_by_role.get("currency", 1.0)
    rates_by_key = {"floor": rates_by_role.get("floor_currency", row_rates)}
    numbers = {
        key: values if key in _UNCONVERTED_ROLES or is_rate(key) else values * rates_by_key.get(key, row_rates)
        for key, values in rows.numbers.items()
    }
    return replace(rows, numbers=numbers, columns=columns)
