"""Opens and checks the files of a log, and reads them as events in replay order."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Self

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.columns import ColumnGroup
from bidreplay.engine.core.events import EventBatch, RowCounts
from bidreplay.engine.core.parallel import map_parallel
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.conversions import AttributedConversions, ConversionNotices
from bidreplay.replay.ingest.discovery import join_side_files, open_files
from bidreplay.replay.ingest.duplicate_files import compute_file_digest
from bidreplay.replay.ingest.file_conversion import convert_files
from bidreplay.replay.ingest.leakage_audit import LeakageAudit
from bidreplay.replay.ingest.mapping import ColumnMapping, get_expected_columns
from bidreplay.replay.ingest.notation import RATE_ROLES
from bidreplay.replay.ingest.rejections import RejectionWriter
from bidreplay.replay.ingest.role_guessing import (
    GUESSABLE_COLUMNS,
    add_role_columns,
    guess_role_columns,
    propose_join_columns,
)
from bidreplay.replay.ingest.seller_columns import SellerColumns
from bidreplay.replay.ingest.spool import DEFAULT_BATCH_SIZE, Spool
from bidreplay.replay.ingest.tables import ArrowStreamable, write_table

_MAX_IN_MEMORY_BYTES = 300 * 2**20
"""Events of up to this total size are not written to the spool's file."""
_EARLY_ABORT_MIN_ROWS = 100_000
_EARLY_ABORT_REJECTED_FRACTION = 0.5
"""Once `_EARLY_ABORT_MIN_ROWS` rows have been read, a higher fraction of rejections stops the reading at once."""


LogSource = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | ArrowStreamable
"""One or more files, directories or glob patterns, or an in-memory table."""


@dataclass(frozen=True)
class SpooledEvents:
    """The events of a log that has been read. They can be iterated any number of times."""

    spool: Spool
    counts: RowCounts
    currency: str | None
    leakage: LeakageAudit
    unusable_bidder_reasons: Sequence[str]
    """Why a bidder could not bid on any event."""
    conversions: AttributedConversions | None = None
    """None unless the log has conversion notices."""
    seller_columns: SellerColumns = field(default_factory=SellerColumns)

    def check_bidders_have_events(self) -> None:
        """Raise `InputError` if the mapping would make all of a bidder's results 0."""
        if self.unusable_bidder_reasons:
            raise InputError(self.unusable_bidder_reasons[0])

    def count_repeated_ids(self) -> int:
        with explain_storage_errors():
            return self.spool.count_repeated_ids()

    def iter_batches(
        self, start: int = 0, stop: int | None = None, size: int = DEFAULT_BATCH_SIZE
    ) -> Iterator[EventBatch]:
        """Yield the events from `start` up to `stop`, in batches of at most `size`.

        Events are in time order, with ties in file order. The event at `start` is given position 0.
        """
        if stop is None:
            stop = self.counts.replayed
        block_start = 0
        for rows in self._iter_sorted():
            stop_index = min(len(rows), stop - block_start)
            for index in range(max(start - block_start, 0), stop_index, size):
                yield EventBatch(block_start + index - start, rows[index : min(index + size, stop_index)])
            block_start += len(rows)
            if block_start >= stop:
                break

    def _iter_sorted(self) -> Iterator[pa.RecordBatch]:
        with explain_storage_errors():
            batches = map(self.seller_columns.add_columns, self.spool.iter_sorted())
            yield from batches if self.conversions is None else self.conversions.add_columns(batches)


@dataclass(frozen=True)
class LogReader:
    """A log whose files have been opened and mapped, but not yet read."""

    mappings: Sequence[ColumnMapping]
    """One mapping for each file, in reading order."""
    experiment: Experiment
    schema: LogSchema
    temp_directory: TemporaryDirectory[str] | None = None
    """Holds the Parquet copy of an in-memory table for the lifetime of the reader."""
    guessed_columns: Mapping[str, str] = field(default_factory=dict)
    """The column of each role that was guessed from its name. `experiment` includes them."""

    @classmethod
    def open(cls, source: LogSource, experiment: Experiment, *, propose_roles: bool = False) -> Self:
        """Open a log. Only the start of each file is read, so that a wrong path or column fails quickly.

        Unmapped roles are guessed if the price is one of them, or with `propose_roles`.
        """
        temp_directory = None
        if isinstance(source, ArrowStreamable):
            temp_directory = TemporaryDirectory(prefix="bidreplay-")
            with explain_storage_errors():
                source = write_table(source, temp_directory.name)
        patterns = [source] if isinstance(source, str | os.PathLike) else source
        files, side_files = open_files(patterns, experiment.log, get_expected_columns(experiment) | GUESSABLE_COLUMNS)
        if guessed_columns := propose_join_columns(files[0], experiment) if propose_roles else {}:
            experiment = add_role_columns(experiment, guessed_columns)
        files = join_side_files(files, side_files, experiment.log)
        if guessed_columns := guessed_columns | guess_role_columns(files[0], experiment, is_proposal=propose_roles):
            experiment = add_role_columns(experiment, guessed_columns)
        mappings = [ColumnMapping.from_experiment(file, experiment) for file in files]
        return cls(mappings, experiment, _infer_common_schema(mappings, experiment), temp_directory, guessed_columns)

    @property
    def paths(self) -> list[Path]:
        return [mapping.file.path for mapping in self.mappings]

    def with_experiment(self, experiment: Experiment) -> Self:
        """Map the open files again, for an experiment that reads the same roles and has other policies."""
        mappings = [ColumnMapping.from_experiment(mapping.file, experiment) for mapping in self.mappings]
        return replace(self, mappings=mappings, experiment=experiment)

    def compute_file_digests(self) -> list[str]:
        return [compute_file_digest(path) for path in self.paths]

    @contextmanager
    def read_events(
        self,
        features: Sequence[str],
        rejections: RejectionWriter,
        progress: Progress,
        *,
        include_json_records: bool = False,
        audits_features: bool = True,
        transform: Callable[[pa.RecordBatch], pa.RecordBatch] = lambda events: events,
    ) -> Iterator[SpooledEvents]:
        """Read every row into a temporary spool, which is deleted when the context exits.

        If each row is a bid, all but the top bid of an auction count as filtered.

        Args:
            features: The columns to include as features.
            rejections: Receives the rejected rows.
            progress: Receives the number of bytes read.
            include_json_records: Whether to add `RECORD_COLUMN`.
            audits_features: Whether the caller needs `LeakageAudit.find_leaking_features`.
            transform: Applied to each batch of events, on a thread pool, before it is spooled.

        Raises:
            TooManyRejectedError: Too many rows were rejected.
            InputError: The log has no events, or cannot be read.
        """
        read_count = 0
        currency = None
        reasons_by_zero_column = self._explain_zero_columns()
        config = self.experiment.log
        notices = ConversionNotices.read(self.mappings[0], config) if self.mappings[0].file.conversion_files else None
        audit = LeakageAudit(
            self.mappings[0], features, features_are_named=config.features is not None, audits_features=audits_features
        )

        def iter_event_batches() -> Iterator[pa.RecordBatch]:
            nonlocal read_count, currency
            for path, result in convert_files(
                self.mappings, self.experiment, self.schema.auction, audit.columns, progress, include_json_records
            ):
                rejections.add_rows(path, result.rejected)
                for name in [name for name in reasons_by_zero_column if pc.max(result.events[name]).as_py()]:
                    del reasons_by_zero_column[name]
                read_count += result.row_count
                currency = result.currency
                if read_count > _EARLY_ABORT_MIN_ROWS:
                    rejections.check_rejected_fraction(read_count, _EARLY_ABORT_REJECTED_FRACTION)
                yield result.events

        with TemporaryDirectory(prefix="bidreplay-") as spool_directory:
            batches = map_parallel(transform, audit.sample_batches(iter_event_batches()))
            with explain_storage_errors():
                spool = Spool.write(Path(spool_directory, "events.arrows"), batches, _MAX_IN_MEMORY_BYTES)
            rejections.check_rejected_fraction(read_count)
            if spool.event_count and self.mappings[0].group_by:
                with explain_storage_errors():
                    auctions = spool.group_bids_into_auctions()
                    spool = Spool.write(Path(spool_directory, "auctions.arrows"), auctions, _MAX_IN_MEMORY_BYTES)
            if not spool.event_count:
                cause = _explain_no_events(read_count, rejections)
                raise InputError(f"{self.paths[0]} has no events to replay: {cause}.")
            audit.check_policy_inputs()
            filtered_count = read_count - spool.event_count - rejections.count
            counts = RowCounts(read_count, spool.event_count, filtered_count, rejections.count)
            conversions = None
            if notices is not None:
                with explain_storage_errors():
                    conversions = AttributedConversions.from_notices(notices, spool.iter_sorted(), config)
            reasons = list(reasons_by_zero_column.values())
            seller_columns = SellerColumns.from_spool(spool, self.schema.roles)
            yield SpooledEvents(spool, counts, currency, audit, reasons, conversions, seller_columns)

    def _explain_zero_columns(self) -> dict[str, str]:
        """Return the error for each event column that bidders need, in case it is 0 or false for every event."""
        origin, path = self.experiment.origin, self.paths[0]
        reasons = {
            ColumnGroup.TARGETING.format_name(bidder.where): (
                f'{origin}: bidders.{name}.where, "{bidder.where}", matches no event of {path}. '
                "Correct it, or remove the bidder."
            )
            for name, bidder in self.experiment.bidders.items()
            if bidder.where is not None
        }
        for role in self.schema.roles.intersection(RATE_ROLES if self.experiment.bidders else ()):
            reasons[role] = f"{role} is missing or 0 in every event of {path}. Correct log.columns.{role}."
        for name, bidder in self.experiment.bidders.items():
            for key in bidder.get_rate_columns():
                reasons[ColumnGroup.RATE.format_name(key)] = (
                    f'{origin}: the rate "{key}" of bidders.{name} is missing or 0 in every event of {path}.'
                )
        return reasons


@contextmanager
def explain_storage_errors() -> Iterator[None]:
    """Name the temporary directory in a failure to write or sort the spool."""
    try:
        yield
    except (OSError, duckdb.IOException, duckdb.OutOfMemoryException) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise OSError(
            f"the events cannot be stored or sorted in {gettempdir()}: {cause}. Free some space there, or set TMPDIR "
            "to a directory on a larger disk."
        ) from None


def _infer_common_schema(mappings: Sequence[ColumnMapping], experiment: Experiment) -> LogSchema:
    """Return the schema of the files. Raises `InputError` unless they all have the same one."""
    schemas = [
        LogSchema.from_roles(experiment.auction.type or mapping.file.auction, mapping.role_names)
        for mapping in mappings
    ]
    first_file = mappings[0].file
    for mapping, schema in zip(mappings, schemas, strict=True):
        if schema != schemas[0] or mapping.file.group_by != first_file.group_by:
            differences = ", ".join(sorted(schema.roles ^ schemas[0].roles)) or "their auction type or row type"
            raise InputError(
                f"{first_file.path} and {mapping.file.path} cannot be read as one log: they differ in {differences}. "
                "Replay them separately."
            )
    return replace(schemas[0], has_only_exact_prices=all(map(_has_only_exact_prices, mappings)))


def _has_only_exact_prices(mapping: ColumnMapping) -> bool:
    """Return whether every row is a sale. A sale without a price is rejected, so no price is then hidden."""
    roles = mapping.roles
    has_default_flag = "sold" in roles and roles["sold"].text == "sold" and "won" not in roles
    return mapping.file.is_always_sold and has_default_flag and "price" in roles and not mapping.group_by


def _explain_no_events(read_count: int, rejections: RejectionWriter) -> str:
    if filtered_count := read_count - rejections.count:
        return f"log.where selects none of its {filtered_count:,} rows"
    if rejections.count:
        return rejections.summarize_reasons()[0]["first"]
    return "it has a header and no rows"
