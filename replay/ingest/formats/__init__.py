"""The registry of log formats."""

import os
from collections.abc import Callable, Set
from pathlib import Path

from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.sections import LogConfig
from bidreplay.replay.ingest.formats.ad_manager import DATA_TRANSFER_COLUMNS, apply_data_transfer_defaults
from bidreplay.replay.ingest.formats.base import LogFile
from bidreplay.replay.ingest.formats.delimited import open_delimited
from bidreplay.replay.ingest.formats.ipinyou import open_ipinyou
from bidreplay.replay.ingest.formats.json_lines import open_json_lines
from bidreplay.replay.ingest.formats.parquet import open_parquet
from bidreplay.replay.ingest.formats.prebid_analytics import PREBID_ANALYTICS_COLUMNS, apply_prebid_analytics_defaults
from bidreplay.replay.ingest.formats.s3 import S3Path

_FORMAT_OPENERS = (open_parquet, open_json_lines, open_ipinyou)
"""Tried in order. An opener returns None for a file in another format. The fallback is delimited text."""


def open_log_file(path: Path, config: LogConfig, expected_columns: Set[str]) -> LogFile:
    """Detect the format of a file and read its column names. `expected_columns` help to locate a header line."""
    if not isinstance(path, S3Path) and not os.access(path, os.R_OK):
        raise InputError(f"{path} is not readable. Check its permissions.")
    for open_format in _select_openers(config):
        if file := open_format(path, config):
            break
    else:
        file = open_delimited(path, config, {*expected_columns, *DATA_TRANSFER_COLUMNS, *PREBID_ANALYTICS_COLUMNS})
    return apply_prebid_analytics_defaults(apply_data_transfer_defaults(file), config)


def has_sparse_columns(path: Path, config: LogConfig) -> bool:
    """Return whether the format of a file omits a column that is null in all its rows, as JSON does."""
    detected_openers = (opener for opener in _select_openers(config) if opener(path, config))
    return next(detected_openers, None) is open_json_lines


def _select_openers(config: LogConfig) -> list[Callable[[Path, LogConfig], LogFile | None]]:
    try:
        is_ascii_compatible = "{}".encode(config.encoding).endswith(b"{}")
    except LookupError, ValueError:
        raise InputError(f'log.encoding must be an encoding such as "cp1252", got "{config.encoding}".') from None
    # JSON is always read as UTF-8, in which a file in UTF-16 would look like binary data.
    return [opener for opener in _FORMAT_OPENERS if is_ascii_compatible or opener is not open_json_lines]
