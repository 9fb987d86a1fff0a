"""Floor policies that need no model."""

import numpy as np
from pydantic import Field

from bidreplay.engine.core.money import MAX_CPM, to_micros
from bidreplay.engine.floors.base import FloorConfig, FloorPolicy
from bidreplay.engine.policy.base import CandidateGenerator, PolicyParameters
from bidreplay.engine.policy.context import PolicyContext


class LoggedFloorConfig(FloorConfig):
    """Uses the floors under which the log was recorded."""

    def get_required_roles(self) -> set[str]:
        return {"floor"}

    def create_policy(self, context: PolicyContext, parameters: PolicyParameters) -> FloorPolicy:
        return FloorPolicy(CandidateGenerator(lambda requests: requests.floor))


class FixedFloorConfig(FloorConfig):
    """Uses the same floor for every event."""

    floor: float = Field(ge=0, le=MAX_CPM)

    def create_policy(self, context: PolicyContext, parameters: PolicyParameters) -> FloorPolicy:
        return FloorPolicy(CandidateGenerator(lambda requests: np.full(len(requests), to_micros(self.floor))))


class ColumnFloorConfig(FloorConfig):
    """Reads floors from a column or expression. An empty value is a floor of 0."""

    column: str

    def get_amount_columns(self) -> list[str]:
        return [self.column]

    def create_policy(self, context: PolicyContext, parameters: PolicyParameters) -> FloorPolicy:
        return FloorPolicy(CandidateGenerator(lambda requests: np.maximum(requests.get_amounts(self.column), 0)))
