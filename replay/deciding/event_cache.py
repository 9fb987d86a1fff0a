"""Reuses the converted columns of earlier requests, because the converter's cost for one row is nearly all fixed.

Apart from its id, time and features, an event is a function of a few fields whose values repeat, such as the floor.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import orjson
import pyarrow as pa

from bidreplay.engine.core.columns import HOUR_COLUMN, TIME_COLUMN, ColumnGroup
from bidreplay.replay.ingest.converter import EventConverter, format_hours, read_feature_values
from bidreplay.replay.ingest.formats.json_fields import format_values
from bidreplay.replay.ingest.mapping import ColumnMapping, collect_columns
from bidreplay.replay.ingest.notation import get_expressions
from bidreplay.replay.ingest.parsers import MAX_TEXT_LENGTH, NULL_MARKERS, unstack

_MAX_ENTRIES = 10_000
_MAX_KEY_BYTES = 1000
_PLAIN_TEXT_PATTERN = re.compile(rf"(?!-?[\d.]+e\+)[!-~]{{1,{MAX_TEXT_LENGTH}}}(?<!\.0)")
"""Matches only text that the converter does not change, unless it is one of `NULL_MARKERS`."""


class EventCache:
    """Converts one request at a time. A request is given as the JSON value of each field of the reader."""

    def __init__(
        self, converter: EventConverter, mapping: ColumnMapping, features: Sequence[str], timezone: str
    ) -> None:
        self._converter = converter
        self._features = features
        self._timezone = timezone
        expressions = get_expressions(mapping)
        self._fields_by_role = {
            role: expressions.pop(role).text for role in ("id", TIME_COLUMN) if mapping.roles[role].is_column
        }
        self._key_fields = sorted(collect_columns(expressions.values()))
        self._feature_names = list(map(ColumnGroup.FEATURE.format_name, features))
        self._entries: dict[bytes, dict[str, pa.Array]] = {}

    def add_event(self, values: dict[str, Any], event: pa.RecordBatch) -> None:
        """Store `event`, which the converter returned for `values`."""
        if len(key := self._create_key(values)) > _MAX_KEY_BYTES:
            return
        if len(self._entries) >= _MAX_ENTRIES:
            self._entries.clear()
        excluded_names = {*self._fields_by_role, *self._feature_names}
        self._entries[key] = {name: event.column(name) for name in event.schema.names if name not in excluded_names}

    def find_event(self, values: dict[str, Any]) -> pa.RecordBatch | None:
        """Return the event that the converter would for `values`, or None if it has to run."""
        if (entry := self._entries.get(self._create_key(values))) is None:
            return None
        columns = dict(entry)
        texts = {
            name: _format_feature(values[field])
            for name, field in zip(self._feature_names, self._features, strict=True)
        }
        if "id" in self._fields_by_role:
            id_value = values[self._fields_by_role["id"]]
            if not (id_value is None or type(id_value) is int or _is_plain_text(id_value)):
                return None
            texts["id"] = _format_feature(id_value)
        if TIME_COLUMN in self._fields_by_role:
            times = self._converter.parse_valid_times(format_values([values[self._fields_by_role[TIME_COLUMN]]]))
            if times is None:
                return None
            columns[TIME_COLUMN] = times
        if texts:
            columns |= zip(texts, unstack(pa.array(list(texts.values()), pa.string()), len(texts)), strict=True)
        hour_name = ColumnGroup.FEATURE.format_name(HOUR_COLUMN)
        if texts.get(hour_name, "") is None:
            columns[hour_name] = format_hours(columns[TIME_COLUMN], self._timezone)
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))

    def _create_key(self, values: dict[str, Any]) -> bytes:
        return orjson.dumps([values[name] for name in self._key_fields])


def _is_plain_text(value: object) -> bool:
    return type(value) is str and value not in NULL_MARKERS and _PLAIN_TEXT_PATTERN.fullmatch(value) is not None


def _format_feature(value: Any) -> str | None:
    if value is None or _is_plain_text(value):
        return value  # type: ignore[no-any-return]
    if type(value) is int:
        return str(value)
    text = orjson.dumps(value)
    return _convert_feature(text) if len(text) <= _MAX_KEY_BYTES else _convert_feature.__wrapped__(text)


@lru_cache(_MAX_ENTRIES)
def _convert_feature(json_text: bytes) -> str | None:
    [text] = read_feature_values(pa.chunked_array([format_values([orjson.loads(json_text)])])).to_pylist()
    return text  # type: ignore[no-any-return]
