"""Recognizes a report's rows of totals, which hold a label such as "Grand total" and otherwise only numbers."""

import re
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import NamedTuple

from bidreplay.engine.core.byte_search import contains_bytes

_LABEL_PATTERN = re.compile(r"(?P<qualifier>grand |sub-? ?|report )?totals?( ?:.*| \(.*\))?", re.IGNORECASE)
_AMOUNT_PATTERN = re.compile(r"[^\w:/]*+[\d.,' ]*+[^\w:/]*+|n/a|totals?", re.IGNORECASE)
"""A number with any symbols around it, or a placeholder. It excludes words and times."""


class TotalLabel(NamedTuple):
    could_be_name: bool
    """True for a label such as "Total", which is also the name of a company."""


def may_contain_total_label(data: memoryview) -> bool:
    """Return False if no line of `data` can be a row of totals."""
    return contains_bytes(data, b"otal") or contains_bytes(data, b"OTAL")


def find_total_label(values: Iterable[object]) -> TotalLabel | None:
    """Return the label of a row that has these values, or None if it is not a row of totals."""
    cells = [cell for cell in map(_format_cell, values) if cell]
    for index, cell in enumerate(cells):
        if match := _LABEL_PATTERN.fullmatch(cell):
            if not all(map(_AMOUNT_PATTERN.fullmatch, cells[:index] + cells[index + 1 :])):
                return None
            # After numbers, which may be an id and a time, only a qualifier such as "Grand" rules out a name.
            return TotalLabel(could_be_name=not match["qualifier"] if index else cell.lower() == "total")
    return None


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return "0" if isinstance(value, Number) else str(value).strip()  # Only the presence of a number matters.


def select_total_rows(labels: Mapping[int, TotalLabel], edge_indices: Iterable[int]) -> list[int]:
    """Return the indices of the rows of totals. A label that could be a name counts only once, and only at an edge.

    Args:
        labels: The label of each row that has one, by index.
        edge_indices: The indices of the file's first and last rows.
    """
    name_indices = [index for index, label in labels.items() if label.could_be_name]
    if len(name_indices) == 1 and name_indices[0] in edge_indices:
        return list(labels)
    return [index for index, label in labels.items() if not label.could_be_name]
