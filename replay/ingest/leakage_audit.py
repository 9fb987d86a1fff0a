"""Checks from a log's values that the features, and the columns that policies read, are known before the auction."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from bidreplay.engine.core.arrays import GOLDEN_RATIO_MULTIPLIER, Array
from bidreplay.engine.core.columns import ColumnGroup
from bidreplay.engine.errors import InputError
from bidreplay.replay.ingest.hashing import hash_strings
from bidreplay.replay.ingest.mapping import ColumnMapping
from bidreplay.replay.ingest.notation import RATE_ROLES
from bidreplay.replay.ingest.outcome_dependence import AuctionLabels, is_per_bid
from bidreplay.replay.ingest.spool import GROUP_COLUMN, Spool

_MAX_SAMPLE_ROWS = 100_000
_PER_BID_REASON = "it differs between the bids of one auction"


class LeakageAudit:
    """Samples whole auctions from the entire log. The sample does not depend on how the log is split into files."""

    def __init__(
        self, mapping: ColumnMapping, features: Sequence[str], *, features_are_named: bool, audits_features: bool
    ) -> None:
        self._mapping = mapping
        self._features = [name for name in features if name in mapping.file.columns]
        self._config_paths_by_column = mapping.find_policy_inputs()
        if features_are_named:
            self._config_paths_by_column |= dict.fromkeys(self._features, "log.features")
        self._extra_columns = [name for name in self._config_paths_by_column if name not in features]
        self.columns = [*features, *self._extra_columns]
        """The columns that the batches given to `sample_batches` must have as features."""
        self._needs_sample = bool(self._config_paths_by_column or self._audited_rates or (audits_features and features))
        self._chunks: list[tuple[pa.RecordBatch, Array]] = []
        self._max_key = np.uint64(2**64 - 1)
        """A row is in the sample if its key is at most this. It is halved whenever the sample is too large."""

    def sample_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Sample the ungrouped `batches`, and yield them without the columns that only the audit reads."""
        extra_names = list(map(ColumnGroup.FEATURE.format_name, self._extra_columns))
        position = 0
        for batch in batches:
            if len(batch) and self._needs_sample:
                self._add_rows(batch, position)
            position += len(batch)
            yield batch.drop_columns(extra_names)

    def check_policy_inputs(self) -> None:
        """Raise `InputError` if a column that the experiment gives to a policy or a model depends on the outcome."""
        origin = self._mapping.origin
        for name, config_path in self._config_paths_by_column.items():
            if reason := self._find_dependence(name):
                raise InputError(
                    f'{origin}: {config_path} reads "{name}", which is not known before the auction: {reason} in '
                    f"{self._mapping.file.path}. {self._format_remedy(reason)}"
                )
        for role in self._audited_rates:
            if self._labels.implies_click(np.asarray(self._auctions[role]) > 0):
                raise InputError(
                    f"{origin}: the {role} of {self._mapping.file.path} is above 0 only where there was a click, so it "
                    f"is not known before the auction. Map log.columns.{role} to a prediction."
                )

    def find_leaking_features(self) -> dict[str, str]:
        """Return the reason for excluding each feature that depends on the outcome or on the logged bid."""
        return {name: reason for name in self._features if (reason := self._find_dependence(name))}

    @property
    def _audited_rates(self) -> list[str]:
        return [role for role in RATE_ROLES if {role, "click"} <= self._mapping.roles.keys()]

    def _add_rows(self, batch: pa.RecordBatch, position: int) -> None:
        if self._mapping.group_by:
            keys = hash_strings(batch[GROUP_COLUMN])
        else:
            keys = np.arange(position, position + len(batch), dtype=np.uint64) * GOLDEN_RATIO_MULTIPLIER
        self._chunks.append(self._select_sampled_rows(batch, keys))
        while sum(len(rows) for rows, _ in self._chunks) > _MAX_SAMPLE_ROWS:
            self._max_key >>= np.uint64(1)
            self._chunks = [self._select_sampled_rows(*chunk) for chunk in self._chunks]

    def _select_sampled_rows(self, rows: pa.RecordBatch, keys: Array) -> tuple[pa.RecordBatch, Array]:
        is_sampled = keys <= self._max_key
        return rows.filter(is_sampled), keys[is_sampled]

    @cached_property
    def _rows(self) -> pa.RecordBatch:
        return pa.concat_batches([rows for rows, _ in self._chunks])

    @cached_property
    def _auctions(self) -> pa.RecordBatch:
        if not self._mapping.group_by or not len(self._rows):
            return self._rows
        with TemporaryDirectory(prefix="bidreplay-") as directory:
            spool = Spool.write(Path(directory, "sample.arrows"), [self._rows])
            return pa.concat_batches(list(spool.group_bids_into_auctions()) or [self._rows[:0]])

    @cached_property
    def _labels(self) -> AuctionLabels:
        return AuctionLabels.from_events(self._auctions)

    def _find_dependence(self, name: str) -> str | None:
        event_column = ColumnGroup.FEATURE.format_name(name)
        if self._mapping.group_by and is_per_bid(self._rows[event_column], self._rows[GROUP_COLUMN]):
            return _PER_BID_REASON
        return self._labels.explain_presence(self._auctions[event_column])

    def _format_remedy(self, reason: str) -> str:
        if reason == _PER_BID_REASON:
            return (
                "Use a column that describes the request, or add it to log.group_by if it identifies the auction. "
                'A Prebid policy matches only the wildcard of a field with, for example, fields = { size = "NULL" }.'
            )
        if reason == AuctionLabels.FILLED_ON_BIDS:
            return "Use a column that every request has, or select the requests that have a bid with log.where."
        return "Use a column that every request has."
