"""The `[optimize]` section of an experiment file."""

from pydantic import Field

from bidreplay.engine.core.config import BaseConfig


class OptimizeConfig(BaseConfig):
    """The guardrails of the floor loop. Each is measured against the control."""

    max_fill_loss: float = Field(0.1, gt=0, le=1)
    """The share of the control's sales that the best rules, and the whole file, may lose."""
    max_floor_change: float = Field(0.25, gt=0)
    """The mean change of a request's floor in one step, as a share of the control's revenue per request."""
    max_exploration_cost: float = Field(0.01, gt=0, le=1)
    """The share of the control's revenue that the file may lose if its untested groups do badly."""
    min_control_share: float = Field(0.15, ge=0.01, le=0.9)
