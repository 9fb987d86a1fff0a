"""Restores the text of integers that were stored as floats, as pandas does with an id column that has a null."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.byte_search import contains_bytes, get_text_data

_FLOAT_INTEGER_PATTERN = r"^-?(0|[1-9]\d*)\.0$"
_EXPONENT_PATTERN = r"^-?[1-9](\.\d+)?e\+1[0-7]$"
"""Arrow formats a float of over ten digits with an exponent. Larger exponents do not fit an int64."""


def restore_integer_text(strings: pa.Array) -> pa.Array:
    """Rewrite "300.0" as "300" and "2.1700000001e+10" as "21700000001". Other values are unchanged."""
    data = get_text_data(strings)
    if contains_bytes(data, b".0") and pc.any(pc.ends_with(strings, ".0")).as_py():
        is_integer = pc.match_substring_regex(strings, _FLOAT_INTEGER_PATTERN)
        strings = pc.if_else(is_integer, pc.utf8_slice_codeunits(strings, 0, -len(".0")), strings)
    if contains_bytes(data, b"+1"):
        has_exponent = pc.match_substring_regex(strings, _EXPONENT_PATTERN)
        numbers = np.asarray(pc.if_else(has_exponent, strings, "0.5").fill_null("0.5").cast(pa.float64()))
        integers = pa.array(numbers.astype(np.int64), mask=numbers % 1 != 0)
        strings = pc.coalesce(integers.cast(pa.string()), strings)
    return strings


def restore_vocabulary_integers(values: list[str | None]) -> list[str | None]:
    """Apply `restore_integer_text` to the stored values of a model, except where that would duplicate a value."""
    known_values = set(values)
    restored_values = restore_integer_text(pa.array(values, pa.string())).to_pylist()
    return [
        value if restored in known_values else restored for value, restored in zip(values, restored_values, strict=True)
    ]
