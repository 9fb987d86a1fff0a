"""A bidder that is implemented by a user's class."""

import inspect
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import model_validator

from bidreplay.engine import own
from bidreplay.engine.bidders.base import BidderConfig, BidPolicy
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.policy.base import PolicyParameters
from bidreplay.engine.policy.context import PolicyContext
from bidreplay.engine.policy.custom import CustomPolicyConfig, import_policy_class

_OVERRIDABLE_KEYS = frozenset(
    {"value_per_conversion", "max_cpa", "max_cpc", "min_roas", "pctr", "pcvr", "flight", "frequency_cap", "portfolio"}
)
"""The settings that belong to the user's class if its constructor has a parameter of the same name."""


class CustomBidderConfig(BidderConfig, CustomPolicyConfig):
    base_class: ClassVar[type[own.Bidder]] = own.Bidder

    @model_validator(mode="wrap")
    @classmethod
    def _separate_arguments(cls, table: dict[str, Any], validate: Any) -> Any:
        arguments = {}
        if keys := _OVERRIDABLE_KEYS.intersection(table):
            policy_class = import_policy_class(table["policy"], table.get("module_folder", ""), cls.base_class)
            arguments = {key: table[key] for key in inspect.signature(policy_class).parameters if key in keys}
        config = validate({key: value for key, value in table.items() if key not in arguments})
        config.__pydantic_extra__.update(arguments)
        return config

    @property
    def is_adaptive(self) -> bool:
        return self.adapter.has_state or super().is_adaptive

    @property
    def requires_click_value(self) -> bool:
        return False

    @property
    def bids_by_pctr(self) -> bool:
        return bool(getattr(self.adapter.policy, "uses_pctr", False))

    @property
    def uses_pcvr(self) -> bool:
        return bool(getattr(self.adapter.policy, "uses_pcvr", False)) or super().uses_pcvr

    def get_text_columns(self) -> list[str]:
        return [*super().get_text_columns(), *self.adapter.policy.columns]

    def create_policy(self, campaign: Campaign, context: PolicyContext, parameters: PolicyParameters) -> BidPolicy:
        return BidPolicy(campaign, *replace(self.adapter, rate_columns=campaign.rate_columns).split_stages())
