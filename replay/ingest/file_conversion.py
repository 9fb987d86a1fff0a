"""Converts the files of a log to events, with one notation for all of them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import NamedTuple

import duckdb

from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.core.parallel import map_parallel
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.aggregates import check_rows_are_auctions, find_count_columns
from bidreplay.replay.ingest.converter import ConversionResult, EventConverter, find_required_columns
from bidreplay.replay.ingest.database import connect_database, create_cursor
from bidreplay.replay.ingest.exchange_rates import get_configured_currency
from bidreplay.replay.ingest.expressions import SqlError, find_input_columns
from bidreplay.replay.ingest.formats.base import RowBlock
from bidreplay.replay.ingest.mapping import ColumnMapping
from bidreplay.replay.ingest.notation import MAX_SAMPLED_ROWS, LogNotation, LogSample

_MAX_SMALL_FILE_BYTES = 2**23
"""Several files of up to this size are read at once, because each has too few blocks to occupy the threads."""


class _FileBlock(NamedTuple):
    mapping: ColumnMapping
    block: RowBlock
    read_bytes: float
    """The number of bytes of the log up to the end of this block."""


class _ThreadConverters(threading.local):
    """Gives each thread its own database cursor, and its own converter for the current file."""

    def __init__(
        self, database: duckdb.DuckDBPyConnection, timezone: str, create_converter: Callable[..., EventConverter]
    ) -> None:
        self._create_converter = partial(create_converter, database=create_cursor(database, timezone))
        self._mapping: ColumnMapping | None = None
        self._currency: str | None = None

    def convert_block(self, file_block: _FileBlock, currency: str | None) -> ConversionResult:
        if file_block.mapping is not self._mapping or currency != self._currency:
            self._converter = self._create_converter(mapping=file_block.mapping, currency=currency)
            self._mapping, self._currency = file_block.mapping, currency
        try:
            return self._converter.convert_block(file_block.block)
        except SqlError as error:
            raise self._converter.locate_sql_error(file_block.block, error) from None


def convert_files(
    mappings: Sequence[ColumnMapping],
    experiment: Experiment,
    auction: AuctionType,
    features: Sequence[str],
    progress: Progress,
    include_json_records: bool,
) -> Iterator[tuple[Path, ConversionResult]]:
    """Yield the result of each block, with the path of its file. `progress` receives the number of bytes read."""
    config = experiment.log
    count_columns = find_count_columns(mappings[0], config)
    file_sizes = [mapping.file.path.stat().st_size for mapping in mappings]
    total_bytes = sum(file_sizes)

    def select_columns(mapping: ColumnMapping) -> Sequence[str]:
        if include_json_records:
            return mapping.file.columns
        return find_required_columns(mapping, [*features, *count_columns])

    progress("Reading", 0, total_bytes)
    sample, blocks = _sample_blocks(_iter_file_blocks(mappings, file_sizes, select_columns), count_columns)
    check_rows_are_auctions(mappings[0], config, sample)
    create_converter = partial(
        EventConverter,
        experiment=experiment,
        auction=auction,
        features=features,
        notation=LogNotation.infer(mappings[0], config, sample, config.currency),
        include_json_records=include_json_records,
    )
    currency = get_configured_currency(config)
    with connect_database(config.timezone, threads="1") as database:
        converters = _ThreadConverters(database, config.timezone, create_converter)
        conversions = map_parallel(lambda block: (block, converters.convert_block(block, currency)), blocks)
        with closing(conversions):
            for file_block, result in conversions:
                # The log's first row with a currency sets it. A block that was converted ahead may have set another.
                if currency is not None and result.currency != currency:
                    result = converters.convert_block(file_block, currency)
                currency = result.currency
                yield file_block.mapping.file.path, result
                progress("Reading", file_block.read_bytes, total_bytes)


def _iter_file_blocks(
    mappings: Sequence[ColumnMapping],
    file_sizes: Sequence[int],
    select_columns: Callable[[ColumnMapping], Sequence[str]],
) -> Iterator[_FileBlock]:
    start_offsets = [0, *accumulate(file_sizes)]

    def iter_blocks(index: int) -> Iterator[_FileBlock]:
        mapping = mappings[index]
        for block in mapping.file.read_blocks(select_columns(mapping)):
            yield _FileBlock(mapping, block, start_offsets[index] + block.read_fraction * file_sizes[index])

    def start_reading(index: int) -> Iterator[_FileBlock]:
        blocks = iter_blocks(index)
        # Notices are assigned to rows in reading order.
        if file_sizes[index] > _MAX_SMALL_FILE_BYTES or mappings[index].file.notice_files:
            return blocks
        return chain(iter(list(islice(blocks, 1))), blocks)

    return chain.from_iterable(map_parallel(start_reading, range(len(mappings))))


def _sample_blocks(
    blocks: Iterator[_FileBlock], count_columns: Sequence[str]
) -> tuple[LogSample, Iterator[_FileBlock]]:
    """Sample the first blocks. Return the sample, and an iterator that starts again at the first block."""
    sample = LogSample()
    sampled_blocks = []
    rejected_count = 0
    for file_block in blocks:
        sampled_blocks.append(file_block)
        mapping, block = file_block.mapping, file_block.block
        sampled_columns = {*find_input_columns(mapping), *count_columns}
        sample.add_rows(block.rows.select([name for name in block.rows.column_names if name in sampled_columns]))
        # Rejected lines are also limited, so that a log whose lines are all rejected is not buffered in memory.
        rejected_count += len(block.rejected)
        if max(sample.row_count, rejected_count) >= MAX_SAMPLED_ROWS:
            break
    return sample, chain(iter(sampled_blocks), blocks)
