"""The join step holds requests until their win and loss notices are due, and then converts and scores them.

It is a delay line: the scored topic receives the records, heartbeats and gaps of the request topic in the order in
which they were read, as it does in a run without notice topics.
"""

from collections import deque

import numpy as np
import pyarrow as pa

from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.state.snapshot_store import Snapshot
from bidreplay.agents.steps.base import StepOutput
from bidreplay.agents.steps.join_base import JoiningStep
from bidreplay.agents.steps.live_scorer import LiveScorer
from bidreplay.engine.core.arrays import Integers, expand_rows, to_numpy
from bidreplay.engine.core.columns import (
    FETCH_TIME_COLUMN,
    OFFSET_COLUMN,
    PARTITION_COLUMN,
    RECORD_TIMESTAMP_COLUMN,
    STATUS_COLUMN,
    SUBINDEX_COLUMN,
)
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import SourceGap, SourceHeartbeat
from bidreplay.engine.core.notices import (
    ARRIVAL_TIME_COLUMN,
    FIELD_PREFIX,
    OUTCOME_NOTICE_TYPES,
    REQUEST_STREAM,
    JoinBatch,
    JoinGap,
)
from bidreplay.engine.pipeline.deduplicate import RecordStatus
from bidreplay.engine.pipeline.join_buffer import RowIndex, find_keys
from bidreplay.engine.pipeline.join_notices import BufferedNotices
from bidreplay.replay.ingest.live_join import JoiningReader, RowRecords
from bidreplay.replay.ingest.live_notices import select_text_columns
from bidreplay.replay.ingest.stream import SourceRecords
from bidreplay.replay.transport.topics import UNJOINED_ROLE
from bidreplay.replay.transport.wire import RunDescriptor, StreamMessage

_SOURCE_COLUMNS = (PARTITION_COLUMN, OFFSET_COLUMN, SUBINDEX_COLUMN, RECORD_TIMESTAMP_COLUMN, FETCH_TIME_COLUMN)
_UNDECIDED = RecordStatus.REPLAYED
"""The flag of a request that is still to be converted. Any other flag is the request's final `RecordStatus`."""
_MAX_RELEASED_ROWS = 16_384
"""The number of requests that are converted at a time."""


class JoinStep(JoiningStep):
    name = "join"
    input_role = UNJOINED_ROLE
    output_role = "scored"

    def __init__(self, plan_cache: PlanCache, snapshot: Snapshot) -> None:
        super().__init__(plan_cache, snapshot)
        self._scorer: tuple[JoiningReader, LiveScorer] | None = None
        self._delayed_messages = deque[tuple[int, StreamMessage]]()
        """The heartbeats and gaps of the request topic, each with the number of requests that precede it."""

    def skip_records(self, offset: int) -> None:
        super().skip_records(offset)
        self._delayed_messages.clear()

    def _get_streams(self, run: RunDescriptor) -> list[str]:
        return [REQUEST_STREAM, *(name for name in OUTCOME_NOTICE_TYPES if name in run.notice_types)]

    def _get_timeout_ms(self, run: RunDescriptor) -> int:
        return self._get_reader(run).wait_ms

    def _buffer_message(self, run: RunDescriptor, message: StreamMessage, output: StepOutput) -> None:
        join = self._join
        buffer = join.get_buffer(REQUEST_STREAM)
        if join.counters.is_after_gap and not join.is_rebuilding:
            join.counters.is_after_gap = False
            output.add_message(run, JoinGap(join.position.offset))
        if isinstance(message, JoinBatch):
            rows, times_ms = join.get_clock(REQUEST_STREAM).add_records(message.rows)
            reader = self._get_reader(run)
            keys = reader.hash_auctions(_select_fields([rows], reader))
            flags = to_numpy(rows, STATUS_COLUMN).astype(np.uint8)
            join.append_rows(REQUEST_STREAM, rows, RowIndex(keys, times_ms, np.zeros(len(rows), np.int64), flags))
            if not reader.wait_ms and not join.is_rebuilding:
                self._release_requests(run, len(buffer), output)
        elif isinstance(message, SourceHeartbeat | SourceGap) and message.topic == run.source_topic:
            if isinstance(message, SourceHeartbeat):
                join.get_clock(REQUEST_STREAM).add_heartbeat(message)
            if len(buffer):
                self._delayed_messages.append((buffer.start + len(buffer), message))
            elif not join.is_rebuilding:
                output.add_message(run, message)

    def _match_notices(self, run: RunDescriptor, output: StepOutput) -> None:
        join, streams, wait_ms = self._join, self._get_streams(run), self._get_timeout_ms(run)
        buffer = join.get_buffer(REQUEST_STREAM)
        watermark_ms = min(join.get_clock(stream).watermark_ms for stream in streams)
        self._release_requests(run, join.count_expired(REQUEST_STREAM, watermark_ms - wait_ms), output)
        released_before_ms = int(buffer.index.times_ms.min(initial=join.get_clock(REQUEST_STREAM).watermark_ms))
        for notice_type in streams[1:]:
            BufferedNotices(join, notice_type).expire_notices(released_before_ms - wait_ms)
        output.add_message(run, join.create_progress(REQUEST_STREAM, released_before_ms, 0, len(buffer)))

    def _release_requests(self, run: RunDescriptor, row_count: int, output: StepOutput) -> None:
        """Score and emit the oldest `row_count` requests, with each delayed message at its index among them."""
        buffer = self._join.get_buffer(REQUEST_STREAM)
        for released_count in range(0, row_count, _MAX_RELEASED_ROWS):
            batch = EventBatch(buffer.start, self._score_oldest(run, row_count - released_count, output))
            buffer.drop_oldest(len(batch.rows))
            while self._delayed_messages and self._delayed_messages[0][0] <= batch.stop:
                stream_index, message = self._delayed_messages.popleft()
                if stream_index > batch.start:
                    output.add_message(run, batch.slice_rows(0, stream_index - batch.start))
                    batch = batch.slice_rows(stream_index - batch.start)
                output.add_message(run, message)
            if len(batch.rows):
                output.add_message(run, batch)

    def _score_oldest(self, run: RunDescriptor, max_row_count: int, output: StepOutput) -> pa.RecordBatch:
        """Return a row of the scored topic for each of the oldest requests, up to `max_row_count`."""
        reader, buffer = self._get_reader(run), self._join.get_buffer(REQUEST_STREAM)
        index, row_count = buffer.index, min(max_row_count, _MAX_RELEASED_ROWS)
        indices = np.arange(row_count)
        if reader.mapping.group_by:
            indices = np.append(indices, self._find_later_bids(row_count, reader.wait_ms))
        batches = buffer.take_rows(indices)
        sources = pa.concat_batches([batch.select(_SOURCE_COLUMNS) for batch in batches])
        statuses = index.flags[indices].astype(np.int8)
        undecided_rows = np.flatnonzero(statuses == _UNDECIDED)

        fields = _select_fields(batches, reader)
        if len(undecided_rows) < len(indices):
            fields = fields.take(undecided_rows)
        rows = reader.join_notices(fields, index.times_ms[indices[undecided_rows]], self._join)
        conversion, converted_statuses = reader.convert_joined(rows, index.keys[indices[undecided_rows]])
        partitions, offsets, timestamps_ms = (
            to_numpy(sources, name)[undecided_rows]
            for name in (PARTITION_COLUMN, OFFSET_COLUMN, RECORD_TIMESTAMP_COLUMN)
        )
        records = SourceRecords(partitions, offsets, timestamps_ms, RowRecords(rows), fetch_time_ms=0)
        scored = self._get_scorer(run)[1].score_converted(records, conversion, converted_statuses)
        output.rejections += scored.rejected_values
        statuses[undecided_rows] = to_numpy(scored.batch.rows, STATUS_COLUMN)
        index.flags[indices] = statuses

        events = scored.batch.rows.drop_columns([*_SOURCE_COLUMNS, STATUS_COLUMN])
        if len(undecided_rows) < len(indices):
            events = expand_rows(events, np.isin(np.arange(row_count), undecided_rows))
        columns = {name: events[name][:row_count] for name in events.schema.names}
        columns |= {name: sources[name][:row_count] for name in _SOURCE_COLUMNS}
        columns |= {STATUS_COLUMN: statuses[:row_count], ARRIVAL_TIME_COLUMN: index.times_ms[:row_count].copy()}
        return pa.RecordBatch.from_pydict(columns)

    def _find_later_bids(self, row_count: int, wait_ms: int) -> Integers:
        """Return the buffered bids after the oldest `row_count` that belong to the same auctions as those."""
        index = self._join.get_buffer(REQUEST_STREAM).index
        is_undecided = index.flags == _UNDECIDED
        auction_keys = index.keys[:row_count][is_undecided[:row_count]]
        is_in_time = index.times_ms <= index.times_ms[:row_count].max() + wait_ms
        is_later_bid = (find_keys(index.keys, auction_keys) & is_undecided & is_in_time)[row_count:]
        return np.flatnonzero(is_later_bid) + row_count

    def _get_reader(self, run: RunDescriptor) -> JoiningReader:
        return self._get_scorer(run)[0]

    def _get_scorer(self, run: RunDescriptor) -> tuple[JoiningReader, LiveScorer]:
        if self._scorer is None:
            plan_cache, topic = self._plan_cache, str(run.source_topic)
            reader = JoiningReader(topic, plan_cache.experiment, plan_cache.model_info, run.notice_types)
            self._scorer = reader, LiveScorer(plan_cache, reader, run.id, topic)
        return self._scorer


def _select_fields(batches: list[pa.RecordBatch], reader: JoiningReader) -> pa.Table:
    """Return the fields that `reader` needs from batches of the unjoined topic, without their prefix."""
    names = [FIELD_PREFIX + name for name in reader.fields]
    tables = [select_text_columns(pa.Table.from_batches([batch]), names) for batch in batches]
    return pa.concat_tables(tables).rename_columns(reader.fields)
