"""The structure of a floors file, in the dialects of Prebid.js and of Prebid Server.

Prebid.js reads keys in camel case. Prebid Server reads them in any case, and writes them in lower case.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator
from pydantic.functional_validators import ModelWrapValidatorHandler

from bidreplay.engine.core.money import MAX_CPM

MAX_SCHEMA_FIELDS = 10


class _JsonObject(BaseModel):
    """An object whose keys are case-insensitive. A null value is the same as a missing key."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    _has_recased_keys: bool = PrivateAttr(False)

    @model_validator(mode="wrap")
    @classmethod
    def _normalize_keys(cls, content: Any, validate: ModelWrapValidatorHandler[_JsonObject]) -> _JsonObject:
        if not isinstance(content, dict):
            return validate(content)
        known_keys = {(field.alias or name).lower(): field.alias or name for name, field in cls.model_fields.items()}
        normalized = {known_keys.get(key.lower(), key): value for key, value in content.items() if value is not None}
        instance = validate(normalized)
        instance._has_recased_keys = not normalized.keys() <= content.keys()
        return instance

    @property
    def has_recased_keys(self) -> bool:
        """True if a key is in a case that only Prebid Server reads."""
        return self._has_recased_keys


class RuleSchema(_JsonObject):
    fields: list[str] = Field(default=[], max_length=MAX_SCHEMA_FIELDS)
    delimiter: str = "|"


class Level(_JsonObject):
    """The keys that may appear in the configuration, in its data and in a model group."""

    enabled: bool = True
    min_floor: float | None = Field(default=None, alias="floorMin", le=MAX_CPM)
    min_floor_currency: str | None = Field(default=None, alias="floorMinCur")
    skip_rate: float | None = Field(default=None, alias="skipRate", ge=0, le=100)
    unsignaled_bidders: list[str] = Field(default=[], alias="noFloorSignalBidders")


class ModelGroup(Level):
    rule_schema: RuleSchema = Field(default=RuleSchema(), alias="schema")
    values: dict[str, Any] = {}
    default: float | None = None
    currency: str | None = None
    version: str | None = Field(default=None, alias="modelVersion")
    weight: float = Field(default=1, alias="modelWeight", ge=0)


class FloorsDataObject(ModelGroup):
    schema_version: Literal[1, 2, "1", "2"] | None = Field(default=None, alias="floorsSchemaVersion")
    groups: list[ModelGroup] = Field(default=[], alias="modelGroups", max_length=100)
    fetched_data_rate: float = Field(default=100, alias="useFetchDataRate")

    @property
    def uses_model_groups(self) -> bool:
        if self.schema_version is not None:
            return int(self.schema_version) == 2
        return bool(self.groups) and not self.values and self.default is None


class Enforcement(_JsonObject):
    in_browser: bool = Field(default=True, alias="enforceJS")
    on_server: bool | None = Field(default=None, alias="enforcePBS")
    rate: float = Field(default=100, alias="enforceRate")
    bidders: list[str] = Field(default=[], alias="enforceBidders")
    unsignaled_bidders: list[str] = Field(default=[], alias="noFloorSignalBidders")


class Endpoint(_JsonObject):
    url: str = ""


class FloorsConfig(Level):
    """The `floors` configuration of Prebid.js, or `ext.prebid.floors` of a request to Prebid Server."""

    data: FloorsDataObject = FloorsDataObject()
    enforcement: Enforcement = Enforcement()
    endpoint: Endpoint = Endpoint()
    server_endpoint: Endpoint = Field(default=Endpoint(), alias="floorEndpoint")

    @property
    def is_server_dialect(self) -> bool:
        """True if Prebid.js could not read the file. A file that both can read is treated as Prebid.js treats it."""
        levels = [self, self.data, *self.data.groups]
        has_implicit_version = self.data.uses_model_groups and self.data.schema_version != 2
        return has_implicit_version or any(level.has_recased_keys for level in levels)
