"""Converts buffered requests to events: joins their win and loss notices, and groups bids into auctions."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Array, to_numpy
from bidreplay.engine.core.columns import CONVERSION_KEY_COLUMN
from bidreplay.engine.core.notices import ATTRIBUTION_KEY_COLUMN, OUTCOME_NOTICE_TYPES
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.requirements import ModelInfo
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.pipeline.deduplicate import RecordStatus
from bidreplay.engine.pipeline.join_buffer import hash_keys
from bidreplay.engine.pipeline.join_notices import BufferedNotices
from bidreplay.engine.pipeline.join_state import JoinState
from bidreplay.replay.ingest.converter import ConversionResult, find_required_columns
from bidreplay.replay.ingest.formats.base import RowBlock
from bidreplay.replay.ingest.formats.json_codec import format_record
from bidreplay.replay.ingest.formats.json_fields import JsonObject
from bidreplay.replay.ingest.live_notices import list_payload_columns, match_notices
from bidreplay.replay.ingest.notice_roles import derive_columns, find_role_sources
from bidreplay.replay.ingest.notices import to_trimmed_strings
from bidreplay.replay.ingest.side_files import select_join_keys
from bidreplay.replay.ingest.spool import BID_STATUS_COLUMN, GROUP_COLUMN, group_bids
from bidreplay.replay.ingest.stream import LiveReader


class JoiningReader(LiveReader):
    """Reads a topic whose records are decoded when they are fetched, and converted once their notices are known.

    Attributes:
        wait_ms: The time for which a request waits. It is 0 if only clicks and conversions are joined.
    """

    def __init__(
        self, topic: str, experiment: Experiment, model: ModelInfo | None, notice_types: Collection[str]
    ) -> None:
        super().__init__(topic, experiment, model, notice_types)
        config, file = experiment.log, self.layout.file
        self._notice_types = notice_types
        self._join_keys = {
            notice_type: select_join_keys(notice_type, file, config)
            for notice_type in OUTCOME_NOTICE_TYPES
            if notice_type in notice_types
        }
        if notice_types and not self.mapping.roles["id"].is_column:
            raise InputError(
                f'{experiment.origin}: notices are joined on a field, but log.columns.id is "{config.columns["id"]}". '
                "Set it to the name of a field."
            )
        is_waiting = self._join_keys or self.mapping.group_by
        self.wait_ms = experiment.join.get_timeout_ms("wins", config) if is_waiting else 0

        self._role_sources = find_role_sources(file, experiment)
        if self.mapping.group_by and "price" not in config.columns:
            self._role_sources["price"] = [*self._role_sources.get("price", ["price"]), "bid"]
        self._converted_columns = find_required_columns(self.mapping, self.layout.features)
        names = [source for name in self.fields for source in self._role_sources.get(name, [name])]
        for keys in self._join_keys.values():
            names += [name for name in (*keys.required, *keys.excluded) if name in file.columns]
        self._select_fields([name for name in names if name not in file.outcome_columns])

    def hash_auctions(self, rows: pa.Table) -> Array:
        """Return a key that the bids of one auction share, or zeros if each record is an auction."""
        if not self.mapping.group_by:
            return np.zeros(len(rows), np.uint64)
        parts = (to_trimmed_strings(rows[name]) for name in self.mapping.group_by)
        return hash_keys(pc.binary_join_element_wise(*parts, "\x1f"))

    def join_notices(self, rows: pa.Table, arrival_times_ms: Array, state: JoinState) -> pa.Table:
        """Return the decoded requests `rows` with the columns of the win and loss notices that they receive."""
        if "clicks" in self._notice_types:
            rows = rows.append_column("clicks", pa.array(np.zeros(len(rows), bool)))
        row_keys = None
        for notice_type, keys in self._join_keys.items():
            if row_keys is None:
                row_keys = hash_keys(to_trimmed_strings(rows[keys.id]))
            notices = BufferedNotices(state, notice_type)
            candidates = notices.find_candidates(row_keys, arrival_times_ms, self.wait_ms)
            payload_columns = list_payload_columns(notice_type, self.layout.file)
            matches = match_notices(notices, candidates, rows, arrival_times_ms, keys, payload_columns)
            notices.mark_repeats(notices.buffer.index.keys[candidates])
            for name, column in zip(matches.column_names, matches.columns, strict=True):
                rows = rows.append_column(name, column)
        return rows

    def convert_joined(self, rows: pa.Table, auction_keys: Array) -> tuple[ConversionResult, Array]:
        """Convert the result of `join_notices`, like `convert_records`.

        If each row is a bid, an auction's event takes the index of its first row, and its other bids are filtered.
        """
        records = RowRecords(rows)
        columns = derive_columns(rows, self._role_sources, self._converted_columns)
        block = RowBlock(columns, np.arange(len(rows)), lambda index: format_record(records[index]), [], 0)
        conversion, statuses = self.convert_block(block, len(rows))
        if self.mapping.group_by and len(conversion.events):
            conversion = self._group_bids(conversion, statuses, auction_keys)
        if "conversions" in self._notice_types:
            conversion = replace(conversion, events=_prepare_for_conversions(conversion.events))
        return conversion, statuses

    def _group_bids(self, bids: ConversionResult, statuses: Array, auction_keys: Array) -> ConversionResult:
        """Reduce `bids` to auctions, and update `statuses`."""
        auctions = group_bids(self._database, bids.events)
        valid_rows = bids.line_numbers[np.asarray(pc.index_in(auctions[GROUP_COLUMN], bids.events[GROUP_COLUMN]))]
        distinct_keys, first_rows = np.unique(auction_keys, return_index=True)
        event_rows = first_rows[distinct_keys.searchsorted(auction_keys[valid_rows])]
        statuses[bids.line_numbers] = RecordStatus.FILTERED
        # The first row may itself be filtered or rejected. Exchanging the two statuses keeps the counts.
        statuses[valid_rows] = statuses[event_rows]
        statuses[event_rows] = RecordStatus.REPLAYED
        order = event_rows.argsort()
        names = [name for name in auctions.schema.names if name not in {GROUP_COLUMN, BID_STATUS_COLUMN}]
        return replace(bids, events=auctions.select(names).take(order), line_numbers=event_rows[order])


class RowRecords(Sequence[JsonObject]):
    """Presents decoded rows as records, for the rejected topic. The original text is no longer available."""

    def __init__(self, rows: pa.Table) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> JsonObject: ...
    @overload
    def __getitem__(self, index: slice) -> RowRecords: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return RowRecords(self._rows[index])
        values = {name: self._rows[name][index].as_py() for name in self._rows.column_names}
        return {name: value for name, value in values.items() if value is not None}


def _prepare_for_conversions(events: pa.RecordBatch) -> pa.RecordBatch:
    """Add a conversion label of 0 wherever the click is known, and keep the key by which a notice finds the event."""
    events = events.append_column("conversion", pa.array(np.minimum(to_numpy(events, "click"), 0)))
    if CONVERSION_KEY_COLUMN not in events.schema.names:
        return events
    return events.rename_columns({CONVERSION_KEY_COLUMN: ATTRIBUTION_KEY_COLUMN})
