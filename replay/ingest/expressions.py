"""Evaluates the expressions of a `ColumnMapping` on blocks of rows, and parses the results by role."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array, Mask
from bidreplay.engine.core.columns import TIME_COLUMN
from bidreplay.engine.core.integer_text import restore_integer_text
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.database import quote_identifier
from bidreplay.replay.ingest.mapping import ColumnMapping, collect_columns
from bidreplay.replay.ingest.notation import (
    FILTER_KEY,
    LogNotation,
    find_number_keys,
    get_expressions,
    is_condition,
    is_rate,
    select_computed_expressions,
)
from bidreplay.replay.ingest.parsers import (
    Column,
    ColumnParser,
    cast_to_string,
    combine_chunks,
    is_number_type,
    map_columns,
    normalize_text,
)
from bidreplay.replay.ingest.spool import GROUP_COLUMN
from bidreplay.replay.ingest.time_parser import TimeParser

FLAG_ROLES = ("sold", "won", "click", "conversion")

_GROUP_KEY_SEPARATOR = "\x1f"
_FLOAT_TEXT_LITERAL_PATTERN = re.compile(r"\.0[%$]?'|'\.'")
"""A string literal that shows that an expression expects text such as the version "10.0"."""
_CATCHABLE_ERROR_MACRO_SQL = "CREATE TEMP MACRO error(text) AS CASE WHEN concat('!', text)::INT = 0 THEN NULL END"
"""Shadows DuckDB's `error`, which TRY refuses because it is volatile, with a cast that always fails."""


class SqlError(InputError):
    """An expression of the experiment failed on at least one row."""


class BuiltInSqlError(SqlError):
    """An expression of the file's format failed. Its message gives the remedy."""


class SqlTypeError(SqlError):
    """An expression of the experiment does not fit the types of its columns, whatever their values are."""


@dataclass(frozen=True)
class EvaluatedRows:
    """The values of a mapping's expressions for a block of rows. Keys are roles or event column names."""

    columns: dict[str, pa.ChunkedArray]
    """A missing value is null."""
    numbers: dict[str, Array]
    """The numeric and flag columns as float64. A missing or unparsable value is NaN."""
    is_selected: Mask
    """True for the rows that `log.where` selects."""
    operand_errors: Mapping[str, Mask]
    """The rows in which an expression's operand cannot be parsed, by rejection reason."""
    time_errors: Mapping[str, Mask]
    """The rows whose time is invalid, by rejection reason."""

    def filter_rows(self, row_mask: Mask) -> EvaluatedRows:
        """Return the rows in `row_mask`."""
        return EvaluatedRows(
            {key: column.filter(row_mask) for key, column in self.columns.items()},
            {key: values[row_mask] for key, values in self.numbers.items()},
            self.is_selected[row_mask],
            {reason: has_error[row_mask] for reason, has_error in self.operand_errors.items()},
            {reason: has_error[row_mask] for reason, has_error in self.time_errors.items()},
        )


@dataclass(frozen=True)
class _PreparedQuery:
    sql: str
    """Selects each computed expression, and then a boolean for each of `error_reasons`."""
    error_reasons: list[str]
    failure_sql: str
    """Selects whether any computed expression fails."""


class ExpressionEvaluator:
    """Evaluates one mapping on the blocks of a file or topic."""

    def __init__(
        self, database: duckdb.DuckDBPyConnection, mapping: ColumnMapping, config: LogConfig, notation: LogNotation
    ) -> None:
        self._database = database
        self._mapping = mapping
        self._notation = notation
        self._parser = ColumnParser(database, notation.numbers)
        self._time_parser = TimeParser(database, config, notation.times)
        self._query: _PreparedQuery | None = None

        self._expressions = get_expressions(mapping)
        self._number_keys = find_number_keys(self._expressions)
        self._flag_keys = [key for key in FLAG_ROLES if key in self._expressions]
        self._computed_expressions = select_computed_expressions(self._expressions)
        self.operands = collect_columns(self._computed_expressions.values())
        """The columns that SQL expressions read."""
        self._float_text_operands = collect_columns(
            value for value in self._computed_expressions.values() if _FLOAT_TEXT_LITERAL_PATTERN.search(value.sql)
        )

        self.input_columns = find_input_columns(mapping)
        """The columns that `evaluate_rows` reads."""
        time = mapping.roles.get("time")
        self.is_time_an_operand = time is not None and time.is_column and time.text in self.operands
        """Whether an expression reads the time column."""

    def evaluate_rows(self, rows: pa.Table) -> EvaluatedRows:
        """Evaluate every expression on `rows`. Raises `SqlError` if one fails on any row."""
        inputs = self._select_inputs(rows)
        try:
            return self._evaluate_inputs(inputs)
        except (duckdb.Error, pa.ArrowException) as error:
            expressions = self._computed_expressions.values()
            if expressions and all(map(self._mapping.is_built_in, expressions)):
                cause = str(error).splitlines()[0].removeprefix("Invalid Input Error: ").rstrip(".")
                raise BuiltInSqlError(f"{self._mapping.file.path}: {cause}.") from None
            subject = " or ".join(dict.fromkeys(value.config_path for value in expressions))
            raise SqlError(self._describe_failure(subject or "the column mapping", error)) from None

    def find_failing_rows(self, rows: pa.Table) -> Mask:
        """Return the rows on which an expression fails, in one query. It misses failures such as a memory limit."""
        if not self._computed_expressions:
            return np.zeros(len(rows), bool)
        try:
            inputs = self._select_inputs(rows)
            times = None
            if self.is_time_an_operand:
                times, _ = self.parse_times(inputs[self._mapping.roles["time"].text])
            failure_sql = self._register_operands(inputs, times).failure_sql
            self._database.execute(_CATCHABLE_ERROR_MACRO_SQL)
            return np.asarray(self._database.sql(failure_sql).to_arrow_table().column(0))
        except duckdb.Error, pa.ArrowException:
            return np.zeros(len(rows), bool)
        finally:
            self._database.execute("DROP MACRO IF EXISTS temp.error")

    def _select_inputs(self, rows: pa.Table) -> pa.Table:
        # Even if every expression is a constant, the query needs a column to determine the row count.
        names = self.input_columns or rows.schema.names
        return pa.Table.from_arrays(map_columns(normalize_text, [rows[name] for name in names]), names)

    def _register_operands(self, inputs: pa.Table, times: Column | None) -> _PreparedQuery:
        """Register the table that the expressions read, and return their query. `times` is the parsed time column."""
        operands = {name: self._convert_operand(name, inputs[name]) for name in inputs.column_names}
        if self.is_time_an_operand and times is not None:  # As text, times would be compared lexicographically.
            operands[self._mapping.roles["time"].text] = times.cast(pa.timestamp("us", "UTC"))
        # Expressions receive numeric text as DOUBLE. A value that they would misread rejects its row.
        numeric_operands = sorted(self.operands & self._notation.numeric_operands)
        parsed_operands = [name for name in numeric_operands if operands[name].type == pa.string()]
        operands |= {name: self._parser.parse_numbers(operands[name]) for name in parsed_operands}
        self._database.register("block", pa.table(operands))
        if self._query is None:
            self._query = self._prepare_query(parsed_operands)
        return self._query

    def _evaluate_inputs(self, inputs: pa.Table) -> EvaluatedRows:
        columns = {
            key: inputs[expression.text]
            for key, expression in self._expressions.items()
            if key not in self._computed_expressions
        }
        time_errors: dict[str, Mask] = {}
        if TIME_COLUMN in columns:
            columns[TIME_COLUMN], time_errors = self.parse_times(columns[TIME_COLUMN])

        operand_errors = {}
        if self._computed_expressions:
            query = self._register_operands(inputs, columns.get(TIME_COLUMN))
            results = self._database.sql(query.sql).to_arrow_table().columns
            expression_count = len(self._computed_expressions)
            columns |= dict(zip(self._computed_expressions, results[:expression_count], strict=True))
            for reason, has_error in zip(query.error_reasons, results[expression_count:], strict=True):
                operand_errors[reason] = np.asarray(has_error.fill_null(False))

        if TIME_COLUMN in self._computed_expressions:
            columns[TIME_COLUMN], time_errors = self.parse_times(columns[TIME_COLUMN])
        for key in self._flag_keys:
            columns[key] = self._parser.parse_flags(columns[key])
        stored_prices = columns.get("price")
        for key in self._number_keys:
            stored_values = columns[key]
            columns[key] = self._parser.parse_numbers(stored_values)
            # NumPy and Spark write NaN for a request that was not scored.
            if (is_rate(key) or key == "value") and pc.any(pc.is_nan(columns[key])).as_py():
                columns[key] = pc.if_else(_find_stored_nans(stored_values), None, columns[key])
        if stored_prices is not None and "sold" in columns:
            columns["price"] = self._clear_placeholders(stored_prices, columns["price"], columns["sold"])
        if self._mapping.group_by:
            key_parts = [cast_to_string(inputs[name]) for name in self._mapping.group_by]
            columns[GROUP_COLUMN] = pa.chunked_array([pc.binary_join_element_wise(*key_parts, _GROUP_KEY_SEPARATOR)])
        numbers = {key: np.asarray(columns[key]) for key in (*self._number_keys, *self._flag_keys)}
        is_selected = np.asarray(columns.pop(FILTER_KEY)) if self._mapping.where else np.ones(len(inputs), bool)
        return EvaluatedRows(columns, numbers, is_selected, operand_errors, time_errors)

    def _convert_operand(self, name: str, column: Column) -> Column:
        if name not in self._notation.text_operands:
            return column
        if is_number_type(column.type) or (column.type == pa.string() and name not in self._float_text_operands):
            return pa.chunked_array([restore_integer_text(combine_chunks(column.cast(pa.string())))])
        return column

    def parse_times(self, column: Column) -> tuple[Column, dict[str, Mask]]:
        """Return the times in microseconds, and the rows whose time is invalid by rejection reason."""
        times_us = self._time_parser.parse_times(column)
        return times_us, self._time_parser.explain_invalid_times(column, times_us)

    def _clear_placeholders(self, stored_prices: Column, prices: Column, sold_flags: Column) -> Column:
        """Replace the prices -1 and NaN with null in unsold rows, where they mean that there was no bid."""
        values = np.asarray(prices)
        is_candidate = (np.asarray(sold_flags) == 0) & ~(values >= 0) & np.asarray(prices.is_valid())
        if not is_candidate.any():
            return prices
        # An expression such as `micros / 1e6` scales the placeholder.
        is_minus_one = values < 0 if "price" in self._computed_expressions else values == -1
        return pc.if_else(is_candidate & (is_minus_one | _find_stored_nans(stored_prices)), None, prices)

    def _prepare_query(self, parsed_operands: Sequence[str]) -> _PreparedQuery:
        error_conditions = {
            self._notation.numbers.explain_invalid_number(name): f"isnan({quote_identifier(name)})"
            for name in parsed_operands
        }
        source_sql, expressions_sql = _share_subexpressions(
            f"(SELECT {', '.join(map(quote_identifier, sorted(self.operands))) or '1'} FROM block)",
            [expression.sql for expression in self._computed_expressions.values()],
            self._mapping.file.shared_sql,
        )
        output_sql = []
        for (key, expression), expression_sql in zip(self._computed_expressions.items(), expressions_sql, strict=True):
            sql = f"coalesce(CAST({expression_sql} AS BOOLEAN), false)" if is_condition(key) else expression_sql
            output_sql.append(sql)
            try:  # Binding each expression separately lets a type error name its experiment key.
                self._database.sql(f"SELECT {sql} FROM {source_sql}").types  # noqa: B018
            except duckdb.Error as error:
                raise SqlTypeError(self._describe_failure(expression.config_path, error)) from None
        # A hash is never NULL, so NULL means that TRY caught an error.
        failure_sql = f"SELECT TRY(hash({', '.join(output_sql)})) IS NULL FROM {source_sql}"
        output_sql += error_conditions.values()
        select_list = ", ".join(f"{sql} AS c{index}" for index, sql in enumerate(output_sql))
        return _PreparedQuery(f"SELECT {select_list} FROM {source_sql}", list(error_conditions), failure_sql)

    def _describe_failure(self, subject: str, error: Exception) -> str:
        cause = str(error).splitlines()[0].rstrip(".")
        return f"{self._mapping.origin}: {subject} fails on {self._mapping.file.path}: {cause}."


def _share_subexpressions(
    source_sql: str, expressions_sql: list[str], shared_sql: Sequence[str]
) -> tuple[str, list[str]]:
    """Add each of `shared_sql` that the expressions use to the source as a column, and make them read that column."""
    pending_sql = list(shared_sql)
    while pending_sql:
        sql = pending_sql.pop(0)
        if any(sql in expression_sql for expression_sql in expressions_sql):
            alias = quote_identifier(f"\tshared {len(pending_sql)}")
            source_sql = f"(SELECT *, {sql} AS {alias} FROM {source_sql})"
            expressions_sql = [expression_sql.replace(sql, alias) for expression_sql in expressions_sql]
            pending_sql = [later_sql.replace(sql, alias) for later_sql in pending_sql]
    return source_sql, expressions_sql


def _find_stored_nans(column: Column) -> Mask:
    """Return the mask of the values that are NaN before parsing, which also gives NaN for invalid text."""
    return np.asarray(pc.equal(pc.ascii_lower(column.cast(pa.string())), "nan").fill_null(False))


def find_input_columns(mapping: ColumnMapping) -> list[str]:
    """Return the columns that evaluating `mapping` reads."""
    return sorted(collect_columns(get_expressions(mapping).values()).union(mapping.group_by))
