"""Prints docs/api.md, the Python API reference, from the signatures and docstrings in the source."""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import griffe

from bidreplay import agents, replay
from bidreplay.engine import own
from bidreplay.engine.core import progress
from bidreplay.replay import experiment_loader
from bidreplay.replay.commands.export import ExportResult
from bidreplay.replay.deciding import outcomes, requests
from bidreplay.replay.ingest import log
from bidreplay.replay.results.comparison import RunComparison
from bidreplay.replay.results.run import RunTables
from bidreplay.report.floor_tests.results import AnalysisResult, StepRecord, StepResult

MAX_SIGNATURE_LENGTH = 100
INTRODUCTION = """\
# Python API

<!-- Generated from the docstrings by `make docs`. Do not edit. -->

[Commands](commands.md#from-python) has an example, and [Your own policies](own-policies.md) explains how to use
`bidreplay.engine.own`. Invalid input raises `replay.InputError`, and a failure of the Kafka cluster raises
`replay.ReplayFailedError`. `StrPath` is a string or a path object."""


def generate_reference() -> str:
    return "\n\n".join(iter_blocks()) + "\n"


def iter_blocks() -> Iterator[str]:
    yield INTRODUCTION
    for package in (replay, agents):
        yield f"## {package.__name__}"
        for name in sorted(package.__all__, key=lambda name: name[0].isupper()):
            yield from render_object(getattr(package, name), f"{package.__name__.removeprefix('bidreplay.')}.{name}")

    yield f"## {own.__name__}"
    yield from render_docstring(parse_module(own))
    for custom_policy_class in (own.Floor, own.Bidder, own.Events):
        yield from render_object(custom_policy_class, custom_policy_class.__name__)
    yield from render_type_alias(own, "Feedback")

    yield "## Argument and result types"
    yield from render_type_alias(log, "LogSource")
    yield from render_type_alias(experiment_loader, "ExperimentSource")
    yield from render_type_alias(requests, "Request")
    yield from render_type_alias(outcomes, "Outcome")
    yield from render_type_alias(progress, "Progress")
    for result_type in (ExportResult, AnalysisResult, StepResult, StepRecord, RunTables, RunComparison):
        yield from render_object(result_type, result_type.__name__)


@cache
def parse_module(module: ModuleType) -> griffe.Module:
    path = Path(inspect.getfile(module))
    return griffe.visit(module.__name__, path, path.read_text("utf-8"), docstring_parser="google")


def get_definition(value: Any) -> griffe.Object:
    return parse_module(sys.modules[value.__module__])[value.__name__]


def render_object(value: Any, title: str) -> Iterator[str]:
    definition = get_definition(value)
    yield f"### {title}"
    if definition.is_function:
        yield format_signature(definition)
    yield from render_docstring(definition)
    if definition.is_class:
        yield from render_members(value)


def render_type_alias(module: ModuleType, name: str) -> Iterator[str]:
    definition = parse_module(module)[name]
    yield f"### {name}"
    yield f"```python\n{name} = {definition.value}\n```"
    yield from render_docstring(definition)


def render_members(cls: type) -> Iterator[str]:
    """Render the public members of a class, including the inherited ones."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("bidreplay."):
            members |= get_definition(base).members
    for name, member in members.items():
        is_documented_special_method = name.endswith("__") and member.docstring is not None
        if not name.startswith("_") or is_documented_special_method:
            yield f"#### `{cls.__name__}.{name}`"
            yield format_signature(member) if member.is_function else format_attribute(member)
            yield from render_docstring(member)


def format_attribute(attribute: griffe.Attribute) -> str:
    default = "" if attribute.value is None else f" = {attribute.value}"
    return f"```python\n{attribute.name}: {attribute.annotation}{default}\n```"


def format_signature(function: griffe.Function) -> str:
    parameters = []
    for parameter in function.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parameters:
            parameters.append("*")
        annotation = "" if parameter.annotation is None else f": {parameter.annotation}"
        default = "" if parameter.default is None else f" = {format_default(function, str(parameter.default))}"
        parameters.append(parameter.name + annotation + default)
    signature = f"{function.name}({', '.join(parameters)}) -> {function.returns}"
    if len(signature) > MAX_SIGNATURE_LENGTH:
        parameter_lines = "".join(f"    {parameter},\n" for parameter in parameters)
        signature = f"{function.name}(\n{parameter_lines}) -> {function.returns}"
    return f"```python\n{signature}\n```"


def format_default(function: griffe.Function, expression: str) -> str:
    """Return a default as it is written, except that the name of a constant is replaced with its value."""
    if re.fullmatch(r"[A-Z_]+", expression):
        return repr(getattr(sys.modules[function.module.name], expression))
    return expression


def render_docstring(definition: griffe.Object) -> Iterator[str]:
    if definition.docstring is None:
        return
    for section in definition.docstring.parse(warnings=False, returns_multiple_items=False, returns_named_value=False):
        match section:
            case griffe.DocstringSectionText():
                yield section.value
            case griffe.DocstringSectionParameters() | griffe.DocstringSectionAttributes():
                rows = [f"| `{item.name}` | {format_cell(item.description)} |" for item in section.value]
                yield "\n".join(["| Name | Description |", "| --- | --- |", *rows])
            case griffe.DocstringSectionRaises():
                yield from (f"**Raises** `{item.annotation}`: {item.description}" for item in section.value)
            case griffe.DocstringSectionReturns() | griffe.DocstringSectionYields():
                yield from (f"**{section.kind.value.title()}:** {item.description}" for item in section.value)
            case _:
                raise ValueError(f"{definition.path} has an unsupported docstring section: {section.kind.value}")


def format_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


if __name__ == "__main__":
    print(generate_reference(), end="")
