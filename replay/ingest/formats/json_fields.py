"""Looks up the fields of parsed JSON records, and formats their values as a CSV file would store them.

A nested field is the column "outer.inner", a list element is "outer.0", and letter case is ignored. The records are
either Python objects or, if they were parsed in bulk, one Arrow struct array. Both give the same text.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, override

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.replay.ingest.formats.base import normalize_name

type JsonObject = dict[str, Any]

ALTERNATIVES_PREFIX = "one of ["
_MIN_FLOAT_WITH_EXPONENT = 1e10


class AmbiguousValuesError(Exception):
    """An Arrow array does not determine the text of a field, so its records must be parsed as Python objects."""


def format_alternatives(names: Sequence[str]) -> str:
    """Return the name of a column that holds, for each record, the first of the fields `names` that has a value."""
    return f"{ALTERNATIVES_PREFIX}{', '.join(names)}]"


class _FieldExtractor[Values](ABC):
    """Looks up fields by their normalized, dotted names. `Values` holds one JSON value for each record."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._nested_extractors: dict[str, _FieldExtractor[Values]] = {}
        self._keys_by_name: dict[str, list[str]] = {}
        for key in sorted(keys):
            self._keys_by_name.setdefault(normalize_name(key), []).append(key)

    def extract_column(self, name: str) -> Values:
        """Return the values of the field `name`, or of the fields that `format_alternatives` has combined."""
        if not name.startswith(ALTERNATIVES_PREFIX):
            return self._extract_field(name)
        names = name.removeprefix(ALTERNATIVES_PREFIX).removesuffix("]").split(", ")
        candidates = [self._extract_field(name) for name in names if name in self._keys_by_name]
        # An object is not a column of a file either.
        return self._coalesce(list(map(self._clear_objects, candidates)))

    def _extract_field(self, name: str) -> Values:
        """Return each record's value for `name`. If several keys match, the first value that is not null wins."""
        candidates = list(map(self._get_member, self._keys_by_name.get(name, [])))
        # A key may contain dots itself, so every dot is tried as the separator.
        for index, character in enumerate(name) if "." in name else ():
            if character == "." and (outer_name := name[:index]) in self._keys_by_name:
                if outer_name not in self._nested_extractors:
                    self._nested_extractors[outer_name] = self._create_nested(self._extract_field(outer_name))
                candidates.append(self._nested_extractors[outer_name]._extract_field(name[index + 1 :]))
        return candidates[0] if len(candidates) == 1 else self._coalesce(candidates)

    @abstractmethod
    def _get_member(self, key: str) -> Values: ...

    @abstractmethod
    def _create_nested(self, values: Values) -> _FieldExtractor[Values]:
        """Return an extractor for `values`, in which the keys of a list are its indices and a scalar has no keys."""

    @abstractmethod
    def _clear_objects(self, values: Values) -> Values: ...

    @abstractmethod
    def _coalesce(self, candidates: list[Values]) -> Values: ...


class ObjectExtractor(_FieldExtractor[list[Any]]):
    """Extracts fields from Python objects."""

    def __init__(self, objects: list[JsonObject]) -> None:
        super().__init__(set[str]().union(*objects))
        self._objects = objects

    @override
    def _get_member(self, key: str) -> list[Any]:
        return list(map(dict.get, self._objects, repeat(key)))

    @override
    def _create_nested(self, values: list[Any]) -> ObjectExtractor:
        return ObjectExtractor([value if type(value) is dict else _index_list(value) for value in values])

    @override
    def _clear_objects(self, values: list[Any]) -> list[Any]:
        return [None if type(value) is dict else value for value in values]

    @override
    def _coalesce(self, candidates: list[list[Any]]) -> list[Any]:
        if not candidates:
            return [None] * len(self._objects)
        return [next((value for value in row if value is not None), None) for row in zip(*candidates, strict=True)]


class ArrayExtractor(_FieldExtractor[pa.Array]):
    """Extracts fields from an Arrow array of structs or lists. It raises `AmbiguousValuesError`."""

    def __init__(self, values: pa.Array) -> None:
        keys: Iterable[str] = ()
        if pa.types.is_struct(values.type):
            keys = values.type.names
        elif pa.types.is_list(values.type):
            keys = map(str, range(pc.max(values.value_lengths()).as_py() or 0))
        super().__init__(keys)
        self._values = values

    @override
    def _get_member(self, key: str) -> pa.Array:
        values = self._values
        if pa.types.is_struct(values.type):
            member = values.field(key)
            return pc.struct_field(values, [values.type.get_field_index(key)]) if values.null_count else member
        is_missing = np.asarray(values.value_lengths().fill_null(0)) <= int(key)
        return values.values.take(pa.array(np.asarray(values.offsets)[:-1] + int(key), mask=is_missing))

    @override
    def _create_nested(self, values: pa.Array) -> ArrayExtractor:
        return ArrayExtractor(values)

    @override
    def _clear_objects(self, values: pa.Array) -> pa.Array:
        return pa.nulls(len(values)) if pa.types.is_struct(values.type) else values

    @override
    def _coalesce(self, candidates: list[pa.Array]) -> pa.Array:
        candidates = [values for values in candidates if values.null_count < len(values)]
        if len({values.type for values in candidates}) > 1:
            raise AmbiguousValuesError
        return pc.coalesce(*candidates) if candidates else pa.nulls(len(self._values))


def format_array(values: pa.Array) -> pa.Array:
    """Return the same strings as `format_values`, or raise `AmbiguousValuesError`."""
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.string())
    if pa.types.is_string(values.type):
        return _replace_empty_with_null(values)
    if pa.types.is_list(values.type) and values.type.value_type in {pa.string(), pa.int64(), pa.null()}:
        elements = values.values.cast(pa.string()).fill_null("null")
        lists = pa.ListArray.from_arrays(values.offsets, elements, mask=values.is_null())
        return _replace_empty_with_null(pc.binary_join(lists, ","))
    if pa.types.is_nested(values.type):  # The order of the members and the notation of the numbers are lost.
        raise AmbiguousValuesError
    if pa.types.is_floating(values.type):
        # These numbers have another text if the record has them as integers.
        numbers = values.to_numpy(zero_copy_only=False)
        is_large_integer = (np.abs(numbers) >= _MIN_FLOAT_WITH_EXPONENT) & (np.rint(numbers) == numbers)
        if (is_large_integer | ((numbers == 0) & np.signbit(numbers))).any():
            raise AmbiguousValuesError
    return values.cast(pa.string())


def format_values(values: list[Any]) -> pa.Array:
    """Format JSON values as a string array. A value's text does not depend on the other values."""
    if not values or values[0] is None or type(values[0]) is str:
        with suppress(pa.ArrowTypeError):
            return _replace_empty_with_null(pa.array(values, pa.string()))
    value_types = set(map(type, values)) - {type(None)}
    if {int, str} <= value_types:  # This is much faster than a column for each type.
        return format_values([str(value) if type(value) is int else value for value in values])
    if len(value_types) > 1:
        values_by_type = (
            [value if type(value) is value_type else None for value in values] for value_type in value_types
        )
        return pc.coalesce(*map(format_values, values_by_type))
    value_type = value_types.pop()
    is_int64 = value_type is int and max(filter(None, values), default=0) < 2**63
    if is_int64 or value_type in {float, bool}:
        return pa.array(values).cast(pa.string())
    format_value = _format_list if value_type is list else format_json
    return format_values([None if value is None else format_value(value) for value in values])


def format_json(value: Any) -> str:
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        return "too deeply nested"


def _index_list(value: Any) -> JsonObject:
    """Convert a list to an object whose keys are its indices. A scalar gives an empty object."""
    return {str(index): element for index, element in enumerate(value)} if type(value) is list else {}


def _replace_empty_with_null(strings: pa.Array) -> pa.Array:
    offsets = np.frombuffer(strings.buffers()[1], np.int32)[strings.offset : strings.offset + len(strings) + 1]
    is_nonempty = offsets[1:] > offsets[:-1]
    has_empty_string = np.count_nonzero(is_nonempty) + strings.null_count < len(strings)
    return pc.if_else(is_nonempty, strings, None) if has_empty_string else strings


def _format_list(value: list[Any]) -> str:
    return ",".join(element if type(element) is str else format_json(element) for element in value)
