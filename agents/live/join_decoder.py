"""Decodes the source records of a run that joins notices, for the topics of the joining steps. It performs no I/O."""

import pyarrow as pa

from bidreplay.agents.steps.rejected_records import encode_rejected_rows
from bidreplay.engine.core.arrays import expand_rows
from bidreplay.engine.core.notices import FIELD_PREFIX, REQUEST_STREAM, JoinBatch
from bidreplay.engine.pipeline.deduplicate import RecordStatus
from bidreplay.replay.ingest.formats.base import RowBlock
from bidreplay.replay.ingest.live_join import JoiningReader
from bidreplay.replay.ingest.live_notices import NoticeDecoder
from bidreplay.replay.ingest.stream import SourceRecords, compute_statuses
from bidreplay.replay.transport.topics import NOTICE_ROLES, UNJOINED_ROLE
from bidreplay.replay.transport.wire import RunDescriptor


class JoinDecoder:
    """Decodes the request topic and the notice topics of `run`."""

    def __init__(self, run: RunDescriptor, reader: JoiningReader) -> None:
        self._run_id = run.id
        self._reader = reader
        self._notice_types = {topic: notice_type for notice_type, topic in run.notice_topics}
        self._notice_decoders = {
            topic: NoticeDecoder(notice_type, reader.layout.file, reader.config)
            for notice_type, topic in run.notice_topics
        }

    def get_output_role(self, topic: str) -> str:
        """Return the `TopicSet` role of the topic that receives the output for the source `topic`."""
        return NOTICE_ROLES[self._notice_types[topic]] if topic in self._notice_types else UNJOINED_ROLE

    def decode_records(self, topic: str, records: SourceRecords) -> tuple[JoinBatch, RowBlock, list[bytes]]:
        """Return a batch with a row for each record, the decoded block, and JSON values for the rejected topic.

        The row of a filtered or rejected record is null except for its source columns.
        """
        if topic in self._notice_decoders:
            block = self._notice_decoders[topic].decode_notices(records.values)
            names = block.rows.column_names
        else:
            records = records.expand_impressions(self._reader.config)
            block = self._reader.decode_records(records)
            names = [FIELD_PREFIX + name for name in block.rows.column_names]
        statuses = compute_statuses(len(records.values), block.line_numbers, block.rejected)
        rows = expand_rows(block.rows, statuses == RecordStatus.REPLAYED)
        columns = {name: column.combine_chunks() for name, column in zip(names, rows.columns, strict=True)}
        columns |= records.create_source_columns(statuses)
        rejected_values = encode_rejected_rows(self._run_id, topic, records, block.rejected)
        stream = self._notice_types.get(topic, REQUEST_STREAM)
        return JoinBatch(0, pa.RecordBatch.from_pydict(columns), stream), block, rejected_values
