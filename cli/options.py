"""The arguments and options that several commands share."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from bidreplay.engine.errors import InputError

EXIT_CHECK_FAILED = 3

LogsArgument = Annotated[list[str], typer.Argument(metavar="LOG...", help="Log files, directories or globs.")]
ExperimentOption = Annotated[
    Path | None,
    typer.Option(
        "-c", "--config", metavar="FILE", help="The experiment file. Default: the model's, or one derived from the log."
    ),
]
ModelOption = Annotated[
    Path | None, typer.Option("-m", "--model", metavar="MODEL", help="A model directory that train created.")
]
KafkaOption = Annotated[str, typer.Option("--kafka", metavar="HOST:PORT", help="The broker's address.")]
PrefixOption = Annotated[str, typer.Option("--prefix", help="The prefix of every topic and consumer group name.")]
ReplicationFactorOption = Annotated[
    int | None,
    typer.Option(min=1, max=100, metavar="N", help="The replication factor of new topics. Default: the broker's."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
StallTimeoutOption = Annotated[
    float,
    typer.Option("--patience", min=1, metavar="SECONDS", help="Fail if the workers make no progress for this long."),
]
WinsOption = Annotated[str | None, typer.Option(metavar="TOPIC", help="With --live, the topic of win notices.")]
LossesOption = Annotated[str | None, typer.Option(metavar="TOPIC", help="With --live, the topic of loss notices.")]
ClicksOption = Annotated[str | None, typer.Option(metavar="TOPIC", help="With --live, the topic of clicks.")]
ConversionsOption = Annotated[str | None, typer.Option(metavar="TOPIC", help="With --live, the topic of conversions.")]
MappingOption = Annotated[
    Path | None,
    typer.Option("-c", "--config", metavar="FILE", help="The experiment file, if the log needs a column mapping."),
]
TargetOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="prebid-server or prebid-js, for the limits of one. Default: both.")
]
FieldOption = Annotated[
    list[str] | None,
    typer.Option(
        "--field", metavar="FIELD=COLUMN", help="A Prebid field and its column. Default: those that gain most."
    ),
]


class SingleTopicCommand(TyperCommand):
    """A command that refuses a repeated TOPIC option, of which the parser would silently keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(parameters).items():
            if count > 1 and parameter.metavar == "TOPIC":
                ctx.fail(
                    f"{parameter.opts[0]} takes one topic, but was given {count} times. Start a run for each topic."
                )
        return super().parse_args(ctx, args)


def parse_field_assignments(assignments: Iterable[str]) -> dict[str, str]:
    columns_by_field = {}
    for assignment in assignments:
        field, separator, column = assignment.partition("=")
        if not separator:
            raise InputError(f'--field must be FIELD=COLUMN, such as adUnitCode=slot, got "{assignment}".')
        if field in columns_by_field:
            raise InputError(f'--field names "{field}" twice. Remove one.')
        columns_by_field[field] = column
    return columns_by_field
