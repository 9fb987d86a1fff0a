"""Recognizes the long numbers, such as ids and times, that a spreadsheet has saved with only six digits."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Mask
from bidreplay.engine.core.byte_search import contains_bytes, get_text_data
from bidreplay.engine.errors import InputError
from bidreplay.replay.ingest.formats.base import LogFile, RowBlock
from bidreplay.replay.ingest.parsers import Column

ROUNDED_NUMBER_PATTERN = r"(^|\x1f)\d([.,]\d{1,5})?E\+\d{2,3}($|\x1f)"
"""Matches a value such as 1.79116E+12, also as one part of a `log.group_by` key."""


def find_rounded_numbers(column: Column) -> Mask | None:
    """Return the mask of the rounded values, or None if there are certainly none."""
    if not pa.types.is_string(column.type) or not contains_bytes(get_text_data(column), b"E+"):
        return None
    return np.asarray(pc.match_substring_regex(column, ROUNDED_NUMBER_PATTERN).fill_null(False))


def explain_rounded_number(name: str) -> str:
    return f"{name} was rounded to six digits, as by a spreadsheet; export the file again from its source"


def check_keys_are_not_rounded(file: LogFile, block: RowBlock, name: str) -> None:
    """Raise `InputError` if the column `name`, by which a side file is joined, has a rounded value."""
    is_rounded = find_rounded_numbers(block.rows[name])
    if is_rounded is not None and is_rounded.any():
        line_number = block.line_numbers[is_rounded.argmax()]
        raise InputError(f"{file.path}, line {line_number}: {explain_rounded_number(name)}.")
