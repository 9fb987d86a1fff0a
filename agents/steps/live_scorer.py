"""The score step for live traffic: converts JSON records to events and scores them. It performs no I/O."""

import threading
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.steps.rejected_records import encode_rejected_rows
from bidreplay.engine.auction.spend import LoggedSpend
from bidreplay.engine.core.arrays import Array, expand_rows
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.errors import InputError
from bidreplay.engine.pipeline.deduplicate import RecordStatus
from bidreplay.engine.pipeline.revisions import score_with_revision
from bidreplay.engine.policy.failures import PolicyEventError
from bidreplay.replay.compatibility import MIN_PRICE_COUNT, check_price_unit
from bidreplay.replay.ingest.converter import ConversionResult
from bidreplay.replay.ingest.formats.base import RejectedRow
from bidreplay.replay.ingest.formats.json_codec import NOT_JSON_REASON, format_record
from bidreplay.replay.ingest.stream import TOMBSTONE, LiveReader, SourceRecords

MAX_INITIAL_INVALID_RECORDS = 10
"""A topic is rejected once this many records have been read from it and none is a JSON object."""


class ScoredRecords(NamedTuple):
    """A batch for the scored topic, and JSON values for the rejected topic."""

    batch: EventBatch
    rejected_values: list[bytes]


class LiveScorer:
    """Scores the records of the live topic `topic` for the run `run_id`.

    Attributes:
        has_seen_json: Whether any record of the run was a JSON object. Until one is, invalid records are counted.
    """

    def __init__(self, plan_cache: PlanCache, reader: LiveReader, run_id: str, topic: str) -> None:
        self.has_seen_json = False
        self._plan_cache = plan_cache
        self._reader = reader
        self._run_id = run_id
        self._topic = topic
        self._invalid_json_count = 0
        self._logged_spend = LoggedSpend()
        self._lock = threading.Lock()

    def score_records(self, records: SourceRecords) -> ScoredRecords:
        """Score `records`. Raise an `InputError` if the run's first records show that the topic is not JSON.

        The batch also has a row for each filtered or rejected record, so that the settle step can count it exactly
        once. Such a row is null except for its source columns. The settle step assigns the event positions.

        One thread can parse its records while another converts and scores earlier ones.
        """
        records = records.expand_impressions(self._reader.config)
        block = self._reader.decode_records(records)
        with self._lock:
            conversion, statuses = self._reader.convert_block(block, len(records.values))
            self.check_json(records, conversion.rejected)
            return self.score_converted(records, conversion, statuses)

    def score_converted(self, records: SourceRecords, conversion: ConversionResult, statuses: Array) -> ScoredRecords:
        """Score the result of `LiveReader.convert_block`. An event on which a custom policy fails is rejected."""
        self._check_price_unit(conversion.events)
        event_indices = np.flatnonzero(statuses == RecordStatus.REPLAYED)
        scored_batches, reasons = self._score_events(conversion.events)
        rejected_rows = conversion.rejected + [
            RejectedRow(index, reason, format_record(records.values[index]))
            for index, reason in zip(event_indices[list(reasons)].tolist(), reasons.values(), strict=True)
        ]
        statuses = statuses.copy()
        statuses[event_indices[list(reasons)]] = RecordStatus.REJECTED
        columns = _expand_to_records(scored_batches, statuses) if scored_batches else {}
        columns |= records.create_source_columns(statuses)
        rejected_values = encode_rejected_rows(self._run_id, self._topic, records, rejected_rows)
        return ScoredRecords(EventBatch(0, pa.RecordBatch.from_pydict(columns)), rejected_values)

    def check_json(self, records: SourceRecords, rejected_rows: list[RejectedRow]) -> None:
        """Raise an `InputError` if `records` and those before them show that the topic is not JSON."""
        if self.has_seen_json:
            return
        record_count = sum(value is not TOMBSTONE for value in records.values)
        if sum(row.reason == NOT_JSON_REASON for row in rejected_rows) < record_count:
            self.has_seen_json = True
            return
        self._invalid_json_count += record_count
        if self._invalid_json_count >= MAX_INITIAL_INVALID_RECORDS:
            raise create_not_json_error(self._topic, self._invalid_json_count)

    def _check_price_unit(self, events: pa.RecordBatch) -> None:
        """Check the unit on the first prices that this worker reads, as a replay does on its whole log."""
        model, schema = self._plan_cache.model, self._reader.schema
        if model is None or self._logged_spend.impression_count >= MIN_PRICE_COUNT:
            return
        self._logged_spend.add_batch(events)
        if self._plan_cache.get_plan(schema).price_model or self._plan_cache.experiment.requires_model(schema):
            check_price_unit(f'the topic "{self._topic}"', self._logged_spend, model)

    def _score_events(self, events: pa.RecordBatch) -> tuple[list[pa.RecordBatch], dict[int, str]]:
        """Return the scored events in order, and the error message of each other event by its index in `events`."""
        schema = self._reader.schema
        revision = self._plan_cache.get_own_revision(schema)
        predictors = self._plan_cache.get_predictors(schema)
        scored_batches = []
        reasons: dict[int, str] = {}
        pending_indices = [np.arange(len(events))]
        while pending_indices:
            indices = pending_indices.pop()
            if not len(indices):
                continue
            rows = events if len(indices) == len(events) else events.take(indices)
            try:
                scored_batches.append(score_with_revision(revision, predictors, EventBatch(0, rows)).rows)
            except PolicyEventError as error:
                if failures := error.find_failures():
                    reasons |= {int(indices[index]): reason for index, reason in failures.items()}
                    pending_indices.append(np.delete(indices, list(failures)))
                else:
                    pending_indices += reversed(np.array_split(indices, 2))
        return scored_batches, reasons


def create_not_json_error(topic: str, record_count: int) -> InputError:
    """Return the error for a topic whose first `record_count` records are all invalid."""
    return InputError(
        f'the topic "{topic}" is not JSON: none of the {record_count:,} records read is a JSON object. '
        "Pass --live a topic with one JSON object for each event. For Avro, pass --schema-registry URL."
    )


def _expand_to_records(scored_batches: list[pa.RecordBatch], statuses: Array) -> dict[str, pa.Array]:
    """Return the scored columns with one row for each status, and nulls where the record is not an event."""
    rows = scored_batches[0] if len(scored_batches) == 1 else pa.concat_batches(scored_batches)
    rows = expand_rows(rows, statuses == RecordStatus.REPLAYED)
    return dict(zip(rows.schema.names, rows.columns, strict=True))
