"""Determines from a log's roles and format which of its columns are not known before the auction."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

from bidreplay.replay.ingest.formats.base import LogFile

_OUTCOME_ROLES = ("price", "sold", "won", "second", "click", "conversion")
_OUTCOME_NAMES = frozenset({*_OUTCOME_ROLES, "click_count"})
_POLICY_INPUT_ROLES = ("floor", "bid", "pctr", "pcvr", "value")
_GROUND_TRUTH_PREFIX = "true_"
"""Marks the columns in which a synthetic log stores the simulator's ground truth."""


@dataclass(frozen=True)
class OutcomeColumns:
    """Classifies the columns of `file`, given the columns that each role reads."""

    file: LogFile
    columns_by_role: Mapping[str, Set[str]]

    @property
    def hidden_from_bidders(self) -> set[str]:
        # The floor is known before the auction, even if the expression for `sold` reads it.
        mapped_columns = self._get_role_columns(*_OUTCOME_ROLES) - self._get_role_columns("floor")
        named_columns = {
            name for name in self.file.columns if name in _OUTCOME_NAMES or name.startswith(_GROUND_TRUTH_PREFIX)
        }
        return mapped_columns | named_columns | self.file.outcome_columns

    @property
    def hidden_from_publishers(self) -> set[str]:
        buyer_columns = (self._get_role_columns("bid") | self.file.forbidden_features) - self._get_role_columns("floor")
        return self.hidden_from_bidders | buyer_columns

    @property
    def forbidden_features(self) -> set[str]:
        buyer_columns = self._get_role_columns("bid") | self.file.forbidden_features
        return self.hidden_from_bidders | buyer_columns | self.file.metadata_columns

    def iter_leaking_roles(self) -> Iterator[tuple[str, str]]:
        """Yield each role that policies read and that is computed from an outcome, with the outcome's column."""
        floor_columns = self._get_role_columns("floor")
        # An expression such as `cost * rate` does not make both of its columns outcomes, but `cost / 1000` does.
        certain_columns = set(self.file.outcome_columns)
        for role in _OUTCOME_ROLES:
            columns = self._get_role_columns(role)
            if len(columns) == 1 and (role in {"price", "click", "conversion"} or columns != floor_columns):
                certain_columns |= columns
        possible_columns = self._get_role_columns(*_OUTCOME_ROLES) - self._get_role_columns("floor", "bid")
        for role in _POLICY_INPUT_ROLES:
            columns = self._get_role_columns(role)
            leaked_columns = columns if columns <= possible_columns else columns & certain_columns
            if role == "bid":  # A log may record only the price paid, or derive a win from its bid.
                leaked_columns = leaked_columns - self._get_role_columns("price", "won")
            if leaked_columns:
                yield role, min(leaked_columns)

    def _get_role_columns(self, *roles: str) -> set[str]:
        return {name for role in roles for name in self.columns_by_role.get(role, ())}
