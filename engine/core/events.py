"""Event batches and their two views. Policies receive only `Requests`, so they cannot read `Outcomes`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bidreplay.engine.core.arrays import Array, Floats, Integers, Mask, get_optional_column, subsample_evenly, to_numpy
from bidreplay.engine.core.columns import (
    CLICK_PREDICTION,
    CONVERSION_PREDICTION,
    TIME_COLUMN,
    WAIVED_COLUMN,
    ColumnGroup,
)
from bidreplay.engine.core.money import MISSING, Micros
from bidreplay.engine.errors import InputError

_POLICY_COLUMN_PREFIXES = (ColumnGroup.TEXT.value, ColumnGroup.AMOUNT.value, ColumnGroup.RATE.value)


@dataclass(frozen=True)
class EventBatch:
    """Consecutive events of a run. An event's position is its index in the run."""

    start: int
    """The position of the first event."""
    rows: pa.RecordBatch

    @property
    def stop(self) -> int:
        """The position after the last event."""
        return self.start + len(self.rows)

    def take_positions(self, positions: Array) -> pa.RecordBatch:
        """Return the events whose positions are in `positions`, which must be sorted."""
        start_index, stop_index = positions.searchsorted([self.start, self.stop])
        return self.rows.take(positions[start_index:stop_index] - self.start)

    def slice_rows(self, start_index: int, stop_index: int | None = None) -> EventBatch:
        return EventBatch(self.start + start_index, self.rows[start_index:stop_index])


@dataclass(frozen=True)
class RowCounts:
    """Accounts for every row of a log: read = replayed + filtered + rejected."""

    read: int
    replayed: int
    filtered: int
    rejected: int


class RejectionSummary(TypedDict):
    """The rows that were rejected for one reason."""

    reason: str
    rows: int
    first: str
    """The location and text of the first such row."""


def sample_batches(batches: Iterable[EventBatch], event_count: int, max_count: int) -> pa.RecordBatch:
    """Return at most `max_count` evenly spaced events of `batches`, which hold `event_count` events in total."""
    positions = subsample_evenly(np.arange(event_count), max_count)
    return pa.concat_batches([batch.take_positions(positions) for batch in batches])


def select_features(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Return the feature columns, named by feature. A model receives no other columns."""
    columns = ColumnGroup.FEATURE.find_columns(rows.schema.names)
    return rows.select(list(columns.values())).rename_columns(list(columns))


def _select_rates(logged: Array | None, predicted: Array | None) -> Floats | None:
    return predicted.astype(np.float64) if logged is None and predicted is not None else logged


@dataclass(frozen=True)
class Requests:
    """What is known before each auction. Every array has one row for each event."""

    floor: Micros
    """The logged floor, or 0 where the log has none."""
    bid: Micros | None = None
    """The bid of the buyer who recorded the log."""
    pctr: Floats | None = None
    """The predicted click-through rate, from the log or from the click model."""
    pcvr: Floats | None = None
    """The predicted probability of a conversion given a click, from the log or from the conversion model."""
    value: Micros | None = None
    """The log's value of a click, in nanos."""
    time: Integers | None = None
    """The event time, in microseconds since the Unix epoch."""
    targeting: Mapping[str, Mask] = field(default_factory=dict)
    """The events that match each `where` expression."""
    predictions: Mapping[str, Array] = field(default_factory=dict)
    """The model's outputs, by predictor key."""
    columns: Mapping[str, pa.Array] = field(default_factory=dict)
    """The text, amount and rate columns that policies declare, by column name."""

    @classmethod
    def from_batch(cls, rows: pa.RecordBatch, predictions: Mapping[str, Array]) -> Self:
        names = rows.schema.names
        policy_columns = [name for name in names if name.startswith(_POLICY_COLUMN_PREFIXES)]
        return cls(
            floor=to_numpy(rows, "floor"),
            bid=get_optional_column(rows, "bid"),
            pctr=_select_rates(get_optional_column(rows, "pctr"), predictions.get(CLICK_PREDICTION)),
            pcvr=_select_rates(get_optional_column(rows, "pcvr"), predictions.get(CONVERSION_PREDICTION)),
            value=get_optional_column(rows, "value"),
            time=get_optional_column(rows, TIME_COLUMN),
            targeting={key: to_numpy(rows, name) for key, name in ColumnGroup.TARGETING.find_columns(names).items()},
            predictions=predictions,
            columns={name: rows.column(name) for name in policy_columns},
        )

    def __len__(self) -> int:
        return len(self.floor)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(
            floor=self.floor[rows],
            bid=None if self.bid is None else self.bid[rows],
            pctr=None if self.pctr is None else self.pctr[rows],
            pcvr=None if self.pcvr is None else self.pcvr[rows],
            value=None if self.value is None else self.value[rows],
            time=None if self.time is None else self.time[rows],
            targeting={key: mask[rows] for key, mask in self.targeting.items()},
            predictions={key: values[rows] for key, values in self.predictions.items()},
            columns={name: column[rows] for name, column in self.columns.items()},
        )

    def get_text(self, expression: str) -> pa.Array:
        """Return the values of a column or expression that a policy declared as text."""
        return self._get_policy_column(ColumnGroup.TEXT, expression)

    def get_amounts(self, expression: str) -> Micros:
        """Return the values of a column or expression that a policy declared as an amount."""
        return np.asarray(self._get_policy_column(ColumnGroup.AMOUNT, expression))

    def with_rates(self, pctr_expression: str | None, pcvr_expression: str | None) -> Self:
        """Return a copy whose pCTR and pCVR are the rate columns that a bidder declared. None keeps the run's own."""
        expressions = {"pctr": pctr_expression, "pcvr": pcvr_expression}
        rates: dict[str, Any] = {
            name: np.asarray(self._get_policy_column(ColumnGroup.RATE, expression))
            for name, expression in expressions.items()
            if expression is not None
        }
        return replace(self, **rates) if rates else self

    def get_pctr(self) -> Floats:
        assert self.pctr is not None
        return self.pctr

    def get_pcvr(self) -> Floats:
        assert self.pcvr is not None
        return self.pcvr

    def _get_policy_column(self, group: ColumnGroup, expression: str) -> pa.Array:
        name = group.format_name(expression)
        if name not in self.columns:
            raise InputError(
                f'column "{expression}" was not read: name it in the policy\'s columns, and train any model again.'
            )
        return self.columns[name]


@dataclass(frozen=True)
class Outcomes:
    """What the log records about each auction. The field names are also the names of the columns."""

    low: Micros
    """The inclusive lower bound of the top bid, or MISSING if there may have been no bid."""
    high: Micros
    """The inclusive upper bound of the top bid, or UNBOUNDED."""
    unsold: Mask
    """True where the auction was unsold under the logged floor."""
    second: Micros
    """The second bid, or MISSING."""
    click: NDArray[np.int8]
    """1 for a click, 0 for none, or MISSING where the log cannot tell."""
    floor: Micros
    """The logged floor, or 0 where the log has none or shows a sale below it."""
    conversion: NDArray[np.int8] | None = None
    """1 where a conversion is credited to the click, 0 for none, or MISSING. None if the log has no conversions."""
    treated: Mask | None = None
    """True under tested floors, where the log also has control or unfloored traffic. `risk` ignores these events."""

    @classmethod
    def from_batch(cls, rows: pa.RecordBatch) -> Self:
        names = rows.schema.names
        columns = {name: to_numpy(rows, name) for name in cls.__annotations__ if name in names}
        is_waived = get_optional_column(rows, WAIVED_COLUMN)
        return cls(**columns) if is_waived is None else cls(**columns).with_waived_floors(is_waived)

    def with_waived_floors(self, is_waived: Mask) -> Self:
        return replace(self, floor=np.where(is_waived, 0, self.floor))

    def with_prices(self, low: Micros, high: Micros, second: Micros) -> Self:
        return replace(self, low=low, high=high, second=second)

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(**{name: column[rows] for name, column in self.to_columns().items()})

    def to_columns(self) -> dict[str, Array]:
        """Return the fields that the log has, by column name."""
        return {name: column for name, column in vars(self).items() if column is not None}

    @property
    def is_exact(self) -> Mask:
        """True where the log gives the price itself."""
        return np.equal(self.low, self.high) & np.not_equal(self.low, MISSING)

    @property
    def is_exact_sale(self) -> Mask:
        """True where an untreated event sold at an exact price. PICP and `risk` count only these events."""
        return self.is_exact & ~self.unsold & self.is_untreated

    @property
    def is_untreated(self) -> Mask:
        return np.ones(len(self.low), bool) if self.treated is None else ~self.treated

    def compute_second_bid_ratios(self, count: int) -> list[float]:
        """Return `count` equally likely ratios of the second bid to the top bid, or none if no event has both."""
        has_both_bids = self.is_exact & (self.second != MISSING) & (self.low > 0)
        if not has_both_bids.any():
            return []
        ratios = np.minimum(self.second[has_both_bids] / self.low[has_both_bids], 1)
        return list(map(float, np.quantile(ratios, (np.arange(count) + 0.5) / count)))

    @property
    def is_shown(self) -> Mask:
        """True where an ad was shown, so that the click label is known."""
        return np.not_equal(self.click, MISSING)
