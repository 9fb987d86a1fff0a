"""Finds the columns behind a setting that may be either a column name or a SQL expression."""

from collections.abc import Collection
from contextlib import suppress

from bidreplay.replay.ingest.formats.base import normalize_name
from bidreplay.replay.ingest.sql_analysis import find_referenced_columns


def find_expression_columns(expression: str, known_columns: Collection[str]) -> set[str]:
    """Return the columns that `expression` reads. Text that is not valid SQL is taken as a column name."""
    name = normalize_name(expression)
    if name not in known_columns:
        with suppress(ValueError):
            return set(find_referenced_columns(expression))
    return {name}
