"""The `inspect` command: reports how a log is parsed and what is wrong with it."""

import re
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tomli_w

from bidreplay.engine.core.arrays import to_numpy
from bidreplay.engine.core.columns import TIME_COLUMN, ColumnGroup
from bidreplay.engine.core.events import EventBatch, Outcomes, sample_batches, select_features
from bidreplay.engine.core.money import MICROS_PER_CPM, MISSING, UNBOUNDED
from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.engine.core.text_numbers import parse_text_numbers
from bidreplay.engine.core.windows import format_iso_time
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.defaults import with_default_policies
from bidreplay.models.features.leakage import detect_leakage
from bidreplay.replay.experiment_loader import ExperimentSource, load_experiment
from bidreplay.replay.ingest.log import LogReader, LogSource
from bidreplay.replay.ingest.mapping import ColumnMapping, collect_columns
from bidreplay.replay.ingest.rejections import RejectionWriter
from bidreplay.report.summary import InspectionResult

_MAX_SAMPLE_EVENTS = 200_000
_MAX_BUILT_IN_SQL_LENGTH = 100
_PREVIEW_EVENTS = 5
_STARTER_WINDOW_EVENTS = 10_000
_MIN_ROWS_FOR_CARDINALITY_CHECK = 20
_MAX_DISTINCT_SHARE = 0.9
"""A feature with a larger share of distinct values is probably an identifier."""
_PRICE_QUANTILES = {"min": 0, "10%": 0.1, "25%": 0.25, "median": 0.5, "75%": 0.75, "90%": 0.9, "99%": 0.99, "max": 1}
_MIN_MICROS_MEDIAN = 10_000
"""A median CPM above this is implausible in all but a few currencies."""
_ROLE_HINT_PATTERNS = {
    "price": r"^(wins\.|losses\.|win|clear|paid).*(price|cpm|cost)",
    "time": r"^[^.]*(timestamp|date|_time|_ts|_at)(_ms|_us|_utc)?$",
    "floor": r"floor(?!.*(currency|version))|reserve",
    "currency": r"currency",
}
"""A replay without one of these roles succeeds, with figures that ignore the column."""


class _OutcomeCounter:
    """Counts the clicks and conversions, by which a user can check the join of side files."""

    def __init__(self, roles: Set[str]) -> None:
        self.counts = dict.fromkeys(["impressions", "clicks"], 0) if "click" in roles else {}
        if "conversion" in roles:
            self.counts["conversions"] = 0

    def count_batch(self, batch: EventBatch) -> EventBatch:
        """Add the outcomes of `batch` to `counts`, and return it."""
        outcomes = Outcomes.from_batch(batch.rows)
        masks = {
            "impressions": outcomes.is_shown,
            "clicks": outcomes.click == 1,
            "conversions": outcomes.conversion == 1,
        }
        for name in self.counts:
            self.counts[name] += int(np.count_nonzero(masks[name]))
        return batch


def inspect(
    logs: LogSource, experiment: ExperimentSource = None, *, progress: Progress = ignore_progress
) -> InspectionResult:
    """Read a whole log, and report how it is parsed and what is wrong with it.

    Unlike `run`, this accepts any number of rejected rows, and proposes a column for every unmapped role that the
    log has under a common name.

    Args:
        logs: The log to inspect.
        experiment: An experiment whose `[log]` section is applied.
        progress: Receives progress updates.

    Returns:
        What `bidreplay inspect --json` prints. Its `experiment` key holds the TOML text of a starter experiment.
    """
    loaded_experiment = load_experiment(experiment)
    log = LogReader.open(logs, loaded_experiment, propose_roles=True)
    mapping = log.mappings[0]
    feature_groups = mapping.select_features(loaded_experiment.log.features)
    feature_names = [name for names in feature_groups.values() for name in names]

    rejection_writer = RejectionWriter(None)
    with log.read_events(feature_names, rejection_writer, progress) as events:
        outcome_counter = _OutcomeCounter(log.schema.roles)
        batches = map(outcome_counter.count_batch, events.iter_batches())
        sample = sample_batches(batches, events.counts.replayed, _MAX_SAMPLE_EVENTS)
        preview = pa.concat_batches([batch.rows for batch in events.iter_batches(0, _PREVIEW_EVENTS)])
        # The ad units of one auction share its id.
        repeated_id_count = events.count_repeated_ids() if "id" in mapping.roles and not mapping.group_by else None

    outcomes = Outcomes.from_batch(sample)
    suspect_features = dict(_find_suspect_features(select_features(sample), outcomes))
    suspect_features = events.leakage.find_leaking_features() | suspect_features
    usable_features = {
        group: usable_names
        for group, names in feature_groups.items()
        if (usable_names := [name for name in names if name not in suspect_features])
    }
    time_range = events.spool.time_range
    price_quantiles = _compute_price_quantiles(outcomes)
    notes = [mapping.file.note, _describe_micros(mapping, price_quantiles), *_describe_unmapped_columns(mapping)]
    if events.conversions is not None:
        notes.append(events.conversions.note)
    return InspectionResult(
        files=[str(path) for path in log.paths],
        format=mapping.file.format,
        note=" ".join(filter(None, notes)) or None,
        auction=log.schema.auction,
        currency=events.currency,
        columns=list(mapping.file.columns),
        mapping={role: _describe_role(mapping, role) for role in mapping.roles},
        guessed=list(log.guessed_columns),
        features=usable_features,
        suspect_features=suspect_features,
        rows=list(_iter_preview_rows(preview)),
        events=asdict(events.counts),
        rejected=rejection_writer.summarize_reasons(),
        time_span=[format_iso_time(time_us) for time_us in time_range] if time_range else None,
        price_quantiles=price_quantiles,
        exact_share=float(outcomes.is_exact.mean()),
        unsold_share=float(outcomes.unsold.mean()),
        outcome_counts=outcome_counter.counts,
        repeated_ids=repeated_id_count,
        experiment=_format_starter_experiment(log, usable_features),
    )


def _describe_role(mapping: ColumnMapping, role: str) -> str:
    """Return the expression of `role`, or only its input columns if it is a format's long, generated SQL."""
    expression = mapping.roles[role]
    if len(expression.text) > _MAX_BUILT_IN_SQL_LENGTH and mapping.is_built_in(expression):
        return f"derived from {', '.join(sorted(expression.columns))}"
    return expression.text


def _describe_micros(mapping: ColumnMapping, price_quantiles: Mapping[str, float]) -> str | None:
    """Return a warning if the prices look like millionths of a CPM."""
    if "price" not in mapping.roles or price_quantiles.get("median", 0) < _MIN_MICROS_MEDIAN:
        return None
    price = mapping.roles["price"]
    setting = tomli_w.dumps({"price": f"{price.text if price.text.isidentifier() else price.sql} / 1e6"}).strip()
    return (
        f"The median price is {price_quantiles['median']:,.0f}, which looks like micros and not a CPM. If so, set "
        f"{setting} in [log.columns], and divide the floor and any other amount in the same way."
    )


def _describe_unmapped_columns(mapping: ColumnMapping) -> Iterator[str]:
    """Yield a hint for each unmapped role that the name of an unused column suggests."""
    used_columns = collect_columns(mapping.roles.values())
    for role, pattern in _ROLE_HINT_PATTERNS.items():
        names = [name for name in mapping.file.columns if name not in used_columns and re.search(pattern, name)]
        if names and role not in mapping.roles:
            yield f'No column has the role "{role}". If "{names[0]}" holds it, map it in [log.columns].'


def _compute_price_quantiles(outcomes: Outcomes) -> dict[str, float]:
    """Compute quantiles, as CPMs, of the prices that are known exactly."""
    prices = outcomes.low[outcomes.is_exact] / MICROS_PER_CPM
    if not len(prices):
        return {}
    return {label: float(np.quantile(prices, quantile)) for label, quantile in _PRICE_QUANTILES.items()}


def _find_suspect_features(features: pa.RecordBatch, outcomes: Outcomes) -> Iterator[tuple[str, str]]:
    """Yield the name of each feature that leaks the outcome or carries no information, with the reason."""
    for name, column in zip(features.schema.names, features.columns, strict=True):
        if leakage_reason := detect_leakage(name, column, outcomes):
            yield name, leakage_reason
        elif len(column) >= _MIN_ROWS_FOR_CARDINALITY_CHECK:
            distinct_count = pc.count_distinct(column, "all").as_py()
            if distinct_count == 1:
                yield name, "it has the same value in every row"
            elif distinct_count > _MAX_DISTINCT_SHARE * len(column) and not _has_decimal_numbers(column):
                yield name, "it has about one value a row"


def _has_decimal_numbers(column: pa.Array) -> bool:
    """Return whether any value is a number with a decimal mark, which marks a measurement and not an identifier."""
    candidates = column.filter(pc.match_substring_regex(column, "[.,]"))
    return bool(np.isfinite(parse_text_numbers(candidates)).any())


def _iter_preview_rows(rows: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """Yield each event for display, with its amounts as CPMs."""
    feature_columns = ColumnGroup.FEATURE.find_columns(rows.schema.names)
    for row, floor in zip(rows.to_pylist(), to_numpy(rows, "floor").tolist(), strict=True):
        floor_cpm = floor / MICROS_PER_CPM
        preview_row: dict[str, Any] = {"time": format_iso_time(row[TIME_COLUMN])} if TIME_COLUMN in row else {}
        preview_row |= {name: row[name] for name in ("id", "pctr") if name in row}
        preview_row["price"] = _describe_price(row, floor_cpm)
        preview_row["floor"] = floor_cpm
        preview_row["click"] = None if row["click"] == MISSING else row["click"]
        yield preview_row | {feature: row[column_name] for feature, column_name in feature_columns.items()}


def _describe_price(row: Mapping[str, Any], floor_cpm: float) -> float | str:
    """Return an event's exact price as a CPM, or else a description of its bounds."""
    low_cpm = float(max(row["low"], 0) / MICROS_PER_CPM)
    high_cpm = row["high"] / MICROS_PER_CPM
    if row["high"] >= UNBOUNDED:
        return f"above {low_cpm:g}" if low_cpm else "unknown"
    if row["high"] == MISSING:
        return "no bid"
    if row["unsold"] and row["low"] == row["high"]:
        return f"{low_cpm:g}, unsold"
    if row["unsold"]:
        return f"below {floor_cpm:g}"
    return low_cpm if low_cpm == high_cpm else f"up to {high_cpm:g}"


def _format_starter_experiment(log: LogReader, feature_groups: Mapping[str, list[str]]) -> str:
    """Format the log's experiment as TOML, with its features, auction type, window and policies made explicit."""
    experiment = log.experiment
    with suppress(InputError):  # Some logs have no default policies.
        experiment = with_default_policies(experiment, log.schema.roles, has_features=bool(feature_groups))
    tables = deepcopy(dict(experiment.tables))
    for floor_table in tables.get("floors", {}).values():
        if "file" in floor_table:
            floor_table.pop("rules", None)  # The loader embeds the file's content under this key.
    log_table = tables.pop("log", {}) | {"features": feature_groups}
    defaults = {"auction": {"type": log.schema.auction}, "window": {"events": _STARTER_WINDOW_EVENTS}}
    return tomli_w.dumps({"log": log_table} | defaults | tables)
