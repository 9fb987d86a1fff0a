"""The click and conversion steps match notices to settled events, and send the revised events to the aggregate step.

Each step has its own input topic, which holds only the events that its notices can revise. A buffer that covers an
hour of impressions or a day of clicks is therefore rebuilt without reading that much of the whole traffic.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
import pyarrow as pa

from bidreplay.agents.steps.base import StepOutput
from bidreplay.agents.steps.join_base import JoiningStep
from bidreplay.engine.auction.attribution import find_last_clicks
from bidreplay.engine.core.arrays import Integers, to_numpy
from bidreplay.engine.core.columns import TIME_COLUMN
from bidreplay.engine.core.notices import (
    ARRIVAL_TIME_COLUMN,
    ATTRIBUTION_KEY_COLUMN,
    EVENT_STREAM,
    POSITION_COLUMN,
    REVISED_COLUMNS,
    SEQUENCE_COLUMN,
    JoinBatch,
    JoinProgress,
)
from bidreplay.engine.pipeline.join_aggregate import set_flag
from bidreplay.engine.pipeline.join_buffer import RowIndex, find_keys, hash_keys
from bidreplay.engine.pipeline.join_notices import BufferedNotices, NoticeStatus
from bidreplay.replay.ingest.live_notices import match_notices
from bidreplay.replay.ingest.notices import JoinKeys
from bidreplay.replay.transport.topics import NOTICE_ROLES
from bidreplay.replay.transport.wire import RunDescriptor, StreamMessage

_REVISED = 1
"""The flag of a buffered event that has received its notice."""


class _RevisionStep(JoiningStep):
    notice_type: ClassVar[str]
    output_role = "settled"

    @abstractmethod
    def _find_revised_events(self, run: RunDescriptor, upstream: JoinProgress) -> Integers:
        """Match the buffered notices, and return the increasing indices of the buffered events that they revise."""

    def _get_streams(self, run: RunDescriptor) -> list[str]:
        return [EVENT_STREAM, self.notice_type]

    def _get_timeout_ms(self, run: RunDescriptor) -> int:
        experiment = self._plan_cache.experiment
        return experiment.join.get_timeout_ms(self.notice_type, experiment.log)

    def _get_key_column(self) -> str:
        return "id"

    def _buffer_message(self, run: RunDescriptor, message: StreamMessage, output: StepOutput) -> None:
        position = self._join.position
        if isinstance(message, JoinProgress):
            if position.upstream is None or message.sequence_number > position.upstream.sequence_number:
                position.upstream = message
        elif isinstance(message, JoinBatch):
            rows = message.rows.filter(to_numpy(message.rows, SEQUENCE_COLUMN) > position.last_sequence_number)
            if len(rows):
                position.last_sequence_number = int(to_numpy(rows, SEQUENCE_COLUMN)[-1])
                keys, flags = hash_keys(rows[self._get_key_column()]), np.zeros(len(rows), np.uint8)
                index = RowIndex(keys, to_numpy(rows, ARRIVAL_TIME_COLUMN), to_numpy(rows, POSITION_COLUMN), flags)
                self._join.append_rows(EVENT_STREAM, rows.drop_columns([SEQUENCE_COLUMN]), index)

    def _match_notices(self, run: RunDescriptor, output: StepOutput) -> None:
        join, timeout_ms = self._join, self._get_timeout_ms(run)
        upstream = join.position.upstream
        if upstream is None:
            return
        events, notices = join.get_buffer(EVENT_STREAM), BufferedNotices(join, self.notice_type)
        revised_indices = self._find_revised_events(run, upstream)
        events.index.flags[revised_indices] = _REVISED
        for rows in events.take_rows(revised_indices):
            sequence_numbers = np.arange(len(rows)) + join.counters.revision_count
            join.counters.revision_count += len(rows)
            rows = set_flag(rows, REVISED_COLUMNS[self.notice_type], 1)
            rows = rows.append_column(SEQUENCE_COLUMN, pa.array(sequence_numbers))
            self._emit_message(run, JoinBatch(0, rows, self.notice_type), output)

        events.drop_oldest(join.count_expired(EVENT_STREAM, self._get_notice_watermark(upstream) - timeout_ms))
        notices.expire_notices(upstream.watermark_ms - timeout_ms)
        watermark_ms = int(events.index.times_ms.min(initial=upstream.watermark_ms))
        final_position = int(events.index.tags.min(initial=upstream.final_position))
        self._emit_message(
            run, join.create_progress(self.notice_type, watermark_ms, final_position, len(events)), output
        )

    def _get_notice_watermark(self, upstream: JoinProgress) -> int:
        """Return the arrival time before which every notice has been matched."""
        return self._join.get_clock(self.notice_type).watermark_ms

    def _emit_message(self, run: RunDescriptor, message: JoinBatch | JoinProgress, output: StepOutput) -> None:
        output.add_message(run, message)


class ClickStep(_RevisionStep):
    name = "click"
    notice_type = "clicks"
    input_role = NOTICE_ROLES["clicks"]

    def _find_revised_events(self, run: RunDescriptor, upstream: JoinProgress) -> Integers:
        events, notices = self._join.get_buffer(EVENT_STREAM), BufferedNotices(self._join, self.notice_type)
        index = events.index
        notice_keys = notices.buffer.index.keys[notices.find_unmatched()]
        indices = np.flatnonzero(find_keys(index.keys, notice_keys) & (index.flags != _REVISED))
        times_ms = index.times_ms[indices]
        candidates = notices.find_candidates(index.keys[indices], times_ms, self._get_timeout_ms(run))
        is_clicked = np.zeros(len(indices), bool)
        if len(candidates):
            rows = pa.Table.from_batches([batch.select(["id"]) for batch in events.take_rows(indices)])
            matches = match_notices(notices, candidates, rows, times_ms, JoinKeys("id"))
            is_clicked = np.asarray(matches[self.notice_type])
        notices.mark_repeats(notice_keys)
        return indices[is_clicked]

    def _emit_message(self, run: RunDescriptor, message: JoinBatch | JoinProgress, output: StepOutput) -> None:
        output.add_message(run, message)
        if ConversionStep.notice_type in run.notice_types:
            forwarded = JoinBatch(0, message.rows, EVENT_STREAM) if isinstance(message, JoinBatch) else message
            output.add_dependent_message(ConversionStep.input_role, run, forwarded)


class ConversionStep(_RevisionStep):
    name = "conversion"
    notice_type = "conversions"
    input_role = NOTICE_ROLES["conversions"]

    @property
    def _is_keyed_by_id(self) -> bool:
        return self._plan_cache.experiment.log.conversion_key is None

    def _get_key_column(self) -> str:
        return "id" if self._is_keyed_by_id else ATTRIBUTION_KEY_COLUMN

    def _get_notice_watermark(self, upstream: JoinProgress) -> int:
        watermark_ms = super()._get_notice_watermark(upstream)
        return watermark_ms if self._is_keyed_by_id else min(watermark_ms, upstream.watermark_ms)

    def _find_revised_events(self, run: RunDescriptor, upstream: JoinProgress) -> Integers:
        events, notices = self._join.get_buffer(EVENT_STREAM), BufferedNotices(self._join, self.notice_type)
        index, notice_index = events.index, notices.buffer.index
        candidates = notices.find_unmatched()
        if self._is_keyed_by_id:
            candidates = candidates[find_keys(notice_index.keys[candidates], index.keys)]
        else:
            # Until the clicks of all earlier requests are known, one of them could still become the last click.
            candidates = candidates[notice_index.times_ms[candidates] < upstream.watermark_ms]
        if not len(candidates):
            return np.empty(0, np.int64)

        click_indices = self._attribute_notices(notices, candidates)
        is_credited = click_indices >= 0
        delays_ms = notice_index.times_ms[candidates[is_credited]] - index.times_ms[click_indices[is_credited]]
        is_credited[is_credited] = np.abs(delays_ms) <= self._get_timeout_ms(run)
        notices.mark_orphaned(candidates[~is_credited])
        candidates, click_indices = candidates[is_credited], click_indices[is_credited]
        _, first_notices = np.unique(click_indices, return_index=True)
        first_notices = first_notices[index.flags[click_indices[first_notices]] != _REVISED]
        notices.mark_matched(candidates[first_notices], index.times_ms[click_indices[first_notices]])
        notices.mark_repeated(candidates[notice_index.flags[candidates] != NoticeStatus.MATCHED])
        return np.asarray(click_indices[first_notices])

    def _attribute_notices(self, notices: BufferedNotices, candidates: Integers) -> Integers:
        """Return the index of the buffered click that each of `candidates` is credited to, or a negative number."""
        events, notice_index = self._join.get_buffer(EVENT_STREAM), notices.buffer.index
        index, rows = events.index, notices.take_rows(candidates)
        indices = np.flatnonzero(find_keys(index.keys, notice_index.keys[candidates]))
        if not len(indices):
            return np.full(len(candidates), -1)
        click_times = np.concatenate([to_numpy(batch, TIME_COLUMN) for batch in events.take_rows(indices)])
        # Clicks are buffered in the order of their notices, and ties are decided by position.
        order = index.tags[indices].argsort()
        # A notice without a time needs none to find its id. For any other key, its arrival time stands in.
        default_times = pa.array(notice_index.times_ms[candidates] * (0 if self._is_keyed_by_id else 1000))
        matches = find_last_clicks(
            index.keys[indices[order]],
            click_times[order],
            notice_index.keys[candidates],
            np.asarray(rows[TIME_COLUMN].fill_null(default_times)),
            self._plan_cache.experiment.log.conversion_window_us,
            is_id=self._is_keyed_by_id,
        )
        return np.where(matches >= 0, indices[order][np.maximum(matches, 0)], -1)
