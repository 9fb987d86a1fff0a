"""Counts rejected rows and writes them to rejected.csv."""

import csv
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from bidreplay.engine.core.csv_escape import escape_csv_formula
from bidreplay.engine.core.events import RejectionSummary
from bidreplay.engine.errors import InputError
from bidreplay.replay.ingest.formats.base import RejectedRow
from bidreplay.replay.ingest.formats.compression import INVALID_BYTE_MARKER

REJECTED_FILENAME = "rejected.csv"
MAX_REJECTED_FRACTION = 0.01

_MAX_SUMMARIZED_REASONS = 20
_MAX_EXAMPLE_LENGTH = 80


class TooManyRejectedError(InputError):
    """More than `MAX_REJECTED_FRACTION` of the rows were rejected. The command fails, but keeps rejected.csv."""


class RejectionWriter:
    """Records each rejected row with its file, line and reason."""

    def __init__(self, output_directory: Path | None) -> None:
        """Create rejected.csv. If `output_directory` is None, rows are only counted, and there is no limit on them."""
        self._path = None if output_directory is None else output_directory / REJECTED_FILENAME
        self._counts_by_reason: Counter[str] = Counter()
        self._examples_by_reason: dict[str, str] = {}
        self._append_to_csv([("file", "line", "reason", "row")])

    @property
    def count(self) -> int:
        return self._counts_by_reason.total()

    def add_rows(self, log_path: Path, rows: list[RejectedRow]) -> None:
        """Record `rows`, which were rejected from the file at `log_path`."""
        rows = [row._replace(text=row.text.replace(INVALID_BYTE_MARKER, "")) for row in rows]
        for line, reason, text in rows:
            self._counts_by_reason[reason] += 1
            if reason not in self._examples_by_reason:
                self._examples_by_reason[reason] = f"{log_path}, line {line}: {reason} ({text[:_MAX_EXAMPLE_LENGTH]!r})"
        self._append_to_csv(
            (escape_csv_formula(f"{log_path}"), line, escape_csv_formula(reason), escape_csv_formula(text))
            for line, reason, text in rows
        )

    def summarize_reasons(self) -> list[RejectionSummary]:
        """Return the most frequent reasons in descending order, each with its row count and first occurrence."""
        return [
            RejectionSummary(reason=reason, rows=row_count, first=self._examples_by_reason[reason])
            for reason, row_count in self._counts_by_reason.most_common(_MAX_SUMMARIZED_REASONS)
        ]

    def check_rejected_fraction(self, read_count: int, max_fraction: float = MAX_REJECTED_FRACTION) -> None:
        """Raise `TooManyRejectedError` if more than `max_fraction` of `read_count` rows have been rejected."""
        if self._path and self.count > max_fraction * read_count:
            example = self.summarize_reasons()[0]["first"]
            raise TooManyRejectedError(
                f"{self.count:,} of the {read_count:,} rows read were rejected. Over {MAX_REJECTED_FRACTION:.0%} "
                f"suggests that the log is being misread. The most frequent cause first occurs in {example}."
            )

    def _append_to_csv(self, rows: Iterable[tuple[object, ...]]) -> None:
        if self._path:
            with self._path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
                csv.writer(file).writerows(rows)
