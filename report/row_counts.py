"""Accounts for a log's rows in words."""

from collections.abc import Mapping
from typing import Any


def format_row_counts(counts: Mapping[str, int], experiment: Mapping[str, Any], training_count: int = 0) -> str:
    """Format an equation such as "90 read = 30 replayed + 60 losing bids". Terms of 0 are left out.

    Args:
        counts: The numbers of rows that were read, replayed, filtered and rejected.
        experiment: The experiment's tables, which tell why rows can have been filtered.
        training_count: The filtered rows that trained the run's own model.
    """
    terms = {
        "used to train the model": training_count,
        _describe_filtered_rows(experiment.get("log", {})): counts["filtered"] - training_count,
        "rejected": counts["rejected"],
    }
    other_terms = "".join(f" + {count:,} {label}" for label, count in terms.items() if count)
    return f"{counts['read']:,} read = {counts['replayed']:,} replayed{other_terms}"


def _describe_filtered_rows(log_table: Mapping[str, Any]) -> str:
    if log_table.get("group_by"):
        return "losing bids or excluded by log.where" if log_table.get("where") else "losing bids"
    # A format can group bids and drop deals without any setting.
    return "excluded by log.where or the log's format" if log_table.get("where") else "losing bids, deals or tests"
