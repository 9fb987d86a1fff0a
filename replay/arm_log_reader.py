"""Reads a publisher's log into the arrays on which floor tests are analyzed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from bidreplay.engine.auction.clearing import compute_sale_prices
from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.core.arrays import Array, get_optional_column, to_numpy
from bidreplay.engine.core.columns import (
    ARM_COLUMN,
    CLUSTER_COLUMN,
    FALLBACK_COLUMN,
    HOUR_COLUMN,
    PAID_COLUMN,
    TIME_COLUMN,
    ColumnGroup,
)
from bidreplay.engine.core.events import EventBatch, Outcomes, Requests, RowCounts
from bidreplay.engine.core.money import MISSING
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.core.windows import MICROSECONDS_PER_DAY
from bidreplay.engine.errors import InputError
from bidreplay.engine.floor_tests.arm_log import ArmLog, Categories
from bidreplay.engine.floors.prebid.targets import ExportTarget
from bidreplay.models.features.leakage import detect_leakage
from bidreplay.replay.export_fields import FieldCandidates
from bidreplay.replay.ingest.hashing import hash_strings
from bidreplay.replay.ingest.log import LogReader, SpooledEvents
from bidreplay.replay.ingest.rejections import RejectionWriter, TooManyRejectedError

_MAX_SAMPLE_EVENTS = 50_000
_MAX_FEATURE_VALUES = 5000
_MAX_DISTINCT_SHARE = 0.5
"""A feature with more distinct values than this share of the sample is an id, which predicts nothing."""


@dataclass(frozen=True)
class LoggedTest:
    log: ArmLog
    fields: FieldCandidates
    """The usable fields, which are those of `log`."""
    counts: RowCounts
    currency: str | None
    has_fallback: bool


def read_logged_test(
    reader: LogReader,
    target: ExportTarget,
    requested_fields: Mapping[str, str] | None,
    progress: Progress,
    *,
    include_features: bool = True,
) -> LoggedTest:
    """Read every request of a log. The policies of the reader's experiment are ignored.

    Args:
        reader: The open log.
        target: Determines the Prebid fields that are found by column name.
        requested_fields: The column or expression of each field, in place of those found by name.
        progress: Receives progress updates.
        include_features: Whether to read the columns from which revenue is predicted.
    """
    if "won" in reader.schema.roles:
        raise InputError(f"{reader.paths[0]} is a buyer's log, and a test of floors needs a publisher's.")
    candidates = FieldCandidates.find(reader, target, requested_fields)
    features = _list_common_features(reader) if include_features else []
    # A named field is read as a policy's input, so that one that leaks the outcome is an error. Any other column is
    # read as an automatic feature, and is dropped if it leaks.
    field_group = ColumnGroup.TEXT if candidates.is_explicit else ColumnGroup.FEATURE
    policies = {"fields": candidates.create_placeholder_policy()} if candidates.is_explicit else {}
    read_columns = features if policies else list(dict.fromkeys([*features, *candidates.columns_by_field.values()]))
    log_config = reader.experiment.log.model_copy(update={"features": None})
    reader = reader.with_experiment(reader.experiment.with_floors_only(policies).with_log(log_config))

    with TemporaryDirectory(prefix="bidreplay-") as directory:
        rejections = RejectionWriter(Path(directory))
        try:
            with reader.read_events(read_columns, rejections, progress) as events:
                leaking_columns = events.leakage.find_leaking_features()
                sample = _sample_events(events)
                if not candidates.is_explicit:
                    candidates = candidates.drop_columns(leaking_columns)
                candidates = _select_usable_fields(candidates, field_group, sample)
                features = [name for name in features if name not in leaking_columns and _is_usable(name, sample)]
                field_columns = {
                    field: field_group.format_name(column) for field, column in candidates.columns_by_field.items()
                }
                log = _build_arm_log(events.spool.iter_sorted(), reader.schema.auction, field_columns, features)
        except TooManyRejectedError as error:
            raise InputError(f"{error} `bidreplay inspect` lists the reasons.") from None
    return LoggedTest(log, candidates, events.counts, events.currency, FALLBACK_COLUMN in reader.schema.roles)


def match_rule_values(test: LoggedTest) -> ArmLog:
    """Return the log with each field's values as rules spell them. A value that no rule can match is empty."""
    prebid_fields = {}
    for field, column in test.log.prebid_fields.items():
        rule_values = test.fields.normalize_values(field, pa.array(column.values, pa.string()))
        prebid_fields[field] = column.map_values(dict(zip(column.values, rule_values, strict=True)).__getitem__)
    return replace(test.log, prebid_fields=prebid_fields)


def _list_common_features(reader: LogReader) -> list[str]:
    groups = reader.mappings[0].select_features(reader.experiment.log.features)
    names = [name for group_names in groups.values() for name in group_names if name != HOUR_COLUMN]
    return [name for name in names if all(name in mapping.file.columns for mapping in reader.mappings)]


def _sample_events(events: SpooledEvents) -> pa.RecordBatch:
    """Return evenly spaced events in file order, which avoids a sort."""
    step = -(-events.counts.replayed // _MAX_SAMPLE_EVENTS)
    positions = np.arange(0, events.counts.replayed, step)
    parts, start = [], 0
    for rows in events.spool.iter_unsorted():
        parts.append(EventBatch(start, rows).take_positions(positions))
        start += len(rows)
    return pa.concat_batches(parts)


def _select_usable_fields(candidates: FieldCandidates, group: ColumnGroup, sample: pa.RecordBatch) -> FieldCandidates:
    columns = {
        ColumnGroup.TEXT.format_name(name): sample.column(group.format_name(name))
        for name in candidates.columns_by_field.values()
    }
    usable_fields = candidates.read_values(
        Requests(to_numpy(sample, "floor"), columns=columns), Outcomes.from_batch(sample)
    )
    return replace(candidates, columns_by_field={field: candidates.columns_by_field[field] for field in usable_fields})


def _is_usable(feature: str, sample: pa.RecordBatch) -> bool:
    column = sample.column(ColumnGroup.FEATURE.format_name(feature))
    distinct_count = len(column.unique())
    is_informative = 1 < distinct_count <= _MAX_DISTINCT_SHARE * len(sample)
    return is_informative and detect_leakage(feature, column, Outcomes.from_batch(sample)) is None


def _build_arm_log(
    batches: Iterable[pa.RecordBatch], auction: AuctionType, field_columns: Mapping[str, str], features: Sequence[str]
) -> ArmLog:
    feature_columns = {name: ColumnGroup.FEATURE.format_name(name) for name in features}
    number_parts: defaultdict[str, list[Array]] = defaultdict(list)
    text_parts: defaultdict[str, list[pa.Array]] = defaultdict(list)
    position = 0
    for rows in batches:
        if ARM_COLUMN not in rows.schema.names:
            rows = rows.append_column(ARM_COLUMN, pa.nulls(len(rows), pa.string()))
        segment_columns = ColumnGroup.SEGMENT.find_columns(rows.schema.names)
        for name in {ARM_COLUMN, *field_columns.values(), *feature_columns.values(), *segment_columns.values()}:
            text_parts[name].append(rows.column(name).fill_null("").dictionary_encode())
        for name, values in _read_numbers(rows, auction, position).items():
            number_parts[name].append(values)
        position += len(rows)

    numbers = {name: np.concatenate(number_parts.pop(name)) for name in list(number_parts)}
    numbers["clusters"] = np.unique(numbers["clusters"], return_inverse=True)[1].astype(np.int32)
    texts = {name: Categories.from_arrow(pa.chunked_array(text_parts.pop(name))) for name in list(text_parts)}
    return ArmLog(
        **numbers,
        arms=texts[ARM_COLUMN],
        prebid_fields={field: texts[name].map_values(str.lower) for field, name in field_columns.items()},
        features={key: texts[name].keep_frequent_values(_MAX_FEATURE_VALUES) for key, name in feature_columns.items()},
        breakdowns={key: texts[name] for key, name in segment_columns.items()},
    )


def _read_numbers(rows: pa.RecordBatch, auction: AuctionType, position: int) -> dict[str, Array]:
    outcomes = Outcomes.from_batch(rows)
    prices = to_numpy(rows, PAID_COLUMN)
    is_sold = prices > 0
    if auction == "second-price":
        has_second_bid = is_sold & (outcomes.second != MISSING)
        prices = np.where(has_second_bid, compute_sale_prices(outcomes.floor, outcomes, auction).low, prices)
    fallbacks, times = (get_optional_column(rows, name) for name in (FALLBACK_COLUMN, TIME_COLUMN))
    times = np.zeros(len(rows), np.int64) if times is None else times
    return {
        "times": times,
        "clusters": _hash_clusters(rows, times, position),
        "floors": to_numpy(rows, "floor"),
        "top_bids": np.where(outcomes.is_exact, outcomes.low, 0),
        "is_sold": is_sold,
        "revenues": np.where(is_sold, prices, 0 if fallbacks is None else np.maximum(fallbacks, 0)),
    }


def _hash_clusters(rows: pa.RecordBatch, times: Array, position: int) -> Array:
    """Identify each request's cluster by its role, or else by its id within a day, or else by its position."""
    positions = np.arange(position, position + len(rows), dtype=np.uint64)
    if CLUSTER_COLUMN in rows.schema.names:
        keys = [rows.column(CLUSTER_COLUMN)]
    elif "id" in rows.schema.names:
        keys = [rows.column("id"), pa.array(times // MICROSECONDS_PER_DAY)]
    else:
        return positions
    return np.where(np.asarray(keys[0].is_valid()), hash_strings(*keys), positions)
