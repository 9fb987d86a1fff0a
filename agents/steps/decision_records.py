"""Encodes the JSON records of the decisions topic. docs/live.md describes them."""

import numpy as np
import orjson
import pyarrow as pa

from bidreplay.engine.core.columns import LATE_COLUMN, MODEL_COLUMN, OFFSET_COLUMN, PARTITION_COLUMN
from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.pipeline.decisions import iter_decisions
from bidreplay.replay.ingest.formats.json_codec import JsonMembers, encode_json_objects, encode_json_values

DECISIONS_VERSION = 1


def encode_decision_records(run_id: str, source_topic: str, settled_batch: EventBatch) -> list[bytes]:
    """Return one JSON object for each event. Floors and bids are CPMs, and a missing bid is null."""
    rows = settled_batch.rows
    members_by_side: dict[str, JsonMembers] = {"floors": {}, "bidders": {}}
    for column in iter_decisions(rows):
        members_by_side[column.policy.side][column.policy.name] = encode_json_values(column.values)
    members: JsonMembers = {
        "version": str(DECISIONS_VERSION),
        "run": orjson.dumps(run_id).decode(),
        "position": encode_json_values(pa.array(np.arange(settled_batch.start, settled_batch.stop))),
        "id": encode_json_values(rows.column("id")),
        "model": encode_json_values(rows.column(MODEL_COLUMN)),
        "source": {
            "topic": orjson.dumps(source_topic).decode(),
            "partition": encode_json_values(rows.column(PARTITION_COLUMN)),
            "offset": encode_json_values(rows.column(OFFSET_COLUMN)),
        },
        "late": encode_json_values(rows.column(LATE_COLUMN)) if LATE_COLUMN in rows.schema.names else "false",
        "floors": members_by_side["floors"],
        "bids": members_by_side["bidders"],
    }
    return list(encode_json_objects(members).view(pa.binary()).to_numpy(zero_copy_only=False))
