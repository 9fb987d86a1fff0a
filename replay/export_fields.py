"""Finds the log columns that an exported floors file can use as fields: those known when the floor is requested."""

import itertools
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.events import Outcomes, Requests
from bidreplay.engine.core.money import MISSING
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.errors import InputError
from bidreplay.engine.floors.base import FloorConfig, FloorPolicy
from bidreplay.engine.floors.prebid.distillation import find_segments
from bidreplay.engine.floors.prebid.rules import INSTREAM_VIDEO_TYPES, MEDIA_TYPE_FIELD
from bidreplay.engine.floors.prebid.targets import ExportTarget
from bidreplay.engine.policy.base import PolicyParameters
from bidreplay.engine.policy.context import PolicyContext
from bidreplay.models.features.leakage import detect_leakage
from bidreplay.models.storage import Model
from bidreplay.replay.ingest.expression_columns import find_expression_columns
from bidreplay.replay.ingest.formats.base import normalize_name
from bidreplay.replay.ingest.log import LogReader
from bidreplay.replay.ingest.mapping import ColumnMapping
from bidreplay.replay.ingest.prebid_names import match_prebid_field
from bidreplay.replay.ingest.rejections import RejectionWriter

_BID_FIELDS = ("size", "mediaType")
"""A bidder is sent the wildcard rule's floor for an ad unit that accepts several values of one of these fields."""
_AD_UNIT_FIELDS = ("adUnitCode", "gptSlot")
_MAX_AMBIGUOUS_SHARE = 0.05
"""The share of events that may belong to ad units with several values of a bid field."""


class _PlaceholderConfig(FloorConfig):
    """Requests text columns from the log reader. It is never replayed."""

    columns: list[str]

    def get_text_columns(self) -> list[str]:
        return self.columns

    def create_policy(self, context: PolicyContext, parameters: PolicyParameters) -> FloorPolicy:
        return FloorPolicy(None)


@dataclass(frozen=True)
class FieldCandidates:
    """The fields of an export. An unusable one is an error if the user named it, and is otherwise dropped."""

    columns_by_field: dict[str, str]
    target: ExportTarget
    is_explicit: bool
    request_columns: frozenset[str]
    """The columns that the log's format defines as properties of the request."""
    declared_columns: frozenset[str]
    """The columns in `log.features`, which the user has declared to be known before the auction."""

    @classmethod
    def find(cls, log: LogReader, target: ExportTarget, requested_columns: Mapping[str, str] | None) -> Self:
        """Return `requested_columns`, or else each built-in field of `target` that is found by column name."""
        mappings, file = log.mappings, log.mappings[0].file
        columns_by_field = dict(requested_columns or {})
        for field, expression in columns_by_field.items():
            _check_known_before_auction(mappings, field, expression)
        if not requested_columns:
            for field in target.built_in_fields:
                column = match_prebid_field(field, file.columns)
                if column is not None and column not in columns_by_field.values():
                    with suppress(InputError):
                        _check_known_before_auction(mappings, field, column)
                        columns_by_field[field] = column
        request_columns = _flatten_features((file.features or {}).values())
        declared_columns = _flatten_features((log.experiment.log.features or {}).values())
        return cls(columns_by_field, target, bool(requested_columns), request_columns, declared_columns)

    def drop_leaking_columns(self, log: LogReader, model: Model, progress: Progress) -> Self:
        """Drop the automatic candidates that the log reader would reject as dependent on the outcome."""
        if self.is_explicit:
            return self
        # Training has audited every automatic feature, so only other columns need a pass over the log.
        leaking_columns = set(model.manifest.excluded_features)
        audited_columns = leaking_columns | self.request_columns | _flatten_features(model.manifest.features.values())
        if unaudited_columns := [name for name in self.columns_by_field.values() if name not in audited_columns]:
            leaking_columns |= _find_leaking_columns(log, unaudited_columns, progress)
        return self.drop_columns(leaking_columns)

    def drop_columns(self, columns: Container[str]) -> Self:
        columns_by_field = {field: name for field, name in self.columns_by_field.items() if name not in columns}
        return replace(self, columns_by_field=columns_by_field)

    def check_has_fields(self, usable_fields: Collection[str]) -> None:
        """Raise `InputError` if no field is left for the rules."""
        if not usable_fields:
            raise InputError(
                f"the log has no column for any of the Prebid fields {', '.join(self.target.built_in_fields)} that is "
                "known when the floor is requested. Map one with --field adUnitCode=COLUMN."
            )

    def create_placeholder_policy(self) -> FloorConfig:
        """Return a policy that makes the log reader spool the column of every candidate."""
        return _PlaceholderConfig(policy="prebid", columns=list(self.columns_by_field.values()))

    def read_values(self, requests: Requests, outcomes: Outcomes) -> dict[str, list[str]]:
        """Return each event's lower-case value of each usable field. A value that no rule can match is empty."""
        values_by_field = {}
        for field, column in self.columns_by_field.items():
            texts = pc.utf8_lower(requests.get_text(column))
            values = self.normalize_values(field, texts)
            problem = None
            if not any(values):
                pattern = self.target.get_value_pattern(field)
                problem = f"none of its values has the form {pattern}. Pass an expression that converts them"
            elif reason := self._detect_leakage(column, texts, outcomes):
                problem = f"{reason}. If it is known when the floor is requested, list it in [log.features]"
            if problem is None:
                values_by_field[field] = values
            elif self.is_explicit:
                raise InputError(f'"{column}" cannot be the field {field}: {problem}.')
        return {
            field: values
            for field, values in values_by_field.items()
            if self.is_explicit or not self._is_chosen_by_bidder(field, values_by_field, outcomes)
        }

    def normalize_values(self, field: str, texts: pa.Array) -> list[str]:
        """Return the value by which a rule matches each of `texts`, or an empty string where no rule can."""
        texts = pc.utf8_lower(texts)
        if field == MEDIA_TYPE_FIELD:  # Every version of Prebid matches the first of these names.
            texts = pc.if_else(pc.is_in(texts, pa.array(INSTREAM_VIDEO_TYPES)), INSTREAM_VIDEO_TYPES[0], texts)
        is_valid = pc.match_substring_regex(texts, f"^({self.target.get_value_pattern(field)})$")
        return list(pc.if_else(is_valid, texts, "").fill_null("").to_pylist())

    def _detect_leakage(self, expression: str, texts: pa.Array, outcomes: Outcomes) -> str | None:
        columns = find_expression_columns(expression, self.request_columns | self.declared_columns)
        unverified_columns = columns - self.request_columns - self.declared_columns
        return detect_leakage(" ".join(unverified_columns), texts, outcomes) if unverified_columns else None

    def _is_chosen_by_bidder(self, field: str, values_by_field: Mapping[str, list[str]], outcomes: Outcomes) -> bool:
        """Return whether `field` varies within ad units, which suggests that the log has the winning bid's value."""
        unit_fields = [name for name in _AD_UNIT_FIELDS if name in values_by_field]
        if field not in _BID_FIELDS or not unit_fields or self.columns_by_field[field] in self.request_columns:
            return False
        has_no_bid = outcomes.low == MISSING
        if has_no_bid.any() and all(itertools.compress(values_by_field[field], has_no_bid)):
            return False  # A value that is present without any bid comes from the request.
        key_fields = [name for name in (*unit_fields, "domain", field) if name in values_by_field]
        segments, segment_indices = find_segments([values_by_field[name] for name in key_fields])
        value_counts = Counter(segment[:-1] for segment in segments if segment[-1])
        ambiguous_count = sum(value_counts[segments[index][:-1]] > 1 for index in segment_indices.tolist())
        return bool(ambiguous_count > _MAX_AMBIGUOUS_SHARE * len(segment_indices))


def _check_known_before_auction(mappings: Sequence[ColumnMapping], field: str, expression: str) -> None:
    """Raise `InputError` if `expression` reads a column that a model could not take as a feature."""
    for mapping in mappings:
        columns = find_expression_columns(expression, mapping.file.columns)
        mapping.check_features(sorted(columns), f"is given as the Prebid field {field}")


def _find_leaking_columns(log: LogReader, columns: list[str], progress: Progress) -> set[str]:
    # The reader raises an error for a named feature that leaks, and only reports an automatic one.
    experiment = log.experiment.with_log(log.experiment.log.model_copy(update={"features": None}))
    with (
        TemporaryDirectory(prefix="bidreplay-") as directory,
        replace(log, experiment=experiment).read_events(columns, RejectionWriter(Path(directory)), progress) as events,
    ):
        return set(events.leakage.find_leaking_features())


def _flatten_features(feature_groups: Iterable[Sequence[str]]) -> frozenset[str]:
    return frozenset(normalize_name(name) for names in feature_groups for name in names)
