"""Guesses the roles of columns from their names."""

from collections.abc import Collection, Mapping, Sequence

from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.formats.base import LogFile
from bidreplay.replay.ingest.formats.json_fields import format_alternatives
from bidreplay.replay.ingest.mapping import ColumnMapping, NoPriceError
from bidreplay.replay.ingest.time_columns import COMMON_TIME_COLUMNS

_COMMON_COLUMN_NAMES = {
    "price": ["cpm", "ecpm", "cpm_usd", "win_price", "winning_price", "winning_bid", "clearing_price", "top_bid"],
    "time": [*COMMON_TIME_COLUMNS, "request_time", "auction_time", "bid_time", "date"],
    "id": ["auction_id", "request_id", "impression_id", "bid_id"],
    "floor": ["floor_price", "floor_cpm", "reserve", "reserve_price", "bidfloor", "bid_floor", "floor_value"],
    "sold": ["filled", "is_filled", "is_sold"],
    "click": ["clicked", "clicks", "is_click"],
    "currency": ["currency_code", "bid_currency", "cur"],
}
"""The column names from which each role is guessed, in order of preference."""
_BID_COLUMN_NAMES = ["bid_price", "bid_cpm", "bid_amount"]
"""The names of a buyer's own bid or, if each row is a bid, of the price."""
_BUYER_COLUMN_NAMES = {
    "bid": _BID_COLUMN_NAMES,
    "won": ["is_won", "win", "is_win"],
    "pctr": ["predicted_ctr", "pred_ctr", "p_ctr"],
}
"""These roles decide which side a log is replayed for, so they are only proposed."""
_JOIN_ROLES = ("id", "time", "bid")
GUESSABLE_COLUMNS = frozenset(
    name.replace("_", separator)
    for names in (_COMMON_COLUMN_NAMES | _BUYER_COLUMN_NAMES).values()
    for name in names
    for separator in "_ "
)


def guess_role_columns(file: LogFile, experiment: Experiment, *, is_proposal: bool) -> dict[str, str]:
    """Return a column for each unmapped role that `file` has under a common name.

    With `is_proposal`, the user will check the result, so each role gets its preferred column. Otherwise, a role with
    several candidates raises `InputError`, and roles are guessed only if the price is unmapped, so that a complete
    mapping is never extended.
    """
    mapped_roles: Collection[str]
    try:
        mapped_roles = ColumnMapping.from_experiment(file, experiment).roles
        if not is_proposal:
            return {}
    except NoPriceError:
        mapped_roles = _list_named_roles(file, experiment)
    if not is_proposal:
        _check_no_unmapped_bids(file, experiment, mapped_roles)
    guessed_columns: dict[str, str] = {}
    for role, common_names in _select_common_names(file, experiment, is_proposal=is_proposal).items():
        candidates = _find_candidates(file.columns, common_names)
        if not candidates or role in mapped_roles:
            continue
        if role == "won" and "bid" not in {*mapped_roles, *guessed_columns}:
            continue
        # The id affects no figure, and a date is only a fallback for a time.
        if not is_proposal and role != "id" and len(set(candidates) - {"date"}) > 1:
            raise InputError(
                f'{file.path} has no column "{role}", and either "{candidates[0]}" or "{candidates[1]}" could have '
                f'that role. Choose one with [log.columns] {role} = "{candidates[0]}" in an experiment file.'
            )
        guessed_columns[role] = candidates[0]
    return guessed_columns


def propose_join_columns(file: LogFile, experiment: Experiment) -> dict[str, str]:
    """Return a column for each unmapped role that must be known before side files are joined to `file`."""
    mapped_roles = _list_named_roles(file, experiment)
    return {
        role: candidates[0]
        for role, common_names in _select_common_names(file, experiment, is_proposal=True).items()
        if role in _JOIN_ROLES and role not in mapped_roles
        if (candidates := _find_candidates(file.columns, common_names))
    }


def inherit_guessed_roles(experiment: Experiment, training_columns: Mapping[str, str]) -> Experiment:
    """Return `experiment` with the roles that `training_columns` maps to common names, for reading a live topic.

    The roles are added only if they include the price and `experiment` maps no price.
    As in a file, a field that is named after a role takes precedence.
    """
    mapped_roles = {str(role) for role in experiment.log.columns}
    inherited_columns = {
        role: format_alternatives([role, "timestamp", column] if role == "time" else [role, column])
        for role, column in training_columns.items()
        if role not in mapped_roles and _find_candidates([column], _COMMON_COLUMN_NAMES.get(role, []))
    }
    if "price" not in inherited_columns or {"bid", "won"} <= mapped_roles:
        return experiment
    return add_role_columns(experiment, inherited_columns)


def add_role_columns(experiment: Experiment, columns_by_role: Mapping[str, str]) -> Experiment:
    """Return `experiment` with `columns_by_role` as the defaults of `log.columns`."""
    columns = {**columns_by_role, **{str(role): text for role, text in experiment.log.columns.items()}}
    return experiment.with_log(experiment.log.model_copy(update={"columns": columns}))


def _check_no_unmapped_bids(file: LogFile, experiment: Experiment, mapped_roles: Collection[str]) -> None:
    """Raise `InputError` for a buyer's log, which a guessed price alone would make a publisher's."""
    if "bid" in mapped_roles or file.get_group_by(experiment.log):
        return
    bid_columns = _find_candidates(file.columns, _BID_COLUMN_NAMES)
    if bid_columns and _find_candidates(file.columns, ["won", *_BUYER_COLUMN_NAMES["won"]]):
        raise InputError(
            f'{file.path} looks like a buyer\'s log, but its column "{bid_columns[0]}" has no role. Run "bidreplay '
            'inspect LOG -o FILE", check the roles in FILE, and pass it with -c.'
        )


def _list_named_roles(file: LogFile, experiment: Experiment) -> set[str]:
    """Return the mapped roles, together with the column names. A column that is named after a role has that role."""
    roles = {*file.columns, *file.roles, *experiment.log.columns}
    return roles | {"time"} if "timestamp" in file.columns else roles


def _select_common_names(file: LogFile, experiment: Experiment, *, is_proposal: bool) -> dict[str, list[str]]:
    if file.get_group_by(experiment.log):
        has_common_price = _find_candidates(file.columns, _COMMON_COLUMN_NAMES["price"])
        return _COMMON_COLUMN_NAMES if has_common_price else _COMMON_COLUMN_NAMES | {"price": _BID_COLUMN_NAMES}
    return _COMMON_COLUMN_NAMES | _BUYER_COLUMN_NAMES if is_proposal else _COMMON_COLUMN_NAMES


def _find_candidates(columns: Sequence[str], common_names: Sequence[str]) -> list[str]:
    columns_by_snake_case_name = {column.replace(" ", "_"): column for column in columns}
    return [columns_by_snake_case_name[name] for name in common_names if name in columns_by_snake_case_name]
