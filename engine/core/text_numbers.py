"""Recognizes numbers in the values of a feature, which are always stored as text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.arrays import Floats

_NUMBER_PATTERN = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?$"


def parse_text_numbers(column: pa.Array) -> Floats:
    """Parse a string column whose decimal mark is a point or a comma. Any other value becomes NaN."""
    normalized = pc.replace_substring(column, ",", ".")
    is_number = pc.match_substring_regex(normalized, _NUMBER_PATTERN)
    return np.asarray(pc.if_else(is_number, normalized, None).cast(pa.float64()))
