"""The floor policies, by the name that an experiment gives as `policy`."""

from bidreplay.engine.floors.base import FloorConfig
from bidreplay.engine.floors.hazard import HazardFloorConfig
from bidreplay.engine.floors.interval_estimators import (
    BootstrapFloorConfig,
    LubeFloorConfig,
    MveFloorConfig,
    QdCoxFloorConfig,
    QdFloorConfig,
)
from bidreplay.engine.floors.prebid.policy import PrebidFloorConfig
from bidreplay.engine.floors.quantile import QuantileFloorConfig
from bidreplay.engine.floors.static import ColumnFloorConfig, FixedFloorConfig, LoggedFloorConfig

FLOORS: dict[str, type[FloorConfig]] = {
    "hazard": HazardFloorConfig,
    "quantile": QuantileFloorConfig,
    "logged": LoggedFloorConfig,
    "fixed": FixedFloorConfig,
    "column": ColumnFloorConfig,
    "prebid": PrebidFloorConfig,
    "qd-cox": QdCoxFloorConfig,
    "qd": QdFloorConfig,
    "mve": MveFloorConfig,
    "bootstrap": BootstrapFloorConfig,
    "lube": LubeFloorConfig,
}
