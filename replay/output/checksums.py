"""Checksums of a run's logged outcomes, by which two runs can be recognized as replays of the same events."""

from dataclasses import dataclass, field

import numpy as np
from crc32c import crc32c

from bidreplay.engine.core.arrays import to_numpy
from bidreplay.engine.core.events import EventBatch

CHECKSUM_SUBJECTS = {
    "low": "prices",
    "high": "prices",
    "unsold": "prices",
    "second": "second bids",
    "floor": "floors",
    "click": "clicks",
}
"""What each checksummed column holds, by column name."""


@dataclass
class OutcomeChecksums:
    """The CRC-32C of each column over all events, which does not depend on batch boundaries."""

    by_column: dict[str, int] = field(default_factory=lambda: dict.fromkeys(CHECKSUM_SUBJECTS, 0))

    def add_batch(self, batch: EventBatch) -> None:
        """Add a batch. Batches must arrive in position order."""
        for name, checksum in self.by_column.items():
            self.by_column[name] = crc32c(to_numpy(batch.rows, name).view(np.uint8).data, checksum)
