"""The reorder buffer under at-least-once, unordered delivery."""

from itertools import pairwise

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from bidreplay.engine.core.events import EventBatch, RowCounts
from bidreplay.engine.core.messages import EndOfStream
from bidreplay.engine.pipeline.reorder import ReorderBuffer

EVENT_COUNT = 30


@given(st.data())
def test_buffer_releases_each_event_once_in_order_from_repeated_shuffled_and_resplit_batches(data):
    rows = pa.record_batch({"position": range(EVENT_COUNT)})
    end = EndOfStream(RowCounts(read=EVENT_COUNT, replayed=EVENT_COUNT, filtered=0, rejected=0))
    messages = [end]
    delivery_count = data.draw(st.integers(1, 3))
    for _ in range(delivery_count):
        boundaries = [0, *sorted(data.draw(st.sets(st.integers(1, EVENT_COUNT - 1)))), EVENT_COUNT]
        messages += [EventBatch(start, rows[start:stop]) for start, stop in pairwise(boundaries)]

    buffer = ReorderBuffer()
    shuffled_messages = data.draw(st.permutations(messages))
    *batches, last_message = [released for message in shuffled_messages for released in buffer.push(message)]
    assert last_message == end
    assert pa.concat_batches([batch.rows for batch in batches]) == rows
