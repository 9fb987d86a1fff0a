import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.events import EventBatch
from bidreplay.replay.transport import wire


def test_encode_message_splits_wide_batch_below_broker_limit():
    rng = np.random.default_rng(0)
    rows = pa.record_batch({"noise": [rng.bytes(2000) for _ in range(3000)]})
    run = wire.RunDescriptor("run", LogSchema("first-price", frozenset(["price"])), False)
    records = list(wire.encode_message(run, EventBatch(7, rows)))
    assert max(len(value) for _, value in records) < 1_000_000
    decoded_runs, batches = zip(*(wire.decode_message(*record) for record in records), strict=True)
    assert set(decoded_runs) == {run}
    assert pa.concat_batches([batch.rows for batch in batches]) == rows
    assert [batch.start for batch in batches] == [7, *(batch.stop for batch in batches[:-1])]
