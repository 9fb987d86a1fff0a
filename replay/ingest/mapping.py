"""Resolves the columns and SQL expressions that an experiment names against the columns of a file or topic."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from bidreplay.engine.core.columns import CONVERSION_KEY_COLUMN, HOUR_COLUMN, ColumnGroup
from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.experiment.sections import FEATURE_GROUPS, ROLES, FeatureGroup, LogConfig
from bidreplay.replay.ingest.database import quote_identifier
from bidreplay.replay.ingest.formats.base import LogFile, normalize_name
from bidreplay.replay.ingest.formats.json_fields import ALTERNATIVES_PREFIX
from bidreplay.replay.ingest.notice_roles import add_notice_roles
from bidreplay.replay.ingest.outcome_columns import OutcomeColumns
from bidreplay.replay.ingest.prebid_names import get_live_prebid_columns, match_prebid_field
from bidreplay.replay.ingest.request_logs import select_request_roles
from bidreplay.replay.ingest.spool import BID_STATUS_COLUMN
from bidreplay.replay.ingest.sql_analysis import find_referenced_columns

MAX_FEATURES = 100

_COLUMNS_BY_FEATURE_GROUP = {
    "user": {"user", "user_id", "country", "region", "state", "city", "os", "browser", "bandwidth", "device"},
    "placement": {
        *("slot", "ad_unit", "size", "position", "visibility", "format", "exchange", "placement"),
        *("adunitcode", "ad_unit_code", "adunit_code"),
    },
    "page": {"page", "url", "domain", "site", "app", "channel", "section", "trending"},
}
_DEFAULT_FEATURE_GROUPS = {name: group for group, names in _COLUMNS_BY_FEATURE_GROUP.items() for name in names}
_DESCRIPTIVE_KEY_PATTERN = re.compile(r"unit|slot|placement|tag.?id|size|media.?type|position|site|domain")
"""Matches the `log.group_by` columns that describe the impression. The others only identify the auction."""
_PRE_AUCTION_ROLES = ("time", "floor", "bid", "pctr", "pcvr", "value")
_MAX_LISTED_COLUMNS = 40
_MAX_LISTED_NAME_LENGTH = 40


@dataclass(frozen=True)
class Expression:
    """A column name or a SQL expression from the experiment."""

    text: str
    """The normalized column name, or the expression as it was written."""
    columns: frozenset[str]
    """The columns that it reads."""
    is_column: bool
    config_path: str
    """The experiment key that defines it, such as `log.columns.price`."""

    @property
    def sql(self) -> str:
        # The newline ends any trailing SQL comment.
        return quote_identifier(self.text) if self.is_column else f"({self.text}\n)"


class NoPriceError(InputError):
    """No column has the price role. `columns` lists the columns of the file."""

    def __init__(self, columns: Sequence[str], message: str) -> None:
        super().__init__(message)
        self.columns = columns


@dataclass(frozen=True)
class ColumnMapping:
    """The expressions that convert the rows of one file to events."""

    file: LogFile
    origin: str
    """The name of the experiment in error messages."""
    roles: Mapping[str, Expression]
    where: Expression | None
    requested_columns: Mapping[str, Expression]
    """The targeting masks, texts, numbers and segments that the policies and the report read, by event column name."""
    group_by: Sequence[str]
    """The columns that identify the auction if each row is a bid. Empty if each row is an auction."""

    @classmethod
    def from_experiment(cls, file: LogFile, experiment: Experiment) -> Self:
        """Resolve every column reference of `experiment`. Raises `InputError` if one does not fit `file`."""
        config, origin = experiment.log, experiment.origin
        file = add_notice_roles(file, experiment)
        group_by = file.get_group_by(config)
        if missing_columns := [name for name in group_by if name not in file.columns]:
            raise _create_missing_column_error(file, missing_columns[0], f"{origin} gives as log.group_by")
        role_texts = _assign_roles(file, config, is_bid_log=bool(group_by))
        if not config.reads_outcomes:
            file, role_texts = select_request_roles(file, role_texts, experiment)
        roles = {
            role: _resolve_expression(text, f"log.columns.{role}", file, origin) for role, text in role_texts.items()
        }
        where_text = _combine_filters(file.where, config.where)
        where = None if where_text is None else _resolve_expression(where_text, "log.where", file, origin)
        requested_columns = {
            request.group.format_name(request.key): _resolve_expression(request.text, request.config_path, file, origin)
            for request in _iter_column_requests(experiment, file.columns, has_time="time" in roles)
        }
        if group_by and file.bid_status and "sold" not in config.columns:
            requested_columns[BID_STATUS_COLUMN] = _resolve_expression(file.bid_status, "the bid status", file, origin)
        mapping = cls(file, origin, roles, where, requested_columns, group_by)
        if config.reads_outcomes:
            mapping._check_price_is_mapped()
        if config.exchange_rates:
            mapping._check_floor_currency_is_known()
        mapping._check_policies_read_no_outcome()
        return mapping

    def select_features(self, configured: Mapping[FeatureGroup, Sequence[str]] | None) -> dict[str, list[str]]:
        """Return the features by group: `configured`, else the format's defaults, else every unused column."""
        features: dict[str, list[str]]
        if configured is not None:
            features = {group: [normalize_name(name) for name in names] for group, names in configured.items()}
            all_names = [name for names in features.values() for name in names]
            if duplicates := [name for name in all_names if all_names.count(name) > 1]:
                raise InputError(f'{self.origin}: log.features names "{duplicates[0]}" twice. Remove one.')
            self.check_features(all_names, f"{self.origin} gives as a feature")
        elif self.file.features is not None:
            features = {group: list(names) for group, names in self.file.features.items()}
        else:
            features = self._group_unused_columns()
        if (feature_count := sum(map(len, features.values()))) > MAX_FEATURES:
            raise InputError(
                f"{self.file.path} gives {feature_count} features, and the limit is {MAX_FEATURES}. "
                "Name fewer in [log.features]."
            )
        return features

    def check_features(self, names: Sequence[str], usage: str) -> None:
        """Raise `InputError` if a feature is missing or is not known before the auction.

        `usage` completes the clause "which ..." in the message, as in "the model takes as a feature".
        """
        forbidden_features = self._outcomes.forbidden_features
        for name in names:
            if name not in self._available_columns:
                raise _create_missing_column_error(self.file, name, usage)
            if name in forbidden_features:
                raise InputError(
                    f'{self.file.path}: column "{name}", which {usage}, is not known before the auction, '
                    "so a model must not read it. Remove it from the features."
                )

    def find_policy_inputs(self) -> dict[str, str]:
        """Return the experiment key through which policies read each column that has no role of its own."""
        role_columns = collect_columns(self.roles[role] for role in _PRE_AUCTION_ROLES if role in self.roles)
        return {
            column: expression.config_path
            for expression in self._policy_expressions
            for column in sorted(expression.columns - role_columns)
        }

    def _group_unused_columns(self) -> dict[str, list[str]]:
        numbers = [
            expression
            for name, expression in self.requested_columns.items()
            if ColumnGroup.AMOUNT.contains(name) or ColumnGroup.RATE.contains(name)
        ]
        auction_ids = [name for name in self.group_by if not _DESCRIPTIVE_KEY_PATTERN.search(name)]
        used_columns = collect_columns([*self.roles.values(), *numbers])
        used_columns.update(self._outcomes.forbidden_features, auction_ids)
        features: dict[str, list[str]] = {group: [] for group in FEATURE_GROUPS}
        for name in self._available_columns:
            if name not in used_columns:
                features[_DEFAULT_FEATURE_GROUPS.get(name, "context")].append(name)
        return features

    def is_built_in(self, expression: Expression) -> bool:
        """Return whether `expression` comes from the file's format, so that the user cannot edit it."""
        return expression.text in {*self.file.roles.values(), self.file.bid_status, self.file.where}

    @property
    def role_names(self) -> set[str]:
        """The roles that the events have, from columns or from conversion notices."""
        return {*self.roles, "conversion"} if self.file.conversion_files else set(self.roles)

    @property
    def _available_columns(self) -> list[str]:
        derives_hour = "time" in self.roles and HOUR_COLUMN not in self.file.columns
        return [*self.file.columns, HOUR_COLUMN] if derives_hour else list(self.file.columns)

    @property
    def _outcomes(self) -> OutcomeColumns:
        return OutcomeColumns(self.file, {role: expression.columns for role, expression in self.roles.items()})

    @property
    def _policy_expressions(self) -> list[Expression]:
        return [
            expression
            for name, expression in self.requested_columns.items()
            if name not in {BID_STATUS_COLUMN, CONVERSION_KEY_COLUMN} and not ColumnGroup.SEGMENT.contains(name)
        ]

    def _check_price_is_mapped(self) -> None:
        if "price" not in self.roles and not {"bid", "won"} <= self.roles.keys():
            raise NoPriceError(
                self.file.columns,
                f'{self.file.path} has no column "price". Its columns are {_format_columns(self.file)}. In an '
                'experiment file (-c), name the price column with [log.columns] price = "...". For a buyer\'s log, '
                'map "bid" and "won" instead, or map "bid" and name the file of win notices with [log] wins = "...". '
                "For a file that has no header, set [log] names = [...].",
            )

    def _check_floor_currency_is_known(self) -> None:
        has_unlabeled_floor = {"floor", "currency"} <= self.roles.keys() and "floor_currency" not in self.roles
        if self.group_by and has_unlabeled_floor and not self.is_built_in(self.roles["floor"]):
            raise InputError(
                f"{self.file.path} has a row for each bid, so its floors need not be in the currency of the row. In "
                f"{self.origin}, set log.columns.floor_currency to a column, or to a constant such as \"'USD'\"."
            )

    def _check_policies_read_no_outcome(self) -> None:
        outcomes = self._outcomes
        leaks = [(self.roles[role].config_path, column) for role, column in outcomes.iter_leaking_roles()]
        for expression in self._policy_expressions:
            is_floor_policy = expression.config_path.startswith("floors.")
            hidden_columns = outcomes.hidden_from_publishers if is_floor_policy else outcomes.hidden_from_bidders
            leaks += [(expression.config_path, column) for column in sorted(expression.columns & hidden_columns)]
        if leaks:
            config_path, column = leaks[0]
            raise InputError(
                f'{self.origin}: {config_path} reads "{column}", which is not known before the auction. '
                "Use other columns."
            )


def collect_columns(expressions: Iterable[Expression]) -> set[str]:
    """Return the columns that any of `expressions` reads."""
    return {name for expression in expressions for name in expression.columns}


def get_expected_columns(experiment: Experiment) -> set[str]:
    """Return the names by which the header line of a log is recognized."""
    expected_columns = set(ROLES)
    for text in experiment.log.columns.values():
        expected_columns.add(normalize_name(text))
        with suppress(ValueError):  # A column name need not be valid SQL.
            expected_columns |= find_referenced_columns(text)
    return expected_columns


def find_referenced_fields(experiment: Experiment) -> list[str]:
    """Return the fields that `experiment` reads from a live topic, which has no header to resolve them against.

    A Prebid schema field is read from whichever of its names a record has, in the same order as in a file.
    """
    prebid_columns = get_live_prebid_columns()
    request_texts = [request.text for request in _iter_column_requests(experiment, prebid_columns, has_time=True)]
    fields = []
    for text in filter(None, [*experiment.log.columns.values(), experiment.log.where, *request_texts]):
        fields += [text] if text.startswith(ALTERNATIVES_PREFIX) else _parse_field_names(text, experiment.origin)
    return fields


class _ColumnRequest(NamedTuple):
    group: ColumnGroup
    key: str
    """The column name or expression as the experiment declares it."""
    text: str
    """The column name or expression to evaluate. It differs from `key` for a Prebid schema field."""
    config_path: str


def _iter_column_requests(
    experiment: Experiment, columns: Collection[str], *, has_time: bool
) -> Iterator[_ColumnRequest]:
    """Yield everything that the policies and the report read from a log that has `columns`."""
    for name, bidder in experiment.bidders.items():
        if bidder.where is not None:
            yield _ColumnRequest(ColumnGroup.TARGETING, bidder.where, bidder.where, f"bidders.{name}.where")
    for config_path, policy in experiment.policies.items():
        for key in policy.get_text_columns():
            yield _ColumnRequest(ColumnGroup.TEXT, key, match_prebid_field(key, columns) or key, config_path)
    for config_path, policy in experiment.policies.items():
        for key in policy.get_amount_columns():
            yield _ColumnRequest(ColumnGroup.AMOUNT, key, key, config_path)
        for key in policy.get_rate_columns():
            yield _ColumnRequest(ColumnGroup.RATE, key, key, config_path)
    if (text := experiment.log.conversion_key) is not None:
        yield _ColumnRequest(
            ColumnGroup.TEXT, ColumnGroup.TEXT.parse_key(CONVERSION_KEY_COLUMN), text, "log.conversion_key"
        )
    for key in experiment.report.by:
        is_derived_from_time = key == HOUR_COLUMN and has_time and HOUR_COLUMN not in columns
        if not is_derived_from_time:
            yield _ColumnRequest(ColumnGroup.SEGMENT, key, key, "report.by")


def _parse_field_names(text: str, origin: str) -> list[str]:
    """Return the fields that `text` reads, whether it is a field name or a SQL expression."""
    name = normalize_name(text)
    try:
        fields = find_referenced_columns(text)
    except ValueError as error:
        if re.fullmatch(r"[\w.@$ -]+", name):
            return [name]
        raise InputError(f'{origin}: "{text}" is neither a field nor valid SQL: {error}.') from None
    # SQL would parse the nested field win.price as a member of the column "win".
    return [name] if fields and re.fullmatch(r"[\w.]+", name) else sorted(fields)


def _assign_roles(file: LogFile, config: LogConfig, *, is_bid_log: bool) -> dict[str, str]:
    """Return each role's expression. `log.columns` overrides the format's defaults, which override column names."""
    roles = {role: role for role in ROLES if role in file.columns}
    if "timestamp" in file.columns:
        roles.setdefault("time", "timestamp")
    if "floor_currency" in file.columns and "floor" not in file.roles:
        roles["floor_currency"] = "floor_currency"
    if is_bid_log:  # The rows are other buyers' bids, so `bid` and `won` do not describe the user's own.
        roles.pop("won", None)
        if "bid" in roles:
            roles = {"price": roles.pop("bid")} | roles
    return {**roles, **file.roles, **{str(role): text for role, text in config.columns.items()}}


def _combine_filters(format_filter: str | None, user_filter: str | None) -> str | None:
    if format_filter is None or user_filter is None:
        return format_filter or user_filter
    return f"({format_filter}) AND ({user_filter}\n)"


def _resolve_expression(text: str, config_path: str, file: LogFile, origin: str) -> Expression:
    name = normalize_name(text)
    if name in file.columns:
        return Expression(name, frozenset([name]), is_column=True, config_path=config_path)
    try:
        columns = find_referenced_columns(text)
    except ValueError as error:
        raise InputError(
            f"{origin}: {config_path} is neither a column of {file.path} nor valid SQL: {error}."
            + format_suggestion(name, file.columns)
        ) from None
    if missing_columns := sorted(columns.difference(file.columns)):
        raise _create_missing_column_error(file, missing_columns[0], f"{origin} gives as {config_path}")
    return Expression(text, columns, is_column=False, config_path=config_path)


def _create_missing_column_error(file: LogFile, name: str, usage: str) -> InputError:
    return InputError(
        f'{file.path} has no column "{name}", which {usage}. '
        f"Its columns are {_format_columns(file)}.{format_suggestion(name, file.columns)}"
    )


def _format_columns(file: LogFile) -> str:
    names = [name[:_MAX_LISTED_NAME_LENGTH] for name in file.columns[:_MAX_LISTED_COLUMNS]]
    return ", ".join(names) + (", ..." if len(file.columns) > _MAX_LISTED_COLUMNS else "")
