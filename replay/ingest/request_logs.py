"""Reads a log or a topic as requests: only the columns that are known before the auction."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from bidreplay.engine.core.notices import NOTICE_TYPES
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.experiment.sections import LogConfig, ReportConfig
from bidreplay.replay.ingest.expression_columns import find_expression_columns
from bidreplay.replay.ingest.formats.ad_manager import apply_data_transfer_defaults
from bidreplay.replay.ingest.formats.base import LogFile
from bidreplay.replay.ingest.formats.prebid_analytics import apply_prebid_analytics_defaults
from bidreplay.replay.ingest.outcome_columns import OutcomeColumns

REQUEST_ROLES = frozenset(
    {"time", "id", "floor", "bid", "pctr", "pcvr", "value", "currency", "floor_currency", "auction_type"}
)

_NOTICE_KEYS = (*NOTICE_TYPES, "conversion_key")


class _RequestLogConfig(LogConfig):
    reads_outcomes: ClassVar[bool] = False


def without_outcomes(experiment: Experiment) -> Experiment:
    """Return a copy of `experiment` that reads no outcome, no side file and no breakdown."""
    settings = experiment.log.model_dump(exclude_unset=True, exclude=set(_NOTICE_KEYS))
    return replace(experiment, log=_RequestLogConfig.model_validate(settings), report=ReportConfig(by=[]))


def apply_request_defaults(file: LogFile, config: LogConfig) -> LogFile:
    """Give `file` the roles and the grouping of its format, even if it lacks the outcomes that identify that format."""
    if not file.roles:
        is_bid_file = "sellerreserveprice" not in file.columns
        revenue_columns = ["bidprice", "bidrejectionreason"] if is_bid_file else ["estimatedbackfillrevenue"]
        completed_file = apply_data_transfer_defaults(replace(file, columns=[*file.columns, *revenue_columns]))
        if not completed_file.roles and "cpm" not in file.columns and "price" not in config.columns:
            completed_file = replace(file, columns=[*file.columns, "cpm", "bidder"])
            completed_file = apply_prebid_analytics_defaults(completed_file, config)
        file = replace(file, roles=completed_file.roles, group_by=completed_file.group_by)
    return replace(file, where=None, bid_status=None)


def select_request_roles(
    file: LogFile, role_texts: Mapping[str, str], experiment: Experiment
) -> tuple[LogFile, dict[str, str]]:
    """Return `file` with its outcome columns marked, and the expressions of `role_texts` that a request supplies.

    Raises:
        InputError: `log.where` reads an outcome.
    """
    columns_by_role = {role: find_expression_columns(text, file.columns) for role, text in role_texts.items()}
    request_columns = {name for role in REQUEST_ROLES - {"bid"} for name in columns_by_role.get(role, ())}
    if columns_by_role.get("bid") != columns_by_role.get("price"):
        request_columns |= columns_by_role.get("bid", set())
    where = experiment.log.where
    where_columns = find_expression_columns(where, file.columns) if where else set()
    classifier = OutcomeColumns(replace(file, columns=[*file.columns, *where_columns]), columns_by_role)
    outcome_columns = classifier.hidden_from_bidders - request_columns
    if filtered_outcomes := sorted(where_columns & outcome_columns):
        raise InputError(
            f'{experiment.origin}: log.where reads "{filtered_outcomes[0]}", which is not known before the auction. '
            "Use an experiment file whose log.where does not read it."
        )

    # A request may lack the logged bid and floor, because they are what the policies replace.
    optional_roles = {"id", "bid"} if experiment.bidders else {"id", "bid", "floor"}
    available_columns = set(file.columns) - outcome_columns
    request_texts = {
        role: text
        for role, text in role_texts.items()
        if role in REQUEST_ROLES and (role not in optional_roles or columns_by_role[role] <= available_columns)
    }
    if any("bid" in bidder.get_required_roles() for bidder in experiment.bidders.values()):
        # A buyer's default experiment has a `logged` bidder, which has nothing to repeat on a new request.
        request_texts.setdefault("bid", "NULL")
    if any("bid" in bidder.get_required_roles() for bidder in experiment.bidders.values()):
        request_texts.setdefault("bid", "CAST(NULL AS DOUBLE)")  # The logged bidder then does not bid.
    return replace(file, outcome_columns=frozenset(outcome_columns)), request_texts
