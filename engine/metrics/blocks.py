"""Sums each policy's measures over equal blocks of consecutive events, from which confidence intervals are computed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from bidreplay.engine.core.arrays import Array
from bidreplay.engine.metrics.segments import EVENT_COUNT_KEY, Measures, MeasureSplit

MAX_BLOCK_COUNT = 64


@dataclass
class BlockAccumulator:
    """The blocks do not depend on windows. Adjacent ones are merged whenever there would be too many."""

    block_size: int = 8
    sums: dict[str, list[int]] = field(default_factory=dict)

    def add_batch(
        self, start_position: int, stop_position: int, measures: Measures, splits: Iterable[MeasureSplit] = ()
    ) -> None:
        while stop_position > MAX_BLOCK_COUNT * self.block_size:
            self.block_size *= 2
            self.sums = {name: _merge_pairs(sums) for name, sums in self.sums.items()}
        first_block = start_position // self.block_size
        block_starts = np.arange(first_block * self.block_size, stop_position, self.block_size)
        row_starts = np.maximum(block_starts - start_position, 0)
        batch_sums = {name: np.add.reduceat(values, row_starts, dtype=np.int64) for name, values in measures.items()}
        batch_sums[EVENT_COUNT_KEY] = np.diff(row_starts, append=stop_position - start_position)
        for name, amounts in batch_sums.items():
            sums = self.sums.setdefault(name, [0] * MAX_BLOCK_COUNT)
            for index, amount in enumerate(amounts.tolist(), first_block):
                sums[index] += amount
        for split in splits:
            split.add_to_sums(
                self.sums, measures, np.arange(start_position, stop_position) // self.block_size, MAX_BLOCK_COUNT
            )

    def revise_events(self, positions: Array, changes: Measures, splits: Iterable[MeasureSplit] = ()) -> None:
        """Add `changes` to the measures of events that have been added before."""
        block_indices = positions // self.block_size
        for name, values in changes.items():
            for row in np.flatnonzero(values).tolist():
                self.sums[name][block_indices[row]] += int(values[row])
        for split in splits:
            split.add_to_sums(self.sums, changes, block_indices, MAX_BLOCK_COUNT)

    def get_series(self, metric_sources: Mapping[str, tuple[str, int]]) -> dict[str, list[float]]:
        """Return each metric's sums over the non-empty blocks, given the name and divisor of its measure."""
        indices = [index for index, count in enumerate(self.sums.get(EVENT_COUNT_KEY, [])) if count]
        sources = {EVENT_COUNT_KEY: (EVENT_COUNT_KEY, 1), **metric_sources}
        return {
            metric: [self.sums[name][index] / divisor for index in indices]
            for metric, (name, divisor) in sources.items()
        }


def _merge_pairs(sums: list[int]) -> list[int]:
    return [first + second for first, second in zip(sums[::2], sums[1::2], strict=True)] + [0] * (len(sums) // 2)
