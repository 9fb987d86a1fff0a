"""The schema of a step's state in a snapshot. Its keys are a stored format, so they must not change."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BeforeValidator, with_config

from bidreplay.engine.core.messages import WatermarkMessage
from bidreplay.engine.core.stored import STORED_FORMAT, stored_as
from bidreplay.engine.pipeline.aggregate import AggregationState
from bidreplay.engine.pipeline.deduplicate import OffsetDeduplicator
from bidreplay.engine.pipeline.gaps import GapDetector
from bidreplay.engine.pipeline.join_aggregate import JoinAggregationState
from bidreplay.engine.pipeline.migrations import migrate_tracker
from bidreplay.engine.pipeline.settle_state import SettlementState
from bidreplay.engine.pipeline.watermark import WatermarkTracker
from bidreplay.replay.transport.wire import RunDescriptor


@dataclass
class LiveState:
    """The deduplication and event-time state that the settle step keeps for live traffic."""

    deduplicator: Annotated[OffsetDeduplicator, stored_as("arrivals")] = field(default_factory=OffsetDeduplicator)
    watermark_tracker: Annotated[WatermarkTracker, stored_as("clock"), BeforeValidator(migrate_tracker)] = field(
        default_factory=WatermarkTracker
    )
    last_watermark: Annotated[WatermarkMessage | None, stored_as("mark")] = None
    watermark_emitted_at: Annotated[float, stored_as("marked_at")] = 0
    """The Kafka timestamp, in seconds, of the record that caused `last_watermark`."""
    gap_detector: GapDetector = field(default_factory=GapDetector)


@dataclass
class RunState:
    """The state of one run. Each step uses only its own fields, and leaves the others at their defaults."""

    descriptor: Annotated[RunDescriptor, stored_as("label")]
    position: int = 0
    """The number of events that the reorder buffer has released."""
    last_record_timestamp: Annotated[float, stored_as("last_heard")] = 0
    """The highest Kafka timestamp of the run's records, in seconds."""
    settlement: Annotated[SettlementState, stored_as("settle")] = field(default_factory=SettlementState)
    aggregation: Annotated[AggregationState, stored_as("sum")] = field(default_factory=AggregationState)
    live: LiveState = field(default_factory=LiveState)
    join: JoinAggregationState = field(default_factory=JoinAggregationState)
    expired_event_count: int = 0
    """The number of positions that the reorder buffer skipped, because their batches had expired."""


@with_config(STORED_FORMAT)
@dataclass
class StepState:
    """The state of one step on one partition, with the open runs by id."""

    runs: dict[str, RunState] = field(default_factory=dict)
    ended_run_ids: Annotated[list[str], stored_as("ended")] = field(default_factory=list)
    """Runs that ended recently. A late duplicate of a first batch must not restart one."""
    is_after_gap: bool = False
    """Whether the reorder buffer has had no message since records of a live run's input topic were skipped."""
