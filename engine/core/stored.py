"""Maps field names to the keys of a stored format, so that renaming a field never changes what is stored."""

from typing import Any

from pydantic import ConfigDict, Field

STORED_FORMAT = ConfigDict(extra="forbid", serialize_by_alias=True, validate_by_name=True)
"""The pydantic configuration of a stored document, inherited by its nested dataclasses.

Unknown keys are an error, because ignoring one would silently reset the state that it holds.
"""


def stored_as(key: str) -> Any:
    """Return `Annotated` metadata that serializes a field under `key`."""
    return Field(alias=key)
