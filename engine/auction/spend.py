"""Totals of what was paid in the logged auctions."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import to_numpy
from bidreplay.engine.core.columns import PAID_COLUMN


@dataclass
class LoggedSpend:
    amount: int = 0
    """The sum of the payments, in micros."""
    impression_count: int = 0
    """The number of events with a payment."""

    def add_batch(self, rows: pa.RecordBatch) -> None:
        payments = to_numpy(rows, PAID_COLUMN)
        self.amount += int(payments.sum())
        self.impression_count += int(np.count_nonzero(payments))
