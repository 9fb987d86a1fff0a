"""Converts blocks of rows to event batches. Each row becomes an event, is filtered, or is rejected with a reason."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.auction.outcomes import AuctionType, LoggedAuctions
from bidreplay.engine.bidders.base import MAX_CLICK_VALUE
from bidreplay.engine.core.arrays import Array, Mask
from bidreplay.engine.core.columns import (
    ARM_COLUMN,
    CLUSTER_COLUMN,
    FALLBACK_COLUMN,
    HOUR_COLUMN,
    PAID_COLUMN,
    TIME_COLUMN,
    WAIVED_COLUMN,
    ColumnGroup,
)
from bidreplay.engine.core.money import MAX_CPM, MICROS_PER_CPM, MISSING, NANOS_PER_CURRENCY_UNIT
from bidreplay.engine.core.windows import MICROSECONDS_PER_HOUR
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.exchange_rates import convert_currencies
from bidreplay.replay.ingest.expressions import (
    FLAG_ROLES,
    BuiltInSqlError,
    EvaluatedRows,
    ExpressionEvaluator,
    SqlError,
    SqlTypeError,
    find_input_columns,
)
from bidreplay.replay.ingest.formats.base import RejectedRow, RowBlock
from bidreplay.replay.ingest.formats.compression import INVALID_BYTE_MARKER
from bidreplay.replay.ingest.formats.json_codec import JsonMembers, encode_json_objects, encode_json_values
from bidreplay.replay.ingest.mapping import ColumnMapping
from bidreplay.replay.ingest.notation import CPM_ROLES, LogNotation, is_rate
from bidreplay.replay.ingest.parsers import (
    Column,
    cast_to_string,
    combine_chunks,
    compose_unicode,
    find_substring_rows,
    map_columns,
    normalize_text,
)
from bidreplay.replay.ingest.spool import GROUP_COLUMN
from bidreplay.replay.ingest.validation import RowValidator, Violation

RECORD_COLUMN = "record"
"""The event column that holds each original row as a JSON object, with `include_json_records`."""

_HOUR_TEXTS = pa.array(map(str, range(24)))


@dataclass(frozen=True)
class ConversionResult:
    """The events, and the filtered and rejected rows, of one block."""

    events: pa.RecordBatch
    line_numbers: Array
    """The line that each event came from, shape (event_count,)."""
    filtered_count: int
    rejected: list[RejectedRow]
    currency: str | None
    """The currency of the events, or None if neither the experiment nor any row so far has named one."""

    @property
    def row_count(self) -> int:
        return len(self.events) + self.filtered_count + len(self.rejected)


class EventConverter:
    """Converts the blocks of one file or topic, in order."""

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        mapping: ColumnMapping,
        experiment: Experiment,
        auction: AuctionType,
        features: Sequence[str],
        currency: str | None,
        notation: LogNotation,
        *,
        include_json_records: bool = False,
        may_have_invalid_bytes: bool = True,
    ) -> None:
        """Create a converter. If `currency` is None, the first currency that a row names is required of all rows."""
        self._config = experiment.log
        self._auction = auction
        self._features = features
        self._include_json_records = include_json_records
        self._may_have_invalid_bytes = may_have_invalid_bytes
        self._evaluator = ExpressionEvaluator(database, mapping, experiment.log, notation)
        self._validator = RowValidator(
            auction,
            currency,
            notation.numbers,
            check_auction_type=experiment.auction.type is None,
            is_time_an_operand=self._evaluator.is_time_an_operand,
            is_id_joined=bool(mapping.file.notice_files or mapping.file.conversion_files),
        )

    def convert_block(self, block: RowBlock) -> ConversionResult:
        """Evaluate, validate and convert the rows of `block`. Raises `SqlError` if an expression fails on any row."""
        rows = block.rows
        evaluated = convert_currencies(self._evaluator.evaluate_rows(rows), self._config)
        is_valid = np.ones(len(rows), bool)
        rejected = list(block.rejected)
        for row_mask, reason in self._iter_violations(rows, evaluated):
            if np.count_nonzero(row_mask):
                rejected += block.create_rejections(row_mask & is_valid, reason)
                is_valid &= ~row_mask

        filtered_count = int(np.count_nonzero(is_valid & ~evaluated.is_selected))
        is_replayed = is_valid & evaluated.is_selected
        if np.count_nonzero(is_replayed) < len(is_replayed):
            rows = rows.filter(is_replayed)
            evaluated = evaluated.filter_rows(is_replayed)
        events = self._create_auction_columns(evaluated) | _create_mapped_columns(evaluated)
        events |= self._create_feature_columns(rows, evaluated)
        if self._include_json_records:
            events[RECORD_COLUMN] = encode_rows_as_json(rows)
        return ConversionResult(
            pa.RecordBatch.from_pydict(events),
            block.line_numbers[is_replayed],
            filtered_count + block.filtered_count,
            sorted(rejected),
            self._validator.currency,
        )

    def parse_valid_times(self, texts: pa.Array) -> pa.Array | None:
        """Parse values of the time column to microseconds, or return None if one would be rejected."""
        times_us, errors = self._evaluator.parse_times(normalize_text(pa.chunked_array([texts])))
        return None if errors else combine_chunks(times_us)

    def find_failing_rows(self, block: RowBlock) -> Mask:
        """Return the rows of `block` on which an expression fails, as far as one query can find them."""
        return self._evaluator.find_failing_rows(block.rows)

    def locate_sql_error(self, block: RowBlock, error: SqlError) -> SqlError:
        """Return an error that names the first row of `block` on which an expression fails, found by bisection."""
        start, stop = 0, len(block.rows)
        if isinstance(error, SqlTypeError) or not stop:
            return error
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (start, middle) if self._find_sql_error(block.rows[start:middle]) else (middle, stop)
        if (row_error := self._find_sql_error(block.rows[start:stop])) is None:
            return error
        message = f"{row_error} The first such row is on line {block.line_numbers[start]}."
        if isinstance(row_error, BuiltInSqlError):
            return SqlError(message)
        return SqlError(
            f"{message} Correct the row, or wrap the expression in TRY(...), which gives NULL where it fails."
        )

    def _find_sql_error(self, rows: pa.Table) -> SqlError | None:
        try:
            self._evaluator.evaluate_rows(rows)
        except SqlError as error:
            return error
        return None

    def _iter_violations(self, rows: pa.Table, evaluated: EvaluatedRows) -> Iterator[Violation]:
        if self._may_have_invalid_bytes:
            yield from self._find_invalid_bytes(rows, evaluated)
        yield from self._validator.iter_violations(evaluated)

    def _find_invalid_bytes(self, rows: pa.Table, evaluated: EvaluatedRows) -> Iterator[Violation]:
        stored_names = set(rows.schema.names)
        read_names = [*self._evaluator.input_columns, *self._features]
        columns = {name: rows.column(name) for name in read_names if name in stored_names}
        for name, column in columns.items():
            if (mask := find_substring_rows(column, INVALID_BYTE_MARKER)) is not None:
                reason = f'{name} is not {self._config.encoding.upper()} text; set log.encoding, such as "cp1252"'
                yield mask & (evaluated.is_selected | (name in self._evaluator.operands)), reason

    def _create_auction_columns(self, evaluated: EvaluatedRows) -> dict[str, Array]:
        """Return the columns of `Outcomes`, and the logged floor, payment, bid and click value."""
        roles = evaluated.numbers.keys()
        if not self._config.reads_outcomes:
            return _create_request_columns(evaluated)
        flag_roles = [role for role in FLAG_ROLES if role in roles or role != "conversion"]
        logged = LoggedAuctions(
            **{role: _quantize(evaluated, role, MAX_CPM, MICROS_PER_CPM) for role in CPM_ROLES},
            **{role: _quantize(evaluated, role, limit=1, scale=1, dtype=np.int8) for role in flag_roles},
        )
        outcomes = logged.to_outcomes(self._auction)
        columns = outcomes.to_columns()
        columns[PAID_COLUMN] = logged.compute_paid_amounts(self._auction)
        if "bid" in roles:
            columns["bid"] = logged.compute_effective_bids(self._auction)
        if "floor" in roles and ("sold" in roles or "won" in roles):
            columns[WAIVED_COLUMN] = logged.find_waived_floors(outcomes)
        if "value" in roles:
            columns["value"] = _quantize_values(evaluated)
        return columns

    def _create_feature_columns(self, rows: pa.Table, evaluated: EvaluatedRows) -> dict[str, pa.Array]:
        stored_names = set(rows.schema.names)
        names = [name for name in self._features if name in stored_names]
        columns = dict(zip(names, map_columns(read_feature_values, list(map(rows.column, names))), strict=True))
        # The hour is derived from the event time wherever the log does not store it.
        stored_hours = columns.get(HOUR_COLUMN)
        lacks_hours = HOUR_COLUMN in self._features and (stored_hours is None or stored_hours.null_count)
        if lacks_hours and TIME_COLUMN in evaluated.columns:
            hours = format_hours(combine_chunks(evaluated.columns[TIME_COLUMN]), self._config.timezone)
            is_derived = stored_hours is None or stored_hours.null_count == len(hours)
            columns[HOUR_COLUMN] = hours if is_derived else pc.coalesce(stored_hours, hours)
        return {ColumnGroup.FEATURE.format_name(name): columns[name] for name in self._features}


def find_required_columns(mapping: ColumnMapping, features: Sequence[str]) -> list[str]:
    """Return the columns that a block must have. There is always at least one, so that rows can be counted."""
    stored_features = [name for name in features if name in mapping.file.columns]
    return list(dict.fromkeys([*find_input_columns(mapping), *stored_features])) or [mapping.file.columns[0]]


def _create_request_columns(evaluated: EvaluatedRows) -> dict[str, Array]:
    """Return the logged floor, bid and click value, which are known before the auction."""
    columns = {"floor": np.maximum(_quantize(evaluated, "floor", MAX_CPM, MICROS_PER_CPM), 0)}
    if "bid" in evaluated.numbers:
        columns["bid"] = _quantize(evaluated, "bid", MAX_CPM, MICROS_PER_CPM)
    if "value" in evaluated.numbers:
        columns["value"] = _quantize_values(evaluated)
    return columns


def _quantize_values(evaluated: EvaluatedRows) -> Array:
    return np.asarray(np.maximum(_quantize(evaluated, "value", MAX_CLICK_VALUE, NANOS_PER_CURRENCY_UNIT), 0))


def _create_mapped_columns(evaluated: EvaluatedRows) -> dict[str, pa.Array | Array]:
    """Return the event columns that each come from a single expression."""
    columns = {}
    for key, column in evaluated.columns.items():
        if key in {"id", ARM_COLUMN, CLUSTER_COLUMN} or ColumnGroup.TEXT.contains(key):
            # Prebid compares code points, so the text that rules match is not normalized.
            columns[key] = cast_to_string(column)
        elif ColumnGroup.SEGMENT.contains(key):
            columns[key] = compose_unicode(cast_to_string(column))
    for key in evaluated.columns:
        if key == FALLBACK_COLUMN or ColumnGroup.AMOUNT.contains(key):
            columns[key] = _quantize(evaluated, key, MAX_CPM, MICROS_PER_CPM)
    for key in sorted(evaluated.columns):
        if key in {TIME_COLUMN, GROUP_COLUMN} or ColumnGroup.TARGETING.contains(key):
            columns[key] = combine_chunks(evaluated.columns[key])
        elif is_rate(key):  # A request that the buyer did not score is worth nothing to its bidder.
            columns[key] = combine_chunks(evaluated.columns[key].fill_null(0.0))
    return columns


def _quantize(evaluated: EvaluatedRows, key: str, limit: float, scale: int, dtype: type = np.int64) -> Array:
    """Return `round(min(value, limit) * scale)`, or `MISSING` where the value is absent or negative."""
    if key not in evaluated.numbers:
        return np.full(len(evaluated.is_selected), MISSING, dtype)
    values = evaluated.numbers[key]
    return np.where(values >= 0, np.rint(np.fmin(values, limit) * scale), MISSING).astype(dtype)


def format_hours(times_us: pa.Array, timezone: str) -> pa.Array:
    """Return the local hour of each time, as the text of a feature."""
    if timezone == "UTC":
        return _HOUR_TEXTS.take(np.asarray(times_us) // MICROSECONDS_PER_HOUR % 24)
    return _HOUR_TEXTS.take(pc.hour(times_us.view(pa.timestamp("us", timezone))))


def read_feature_values(column: Column) -> pa.Array:
    """Convert a column of any type to the text that a model's vocabulary holds."""
    return compose_unicode(cast_to_string(normalize_text(column)))


def _read_text_column(rows: pa.Table, name: str) -> pa.Array:
    return cast_to_string(normalize_text(rows[name]))


def encode_rows_as_json(rows: pa.Table) -> pa.Array:
    members: JsonMembers = {
        name: encode_json_values(_read_text_column(rows, name), bare_numbers=True) for name in rows.column_names
    }
    return encode_json_objects(members)
