"""Generates docs/metrics.schema.json from the record types. Run this file to update it."""

import json
from pathlib import Path
from types import get_original_bases
from typing import get_args, is_typeddict

from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from bidreplay.engine.metrics.records import METRICS_VERSION, Envelope, MetricsRecord
from bidreplay.engine.metrics.schema import BidderMetrics, CumulativeBidderMetrics, CumulativeBidderScenarioMetrics

SCHEMA_PATH = Path(__file__).parents[2] / "docs" / "metrics.schema.json"


class UntitledFieldGenerator(GenerateJsonSchema):
    """Omits field titles, which only repeat the keys."""

    def field_title_should_be_set(self, schema):
        return False


def generate_type_schema(annotation):
    # Pydantic does not accept a configuration for a top-level TypedDict, so the type is wrapped in a list.
    adapter = TypeAdapter(list[annotation], config=ConfigDict(use_attribute_docstrings=True))
    return adapter.json_schema(schema_generator=UntitledFieldGenerator)


def collect_inherited_properties(typed_dict):
    """Pydantic reads the key docstrings of a TypedDict's own body, but not those of its bases."""
    properties = generate_type_schema(typed_dict)["$defs"][typed_dict.__name__]["properties"]
    for base in filter(is_typeddict, get_original_bases(typed_dict)):
        properties |= collect_inherited_properties(base)
    return properties


def build_metrics_schema():
    envelope = generate_type_schema(Envelope)["$defs"][Envelope.__name__]
    envelope["properties"]["version"]["const"] = METRICS_VERSION
    schema = generate_type_schema(MetricsRecord)
    for metrics_type in (BidderMetrics, CumulativeBidderScenarioMetrics, CumulativeBidderMetrics):
        schema["$defs"][metrics_type.__name__]["properties"] = collect_inherited_properties(metrics_type)
    for record_type in get_args(MetricsRecord):
        definition = schema["$defs"][record_type.__name__]
        definition["properties"] = envelope["properties"] | definition["properties"]
        definition["required"] = envelope["required"] + definition["required"]
    return {
        "$schema": UntitledFieldGenerator.schema_dialect,
        "title": f"bidreplay metrics record, version {METRICS_VERSION}",
        "description": (
            "Of two records with the same key, keep the one with the higher position, and at the same position the "
            "later one. Keys and kinds may be added within a version. A metric that cannot be computed is null."
        ),
        "oneOf": schema["items"]["anyOf"],
        "$defs": schema["$defs"],
    }


if __name__ == "__main__":
    SCHEMA_PATH.write_text(json.dumps(build_metrics_schema(), indent=2) + "\n")
