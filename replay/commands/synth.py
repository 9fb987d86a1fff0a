"""The `synth` command: writes the synthetic market's auctions as log files."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
import tomli_w

from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.engine.floors.prebid.rules import PrebidRuleSet
from bidreplay.replay.floors_files import load_rule_sets
from bidreplay.replay.output.atomic import StrPath, create_output_directory
from bidreplay.replay.synthetic.header_bidding import DEFAULT_RESPONSIVENESS, HeaderBiddingMarket
from bidreplay.replay.synthetic.layouts import LAYOUTS
from bidreplay.replay.synthetic.market import AuctionChunk, RandomStream, SyntheticMarket
from bidreplay.replay.synthetic.prebid import GroundTruthAccumulator, PrebidLogGenerator

GROUND_TRUTH_FILENAME = "truth.toml"

_FIRST_DAY = datetime(2025, 3, 3, tzinfo=UTC)
_FILE_FORMATS = ("csv", "parquet")
_PREBID_LAYOUT = "prebid"
_MAX_DAYS = 366
_MAX_FIRST_DAY = 10_000
_MAX_EVENTS = 10**10
_EVENTS_PER_CHUNK = 250_000
"""The chunk size determines the order of the random draws, so changing it changes the generated logs."""
_MILLISECONDS_PER_HOUR = 3_600_000


def synth(
    out: StrPath,
    events: int,
    *,
    days: int = 1,
    layout: str = "publisher",
    file_format: str = "csv",
    seed: int = 0,
    first_day: int = 1,
    floors: StrPath | None = None,
    responsiveness: float | None = None,
    progress: Progress = ignore_progress,
) -> list[Path]:
    """Generate a log whose true prices and click rates are known, with one file for each day.

    Args:
        out: The directory to create.
        events: The total number of events, which is divided evenly among the days.
        days: The number of days, from 1 to 366.
        layout: The party whose log it is: `publisher`, `buyer` or `ipinyou`. `prebid` is a publisher's
            export of Prebid analytics, whose buyers react to floors. Its ground truth is in `truth.toml`.
        file_format: `csv` or `parquet`. The `ipinyou` layout is always tab-separated text.
        seed: The random seed. The same arguments give the same files.
        first_day: The number of the first day, so that a later call can continue the same market.
        floors: For the `prebid` layout, the floors file that is deployed. By default there are no floors.
        responsiveness: For the `prebid` layout, the probability that a buyer raises its bid for a floor. The default
            is 0.6.
        progress: Receives progress updates.

    Returns:
        The path of each day's log, in order. Its side files are beside it, and are joined to it when it is read.
    """
    _check_options(events, days, layout, file_format, seed)
    if not 1 <= first_day <= _MAX_FIRST_DAY:
        raise InputError(f"first_day must be between 1 and {_MAX_FIRST_DAY:,}, got {first_day}.")
    prebid_generator = _create_prebid_generator(layout, seed, floors, responsiveness)
    generate_day = (
        prebid_generator.generate_day if prebid_generator else partial(_generate_day, SyntheticMarket(seed), layout)
    )
    log_paths = []
    with create_output_directory(Path(out)) as staging_directory:
        first_id = events * (first_day - 1) // days
        for offset in range(days):
            day_index = first_day - 1 + offset
            event_ids = range(first_id + events * offset // days, first_id + events * (offset + 1) // days)
            day_start = _FIRST_DAY + timedelta(days=day_index)
            name_fields = {"day": day_index + 1, "date": f"{day_start:%Y%m%d}", "format": file_format}
            with _LogFileWriter(staging_directory) as writer:
                for last_id, tables in generate_day(day_index, int(day_start.timestamp()) * 1000, event_ids):
                    for name_pattern, table in tables.items():
                        writer.append_table(name_pattern.format_map(name_fields), table)
                    progress("Generating", last_id + 1 - first_id, events)
            log_paths.append(Path(out, next(iter(writer.filenames))))
        if prebid_generator:
            ground_truth = tomli_w.dumps(prebid_generator.ground_truth.get_ground_truth())
            (staging_directory / GROUND_TRUTH_FILENAME).write_text(ground_truth, "utf-8")
    return log_paths


class _LogFileWriter(ExitStack[None]):
    """Appends tables to files in one directory, each in the format that its suffix names."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._writers: dict[str, arrow_csv.CSVWriter | pq.ParquetWriter] = {}

    @property
    def filenames(self) -> Iterable[str]:
        return self._writers.keys()

    def append_table(self, filename: str, table: pa.Table) -> None:
        if filename not in self._writers:
            self._writers[filename] = self.enter_context(_open_writer(self._directory / filename, table.schema))
        self._writers[filename].write_table(table)


def _open_writer(path: Path, schema: pa.Schema) -> arrow_csv.CSVWriter | pq.ParquetWriter:
    if path.suffix == ".parquet":
        return pq.ParquetWriter(str(path), schema)
    is_csv = path.suffix == ".csv"
    # A modelVersion comes from the user's floors file, so it may contain a comma.
    quoting_style = "needed" if "modelVersion" in schema.names else "none"
    options = arrow_csv.WriteOptions(
        delimiter="," if is_csv else "\t", include_header=is_csv, quoting_style=quoting_style, quoting_header="none"
    )
    return arrow_csv.CSVWriter(str(path), schema, write_options=options)


def _check_options(event_count: int, day_count: int, layout: str, file_format: str, seed: int) -> None:
    _check_choice("layout", layout, [*LAYOUTS, _PREBID_LAYOUT])
    _check_choice("file_format", file_format, _FILE_FORMATS)
    if not 1 <= day_count <= _MAX_DAYS:
        raise InputError(f"days must be between 1 and {_MAX_DAYS}, got {day_count}.")
    if not day_count <= event_count <= _MAX_EVENTS:
        raise InputError(f"events must be between {day_count} (one a day) and {_MAX_EVENTS:,}, got {event_count:,}.")
    if seed < 0:
        raise InputError(f"seed must be at least 0, got {seed}.")
    if layout == "ipinyou" and file_format != "csv":
        raise InputError(f'file_format cannot be "{file_format}" for the ipinyou layout, which is text. Omit --format.')


def _check_choice(parameter: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        suggestion = format_suggestion(value, choices)
        raise InputError(f'{parameter} must be one of {", ".join(choices)}, got "{value}".{suggestion}')


def _create_prebid_generator(
    layout: str, seed: int, floors: StrPath | None, responsiveness: float | None
) -> PrebidLogGenerator | None:
    if layout != _PREBID_LAYOUT:
        if floors is not None or responsiveness is not None:
            raise InputError(f'floors and responsiveness need the prebid layout, got "{layout}". Add --layout prebid.')
        return None
    if responsiveness is not None and not 0 <= responsiveness <= 1:
        raise InputError(f"responsiveness must be between 0 and 1, got {responsiveness}.")
    market = HeaderBiddingMarket(seed, DEFAULT_RESPONSIVENESS if responsiveness is None else responsiveness)
    rule_sets = [PrebidRuleSet([], {})] if floors is None else load_rule_sets(floors, LogConfig.model_validate({}))
    return PrebidLogGenerator(market, rule_sets, GroundTruthAccumulator(rule_sets))


def _generate_day(
    market: SyntheticMarket, layout: str, day_index: int, day_start_ms: int, event_ids: range
) -> Iterator[tuple[int, dict[str, pa.Table]]]:
    """Yield the id of each chunk's last event, and its rows by file name pattern."""
    rng = market.create_rng(RandomStream.DAY, day_index)
    event_count = len(event_ids)
    for start in range(0, event_count, _EVENTS_PER_CHUNK):
        indices = np.arange(start, min(start + _EVENTS_PER_CHUNK, event_count))
        # One draw from each of `event_count` equal strata gives times that are already in order.
        hours = market.compute_hours((indices + rng.random(len(indices))) / event_count)
        times_ms = day_start_ms + (hours * _MILLISECONDS_PER_HOUR).astype(np.int64)
        auctions = market.generate_auctions(rng, day_index, hours)
        chunk = AuctionChunk(market, auctions, event_ids.start + indices, times_ms, rng)
        yield int(chunk.ids[-1]), LAYOUTS[layout](chunk)
