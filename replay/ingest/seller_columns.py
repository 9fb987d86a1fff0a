"""Adds the columns that depend on the whole of a publisher's log: the classes of its arms, and its fallbacks."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from bidreplay.engine.auction.fallbacks import read_logged_fallbacks
from bidreplay.engine.core.columns import ARM_COLUMN, CLUSTER_COLUMN, FALLBACK_COLUMN, FALLBACK_STATISTIC_COLUMNS
from bidreplay.engine.core.money import MISSING
from bidreplay.replay.ingest.arms import LoggedArms
from bidreplay.replay.ingest.spool import Spool


@dataclass(frozen=True)
class SellerColumns:
    arms: LoggedArms | None = None
    fallback_statistics: tuple[int, ...] = ()
    """The minimum, maximum and mean of the logged fallbacks, if there are any."""

    @classmethod
    def from_spool(cls, spool: Spool, roles: frozenset[str]) -> Self:
        arms = LoggedArms.from_batches(spool.iter_unsorted()) if ARM_COLUMN in roles else None
        return cls(arms, _compute_fallback_statistics(spool) if FALLBACK_COLUMN in roles else ())

    def add_columns(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Return `rows` with the derived columns, and without the arms and clusters, which no step reads."""
        if self.arms is not None:
            rows = self.arms.add_columns(rows)
        for name, value in zip(FALLBACK_STATISTIC_COLUMNS, self.fallback_statistics, strict=False):
            rows = rows.append_column(name, pa.repeat(value, len(rows)))
        return rows.drop_columns([name for name in (ARM_COLUMN, CLUSTER_COLUMN) if name in rows.schema.names])


def _compute_fallback_statistics(spool: Spool) -> tuple[int, ...]:
    extremes = []
    total = count = 0
    for rows in spool.iter_unsorted():
        values = read_logged_fallbacks(rows)
        if values is not None and len(known_values := values[values != MISSING]):
            extremes += [int(known_values.min()), int(known_values.max())]
            total += int(known_values.sum())
            count += len(known_values)
    return (min(extremes), max(extremes), total // count) if count else ()
