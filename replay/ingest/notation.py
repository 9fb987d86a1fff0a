"""Decides once how a log writes its numbers and times, so that splitting it into files or batches changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa

from bidreplay.engine.core.columns import ColumnGroup
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.mapping import ColumnMapping, Expression, collect_columns
from bidreplay.replay.ingest.number_notation import (
    CURRENCY_SYMBOLS,
    DecimalMark,
    NumberNotation,
    infer_decimal_mark,
    is_numeric_sample,
    select_currency_symbol,
)
from bidreplay.replay.ingest.parsers import is_number_type, normalize_text
from bidreplay.replay.ingest.sql_analysis import find_numeric_operands, find_text_operands
from bidreplay.replay.ingest.time_notation import TimeNotation

CPM_ROLES = ("price", "floor", "bid", "second")
RATE_ROLES = ("pctr", "pcvr")
FILTER_KEY = "where"
MAX_SAMPLED_ROWS = 100_000

_MAX_VALUES_PER_COLUMN = 2000
_CONFIGURED_MARKS = {".": DecimalMark.POINT, ",": DecimalMark.COMMA}


@dataclass
class LogSample:
    """The first values of each column within the first rows of a log, regardless of its files and blocks."""

    row_count: int = 0
    values: dict[str, list[str]] = field(default_factory=dict)
    """The values that are not null, as text."""
    text_values: dict[str, list[str]] = field(default_factory=dict)
    """The subset of `values` that was stored as text, and therefore shows the log's notation."""

    def add_rows(self, rows: pa.Table) -> None:
        rows = rows[: MAX_SAMPLED_ROWS - self.row_count]
        self.row_count += len(rows)
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            values = self.values.setdefault(name, [])
            is_text = pa.types.is_string(column.type)
            has_values = is_text or is_number_type(column.type) or pa.types.is_temporal(column.type)
            if has_values and (remaining_count := _MAX_VALUES_PER_COLUMN - len(values)):
                new_values = normalize_text(column).drop_null()[:remaining_count].cast(pa.string()).to_pylist()
                values += new_values
                if is_text:
                    self.text_values.setdefault(name, []).extend(new_values)


@dataclass(frozen=True)
class LogNotation:
    """The decisions that apply to every row of a log or topic."""

    numbers: NumberNotation
    times: TimeNotation
    numeric_operands: frozenset[str]
    """The columns that expressions receive as numbers, even if they are stored as text."""
    text_operands: frozenset[str]
    """The columns that expressions receive as text, even if they are stored as numbers."""

    @classmethod
    def infer(cls, mapping: ColumnMapping, config: LogConfig, sample: LogSample, currency: str | None) -> Self:
        """Infer the notation. Where `sample` has no values, as for a live topic, the expressions' syntax decides."""
        expressions = get_expressions(mapping)
        number_expressions = [expressions[key] for key in find_number_keys(expressions)]
        computed_expressions = list(select_computed_expressions(expressions).values())
        role_columns = {expression.text for expression in number_expressions if expression.is_column}
        used_as_numbers: set[str] = set()
        used_as_text: set[str] = set()
        for expression in computed_expressions:
            used_as_numbers |= find_numeric_operands(expression.sql, role_columns)
            used_as_text |= find_text_operands(expression.sql)
        text_operands = used_as_text - used_as_numbers

        numeric_operands = set()
        for name in collect_columns(computed_expressions) - text_operands:
            is_numeric = name in mapping.file.numeric_columns or is_numeric_sample(sample.values.get(name, []))
            if is_numeric or (is_numeric is None and name in used_as_numbers):
                numeric_operands.add(name)

        number_columns = numeric_operands | role_columns | (collect_columns(number_expressions) - text_operands)
        time = mapping.roles.get("time")
        time_column = time.text if time is not None and time.is_column else None
        number_texts = [
            value
            for name in sorted(number_columns)
            if name != time_column
            for value in sample.text_values.get(name, [])
        ]
        decimal_mark = _CONFIGURED_MARKS[config.decimal] if config.decimal else infer_decimal_mark(number_texts)
        has_currency_codes = "currency" in config.columns or bool(sample.values.get("currency"))
        symbols = CURRENCY_SYMBOLS if has_currency_codes else select_currency_symbol(currency, number_texts)
        is_time_computed = time is not None and not time.is_column
        times = TimeNotation.infer(sample.values.get(time_column or "", []), is_computed=is_time_computed)
        return cls(NumberNotation(decimal_mark, symbols), times, frozenset(numeric_operands), frozenset(text_operands))


def get_expressions(mapping: ColumnMapping) -> dict[str, Expression]:
    """Return every expression of `mapping`, by role, by event column name, or under `FILTER_KEY`."""
    row_filter = {FILTER_KEY: mapping.where} if mapping.where else {}
    return {**mapping.roles, **row_filter, **mapping.requested_columns}


def find_number_keys(expressions: Mapping[str, Expression]) -> list[str]:
    amount_keys = ColumnGroup.AMOUNT.find_columns(expressions).values()
    rate_keys = ColumnGroup.RATE.find_columns(expressions).values()
    return [
        key for key in (*CPM_ROLES, *RATE_ROLES, "value", "fallback", *amount_keys, *rate_keys) if key in expressions
    ]


def is_rate(key: str) -> bool:
    """Return whether the expression under `key` is a probability: a role of the log, or a bidder's own column."""
    return key in RATE_ROLES or ColumnGroup.RATE.contains(key)


def select_computed_expressions(expressions: Mapping[str, Expression]) -> dict[str, Expression]:
    """Return the expressions that need DuckDB. A plain column does not, unless it must be cast to a boolean."""
    return {key: value for key, value in expressions.items() if not value.is_column or is_condition(key)}


def is_condition(key: str) -> bool:
    return key == FILTER_KEY or ColumnGroup.TARGETING.contains(key)
