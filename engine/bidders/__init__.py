"""The bidders, by the name that an experiment gives as `policy`."""

from bidreplay.engine.bidders.base import BidderConfig
from bidreplay.engine.bidders.closed_form import (
    RiskAverseProfitConfig,
    RiskAverseRevenueConfig,
    RiskNeutralProfitConfig,
    RiskNeutralRevenueConfig,
)
from bidreplay.engine.bidders.ortb import OrtbBidderConfig
from bidreplay.engine.bidders.paced import PacedBidderConfig
from bidreplay.engine.bidders.rmp import RmpBidderConfig
from bidreplay.engine.bidders.static import ColumnBidderConfig, LinearBidderConfig, LoggedBidderConfig

BIDDERS: dict[str, type[BidderConfig]] = {
    "paced": PacedBidderConfig,
    "logged": LoggedBidderConfig,
    "column": ColumnBidderConfig,
    "linear": LinearBidderConfig,
    "rnp": RiskNeutralProfitConfig,
    "rnr": RiskNeutralRevenueConfig,
    "rap": RiskAverseProfitConfig,
    "rar": RiskAverseRevenueConfig,
    "ortb": OrtbBidderConfig,
    "rmp": RmpBidderConfig,
}
