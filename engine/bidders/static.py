"""Bidders that need no tuning."""

from pydantic import Field

from bidreplay.engine.bidders.base import BidderConfig, BidPolicy, create_formula_bidder
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.core.events import Requests
from bidreplay.engine.core.money import Micros
from bidreplay.engine.policy.base import CandidateGenerator, PolicyParameters
from bidreplay.engine.policy.context import PolicyContext


class LinearBidderConfig(BidderConfig):
    """Bids the impression's value times `scale`."""

    scale: float = Field(1.0, gt=0, le=1e9)

    def create_policy(self, campaign: Campaign, context: PolicyContext, parameters: PolicyParameters) -> BidPolicy:
        return create_formula_bidder(campaign, lambda values: values * self.scale)


class LoggedBidderConfig(BidderConfig):
    """Repeats the bids of the buyer who recorded the log."""

    @property
    def requires_click_value(self) -> bool:
        return False

    @property
    def bids_by_pctr(self) -> bool:
        return False

    def get_required_roles(self) -> set[str]:
        return {"bid", *super().get_required_roles()}

    def create_policy(self, campaign: Campaign, context: PolicyContext, parameters: PolicyParameters) -> BidPolicy:
        return BidPolicy(campaign, CandidateGenerator(self._read_bids))

    def _read_bids(self, requests: Requests) -> Micros:
        assert requests.bid is not None
        return requests.bid


class ColumnBidderConfig(LoggedBidderConfig):
    """Reads bids from a column or expression. An empty value is no bid."""

    column: str

    def get_required_roles(self) -> set[str]:
        return super().get_required_roles() - {"bid"}

    def get_amount_columns(self) -> list[str]:
        return [self.column]

    def _read_bids(self, requests: Requests) -> Micros:
        return requests.get_amounts(self.column)
