"""Converts a service's requests to events, through the reader of live topics."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from bidreplay.engine.core.columns import TIME_COLUMN
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.requirements import ModelInfo
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.deciding.event_cache import EventCache
from bidreplay.replay.ingest.formats.json_codec import parse_json
from bidreplay.replay.ingest.formats.json_fields import ObjectExtractor
from bidreplay.replay.ingest.request_logs import without_outcomes
from bidreplay.replay.ingest.stream import LiveReader, SourceRecords, get_wall_time_ms

Request = Mapping[str, Any] | bytes | str
"""The fields of one row of the log, or an OpenRTB bid request: as a mapping, or as the text of a JSON object."""


class RequestReader(LiveReader):
    """Reads no outcome, and treats each request as one auction. It is not thread-safe."""

    def __init__(self, experiment: Experiment, model: ModelInfo | None) -> None:
        experiment = without_outcomes(experiment)
        super().__init__("request", experiment.with_log(experiment.log.model_copy(update={"group_by": []})), model)
        self._unseen_fields |= self.mapping.roles.keys() & {"pctr", "value"}
        has_id_and_time = {"id", TIME_COLUMN} <= self.mapping.roles.keys()
        features, timezone = self.layout.features, self.config.timezone
        self._cache = EventCache(self._converter, self.mapping, features, timezone) if has_id_and_time else None

    def read_requests(self, requests: Sequence[Request]) -> tuple[pa.RecordBatch, list[int]]:
        """Return an event for each impression that is not filtered, and the index of each event's request.

        Raises:
            InputError: A request is invalid.
        """
        indices = np.arange(len(requests))
        now_ms = get_wall_time_ms()
        values = list(map(_encode_request, requests))
        records = SourceRecords(indices, indices, np.full(len(requests), now_ms), values, now_ms)
        records = records.expand_impressions(self.config)
        field_values = self._extract_fields(records) if self._cache and len(records.values) == 1 else None
        if self._cache and field_values and (event := self._cache.find_event(field_values)) is not None:
            self._warn_about_unseen_fields(lambda name: field_values[name] is None, 1)
            return event, [0]
        result, _ = self.convert_records(records)
        if result.rejected:
            record_index, reason, _ = min(result.rejected)
            subject = "the request" if len(requests) == 1 else f"requests[{records.offsets[record_index]}]"
            raise InputError(f"{subject} is invalid: {reason}.")
        if self._cache and field_values and len(result.events):
            self._cache.add_event(field_values, result.events)
        return result.events, records.offsets[result.line_numbers].tolist()

    def _extract_fields(self, records: SourceRecords) -> dict[str, Any] | None:
        """Return the value of each field in the only one of `records`, or None if it is not an object with any."""
        [document] = parse_json(records.values)
        if type(document) is not dict:
            return None
        extractor = ObjectExtractor([document])
        values = {name: extractor.extract_column(name)[0] for name in self.fields}
        if not any(value or value == 0 for value in values.values()):
            return None
        if self._has_time_fallback and values["time"] is None:
            values["time"] = records.fetch_time_ms if values["timestamp"] is None else values["timestamp"]
        return values


def _encode_request(request: Request) -> bytes:
    if isinstance(request, bytes):
        return request
    if isinstance(request, str):
        return request.encode(errors="replace")
    try:
        return orjson.dumps(request, default=_encode_value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError as error:
        raise InputError(f"a request must hold only values that JSON can store: {error}.") from None


def _encode_value(value: object) -> object:
    """Convert the types that a row of a DataFrame or of a database can hold."""
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__name__ in {"NAType", "NaTType"}:
        return None
    return value.isoformat() if isinstance(value, date) else str(value)
