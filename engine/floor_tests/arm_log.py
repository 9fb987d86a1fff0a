"""The requests of a floor test, as arrays."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import compress, pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.arms import NO_ARM, find_effective_floors, is_unfloored_arm
from bidreplay.engine.core.arrays import Array, Floats, Mask
from bidreplay.engine.core.money import Micros
from bidreplay.engine.core.windows import HOURS_PER_DAY, MICROSECONDS_PER_DAY, MICROSECONDS_PER_HOUR

_MIN_STRATUM_REQUESTS = 200


class Categories(NamedTuple):
    """A column of text. A missing value is the empty string."""

    codes: Array
    """The index in `values` of each request's value."""
    values: list[str]
    """In sorted order."""

    @classmethod
    def from_arrow(cls, column: pa.Array | pa.ChunkedArray) -> Self:
        """Encode a column of strings, which may be dictionary-encoded with nulls as values."""
        chunks = pa.chunked_array([column]) if isinstance(column, pa.Array) else column
        encoded = chunks.dictionary_encode(null_encoding="encode").unify_dictionaries().combine_chunks()
        values = [value or "" for value in encoded.dictionary.to_pylist()]
        return cls(np.asarray(encoded.indices), values).map_values(str)

    def map_values(self, convert: Callable[[str], str]) -> Self:
        """Return the column with `convert` applied to each value."""
        converted_values = list(map(convert, self.values))
        indices_by_value = {value: index for index, value in enumerate(sorted(set(converted_values)))}
        new_codes = np.array([indices_by_value[value] for value in converted_values], np.int32)
        return type(self)(new_codes[self.codes], list(indices_by_value))

    def keep_frequent_values(self, max_count: int) -> Self:
        """Return the column with all but its `max_count` most frequent values replaced by the empty string."""
        frequent_values = {self.values[code] for code in (-self.count_values()).argsort(stable=True)[:max_count]}
        return self.map_values(lambda value: value if value in frequent_values else "")

    def count_values(self, weights: Array | None = None) -> Array:
        return np.bincount(self.codes, weights, len(self.values))

    def find_rows(self, *values: str) -> Mask:
        """Return a mask of the requests that have one of `values`."""
        return np.array([value in values for value in self.values], bool)[self.codes]

    def select_rows(self, rows: Array | slice) -> Self:
        return type(self)(self.codes[rows], self.values)


@dataclass(frozen=True)
class ArmLog:
    """One row for each request, in time order."""

    times: Array
    """In microseconds since the Unix epoch. All are 0 if the log has no times."""
    arms: Categories
    clusters: Array
    """A small non-negative integer for each unit of randomization."""
    floors: Micros
    top_bids: Micros
    """The highest bid that could have sold under a lower floor, or 0 if the log shows none."""
    is_sold: Mask
    revenues: Micros
    """The price of a sale, or else the fallback."""
    prebid_fields: Mapping[str, Categories]
    """The lower-case values of the fields that rules can match."""
    features: Mapping[str, Categories]
    """The columns that are known before the auction."""
    breakdowns: Mapping[str, Categories]

    def __len__(self) -> int:
        return len(self.times)

    def select_rows(self, rows: Array | slice) -> Self:
        def select(column: Array | Categories | Mapping[str, Categories]) -> object:
            if isinstance(column, Mapping):
                return {name: select(values) for name, values in column.items()}
            return column.select_rows(rows) if isinstance(column, Categories) else column[rows]

        return type(self)(*(select(getattr(self, field.name)) for field in fields(self)))  # type: ignore[arg-type]

    def select_after(self, time_us: int) -> Self:
        return self.select_rows(slice(self.times.searchsorted(time_us, "right"), None))

    def select_recent_days(self, day_count: int) -> Self:
        return self.select_after(int(self.times[-1]) - day_count * MICROSECONDS_PER_DAY)

    def iter_day_slices(self) -> Iterator[slice]:
        boundaries = [0, *(np.flatnonzero(np.diff(self.days)) + 1).tolist(), len(self)]
        return (slice(start, stop) for start, stop in pairwise(boundaries))

    @cached_property
    def days(self) -> Array:
        """The UTC day of each request, counted from the Unix epoch."""
        return (self.times // MICROSECONDS_PER_DAY).astype(np.int32)

    @cached_property
    def strata(self) -> Array:
        """The index of each request's stratum. Arms are compared only within a stratum, where weights are constant.

        A stratum is an hour, or several consecutive hours of one day if traffic is low.
        """
        hours = self.times // MICROSECONDS_PER_HOUR
        hour_starts = np.flatnonzero(np.diff(hours, prepend=hours[:1] - 1))
        stratum_starts: list[int] = []
        for start in hour_starts.tolist():
            is_new_day = not stratum_starts or self.days[start] != self.days[stratum_starts[-1]]
            if is_new_day or start - stratum_starts[-1] >= _MIN_STRATUM_REQUESTS:
                stratum_starts.append(start)
        return np.repeat(np.arange(len(stratum_starts), dtype=np.int32), np.diff([*stratum_starts, len(self)]))

    @property
    def hours_of_day(self) -> Categories:
        hours = self.times // MICROSECONDS_PER_HOUR % HOURS_PER_DAY
        return Categories(hours.astype(np.int32), [f"{hour:02}" for hour in range(HOURS_PER_DAY)])

    @cached_property
    def cluster_weights(self) -> Floats:
        """The share of its cluster that each request is. A sum of these weights counts clusters."""
        return np.asarray(1 / np.bincount(self.clusters)[self.clusters])

    @property
    def arm_names(self) -> list[str]:
        """The named arms that have a request."""
        counts = self.arms.count_values()
        return [name for name, count in zip(self.arms.values, counts, strict=True) if count and name != NO_ARM]

    @cached_property
    def unfloored_arms(self) -> list[str]:
        """The arms that have no floors. `NO_ARM` may be one of them."""
        counts, floored_counts = self.arms.count_values(), self.arms.count_values(find_effective_floors(self.floors))
        return list(compress(self.arms.values, map(is_unfloored_arm, counts, floored_counts, strict=True)))


def sum_by_pair(first: Array, second: Array, shape: tuple[int, int], weights: Array | None = None) -> Floats:
    """Return the table of the sums of `weights` by two integer codes. Without weights, rows are counted."""
    sums = np.bincount(first.astype(np.int64) * shape[1] + second, weights, shape[0] * shape[1])
    return sums.reshape(shape).astype(np.float64)
