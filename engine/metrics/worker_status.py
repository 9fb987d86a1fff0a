"""The records of the status topic, with which each worker reports that it is alive. The keys are a stored format."""

from typing import TypedDict

from pydantic import NonNegativeFloat, NonNegativeInt

STATUS_VERSION = 1
STATUS_INTERVAL_SECONDS = 2
REQUIRED_STEP_NAMES = ("score", "settle", "sum")
"""A run advances only while each of these steps has a worker."""


class StepStatus(TypedDict):
    """The progress of one step on its assigned partitions. Durations start no earlier than the worker."""

    partitions: NonNegativeInt
    """The number of assigned partitions. A standby has none."""
    lag: NonNegativeInt | None
    """The unread records, or null if the broker of the step's input has not reported its offsets recently."""
    idle_seconds: NonNegativeFloat
    """The time since the step last read a record."""
    stalled_seconds: NonNegativeFloat
    """The part of that time for which the step has had unread records."""


class WorkerStatus(TypedDict):
    """The state of one worker. Key: WORKER."""

    version: int
    worker: str
    """An id that is unique to the process."""
    group: str
    """The consumer group, which the workers of one experiment share."""
    source: str | None
    """The live topic, or null for a worker of replays."""
    runs: list[str]
    """The id of the live run, or those of the replays for which the worker has state."""
    steps: dict[str, StepStatus]
    stopped: bool
    """True in the last record of a worker that exits. A worker that is killed sends no such record."""
    error: str | None
    """The reason for which the worker exits, or null after a signal."""
