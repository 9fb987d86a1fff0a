"""Converts the JSON records of a live topic to events, through the same mapping and converter as a file."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.columns import (
    FETCH_TIME_COLUMN,
    HOUR_COLUMN,
    OFFSET_COLUMN,
    PARTITION_COLUMN,
    RECORD_TIMESTAMP_COLUMN,
    STATUS_COLUMN,
    SUBINDEX_COLUMN,
)
from bidreplay.engine.experiment.requirements import ModelInfo
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.engine.floors.prebid.rules import DEFAULT_CURRENCY
from bidreplay.engine.metrics.provenance import Provenance
from bidreplay.engine.pipeline.deduplicate import RecordStatus
from bidreplay.replay.ingest.converter import ConversionResult, EventConverter, find_required_columns
from bidreplay.replay.ingest.database import connect_database
from bidreplay.replay.ingest.exchange_rates import get_configured_currency
from bidreplay.replay.ingest.expressions import SqlError
from bidreplay.replay.ingest.formats import openrtb
from bidreplay.replay.ingest.formats.base import RejectedRow, RowBlock
from bidreplay.replay.ingest.formats.json_codec import DiscardedRecord, JsonDecoder, JsonRecord
from bidreplay.replay.ingest.live_layout import LiveLayout
from bidreplay.replay.ingest.mapping import ColumnMapping
from bidreplay.replay.ingest.notation import LogNotation, LogSample

TOMBSTONE = DiscardedRecord(b"")
"""Stands for the null value that deletes a key of a compacted topic. It is filtered."""

_MISSING_FIELD_SAMPLE_SIZE = 1000

_logger = logging.getLogger("bidreplay")


def get_wall_time_ms() -> int:
    return time.time_ns() // 10**6


@dataclass(frozen=True)
class SourceRecords:
    """Records fetched from the source topic. Each sequence has one element per record."""

    partitions: Array
    offsets: Array
    timestamps: Array
    """The Kafka timestamps, in milliseconds."""
    values: Sequence[JsonRecord]
    fetch_time_ms: int = field(default_factory=get_wall_time_ms)

    def expand_impressions(self, config: LogConfig | None = None) -> SourceRecords:
        """Replace each OpenRTB bid request with one record per impression, all with the request's offset."""
        expanded = openrtb.expand_impressions(self.values, config)
        indices = expanded.source_indices
        partitions, offsets, timestamps = self.partitions[indices], self.offsets[indices], self.timestamps[indices]
        return SourceRecords(partitions, offsets, timestamps, expanded.records, self.fetch_time_ms)

    @property
    def subindices(self) -> Array:
        """The index of each record among the consecutive records that share its partition and offset."""
        indices = np.arange(len(self.offsets))
        is_first = np.ones(len(indices), bool)
        is_first[1:] = (self.offsets[1:] != self.offsets[:-1]) | (self.partitions[1:] != self.partitions[:-1])
        first_indices = np.maximum.accumulate(indices * is_first)
        return np.asarray(indices - first_indices)

    def create_source_columns(self, statuses: Array) -> dict[str, Array]:
        """Return the columns that locate each record in its topic, with its `RecordStatus` from `statuses`."""
        return {
            PARTITION_COLUMN: self.partitions,
            OFFSET_COLUMN: self.offsets,
            SUBINDEX_COLUMN: self.subindices,
            RECORD_TIMESTAMP_COLUMN: self.timestamps,
            FETCH_TIME_COLUMN: np.full(len(statuses), self.fetch_time_ms),
            STATUS_COLUMN: statuses,
        }


class LiveReader:
    """Converts the records of one topic. Creating it raises `InputError` if the experiment cannot be run live."""

    def __init__(
        self, topic: str, experiment: Experiment, model: ModelInfo | None, notice_types: Collection[str] = ()
    ) -> None:
        self.config = config = experiment.log
        self.layout = LiveLayout.from_experiment(topic, experiment, model, notice_types)
        self.schema, features = self.layout.schema, self.layout.features
        self.mapping = mapping = ColumnMapping.from_experiment(self.layout.file, experiment)
        mapping.check_features(features, "the model takes as a feature")

        # The currency cannot come from the first record, because each worker has a different first record.
        currency = get_configured_currency(config) or (model.currency if model else None)
        self.provenance = Provenance(f"the topic {topic}", currency)
        self._database = database = connect_database(config.timezone, threads="1")
        # For the same reason, the notation comes from the experiment alone.
        notation = LogNotation.infer(mapping, config, LogSample(), currency)
        self._converter = EventConverter(
            database,
            mapping,
            experiment,
            self.schema.auction,
            features,
            currency or DEFAULT_CURRENCY,
            notation,
            may_have_invalid_bytes=False,  # The JSON parser rejects them.
        )
        self._has_time_fallback = "time" not in config.columns and config.time_format is None
        fallback_fields = ["timestamp"] if self._has_time_fallback else []
        self._select_fields([*find_required_columns(mapping, features), *fallback_fields])
        self._unseen_fields = set(self.layout.expected_fields) - {HOUR_COLUMN}
        self._sampled_count = 0
        # Converting an empty block makes invalid SQL fail at startup instead of on the first record.
        self._converter.convert_block(self._decoder.decode_records([], np.empty(0, np.int64)))

    def convert_records(self, records: SourceRecords) -> tuple[ConversionResult, Array]:
        """Convert records whose impressions have been expanded. An invalid record is rejected without affecting others.

        Returns:
            The result, whose line numbers are 0-based indices into `records`, and the `RecordStatus` of each record,
            shape (record_count,).
        """
        return self.convert_block(self.decode_records(records), len(records.values))

    def decode_records(self, records: SourceRecords) -> RowBlock:
        """Extract `fields` as text. The block's line numbers are 0-based indices into `records`."""
        block = self._decoder.decode_records(records.values, np.arange(len(records.values)))
        self._warn_about_unseen_fields(lambda name: block.rows[name].null_count == len(block.rows), len(block.rows))
        block = self._reject_blank_rows(block)
        if self._has_time_fallback and block.rows["time"].null_count:
            block = self._fill_missing_times(block, records.timestamps)
        return block

    def convert_block(self, block: RowBlock, record_count: int) -> tuple[ConversionResult, Array]:
        """Convert the decoded rows of `record_count` records, and return the same as `convert_records`."""
        result = _concatenate_results(list(self._convert_block(block)))
        return result, compute_statuses(record_count, result.line_numbers, result.rejected)

    def _select_fields(self, names: Sequence[str]) -> None:
        """Set the `fields` that `decode_records` extracts."""
        self.fields = list(dict.fromkeys(names))
        self._decoder = JsonDecoder(self.fields)

    def _warn_about_unseen_fields(self, is_absent: Callable[[str], bool], row_count: int) -> None:
        # Any record may omit a field, so the only sign of a misspelled name is that no record has it.
        if not self._unseen_fields:
            return
        self._unseen_fields = set(filter(is_absent, self._unseen_fields.intersection(self.fields)))
        self._sampled_count += row_count
        if self._unseen_fields and self._sampled_count >= _MISSING_FIELD_SAMPLE_SIZE:
            names = ", ".join(sorted(self._unseen_fields))
            _logger.warning("warning: none of the first %d records has these fields: %s.", self._sampled_count, names)
            self._unseen_fields = set()

    def _reject_blank_rows(self, block: RowBlock) -> RowBlock:
        if not all(column.null_count for column in block.rows.itercolumns()):
            return block
        columns = block.rows.columns
        is_blank = np.logical_and.reduce([np.asarray(column.is_null()) for column in columns])
        return block.drop_rows(is_blank, f"the record has none of the fields {', '.join(self.fields)}")

    def _fill_missing_times(self, block: RowBlock, kafka_timestamps_ms: Array) -> RowBlock:
        record_timestamps = pa.array(kafka_timestamps_ms[block.line_numbers]).cast(pa.string())
        times = pc.coalesce(block.rows["time"], block.rows["timestamp"], record_timestamps)
        return block.with_rows(block.rows.set_column(self.fields.index("time"), "time", times))

    def _convert_block(self, block: RowBlock) -> Iterator[ConversionResult]:
        """Convert `block`. If an expression fails, reject only the records that it fails on."""
        try:
            yield self._converter.convert_block(block)
        except SqlError as error:
            row_count = len(block.rows)
            if row_count == 1:
                yield self._converter.convert_block(block.drop_rows(np.ones(1, bool), str(error)))
                return
            if (is_failing := self._converter.find_failing_rows(block)).any():
                reason = f"{error} This is the first error in the record's batch."
                yield from self._convert_block(block.drop_rows(is_failing, reason))
                return
            is_first_half = np.arange(row_count) < row_count // 2
            yield from self._convert_block(block.drop_rows(~is_first_half))
            # The first half has already reported the block's earlier rejections.
            yield from self._convert_block(replace(block, rejected=[]).drop_rows(is_first_half))


def compute_statuses(record_count: int, valid_indices: Array, rejected: Sequence[RejectedRow]) -> Array:
    """Return the `RecordStatus` of each record. One that is neither valid nor rejected was filtered."""
    statuses = np.full(record_count, RecordStatus.FILTERED, np.int8)
    statuses[valid_indices] = RecordStatus.REPLAYED
    statuses[[row.line_number for row in rejected]] = RecordStatus.REJECTED
    return statuses


def _concatenate_results(results: list[ConversionResult]) -> ConversionResult:
    if len(results) == 1:
        return results[0]
    return ConversionResult(
        pa.concat_batches([result.events for result in results]),
        np.concatenate([result.line_numbers for result in results]),
        sum(result.filtered_count for result in results),
        [row for result in results for row in result.rejected],
        results[0].currency,
    )
