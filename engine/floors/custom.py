"""A floor policy that is implemented by a user's class."""

from typing import ClassVar

from bidreplay.engine import own
from bidreplay.engine.floors.base import FloorConfig, FloorPolicy
from bidreplay.engine.policy.base import PolicyParameters
from bidreplay.engine.policy.context import PolicyContext
from bidreplay.engine.policy.custom import CustomPolicyConfig


class CustomFloorConfig(FloorConfig, CustomPolicyConfig):
    base_class: ClassVar[type[own.Floor]] = own.Floor

    def create_policy(self, context: PolicyContext, parameters: PolicyParameters) -> FloorPolicy:
        return FloorPolicy(*self.adapter.split_stages())
