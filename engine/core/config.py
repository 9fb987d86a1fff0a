"""The base class of every table in an experiment file."""

from pydantic import BaseModel, ConfigDict


class BaseConfig(BaseModel):
    """An immutable table that rejects unknown keys and does not coerce types."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
