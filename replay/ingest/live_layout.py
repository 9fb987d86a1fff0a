"""Describes a live topic, which has no header, as an empty file that has every field that could be read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.notices import NOTICE_TYPES, OUTCOME_NOTICE_TYPES, REVISED_COLUMNS
from bidreplay.engine.core.windows import TimeWindowAssigner
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.requirements import ModelInfo, get_served_features, infer_live_schema
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.pipeline.join_aggregate import MAX_PROVISIONAL_WINDOWS
from bidreplay.replay.ingest.formats.base import LogFile, normalize_name
from bidreplay.replay.ingest.mapping import find_referenced_fields
from bidreplay.replay.ingest.notice_roles import PRICE_COLUMNS


@dataclass(frozen=True)
class LiveLayout:
    """The columns of a request after its notices have been joined to it.

    Attributes:
        file: Its `outcome_columns` are the columns that come from notices, such as `wins` and `wins.price`.
        expected_fields: The fields of a request that the experiment or the model names.
    """

    schema: LogSchema
    file: LogFile
    features: Sequence[str]
    expected_fields: Sequence[str]

    @classmethod
    def from_experiment(
        cls, topic: str, experiment: Experiment, model: ModelInfo | None, notice_types: Collection[str]
    ) -> Self:
        """Raise `InputError` if the experiment does not fit the notice topics of `notice_types`."""
        config = experiment.log
        referenced_fields = find_referenced_fields(experiment)
        _check_notice_types(experiment, notice_types, referenced_fields)
        _check_window_count(experiment, notice_types)
        schema = infer_joined_schema(experiment, model, notice_types)
        features = get_served_features(experiment, schema, model)
        notice_columns = ["clicks"] if "clicks" in notice_types else []
        for notice_type in OUTCOME_NOTICE_TYPES:
            if notice_type in notice_types:
                notice_columns += [notice_type, *(f"{notice_type}.{name}" for name in PRICE_COLUMNS)]
                notice_columns += [name for name in referenced_fields if name.startswith(f"{notice_type}.")]

        expected_fields = [*features, *referenced_fields, *map(normalize_name, config.group_by or ())]
        if notice_types and "id" not in config.columns:
            expected_fields.append("id")
        if "wins" in notice_types and schema.has_buyer_bids and "bid" not in config.columns:
            expected_fields.append("bid")
        role_columns = sorted(schema.roles - {"conversion"} if "conversions" in notice_types else schema.roles)
        if config.group_by:
            role_columns.append("bid")
        columns = list(dict.fromkeys([*role_columns, *expected_fields, *notice_columns]))
        file = LogFile(
            Path(topic), columns, lambda _: iter(()), schema.auction, outcome_columns=frozenset(notice_columns)
        )
        return cls(schema, file, features, [name for name in expected_fields if name not in notice_columns])


def infer_joined_schema(experiment: Experiment, model: ModelInfo | None, notice_types: Collection[str]) -> LogSchema:
    """Infer the schema that the requests of a live topic have once they are grouped and joined to their notices."""
    config = experiment.log
    schema = infer_live_schema(experiment, model)
    if "conversions" in notice_types:
        schema = replace(schema, roles=schema.roles | {"conversion"})
    if not config.group_by and "wins" not in notice_types:
        return schema
    # A win notice sets `won` in a buyer's log, and `sold` in a publisher's.
    if "bid" in config.columns:
        is_buyer = True
    elif config.group_by or "sold" in config.columns:
        is_buyer = False
    elif model is not None:
        is_buyer = "bid" in model.roles
    else:
        is_buyer = "losses" in notice_types or "won" in config.columns or bool(experiment.bidders)
    if is_buyer:
        return replace(schema, has_buyer_bids=schema.has_buyer_bids or "wins" in notice_types)
    return LogSchema(schema.auction, schema.roles - {"bid", "won"} | frozenset(config.columns))


def _check_window_count(experiment: Experiment, notice_types: Collection[str]) -> None:
    """Refuse time windows that are so short that more of them would be provisional than a checkpoint holds."""
    windows = experiment.window.create_assigner()
    if not experiment.bidders or not isinstance(windows, TimeWindowAssigner):
        return
    for notice_type in filter(REVISED_COLUMNS.__contains__, notice_types):
        window_count = experiment.join.get_timeout_ms(notice_type, experiment.log) * 1000 // windows.duration_us
        if window_count > MAX_PROVISIONAL_WINDOWS:
            raise InputError(
                f'{experiment.origin}: with window.duration = "{experiment.window.duration}", {window_count:,} windows '
                f"would wait for {notice_type}, and the limit is {MAX_PROVISIONAL_WINDOWS:,}. Use longer windows, or a "
                f"shorter join.{REVISED_COLUMNS[notice_type]}_timeout."
            )


def _check_notice_types(experiment: Experiment, notice_types: Collection[str], fields: Sequence[str]) -> None:
    config, origin = experiment.log, experiment.origin
    for notice_type in NOTICE_TYPES:
        if getattr(config, notice_type) and notice_type not in notice_types:
            raise InputError(
                f"{origin} sets log.{notice_type}, but live notices come from a topic. "
                f"Add --{notice_type} TOPIC, or remove log.{notice_type}."
            )
    if "conversions" in notice_types and "conversion" in config.columns:
        raise InputError(f"{origin} sets log.columns.conversion, and --conversions supplies it too. Remove one.")
    if "clicks" not in notice_types:
        return
    click_fields = [name for name in fields if name.partition(".")[0] == "clicks"]
    click_text = config.columns.get("click")
    if click_fields != (["clicks"] if click_text else []) or normalize_name(click_text or "clicks") != "clicks":
        subject = f'reads "{click_fields[0]}"' if click_fields else f'sets log.columns.click to "{click_text}"'
        raise InputError(
            f"{origin} {subject}, but with --clicks a click arrives after its event has been read. Remove that "
            'expression. To discard a click notice, give it a "click" field that is false.'
        )
    if "conversion" in config.columns:
        raise InputError(
            f"{origin} sets log.columns.conversion, but with --clicks a request is read before its click. "
            "Remove it, and add --conversions TOPIC."
        )
