"""A floor at a quantile of each segment's prices, which is common practice among yield teams."""

from pydantic import Field, field_validator

from bidreplay.engine.floors.base import LearnedFloorConfig
from bidreplay.engine.policy.base import PredictorSpec


class QuantileFloorConfig(LearnedFloorConfig):
    by: list[str] | None = Field(None, max_length=20)
    """The features that define segments, from coarse to fine. The default is the placement features.

    A segment with too few prices uses the quantile of its parent, which omits the last feature.
    """

    @field_validator("by", mode="before")
    @classmethod
    def _wrap_single_name(cls, by: object) -> object:
        return [by] if isinstance(by, str) else by

    def get_predictor_spec(self) -> PredictorSpec:
        settings = {} if self.by is None else {"by": [name.strip().lower() for name in self.by]}
        return PredictorSpec("quantile", settings | {"risk": self.risk})
