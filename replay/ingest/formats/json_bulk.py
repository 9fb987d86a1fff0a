"""Parses many JSON records in one call to Arrow, which releases the GIL and creates no Python objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, overload, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from bidreplay.engine.core.arrays import Integers
from bidreplay.engine.core.byte_search import find_byte
from bidreplay.replay.ingest.formats.json_fields import JsonObject
from bidreplay.replay.ingest.parsers import combine_chunks

MAX_RECORD_BYTES = 2**19
MIN_BULK_RECORDS = 256
"""Fewer records than this do not repay the setup of Arrow's parser."""

_MAX_FIELD_COUNT = 300
"""Arrow fills every field for every record, which is slow if the keys are data, such as ids."""


@dataclass(frozen=True, eq=False)
class PackedRecords(Sequence[bytes]):
    """Consecutive records in one buffer, separated by line feeds. It spares a Python object for each record."""

    data: memoryview
    offsets: Integers
    """The start of each record, and then the position after the last one's separator. Shape (record_count + 1,)."""

    @classmethod
    def from_lines(cls, data: memoryview) -> Self:
        line_ends = find_byte(data, b"\n")
        return cls(data, np.r_[0, line_ends + 1] if data[-1] == ord("\n") else np.r_[0, line_ends + 1, len(data) + 1])

    @classmethod
    def from_records(cls, records: Sequence[bytes]) -> Self:
        lengths = np.fromiter(map(len, records), np.int64)
        return cls(memoryview(b"\n".join([*records, b""])), np.r_[0, np.cumsum(lengths + 1)])

    @property
    def text(self) -> memoryview:
        """The part of `data` that holds the records."""
        return self.data[self.offsets[0] : self.offsets[-1]]

    def are_enclosed_in_braces(self) -> bool:
        """Return whether the first and last byte of each record are those of an object."""
        if (np.diff(self.offsets) < len("{}\n")).any():
            return False
        codes = np.frombuffer(self.data, np.uint8)
        return bool((codes[self.offsets[:-1]] == ord("{")).all() and (codes[self.offsets[1:] - 2] == ord("}")).all())

    @override
    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> bytes: ...

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    @override
    def __getitem__(self, index: int | slice) -> bytes | Self:
        indices = range(len(self))[index]
        if isinstance(indices, range):
            return type(self)(self.data, self.offsets[indices.start : indices.stop + 1])
        return bytes(self.data[self.offsets[indices] : self.offsets[indices + 1] - 1])

    @override
    def __iter__(self) -> Iterator[bytes]:
        offsets = self.offsets - self.offsets[0]
        slices = map(slice, offsets[:-1].tolist(), (offsets[1:] - 1).tolist(), strict=True)
        return map(bytes(self.text).__getitem__, slices)


def pack_records(records: Sequence[Any]) -> PackedRecords | None:
    """Return `records` in one buffer, or None if one of them has already been parsed or discarded."""
    try:
        return records if isinstance(records, PackedRecords) else PackedRecords.from_records(records)
    except TypeError:
        return None


def infer_record_type(objects: list[JsonObject], known_type: pa.StructType | None) -> pa.StructType | None:
    """Return a type that has the fields of `objects` and of `known_type`, or None if there is no suitable one."""
    if not objects:
        return known_type
    try:
        record_type = pa.infer_type(objects)
        if known_type is not None:
            schemas = [pa.schema(known_type), pa.schema(record_type)]
            record_type = pa.struct(pa.unify_schemas(schemas, promote_options="permissive"))
    except pa.ArrowException, OverflowError:
        return None
    return record_type if _is_small_type(record_type) else None


def parse_in_bulk(records: Sequence[Any], record_type: pa.StructType) -> pa.StructArray | None:
    """Parse `records`, or return None unless each is the text of one valid JSON object that fits `record_type`."""
    if (packed := pack_records(records)) is None:
        return None
    # With braces at both ends, no value can span two records, as it would lack a comma. So if there are as many rows
    # as records, each record is one row.
    if np.diff(packed.offsets).max() > MAX_RECORD_BYTES or not packed.are_enclosed_in_braces():
        return None
    try:
        table = arrow_json.read_json(
            pa.py_buffer(packed.text),
            arrow_json.ReadOptions(use_threads=False, block_size=len(packed.text) + 1),
            arrow_json.ParseOptions(pa.schema(record_type), unexpected_field_behavior="error"),
        )
    except pa.ArrowException:
        return None
    if len(table) != len(records) or not table.num_columns:
        return None
    columns = list(map(combine_chunks, table.columns))
    return pa.StructArray.from_arrays(columns, table.column_names) if all(map(_is_finite, columns)) else None


def _is_finite(values: pa.Array) -> bool:
    """Return False if `values` holds NaN or an infinity at any depth. Arrow accepts them, but they are not JSON."""
    if pa.types.is_struct(values.type):
        return all(_is_finite(values.field(index)) for index in range(values.type.num_fields))
    if pa.types.is_list(values.type):
        return _is_finite(values.values)
    return not pa.types.is_floating(values.type) or pc.all(pc.is_finite(values)).as_py() is not False


def _is_small_type(record_type: pa.StructType) -> bool:
    pending_types = [record_type]
    for _ in range(_MAX_FIELD_COUNT):
        data_type = pending_types.pop()
        pending_types += [data_type.field(index).type for index in range(data_type.num_fields)]
        if not pending_types:
            return True
    return False
