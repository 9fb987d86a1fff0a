"""A floor policy that replays a Prebid floors file."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from bidreplay.engine.auction.arms import CONTROL_ARM
from bidreplay.engine.core.arrays import GOLDEN_RATIO_MULTIPLIER, Array, Floats
from bidreplay.engine.core.events import Requests
from bidreplay.engine.core.money import Micros, to_micros
from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.engine.floors.base import FloorConfig, FloorPolicy
from bidreplay.engine.floors.prebid.parsing import ExchangeRates, parse_rule_sets
from bidreplay.engine.floors.prebid.rules import PrebidRuleSet, RuleMatches
from bidreplay.engine.policy.base import CandidateGenerator, PolicyParameters
from bidreplay.engine.policy.context import PolicyContext
from bidreplay.engine.policy.feedback import FloorFeedback
from bidreplay.engine.policy.stateful import PolicyInputs, StatefulPolicy


@dataclass(frozen=True)
class _GroupAssigner(StatefulPolicy[None, FloorFeedback]):
    """Assigns each event to a model group by its position. The last candidate is the floor of a skipped auction."""

    cumulative_shares: Floats

    def decide(self, state: None, inputs: PolicyInputs, rows: slice) -> Micros:
        candidates = inputs.candidates[rows]
        quantiles = inputs.positions[rows].astype(np.uint64) * GOLDEN_RATIO_MULTIPLIER / 2**64
        group_indices = self.cumulative_shares.searchsorted(quantiles, "right")
        return np.asarray(candidates[np.arange(len(candidates)), group_indices])


class PrebidFloorConfig(FloorConfig):
    """Divides events among the file's model groups by weight, and skips them at the skip rate."""

    file: str = ""
    rules: dict[str, Any]
    """The content of `file`. The experiment loader sets it."""
    fields: dict[str, str] = Field(default_factory=dict)
    """The column or expression for each Prebid field that has no column of the same name."""
    group: str | None = None
    """The `modelVersion` of a group that receives every event."""
    log_currency: str | None = None
    exchange_rates: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Copies of `log.currency` and `log.exchange_rates`. The experiment loader sets them if there are rates."""

    @model_validator(mode="after")
    def _validate_rules(self) -> Self:
        try:
            self._parse_groups()
        except ValueError as error:
            raise ValueError(f"{self.file or 'its file'} cannot be used: {error}") from None
        return self

    def get_text_columns(self) -> list[str]:
        return [self._get_column(field) for group in self._parse_groups() for field in group.fields]

    def get_currencies(self) -> set[str]:
        return {group.currency for group in self._parse_groups() if group.currency}

    def is_any_version(self, model_versions: Container[str]) -> bool:
        """Return whether a group that the policy applies, other than a control, is one of `model_versions`."""
        versions = [self.group] if self.group else [group.version for group in self._parse_groups()]
        return any(version != CONTROL_ARM and version in model_versions for version in versions if version)

    def create_policy(self, context: PolicyContext, parameters: PolicyParameters) -> FloorPolicy:
        groups = self._select_groups()
        shares = np.array([group.weight * (1 - group.skip_rate) for group in groups])
        cumulative_shares = np.ones(1) if self.group else shares.cumsum() / sum(group.weight for group in groups)
        has_one_group = cumulative_shares[0] == 1

        def create_generator(get_values: Callable[[RuleMatches], Array]) -> CandidateGenerator:
            def generate_candidates(requests: Requests) -> Array:
                if has_one_group:
                    return get_values(self._match_group(groups[0], requests))
                columns = [get_values(self._match_group(group, requests)) for group in groups]
                return np.column_stack([*columns, np.zeros_like(columns[0])])

            return CandidateGenerator(generate_candidates)

        return FloorPolicy(
            create_generator(lambda matches: to_micros(matches.floors)),
            StatefulPolicy() if has_one_group else _GroupAssigner(cumulative_shares),
            match_generator=create_generator(lambda matches: matches.is_matched),
        )

    def _parse_groups(self) -> list[PrebidRuleSet]:
        return parse_rule_sets(self.rules, ExchangeRates(self.log_currency, self.exchange_rates))

    def _select_groups(self) -> list[PrebidRuleSet]:
        groups = self._parse_groups()
        if self.group is None or not groups[0].floors:
            return groups
        versions = [group.version or "" for group in groups]
        if self.group not in versions:
            suggestion = format_suggestion(self.group, versions)
            raise InputError(f'no model group has the modelVersion "{self.group}".{suggestion}')
        return [groups[versions.index(self.group)]]

    def _match_group(self, group: PrebidRuleSet, requests: Requests) -> RuleMatches:
        columns = [requests.get_text(self._get_column(field)) for field in group.fields]
        return group.match_columns(columns, len(requests))

    def _get_column(self, field: str) -> str:
        return self.fields.get(field, field)
