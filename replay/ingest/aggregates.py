"""Recognizes an aggregated report, in which a row stands for many auctions and their individual prices are lost."""

import re

from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.formats.base import normalize_name
from bidreplay.replay.ingest.mapping import ColumnMapping
from bidreplay.replay.ingest.notation import LogSample

_COUNT_NAME_PATTERN = re.compile(
    r"(.*[ _.])?((ad)?(impressions|imps|requests|auctions)|(impression|request|auction)[ _]?count|responses served)"
)
_HISTORY_NAME_PATTERN = re.compile(r"user|session|prior|prev|past|freq|seen")
"""Marks a count that describes the user's history, and not the row."""
_PLURAL_COUNT_PATTERN = re.compile(r"[2-9](\.0+)?|[1-9]\d[\d,. ]*|[1-9]([,. ]\d{3})+")
_EVENT_TIME_PATTERN = re.compile(r".*[ T]\d\d?:\d\d:(?!00).*|\d{10,}(?<!00)(\.\d*)?")
"""A time with seconds, which the period of a report never has."""
_MIN_PLURAL_FRACTION = 0.1


def find_count_columns(mapping: ColumnMapping, config: LogConfig) -> list[str]:
    """Return the columns whose names suggest a count of auctions, and that the experiment does not account for."""
    if mapping.group_by or mapping.file.features is not None:
        return []
    declared_names = {normalize_name(name) for names in (config.features or {}).values() for name in names}
    return [
        name
        for name in mapping.file.columns
        if _COUNT_NAME_PATTERN.fullmatch(name) and not _HISTORY_NAME_PATTERN.search(name) and name not in declared_names
    ]


def check_rows_are_auctions(mapping: ColumnMapping, config: LogConfig, sample: LogSample) -> None:
    """Raise `InputError` if a column counts several auctions per row. `sample` must have the count columns."""
    time = mapping.roles.get("time")
    times = sample.values.get(time.text, []) if time else []
    if 2 * sum(1 for value in times if _EVENT_TIME_PATTERN.fullmatch(value)) > len(times):
        return
    for name in find_count_columns(mapping, config):
        counts = sample.values.get(name, [])
        plural_counts = list(filter(_PLURAL_COUNT_PATTERN.fullmatch, counts))
        if len(plural_counts) > _MIN_PLURAL_FRACTION * len(counts):
            raise InputError(
                f'{mapping.file.path} is an aggregated report: its column "{name}" has counts such as '
                f"{plural_counts[0]}, and an average price cannot show which auctions a floor or bid would change. "
                f'Export one row per auction. If each row already is one, list "{name}" in [log.features].'
            )
